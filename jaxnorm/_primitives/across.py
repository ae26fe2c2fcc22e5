"""Passes over sets that are larger than one call sees, because they span devices or several channels' sets."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.sharding import mesh_axes, vary_like
from jaxnorm._math import norm as formulas
from jaxnorm._math.collectives import Devices
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Spec, Statistics
from jaxnorm._math.statistics import counted
from jaxnorm._math.sums import members
from jaxnorm._primitives.operation import type_of

Forward = Callable[[Spec, Inputs], Outputs]
Backward = Callable[[Spec, BackwardInputs], InputGradients]


def in_two_passes(forward: Forward, spec: Spec, inputs: Inputs, merge: Callable[[Statistics], Statistics]) -> Outputs:
    """Take the statistics of the part of each set that is here, `merge` them with the rest, and apply them."""
    summed = None if inputs.residual is None else formulas.add(inputs.x, inputs.residual)
    x = widen(inputs.x if summed is None else summed)  # The two passes' gradients are added before they are rounded.
    spec = spec._replace(adds_residual=False)
    own = forward(spec._replace(dtype=None, activation=None), Inputs(x, mask=inputs.mask)).statistics
    assert own is not None
    merged = merge(counted(own, x, spec.axes, None))
    if spec.dtype is None:
        return Outputs(None, summed, merged)
    # The statistics are cast as one array, so that their gradients share one collective.
    fields, tree = jax.tree.flatten(merged)
    given = jax.tree.unflatten(tree, list(vary_like(jnp.stack(fields), x)))
    y = forward(spec._replace(given=True), inputs._replace(x=x, residual=None, statistics=given)).y
    return Outputs(y, summed, merged)


def forward_on_shard(forward: Forward, spec: Spec, whole: Inputs, inputs: Inputs) -> Outputs:
    """`whole` holds the types of the whole arrays, and `inputs` one device's shards."""
    split = mesh_axes(type_of(whole.x), spec.axes)
    if spec.given or not split:
        return forward(spec, inputs)
    outputs = in_two_passes(forward, spec, inputs, Devices(split).merge)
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
        owners = InputGradients(x, whole.saved.scale, whole.saved.bias, statistics.mean, statistics.var)
        pairs = zip(own, owners, strict=True)
        return InputGradients(*(None if a is None or b is None else lax.psum(a, shared_by(b)) for a, b in pairs))

    if spec.given or not shared_by(statistics.var):
        return over_devices(backward(spec, operands))
    # With the statistics held fixed, each device has its share of their gradients, which lead back to x once summed.
    saved = operands.saved._replace(x=widen(operands.saved.x))
    found = over_devices(backward(spec._replace(given=True, adds_residual=False), BackwardInputs(saved, operands.dy)))
    if statistics.count is None:
        saved = saved._replace(statistics=saved.statistics._replace(count=members(x, spec.axes, None)))
    assert found.x is not None
    dx = formulas.through_statistics(spec, saved, found.mean, found.var) + found.x
    if operands.d_summed is not None:
        dx += widen(operands.d_summed)
    return InputGradients(dx.astype(x.dtype), found.scale, found.bias)
