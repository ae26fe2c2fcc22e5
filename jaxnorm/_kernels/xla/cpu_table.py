"""The forward pass over a table of many rows, arranged so that XLA's CPU compiler can merge it with its neighbours.

From 4,096 rows on, XLA can hand a whole MLP to one library call, which works in tiles and stores no layer's
output. Anything that the library does not know breaks that up, such as a kernel, a select or a slice. Each output
is then stored, and the page faults for that can cost more than the rest of the model.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.axes import is_static
from jaxnorm._math.elementwise import affine
from jaxnorm._math.operands import Inputs, Outputs, Spec, Statistics

_FEWEST_ROWS = 4096
# Layer norm takes one sum more than Flax's here, which pays only from this many elements on. RMS norm takes none.
_FEWEST_CENTERED = 1 << 21
_NARROWEST, _WIDEST = 32, 512  # Outside these widths, a kernel gains more than the stores cost.


def applies(spec: Spec, inputs: Inputs) -> bool:
    x = inputs.x
    if jax.__version_info__ < (0, 12, 1):  # The older library's maximum drops NaN, so a ReLU would hide a bad row.
        return False
    if x.ndim != 2 or spec.axes != (1,) or not is_static(x.shape, (0, 1)) or spec.for_backward or spec.given:
        return False
    if any(a is not None for a in (inputs.mask, inputs.residual, inputs.shortcut, inputs.gate, inputs.stretch)):
        return False
    is_plain = x.dtype == np.float32 and spec.dtype is not None and spec.activation in (None, "relu")
    is_large = x.size >= _FEWEST_CENTERED if spec.center else len(x) >= _FEWEST_ROWS
    return is_plain and is_large and _NARROWEST <= x.shape[1] <= _WIDEST


def _reciprocal_root(value: Array) -> Array:
    """1 / √value, and NaN where it overflowed. Each step has one reader, since XLA stops merging at a second.

    Infinity gives 0, which the subtraction and the root turn into NaN. No other result is moved by it.
    """
    return jnp.square(jnp.sqrt(lax.rsqrt(value) - 1e-37))


def forward(spec: Spec, inputs: Inputs) -> Outputs:
    """The pivot is the row's largest value. With a pass of its own for the variance, any member will do."""
    assert inputs.epsilon is not None
    deviation, pivot, remainder = inputs.x, None, None
    if spec.center:
        pivot = deviation.max(1, keepdims=True)
        deviation -= pivot
        remainder = deviation.mean(1, keepdims=True)
        deviation -= remainder
    squares, width = jnp.square(deviation).sum(1, keepdims=True), deviation.shape[1]
    # XLA merges at most 100 operations. With the division by the width moved into γ, three layers fit.
    gain = width**0.5 * (1 if inputs.scale is None else inputs.scale)
    y = affine(deviation * _reciprocal_root(squares + width * inputs.epsilon), gain, inputs.bias)
    if spec.activation == "relu":
        y = jnp.maximum(y, 0)  # The shared formula has a select.
    return Outputs(y.astype(spec.dtype), None, Statistics(pivot, remainder, squares / width))
