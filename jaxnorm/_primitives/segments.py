"""The three primitives of segment norm.

The statistics pass from the forward pass to the backward one only to save it work, and have no derivative.
So the formulas, from which higher derivatives come, take them from x anew.
"""

from typing import NamedTuple, cast

import jax
from jax import Array

from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._math import segments as formulas
from jaxnorm._math.operands import InputGradients, Inputs, Outputs, Statistics
from jaxnorm._math.segments import SegmentInputs, Segments, SegmentsLinearized
from jaxnorm._primitives.operation import Lowering, Operation, pushed_forward, type_like


class _TangentInputs(NamedTuple):
    at: SegmentInputs
    statistics: Statistics
    changes: InputGradients


def _forward_types(spec: Segments, at: SegmentInputs) -> Outputs:
    x = at.inputs.x
    by_set = type_like(x, shape=(*x.shape[:-2], spec.size, x.shape[-1]), dtype=wide_dtype(x.dtype))
    mean = by_set if spec.norm.center else None
    return Outputs(type_like(x, dtype=spec.norm.dtype), None, Statistics(mean, mean, by_set, by_set))


def _differentiable(inputs: Inputs) -> InputGradients:
    return InputGradients(inputs.x, inputs.scale, inputs.bias, shortcut=inputs.shortcut)


def backward_formula(spec: Segments, at: SegmentInputs, dy: Array) -> InputGradients:
    return formulas.backward(spec, SegmentsLinearized(at, cast(Statistics, formulas.forward(spec, at).statistics), dy))


def _tangent_formula(spec: Segments, operands: _TangentInputs) -> Array:
    at, _, changes = operands
    statistics, y = formulas.forward(spec, at).statistics, _forward_types(spec, at).y
    assert statistics is not None and y is not None
    return pushed_forward(lambda dy: formulas.backward(spec, SegmentsLinearized(at, statistics, dy)), y, changes)


def _forward_jvp(spec: Segments, at: SegmentInputs, changes: SegmentInputs) -> tuple[Outputs, Outputs]:
    if changes.inputs.epsilon is not None:  # The hand-derived formulas leave ε out.
        return forward.differentiate_formula(spec, at, changes)
    outputs = forward(spec, at)
    assert outputs.statistics is not None
    dy = tangent(spec, _TangentInputs(at, outputs.statistics, _differentiable(changes.inputs)))
    return outputs, Outputs(dy, None, None)


def _tangent_transpose(spec: Segments, operands: _TangentInputs, dy: Array | None) -> _TangentInputs:
    if dy is None:
        return operands._replace(changes=InputGradients(None))
    return operands._replace(changes=backward(spec, SegmentsLinearized(operands.at, operands.statistics, dy)))


forward: Operation[Segments, SegmentInputs, Outputs] = Operation(
    "segment_forward",
    formulas.forward,
    types=_forward_types,
    x_of=lambda at: at.inputs.x,
    lowering=Lowering(lambda backend: backend.segment_forward, lambda spec, _, at: forward(spec, at)),
)
tangent: Operation[Segments, _TangentInputs, Array] = Operation(
    "segment_tangent",
    _tangent_formula,
    types=lambda spec, operands: cast(Array, _forward_types(spec, operands.at).y),
    x_of=lambda operands: operands.at.inputs.x,
)
backward: Operation[Segments, SegmentsLinearized, InputGradients] = Operation(
    "segment_backward",
    lambda spec, operands: backward_formula(spec, operands.at, operands.dy),
    types=lambda _, operands: jax.tree.map(type_like, _differentiable(operands.at.inputs)),
    x_of=lambda operands: operands.at.inputs.x,
    lowering=Lowering(lambda backend: backend.segment_backward, lambda spec, _, operands: backward(spec, operands)),
)
forward.set_jvp(_forward_jvp)
tangent.set_transpose(_tangent_transpose)
