"""Emit the call of a kernel. The passes differ in their buffers, and share the rest."""

from typing import Literal

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxnorm._arrays.axes import collapsed
from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._kernels.cpu import build, scratch
from jaxnorm._kernels.cpu.plan import ROWS_AHEAD, Plan, plan, plan_for_segments
from jaxnorm._kernels.cpu.variant import Buffers, Variant, no_buffers
from jaxnorm._kernels.layout import Layout
from jaxnorm._math import norm
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec, Statistics

Arrays = Buffers[Array | None]
Shapes = Buffers[ShapeDtypeStruct | None]
NO_ARRAYS: Arrays = no_buffers()
NO_SHAPES: Shapes = no_buffers()


def call(variant: Variant, cuts: Plan, operands: Arrays, results: Shapes) -> Arrays:
    operand_dtypes, result_dtypes = jax.tree.map(lambda a: a.dtype.name, (operands, results))
    kernel = build.load(variant._replace(operands=operand_dtypes, results=result_dtypes))
    has_large_result = results.y is not None or results.dx is not None
    cuts = cuts._replace(kernel=kernel, huge_bytes=cuts.huge_bytes if has_large_result else 0)
    shapes, tree = jax.tree.flatten(results)
    return jax.tree.unflatten(
        tree, jax.ffi.ffi_call(build.TARGET, shapes)(*jax.tree.leaves(operands), plan=np.array(cuts, np.int64))
    )


def like(array: Array | None, dtype: np.dtype | None = None) -> ShapeDtypeStruct | None:
    return None if array is None else ShapeDtypeStruct(array.shape, dtype or array.dtype)


def _operands(layout: Layout, inputs: Inputs | Saved, ordered: Arrays) -> Arrays:
    """The buffers that both passes read."""
    scale, bias, mask = layout.table(inputs.scale), layout.table(inputs.bias), layout.mask(inputs.mask)
    operands = ordered._replace(x=inputs.x, epsilon=inputs.epsilon, scale=scale, bias=bias, mask=mask)
    operands = operands._replace(shortcut=inputs.shortcut, gate=inputs.gate)
    if inputs.statistics is None:
        return operands
    mean, remainder, var, count = inputs.statistics
    return operands._replace(mean=mean, remainder=remainder, var=var, members=count)


def _prepare(
    kernel: Literal["forward", "backward"], spec: Spec, layout: Layout, operands: Arrays, dtype: np.dtype
) -> tuple[Variant, Plan]:
    """`dtype` is that of the large result."""
    variant, mask = (
        Variant(kernel, layout.family, spec.center, spec.given, spec.activation, spec.gate_first),
        operands.mask,
    )
    if mask is not None:
        _, _, channels, run = mask.shape
        variant = variant._replace(mask_by_lane=(channels if variant.across else run) > 1)
    cuts = plan(layout, kernel == "backward", dtype.itemsize, None if mask is None else mask.shape)
    if operands.starts is not None:
        cuts = plan_for_segments(layout, len(operands.starts) - 1, cuts)
    return variant, cuts._replace(scratch_bytes=scratch.scratch_bytes(variant, cuts))


def order_rows(ids: Array, segments: int) -> Arrays:
    """The buffers that make `forward` and `backward` work on segments. XLA shares them among equal calls."""
    whole = plan(Layout.of_columns(len(ids), 1), backward=False, itemsize=4)
    cuts = whole._replace(groups=segments, units=1, parts=1, threads=1)
    results = NO_SHAPES._replace(
        order=ShapeDtypeStruct((len(ids) + ROWS_AHEAD,), np.int32), starts=ShapeDtypeStruct((segments + 1,), np.int32)
    )
    return call(Variant("ordering", "columns"), cuts, NO_ARRAYS._replace(ids=ids), results)


def forward(spec: Spec, inputs: Inputs, layout: Layout, ordered: Arrays = NO_ARRAYS) -> Outputs:
    x, operands = inputs.x, _operands(layout, inputs, ordered)._replace(residual=inputs.residual)
    results = NO_SHAPES._replace(y=None if spec.dtype is None else like(x, spec.dtype), summed=like(inputs.residual))
    if not spec.given:
        sets = collapsed(x.shape, spec.axes) if ordered.starts is None else (len(ordered.starts) - 1, x.shape[1])
        by_set = ShapeDtypeStruct(sets, wide_dtype(x.dtype))
        mean, members = by_set if spec.center else None, None if inputs.mask is None else by_set
        results = results._replace(mean=mean, remainder=mean, var=by_set, members=members)
    out = call(*_prepare("forward", spec, layout, operands, spec.dtype or x.dtype), operands, results)
    statistics = None if out.var is None else Statistics(out.mean, out.remainder, out.var, out.members)
    return Outputs(out.y, out.summed, statistics)


def backward(spec: Spec, operands: BackwardInputs, layout: Layout, ordered: Arrays = NO_ARRAYS) -> InputGradients:
    saved, x = operands.saved, operands.saved.x
    buffers = _operands(layout, saved, ordered)._replace(dy=operands.dy, d_summed=operands.d_summed)
    variant, cuts = _prepare("backward", spec, layout, buffers, x.dtype)

    # Partial sums of ∂ℓ/∂γ are left by each sample where a channel has one γ, and else by each unit.
    count, length = (1, cuts.features) if variant.by_channel else (cuts.units_per_sample, cuts.padded_features)
    partial = ShapeDtypeStruct((layout.table_count, cuts.samples_per_table * count, length), wide_dtype(x.dtype))
    by_set = like(saved.statistics.var) if spec.given else None
    results = NO_SHAPES._replace(
        sum_g=by_set,
        sum_g_x_hat=by_set,
        d_scale=like(buffers.scale),
        d_bias=like(buffers.bias),
        scale_sums=None if saved.scale is None else partial,
        bias_sums=None if saved.bias is None else partial,
    )
    # With nothing between the shortcut and y, the shortcut's gradient is dy.
    passes_through = spec.activation is None and (saved.gate is None or spec.gate_first)
    if passes_through:
        buffers = buffers._replace(shortcut=None)
    if not spec.given:
        results = results._replace(dx=like(x), d_shortcut=like(buffers.shortcut), d_gate=like(saved.gate))
    out = call(variant, cuts, buffers, results)

    d_scale, d_bias = (
        layout.parameter_gradient(out.d_scale, saved.scale),
        layout.parameter_gradient(out.d_bias, saved.bias),
    )
    gradients = InputGradients(out.dx, d_scale, d_bias, shortcut=out.d_shortcut, gate=out.d_gate)
    if out.sum_g_x_hat is not None:  # With given statistics ∂ℓ/∂x is elementwise, so it is left to XLA to fuse.
        sums = norm.SetSums(out.sum_g if spec.center else None, out.sum_g_x_hat)
        gradients = norm.finish_backward(spec, operands, sums, gradients)
    elif passes_through and saved.shortcut is not None:
        gradients = gradients._replace(shortcut=operands.dy.astype(saved.shortcut.dtype))
    return gradients
