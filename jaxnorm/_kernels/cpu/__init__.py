"""The CPU back end: Numba kernels behind XLA's foreign function interface."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxnorm._arrays.axes import collapsed
from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._kernels.backend import Site, Traced, Unsupported
from jaxnorm._kernels.cpu import build, local_response, scratch
from jaxnorm._kernels.cpu.plan import Plan, plan
from jaxnorm._kernels.cpu.variant import Buffers, Variant, no_buffers
from jaxnorm._kernels.layout import Layout
from jaxnorm._math import norm
from jaxnorm._math.local_response import Linearized, Window
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec, Statistics

Arrays = Buffers[Array | None]
Shapes = Buffers[ShapeDtypeStruct | None]
_NO_ARRAYS: Arrays = no_buffers()
_NO_SHAPES: Shapes = no_buffers()


def _call(variant: Variant, cuts: Plan, operands: Arrays, results: Shapes) -> Arrays:
    operand_dtypes, result_dtypes = jax.tree.map(lambda a: a.dtype.name, (operands, results))
    kernel = build.load(variant._replace(operands=operand_dtypes, results=result_dtypes))
    has_large_result = results.y is not None or results.dx is not None
    cuts = cuts._replace(kernel=kernel, huge_bytes=cuts.huge_bytes if has_large_result else 0)
    shapes, tree = jax.tree.flatten(results)
    return jax.tree.unflatten(
        tree, jax.ffi.ffi_call(build.TARGET, shapes)(*jax.tree.leaves(operands), plan=np.array(cuts, np.int64))
    )


def _like(array: Array | None, dtype: np.dtype | None = None) -> ShapeDtypeStruct | None:
    return None if array is None else ShapeDtypeStruct(array.shape, dtype or array.dtype)


def _joining_dtypes(operands: Inputs | Saved) -> list[np.dtype]:
    return [a.dtype for a in (operands.shortcut, operands.gate) if a is not None]


def _operands(layout: Layout, inputs: Inputs | Saved) -> Arrays:
    """The buffers that both passes read."""
    scale, bias, mask = layout.table(inputs.scale), layout.table(inputs.bias), layout.mask(inputs.mask)
    operands = _NO_ARRAYS._replace(x=inputs.x, epsilon=inputs.epsilon, scale=scale, bias=bias, mask=mask)
    operands = operands._replace(shortcut=inputs.shortcut, gate=inputs.gate)
    if inputs.statistics is None:
        return operands
    mean, remainder, var, count = inputs.statistics
    return operands._replace(mean=mean, remainder=remainder, var=var, members=count)


def _prepare(
    kernel: Literal["forward", "backward"], spec: Spec, layout: Layout, mask: Array | None, dtype: np.dtype
) -> tuple[Variant, Plan]:
    """`dtype` is that of the large result."""
    variant = Variant(kernel, layout.family, spec.center, spec.given, spec.activation, spec.gate_first)
    if mask is not None:
        _, _, channels, run = mask.shape
        variant = variant._replace(mask_by_lane=(channels if variant.across else run) > 1)
    cuts = plan(layout, kernel == "backward", dtype.itemsize, None if mask is None else mask.shape)
    return variant, cuts._replace(scratch_bytes=scratch.scratch_bytes(variant, cuts))


def forward(spec: Spec, inputs: Inputs, site: Site) -> Traced[Outputs]:
    x = inputs.x
    build.check_support(x.dtype, spec.dtype or x.dtype, *_joining_dtypes(inputs))
    if spec.given and spec.implementation == "auto":
        raise Unsupported("with known statistics, XLA fuses the pass into its neighbours")
    layout = Layout.of(spec, inputs)
    operands = _operands(layout, inputs)._replace(residual=inputs.residual)
    results = _NO_SHAPES._replace(y=None if spec.dtype is None else _like(x, spec.dtype), summed=_like(inputs.residual))
    if not spec.given:
        by_set = ShapeDtypeStruct(collapsed(x.shape, spec.axes), wide_dtype(x.dtype))
        mean, members = by_set if spec.center else None, None if inputs.mask is None else by_set
        results = results._replace(mean=mean, remainder=mean, var=by_set, members=members)
    out = _call(*_prepare("forward", spec, layout, operands.mask, spec.dtype or x.dtype), operands, results)
    statistics = None if out.var is None else Statistics(out.mean, out.remainder, out.var, out.members)
    return Traced(Outputs(out.y, out.summed, statistics), f"the {layout.family} kernel")


def backward(spec: Spec, operands: BackwardInputs, site: Site) -> Traced[InputGradients]:
    saved, x = operands.saved, operands.saved.x
    build.check_support(x.dtype, operands.dy.dtype, *_joining_dtypes(saved))
    layout = Layout.of(spec, saved)
    buffers = _operands(layout, saved)._replace(dy=operands.dy, d_summed=operands.d_summed)
    variant, cuts = _prepare("backward", spec, layout, buffers.mask, x.dtype)

    # Partial sums of ∂ℓ/∂γ are left by each sample where a channel has one γ, and else by each unit.
    count, length = (1, cuts.features) if variant.by_channel else (cuts.units_per_sample, cuts.padded_features)
    partial = ShapeDtypeStruct((layout.table_count, cuts.samples_per_table * count, length), wide_dtype(x.dtype))
    by_set = _like(saved.statistics.var) if spec.given else None
    results = _NO_SHAPES._replace(
        sum_g=by_set,
        sum_g_x_hat=by_set,
        d_scale=_like(buffers.scale),
        d_bias=_like(buffers.bias),
        scale_sums=None if saved.scale is None else partial,
        bias_sums=None if saved.bias is None else partial,
    )
    # With nothing between the shortcut and y, the shortcut's gradient is dy.
    passes_through = spec.activation is None and (saved.gate is None or spec.gate_first)
    if passes_through:
        buffers = buffers._replace(shortcut=None)
    if not spec.given:
        results = results._replace(dx=_like(x), d_shortcut=_like(buffers.shortcut), d_gate=_like(saved.gate))
    out = _call(variant, cuts, buffers, results)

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
    return Traced(gradients, f"the {layout.family} kernel")


def _local_response(window: Window, x: Array, dy: Array | None) -> Traced[Array]:
    """The forward pass, or with `dy` the backward pass. A row is all of one sample from the channel axis on."""
    build.check_support(x.dtype)
    (axis,) = window.axes
    row, real = math.prod(x.shape[axis:]), wide_dtype(x.dtype)
    if not x.size or row >= 2**24 or window.below + window.above >= 32:
        raise Unsupported("the kernel takes samples of 1 to 2²⁴ elements, and windows of up to 32")
    if not (window.k >= 1e-12 and window.beta <= 2):
        raise Unsupported("the kernel takes k ≥ 1e-12 and beta ≤ 2")
    cuts = plan(Layout.of_rows(x.size // row, row), backward=False, itemsize=x.dtype.itemsize)
    cuts = cuts._replace(
        scratch_bytes=local_response.scratch_bytes(cuts, real.itemsize), neighbour_stride=row // x.shape[axis]
    )
    alpha, beta, k = (jnp.array([value], real) for value in (window.alpha, window.beta, window.k))
    operands = _NO_ARRAYS._replace(x=x, dy=dy, alpha=alpha, beta=beta, k=k)
    results = _NO_SHAPES._replace(y=_like(x)) if dy is None else _NO_SHAPES._replace(dx=_like(x))
    (result,) = jax.tree.leaves(
        _call(Variant("local_response", "rows", window=(window.below, window.above)), cuts, operands, results)
    )
    return Traced(result, "the local kernel")


def local_response_forward(window: Window, x: Array, site: Site) -> Traced[Array]:
    return _local_response(window, x, None)


def local_response_backward(window: Window, at: Linearized, site: Site) -> Traced[Array]:
    return _local_response(window, at.x, at.change)
