"""The forward pass over a table of many rows, arranged so that XLA's CPU compiler can merge it with its neighbours.

From 4,096 rows on, XLA can hand a whole MLP to one library call, which works in tiles and stores no layer's
output. Anything that the library does not know breaks that up, such as a kernel, a select or a slice. Each output
is then stored, and from 32 MB on the page faults for that can cost more than the rest of the model.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.axes import is_static
from jaxnorm._math.elementwise import affine
from jaxnorm._math.operands import Inputs, Outputs, Spec, Statistics

_FEWEST_ROWS = 4096
# Layer norm takes one sum more than Flax's here, which pays only once two outputs make 32 MB. RMS norm takes none.
_FEWEST_CENTERED = 1 << 22
_NARROWEST, _WIDEST = 32, 512  # Outside these widths, a kernel gains more than the stores cost.


def applies(spec: Spec, inputs: Inputs) -> bool:
    x = inputs.x
    if x.ndim != 2 or spec.axes != (1,) or not is_static(x.shape, (0, 1)) or spec.for_backward or spec.given:
        return False
    extras = spec.activation, inputs.mask, inputs.residual, inputs.shortcut, inputs.gate, inputs.stretch
    is_plain = x.dtype == np.float32 and spec.dtype is not None and all(extra is None for extra in extras)
    is_large = x.size >= _FEWEST_CENTERED if spec.center else len(x) >= _FEWEST_ROWS
    return is_plain and is_large and _NARROWEST <= x.shape[1] <= _WIDEST


def _reciprocal_std(var: Array, epsilon: Array) -> Array:
    """As `statistics.reciprocal_std`, but each value has one reader, since XLA stops merging at a second.

    An overflowed σ² gives 0, which the subtraction and the root turn into NaN. No other value is moved by it.
    """
    return jnp.square(jnp.sqrt(lax.rsqrt(var + epsilon) - 1e-37))


def forward(spec: Spec, inputs: Inputs) -> Outputs:
    """The pivot is the row's largest value. With a pass of its own for the variance, any member will do."""
    assert inputs.epsilon is not None
    deviation, pivot, remainder = inputs.x, None, None
    if spec.center:
        pivot = deviation.max(1, keepdims=True)
        deviation -= pivot
        remainder = deviation.mean(1, keepdims=True)
        deviation -= remainder
    var = jnp.square(deviation).mean(1, keepdims=True)
    y = affine(deviation * _reciprocal_std(var, inputs.epsilon), inputs.scale, inputs.bias)
    return Outputs(y.astype(spec.dtype), None, Statistics(pivot, remainder, var))
