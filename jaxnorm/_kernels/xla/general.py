"""The passes over any axes. Each reads its large operands twice: once for its sums, and once for its result."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes, is_static, others, size_of
from jaxnorm._arrays.dtypes import widen
from jaxnorm._math import norm
from jaxnorm._math.norm import Measure, SetSums
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Spec, Statistics
from jaxnorm._math.pivot import pivot_of
from jaxnorm._math.statistics import around, counted, square
from jaxnorm._math.sums import Summer, inside, masks_whole_sets, means, sum_each

_FEWEST_SHARED = 8  # Sums by channel are worth storing if each stands for this many elements.
_LONGEST_COLUMN = 1 << 15  # A longer column may round too much when it is summed at once.
_BLOCK = 1024


class Strategy(NamedTuple):
    """How one platform's compiler is best asked for sums."""

    measure: Measure
    by_channel: Summer  # sums the backward pass's terms, for further sums to read
    by_parameter: Summer  # sums the terms of ∂ℓ/∂γ and ∂ℓ/∂β, in the pass that writes ∂ℓ/∂x
    partitioned: bool  # whether the compiler will split x over devices
    recomputes: bool = True  # whether each pass computes x̂ anew, where the compiler would rather store it


def in_two_steps(terms: Sequence[Array], axes: Axes) -> list[Array]:
    """Sums of very long columns go through partial sums, so that they are accurate in whatever order a device adds."""
    shape = terms[0].shape
    rows = tuple(i for i in axes if i < max(others(len(shape), axes), default=-1))
    adjacent = bool(rows) and rows == tuple(range(rows[0], rows[-1] + 1))
    if not (adjacent and is_static(shape, tuple(range(len(shape)))) and size_of(shape, rows) > _LONGEST_COLUMN):
        return sum_each(terms, axes)
    before, after, size = shape[: rows[0]], shape[rows[-1] + 1 :], size_of(shape, rows)
    blocks, padding = -(-size // _BLOCK), [(0, 0)] * len(before) + [(0, -size % _BLOCK)] + [(0, 0)] * len(after)

    def partial_sums(term: Array) -> Array:
        padded = jnp.pad(term.reshape(*before, size, *after), padding)
        sums = lax.optimization_barrier(padded.reshape(*before, blocks, _BLOCK, *after).sum(len(before) + 1))
        return sums.reshape(*before, blocks, *[1] * (len(rows) - 1), *after)

    return sum_each(list(map(partial_sums, terms)), axes)


def centred_on(x: Array, pivot: Array | None) -> Array:
    return widen(x) if pivot is None else widen(x) - pivot


def moment_terms(deviation: Array, center: bool, mask: Array | None) -> list[Array]:
    """What the statistics are means of. Each term is masked apart, or XLA would store the masked deviation."""
    return [inside(term, mask) for term in ([deviation] if center else []) + [square(deviation)]]


def conclude(pivot: Array | None, moments: list[Array], x: Array, axes: Axes, mask: Array | None) -> Statistics:
    """The statistics, from the means of `moment_terms`. Those of an empty set are 0."""
    found = Statistics(None, None, *moments) if pivot is None else around(pivot, *moments)
    if mask is None:
        return found
    found = counted(found, x, axes, mask)
    assert found.count is not None
    has_members = found.count > 0
    return jax.tree.map(lambda field: inside(field, has_members), found)


def measure(
    x: Array, axes: Axes, mask: Array | None, center: bool, *, summer: Summer | None = None, partitioned: bool
) -> Statistics:
    summer = summer or (sum_each if partitioned else in_two_steps)  # Blocks of rows would cut across shards.
    pivot = pivot_of(x, axes, mask, may_slice=not partitioned) if center else None
    members = None if masks_whole_sets(mask, axes) else mask  # Then it is enough to clear the empty sets afterwards.
    moments = means(moment_terms(centred_on(x, pivot), center, members), axes, members, summer)
    return conclude(pivot, moments, x, axes, mask)


def forward(spec: Spec, inputs: Inputs, strategy: Strategy) -> Outputs:
    return norm.forward(spec, inputs, strategy.measure)


def unshared(operands: BackwardInputs) -> BackwardInputs:
    """The same operands, from which XLA will compute x̂ anew. It would otherwise store it for another pass, in float32.

    Only small arrays pass through the barrier, so what computes x and dy can still be fused into each pass.
    """
    saved, statistics = operands.saved, operands.saved.statistics
    if statistics.mean is None:
        scale, var = lax.optimization_barrier((saved.scale, statistics.var))
        statistics = statistics._replace(var=var)
    else:
        scale, mean = lax.optimization_barrier((saved.scale, statistics.mean))
        statistics = statistics._replace(mean=mean)
    return operands._replace(saved=saved._replace(scale=scale, statistics=statistics))


def parameter_gradients(spec: Spec, operands: BackwardInputs, summer: Summer) -> InputGradients:
    """∂ℓ/∂γ and ∂ℓ/∂β, straight from the elements."""
    scale, bias = operands.saved.scale, operands.saved.bias
    element = norm.element_of(spec, operands.saved)
    dz = element.dz(widen(operands.dy))

    def summed(terms: list[Array], like: Array) -> list[Array]:
        return summer(terms, tuple(i for i, size in enumerate(like.shape) if size == 1))

    if scale is not None and bias is not None and scale.shape == bias.shape and spec.activation:
        return InputGradients(None, *summed([dz * element.x_hat, dz], scale))
    d_scale = None if scale is None else summed([dz * element.x_hat], scale)[0]
    return InputGradients(None, d_scale, None if bias is None else summed([dz], bias)[0])


def backward(spec: Spec, operands: BackwardInputs, strategy: Strategy) -> InputGradients:
    def for_next_pass(operands: BackwardInputs) -> BackwardInputs:
        return unshared(operands) if strategy.recomputes else operands

    operands = for_next_pass(operands)
    saved, shared = operands.saved, norm.shared_axes(spec, operands.saved)
    if spec.given:
        return norm.backward(spec, operands, strategy.by_channel)
    if not is_static(saved.x.shape, shared) or size_of(saved.x.shape, shared) >= _FEWEST_SHARED:
        sums, parameters = norm.gradient_sums(spec, operands, strategy.by_channel)
        operands = for_next_pass(operands)
        if saved.mask is not None:  # ∂ℓ/∂β is then a third sum, which costs less in the second pass.
            parameters = parameters._replace(bias=parameter_gradients(spec, operands, strategy.by_parameter).bias)
    else:
        element = norm.element_of(spec, saved)
        g = element.dx_hat(element.dz(widen(operands.dy)))
        if spec.center:
            sums = SetSums(*strategy.by_channel([g, g * element.x_hat], spec.axes))
        else:
            sums = SetSums(None, *strategy.by_channel([g * element.x_hat], spec.axes))
        operands = for_next_pass(operands)
        parameters = parameter_gradients(spec, operands, strategy.by_parameter)
    return norm.finish_backward(spec, operands, sums, parameters)
