"""Passes over sets that are larger than one call sees, because they span devices or several channels' sets."""

from collections.abc import Callable, Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.dtypes import narrow, widen
from jaxnorm._arrays.sharding import mesh_axes, vary_like
from jaxnorm._math import norm as formulas
from jaxnorm._math.collectives import Devices
from jaxnorm._math.elementwise import deviation_of
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Spec, Statistics
from jaxnorm._math.statistics import counted, square
from jaxnorm._math.sums import inside, members, sum_each
from jaxnorm._primitives.operation import type_of

Forward = Callable[[Spec, Inputs], Outputs]
Backward = Callable[[Spec, BackwardInputs], InputGradients]


class Span(Protocol):
    """How far a set reaches beyond what one call sees. `Devices` is one."""

    def merge(self, own: Statistics) -> Statistics: ...
    def sum(self, own: Array) -> Array: ...


def _change_of_sum(span: Span, own: Array, zeros: Array) -> Array:
    """`zeros`, with the derivative of `span.sum(own)`. The sum itself, and so its collective, is never computed.

    `zeros` must vary over the same mapped axes as that sum, since `vmap` gives a value and its change one type.
    """

    @jax.custom_jvp
    def attach(own: Array, zeros: Array) -> Array:
        return zeros

    attach.defjvp(lambda primals, changes: (attach(*primals), vary_like(span.sum(changes[0]), primals[1])))
    return attach(own, zeros)


def _moving_with(
    x: Array, spec: Spec, inputs: Inputs, fixed: Statistics, span: Span
) -> tuple[Statistics, Array, Array]:
    """The `fixed` statistics with their derivatives. Then, for the second pass, the mean's change and the `stretch`.

    They are differentiated through the mean and the variance of x̂, which are 0 and 1 at any scale of x.
    Both share one collective, which only a derivative runs.
    """
    assert fixed.count is not None
    spread = fixed.var + (0 if inputs.epsilon is None else lax.stop_gradient(inputs.epsilon))
    unit = jnp.sqrt(jnp.where(spread > 0, spread, 1))
    x_hat = inside(deviation_of(x, fixed.mean, fixed.remainder), inputs.mask) / unit
    own = jnp.stack(sum_each([x_hat, square(x_hat).astype(x_hat.dtype)], spec.axes))
    zeros = jnp.stack([unit < 0] * 2).astype(own.dtype)
    shift, growth = _change_of_sum(span, own, zeros) / jnp.maximum(fixed.count, 1)[None]
    growth = (growth - square(shift) if spec.center else growth).real
    mean = None if fixed.mean is None else fixed.mean + shift * unit
    # These two are cast as one array, so that their gradients share one collective.
    shift, stretch = vary_like(jnp.stack([shift, 1 + growth]), x)
    moving = fixed._replace(mean=mean, var=fixed.var + growth * unit * unit)
    return moving, shift * unit, stretch.real


def in_two_passes(forward: Forward, spec: Spec, inputs: Inputs, span: Span) -> Outputs:
    """Take the statistics of the part of each set that is here, merge them with the rest, and apply them."""
    summed = None if inputs.residual is None else formulas.add(inputs.x, inputs.residual)
    # The two passes' gradients are added before they are rounded.
    x = widen(formulas.source_of(spec, inputs.x if summed is None else summed, inputs.gate))
    inputs = inputs._replace(gate=None) if spec.gate_first else inputs
    spec = spec._replace(adds_residual=False, gate_first=False)
    own = forward(spec._replace(dtype=None, activation=None), Inputs(lax.stop_gradient(x), mask=inputs.mask)).statistics
    assert own is not None
    fixed = span.merge(counted(own, x, spec.axes, None))
    statistics, shift, stretch = _moving_with(x, spec, inputs, fixed, span)
    if spec.dtype is None:
        return Outputs(None, summed, statistics)
    given = fixed if fixed.mean is None else fixed._replace(mean=fixed.mean + shift)
    y = forward(spec._replace(given=True), inputs._replace(x=x, residual=None, statistics=given, stretch=stretch)).y
    return Outputs(y, summed, statistics)


def forward_on_shard(forward: Forward, spec: Spec, whole: Inputs, inputs: Inputs) -> Outputs:
    """`whole` holds the types of the whole arrays, and `inputs` one device's shards."""
    split = mesh_axes(type_of(whole.x), spec.axes)
    if spec.given or not split:
        return forward(spec, inputs)
    outputs = in_two_passes(forward, spec, inputs, Devices(split))
    assert outputs.statistics is not None
    return outputs._replace(statistics=outputs.statistics._replace(count=None)) if inputs.mask is None else outputs


def backward_on_shard(
    backward: Backward, spec: Spec, whole: BackwardInputs, operands: BackwardInputs
) -> InputGradients:
    """`whole` holds the types of the whole arrays, and `operands` one device's shards."""
    x, statistics = whole.saved.x, whole.saved.statistics

    def shared_by(operand: Array) -> tuple[Hashable, ...]:
        """The mesh axes over which an operand is replicated, although x is split."""
        return mesh_axes(type_of(x), tuple(i for i, size in enumerate(operand.shape) if size == 1))

    def over_devices(own: InputGradients) -> InputGradients:
        owners = InputGradients(x, whole.saved.scale, whole.saved.bias, statistics.mean, statistics.var, statistics.var)
        owners = owners._replace(shortcut=whole.saved.shortcut, gate=whole.saved.gate)
        pairs = zip(own, owners, strict=True)
        return InputGradients(*(None if a is None or b is None else lax.psum(a, shared_by(b)) for a, b in pairs))

    if spec.given or not shared_by(statistics.var):
        return over_devices(backward(spec, operands))
    # With the statistics held fixed, each device has its share of their gradients, which lead back to x once summed.
    saved = operands.saved._replace(x=widen(operands.saved.x), stretch=jnp.ones_like(operands.saved.statistics.var))
    found = over_devices(backward(spec._replace(given=True, adds_residual=False), BackwardInputs(saved, operands.dy)))
    count = members(x, spec.axes, None) if saved.statistics.count is None else saved.statistics.count
    assert found.x is not None and found.stretch is not None
    element = formulas.element_of(spec, saved)
    through = (2 * found.stretch * element.x_hat) * element.rstd + (0 if found.mean is None else found.mean)
    rest = formulas.back_to_input(spec, saved, inside(through / jnp.maximum(count, 1), saved.mask), operands.d_summed)
    found = formulas.plus(found._replace(mean=None, var=None, stretch=None), rest)
    assert found.x is not None
    return found._replace(x=narrow(found.x, x.dtype))
