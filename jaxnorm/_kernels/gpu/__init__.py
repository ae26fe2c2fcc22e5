"""The GPU back end: layer and RMS norm in Pallas Mosaic GPU, for Hopper and later."""

from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import collapsed
from jaxnorm._kernels.backend import Site, Traced, Unsupported
from jaxnorm._kernels.gpu import verdicts
from jaxnorm._kernels.gpu.cut import Cut, cut_for
from jaxnorm._kernels.layout import Layout
from jaxnorm._math import norm
from jaxnorm._math.local_response import Linearized, Window
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec
from jaxnorm._math.segments import SegmentInputs, Segments, SegmentsLinearized


class _Call(NamedTuple):
    """A call that the kernels take, with x seen as (tables, rows, width)."""

    layout: Layout
    cut: Cut

    @classmethod
    def of(cls, spec: Spec, inputs: Inputs | Saved, training: bool) -> "_Call":
        x = inputs.x
        if jax.__version_info__ < (0, 11, 2):
            raise Unsupported("the GPU kernels need JAX 0.11.2 or later")
        if inputs.mask is not None or spec.given or spec.dtype is None:
            raise Unsupported("the GPU kernels take no mask, and only statistics of their own")
        if inputs.shortcut is not None or inputs.gate is not None:
            raise Unsupported("the GPU kernels take no shortcut or gate")
        if not {x.dtype.name, spec.dtype.name} <= {"float32", "bfloat16", "float16"}:
            raise Unsupported("the GPU kernels take float32, bfloat16 and float16")
        layout = Layout.of(spec, inputs)
        tables, _, rows, _, width = layout.view
        if layout.family != "rows" or layout.table_length != width:
            raise Unsupported("the GPU kernels take layer and RMS norm with channels last")
        if x.size >= 2**31 or tables > 65535:
            raise Unsupported("the GPU kernels take under 2³¹ elements, and at most 65,535 tables of γ")
        if spec.implementation == "auto":
            if tables > 1:
                raise Unsupported("the GPU kernels have not been measured with a γ for each sample")
            as_rows = jax.ShapeDtypeStruct((rows, width), x.dtype)
            kind = verdicts.Kind.of(spec.center, as_rows, spec.dtype.name, spec.activation, spec.adds_residual)
            verdicts.check_proven(kind, training, x.size)
        return cls(layout, cut_for(width, x.dtype.itemsize))

    def by_row(self, value: Array, *trailing: int, fill: str = "edge") -> Array:
        """`value` as (tables, rows, *trailing). Fewer rows than a tile has are filled up with copies of the last."""
        tables, _, rows, _, _ = self.layout.view
        missing = max(self.cut.height - rows, 0)
        value = value.reshape(tables, rows, *trailing)
        return (
            jnp.pad(value, [(0, missing if axis == 1 else 0) for axis in range(value.ndim)], fill) if missing else value
        )

    def restored(self, value: Array, shape: tuple[int, ...]) -> Array:
        return value[:, : self.layout.view.groups].reshape(shape)


def _scalar(epsilon: Array | None) -> Array | None:
    return None if epsilon is None else epsilon.reshape(1)


def forward(spec: Spec, inputs: Inputs, site: Site) -> Traced[Outputs]:
    call, shape = _Call.of(spec, inputs, spec.for_backward), inputs.x.shape
    from jaxnorm._kernels.gpu import rows  # Pallas is slow to import.

    x, residual = jax.tree.map(lambda a: call.by_row(a, call.cut.width), (inputs.x, inputs.residual))
    scale, bias = call.layout.table(inputs.scale), call.layout.table(inputs.bias)
    found = rows.forward(spec, Inputs(x, _scalar(inputs.epsilon), scale, bias, residual=residual), call.cut)
    y, summed = jax.tree.map(lambda a: call.restored(a, shape), (found.y, found.summed))
    if found.statistics is None:  # XLA drops this pass unless something reads it.
        statistics = norm.forward(spec._replace(dtype=None), inputs).statistics
    else:
        statistics = jax.tree.map(lambda a: call.restored(a, collapsed(shape, spec.axes)), found.statistics)
    return Traced(Outputs(y, summed, statistics), "the rows kernel")


def backward(spec: Spec, operands: BackwardInputs, site: Site) -> Traced[InputGradients]:
    saved = operands.saved
    call = _Call.of(spec, saved, training=True)
    from jaxnorm._kernels.gpu import rows  # Pallas is slow to import.

    layout, width = call.layout, call.cut.width
    scale, bias, statistics = (
        layout.table(saved.scale),
        layout.table(saved.bias),
        jax.tree.map(call.by_row, saved.statistics),
    )
    viewed = Saved(call.by_row(saved.x, width), _scalar(saved.epsilon), scale, bias, None, statistics)
    # The rows that fill up a tile get the gradient 0, so they add nothing to those of γ and β.
    dy, d_summed = jax.tree.map(lambda a: call.by_row(a, width, fill="constant"), (operands.dy, operands.d_summed))
    found = rows.backward(spec, BackwardInputs(viewed, dy, d_summed), call.cut)
    dx = jax.tree.map(lambda a: call.restored(a, saved.x.shape), found.x)
    d_scale, d_bias = (
        layout.parameter_gradient(found.scale, saved.scale),
        layout.parameter_gradient(found.bias, saved.bias),
    )
    return Traced(InputGradients(dx, d_scale, d_bias), "the rows kernel")


def segment_forward(spec: Segments, at: SegmentInputs, site: Site) -> NoReturn:
    raise Unsupported("segment norm has no GPU kernel")


def segment_backward(spec: Segments, at: SegmentsLinearized, site: Site) -> NoReturn:
    segment_forward(spec, at.at, site)


def local_response_forward(window: Window, x: Array, site: Site) -> NoReturn:
    raise Unsupported("local response norm has no GPU kernel")


def local_response_backward(window: Window, at: Linearized, site: Site) -> NoReturn:
    local_response_forward(window, at.x, site)
