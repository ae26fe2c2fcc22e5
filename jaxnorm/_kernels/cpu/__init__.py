"""The CPU back end: Numba kernels behind XLA's foreign function interface."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._kernels.backend import Site, Traced, Unsupported
from jaxnorm._kernels.cpu import build, division, launch, local_response
from jaxnorm._kernels.cpu.launch import NO_ARRAYS, NO_SHAPES, Arrays, like
from jaxnorm._kernels.cpu.launch_short import ShortSets
from jaxnorm._kernels.cpu.plan import plan
from jaxnorm._kernels.cpu.variant import Variant
from jaxnorm._kernels.layout import Layout
from jaxnorm._math import norm
from jaxnorm._math.local_response import Linearized, Window
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec
from jaxnorm._math.segments import SegmentInputs, Segments, SegmentsLinearized


def _check_dtypes(spec: Spec, operands: Inputs | Saved) -> None:
    large = (a.dtype for a in (operands.x, operands.shortcut, operands.gate) if a is not None)
    build.check_support(spec.dtype or operands.x.dtype, *large)


def forward(spec: Spec, inputs: Inputs, site: Site) -> Traced[Outputs]:
    _check_dtypes(spec, inputs)
    layout = Layout.of(spec, inputs)
    division.check_not_tiny(spec, inputs.x)
    if short := ShortSets.of(spec, inputs, layout):
        return Traced(short.forward(spec, inputs), "the kernel for short sets")
    division.check_worth_a_kernel(spec, inputs, layout)
    if not division.leaves_y_to_xla(spec, inputs, layout):
        return Traced(launch.forward(spec, inputs, layout), f"the {layout.family} kernel")
    statistics = launch.forward(Spec(spec.axes, spec.center), Inputs(inputs.x), layout).statistics
    assert statistics is not None
    outputs = norm.forward(spec, inputs, measure=lambda *_: statistics)
    return Traced(outputs, f"the {layout.family} kernel for the statistics, and XLA for y")


def backward(spec: Spec, operands: BackwardInputs, site: Site) -> Traced[InputGradients]:
    _check_dtypes(spec, operands.saved)
    layout = Layout.of(spec, operands.saved)
    division.check_not_tiny(spec, operands.saved.x)
    if short := ShortSets.of(spec, operands.saved, layout):
        return Traced(short.backward(spec, operands), "the kernel for short sets")
    division.check_worth_a_kernel(spec, operands.saved, layout)
    return Traced(launch.backward(spec, operands, layout), f"the {layout.family} kernel")


def _as_samples(spec: Segments, at: SegmentInputs) -> tuple[Layout, Arrays]:
    """The columns kernels take each segment as a sample, whose rows they look up."""
    x = at.inputs.x
    _check_dtypes(spec.norm, at.inputs)
    if x.ndim > 2 or not x.size or len(x) >= 2**31:
        raise Unsupported("the kernel takes 1 to 2³¹ rows, and no vmap")
    return Layout.of_columns(*x.shape), launch.order_rows(at.ids, spec.size)


def segment_forward(spec: Segments, at: SegmentInputs, site: Site) -> Traced[Outputs]:
    return Traced(launch.forward(spec.norm, at.inputs, *_as_samples(spec, at)), "the columns kernel")


def segment_backward(spec: Segments, at: SegmentsLinearized, site: Site) -> Traced[InputGradients]:
    operands = BackwardInputs(norm.save(at.at.inputs, Outputs(None, None, at.statistics)), at.dy)
    return Traced(launch.backward(spec.norm, operands, *_as_samples(spec, at.at)), "the columns kernel")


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
    operands = NO_ARRAYS._replace(x=x, dy=dy, alpha=alpha, beta=beta, k=k)
    results = NO_SHAPES._replace(y=like(x)) if dy is None else NO_SHAPES._replace(dx=like(x))
    (result,) = jax.tree.leaves(
        launch.call(Variant("local_response", "rows", window=(window.below, window.above)), cuts, operands, results)
    )
    return Traced(result, "the local kernel")


def local_response_forward(window: Window, x: Array, site: Site) -> Traced[Array]:
    return _local_response(window, x, None)


def local_response_backward(window: Window, at: Linearized, site: Site) -> Traced[Array]:
    return _local_response(window, at.x, at.change)
