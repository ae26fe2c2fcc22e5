"""Sets that are rows, on a GPU: layer and RMS norm with channels last.

XLA keeps a row in registers, and makes one kernel of any number of passes over it, on three conditions.
The kernel has a single result. No barrier stands in it. And it holds a "diamond", from which the compiler
starts: a value is summed along the last axis, passes only through operations with constants, and meets
that value again, as in `x - mean(x)`.

So y comes from a computation of its own, which gives no statistics. Those are computed apart, and XLA drops
them unless something reads them. The backward pass does not: it finds them again in a pass that it needs anyway.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import is_static, size_of
from jaxnorm._arrays.dtypes import narrow, wide_dtype, widen
from jaxnorm._kernels.xla import general
from jaxnorm._kernels.xla.general import Strategy
from jaxnorm._kernels.xla.gpu import rows_in_a_block
from jaxnorm._math import norm
from jaxnorm._math.elementwise import Element, gated, is_live, standardize
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec
from jaxnorm._math.pivot import pivot_of
from jaxnorm._math.statistics import reciprocal_std
from jaxnorm._math.sums import inside, masks_whole_sets, means, sum_each

In = TypeVar("In")
Out = TypeVar("Out")

_WIDEST = 16384  # XLA gives up on a row that does not fit a block's registers.


def applies(spec: Spec, operands: Inputs | Saved, partitioned: bool) -> bool:
    """Whether the sets are rows, or several last axes that can be merged into rows."""
    x, count = operands.x, len(spec.axes)
    if spec.given or spec.dtype is None or wide_dtype(x.dtype) != jnp.float32 or not is_static(x.shape, spec.axes):
        return False
    if spec.axes != tuple(range(x.ndim - count, x.ndim)) or not 1 < size_of(x.shape, spec.axes) <= _WIDEST:
        return False
    # Merging needs a barrier, which only layer norm can afford: the x of other norms is often fused into their passes.
    is_layer_norm = operands.scale is not None and operands.scale.shape[-count:] == x.shape[-count:]
    mergeable = all(a.shape[-count:] in (x.shape[-count:], (1,) * count) for a in jax.tree.leaves(operands))
    return count == 1 or (is_layer_norm and mergeable and not partitioned)


def _as_rows(run: Callable[[Spec, In], Out], spec: Spec, operands: In, x: Array) -> Out:
    """Call `run` with the set's axes merged. Without the barrier, XLA would undo the merging."""
    if len(spec.axes) == 1:
        return run(spec, operands)
    first, *_ = spec.axes
    merged = jax.tree.map(lambda a: a.reshape(*a.shape[:first], size_of(a.shape, spec.axes)), operands)
    merged = jax.tree.map(lambda a: lax.optimization_barrier(a) if a.size == x.size else a, merged)
    results = run(spec._replace(axes=(first,)), merged)
    ones = (1,) * len(spec.axes)
    return jax.tree.map(lambda a: a.reshape(a.shape[:-1] + (ones if a.shape[-1] == 1 else x.shape[first:])), results)


def forward(spec: Spec, inputs: Inputs, strategy: Strategy) -> Outputs:
    return _as_rows(functools.partial(_forward, strategy=strategy), spec, inputs, inputs.x)


def backward(spec: Spec, operands: BackwardInputs, strategy: Strategy) -> InputGradients:
    return _as_rows(functools.partial(_backward, strategy=strategy), spec, operands, operands.saved.x)


def _row_mean(x: Array, mask: Array | None) -> tuple[Callable[[Array], Array], Array | None]:
    """The mean over a row's members, and something that is 0 for a row with none."""
    if mask is None or masks_whole_sets(mask, (x.ndim - 1,)):
        return lambda term: term.sum(-1, keepdims=True) * (1 / x.shape[-1]), mask
    members = jnp.broadcast_to(mask, x.shape).astype(jnp.float32)
    weights = members / jnp.maximum(members.sum(-1, keepdims=True), 1)  # Under a mask, this is the diamond.
    return lambda term: inside(term * weights, mask).sum(-1, keepdims=True), weights.max(-1, keepdims=True)


def _coarse(mean: Array) -> Array:
    """Dropping three bits stops a fused multiply-add, and makes the mean of a constant deviation exact."""
    return lax.reduce_precision(mean, exponent_bits=8, mantissa_bits=20)


def _element(spec: Spec, operands: Inputs | Saved, x: Array) -> Element[Array]:
    return norm.joined(_standardized(spec, operands, norm.source_of(spec, x, operands.gate)), spec, operands)


def _standardized(spec: Spec, operands: Inputs | Saved, x: Array) -> Element[Array]:
    """x̂ from x alone. The second mean takes out what rounding left of the first."""
    mask, epsilon, deviation = operands.mask, operands.epsilon, widen(x)
    assert epsilon is not None
    mean, filled = _row_mean(x, mask)
    if spec.center:
        deviation -= _coarse(mean(deviation))
        deviation -= _coarse(mean(deviation))
        rstd = reciprocal_std(mean(deviation * deviation), epsilon, filled)
        return standardize(deviation, rstd, operands.scale, operands.bias, mask, spec.activation)
    # Without a mean, the root has to be the diamond, so `reciprocal_std` cannot serve. The remainder
    # of a division by infinity is NaN for a mean square that overflowed, and changes no other.
    rstd = lax.rsqrt(lax.rem(mean(deviation * deviation), jnp.float32(jnp.inf)) + epsilon)
    if mask is None or filled is None:
        return Element(deviation * rstd, rstd, operands.scale, operands.bias, None, None, spec.activation)
    live = is_live(deviation, mask) & (filled > 0)
    x_hat, rstd = inside(deviation * rstd, live), inside(rstd, filled > 0)
    return Element(x_hat, rstd, operands.scale, operands.bias, mask, live, spec.activation)


def _forward(spec: Spec, inputs: Inputs, strategy: Strategy) -> Outputs:
    outputs = general.forward(spec._replace(dtype=None), inputs, strategy)
    x = inputs.x if outputs.summed is None else outputs.summed
    assert spec.dtype is not None
    return outputs._replace(y=narrow(_element(spec, inputs, x).output(), spec.dtype))


def _read_again(operands: BackwardInputs, sums: Out) -> tuple[BackwardInputs, Out]:
    """x and dy as new values to XLA, once `sums` are known. It would otherwise store what two passes have in common."""
    x, gate, dy, sums = lax.optimization_barrier((operands.saved.x, operands.saved.gate, operands.dy, sums))
    return operands._replace(saved=operands.saved._replace(x=x, gate=gate), dy=dy), sums


def _backward_from_sums(spec: Spec, operands: BackwardInputs, strategy: Strategy) -> InputGradients:
    """One kernel takes the sums for the statistics and for the gradient. A second writes all three gradients.

    With d = x − pivot, Σ g · x̂ is (Σ g · d − mean(d) · Σ g) / σ, so it need not wait for the statistics.
    """
    epsilon, scale, mask, gate = operands.saved.epsilon, operands.saved.scale, operands.saved.mask, operands.saved.gate
    x, dz = norm.source_of(spec, operands.saved.x, gate), widen(operands.dy)
    if gate is not None and not spec.gate_first:
        dz = gated(dz, gate.astype(dz.dtype))
    assert epsilon is not None
    pivot = pivot_of(x, spec.axes, mask, may_slice=not strategy.partitioned) if spec.center else None
    deviation, g = general.centred_on(x, pivot), dz * (1 if scale is None else scale)
    live = None if mask is None else is_live(deviation, mask)
    moments = means(general.moment_terms(deviation, spec.center, mask), spec.axes, mask)
    gradients = sum_each([inside(term, live) for term in [g * deviation] + ([g] if spec.center else [])], spec.axes)
    operands, (moments, gradients) = _read_again(operands, (moments, gradients))

    statistics = general.conclude(pivot, moments, x, spec.axes, mask)
    sum_g = gradients[1] if spec.center else None
    sum_g_deviation = gradients[0] if sum_g is None else gradients[0] - moments[0] * sum_g
    sums = norm.SetSums(sum_g, sum_g_deviation * reciprocal_std(statistics.var, epsilon, statistics.count))
    operands = operands._replace(saved=operands.saved._replace(statistics=statistics))
    return norm.finish_backward(
        spec, operands, sums, general.parameter_gradients(spec, operands, strategy.by_parameter)
    )


def _backward_in_registers(spec: Spec, operands: BackwardInputs, strategy: Strategy) -> InputGradients:
    """One kernel goes from x and dy to ∂ℓ/∂x. The gradients of γ and β then need passes of their own."""
    saved = operands.saved
    element = _element(spec, saved, saved.x)
    g = element.dx_hat(element.dz(widen(operands.dy)))
    sum_g, sum_g_x_hat = sum_each([g, g * element.x_hat], spec.axes)
    uncounted = operands._replace(saved=saved._replace(statistics=saved.statistics._replace(count=None)))
    found = norm.input_gradients(spec, uncounted, element, norm.SetSums(sum_g if spec.center else None, sum_g_x_hat))

    operands, _ = _read_again(operands, None)
    statistics = strategy.measure(
        norm.source_of(spec, operands.saved.x, operands.saved.gate), spec.axes, saved.mask, spec.center
    )
    operands = operands._replace(saved=operands.saved._replace(statistics=statistics))
    return norm.plus(found, general.parameter_gradients(spec, operands, strategy.by_parameter))


def _backward(spec: Spec, operands: BackwardInputs, strategy: Strategy) -> InputGradients:
    """From sums it moves 5 times x. In registers it moves 6 times x, or 3 times without γ and β."""
    # The barrier keeps XLA from reusing the forward pass's sums, which would then be further results of its kernel.
    x, mask, gate = lax.optimization_barrier((operands.saved.x, operands.saved.mask, operands.saved.gate))
    saved, rows = operands.saved._replace(x=x, mask=mask, gate=gate), x.size // x.shape[-1]
    operands = operands._replace(saved=saved)
    has_parameters = saved.scale is not None or saved.bias is not None
    in_blocks = not isinstance(rows, int) or rows_in_a_block(rows) is not None
    long = x.shape[-1] * x.dtype.itemsize >= 64  # Four sums for each shorter row would be as large as x.
    # An activation's slope needs the statistics first.
    if has_parameters and in_blocks and long and spec.activation is None:
        return _backward_from_sums(spec, operands, strategy)
    return _backward_in_registers(spec, operands, strategy)
