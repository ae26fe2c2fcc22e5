"""The three primitives of the one formula. The package's docstring explains how they fit together."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axes, collapsed
from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._arrays.sharding import sharding_like
from jaxnorm._math import norm as formulas
from jaxnorm._math.operands import (
    BackwardInputs,
    InputGradients,
    Inputs,
    OutputGradients,
    Outputs,
    Saved,
    Spec,
    Statistics,
)
from jaxnorm._primitives import across
from jaxnorm._primitives.operation import Lowering, MappedAxis, Operation, pushed_forward, type_like, type_of


class TangentInputs(NamedTuple):
    saved: Saved
    changes: InputGradients


def _like(a: Array, dtype: np.dtype | None = None, reduced: Axes = ()) -> Array:
    shape = collapsed(a.shape, reduced)
    return type_like(a, shape=shape, dtype=dtype or a.dtype, sharding=sharding_like(type_of(a), shape))


def _forward_types(spec: Spec, inputs: Inputs | Saved) -> Outputs:
    x = inputs.x
    by_set = _like(x, wide_dtype(x.dtype), spec.axes)
    mean, count = by_set if spec.center else None, None if inputs.mask is None else by_set
    return Outputs(
        y=None if spec.dtype is None else _like(x, spec.dtype),
        summed=_like(x) if spec.adds_residual else None,
        statistics=None if spec.given else Statistics(mean, mean, by_set, count),
    )


def _differentiable_inputs(spec: Spec, inputs: Inputs | Saved) -> InputGradients:
    """The fields that the hand-derived formulas give a gradient."""
    found = InputGradients(inputs.x, inputs.scale, inputs.bias, shortcut=inputs.shortcut, gate=inputs.gate)
    given = inputs.statistics if spec.given else None
    return found if given is None else found._replace(mean=given.mean, var=given.var, stretch=inputs.stretch)


def _input_gradient_types(spec: Spec, saved: Saved) -> InputGradients:
    return jax.tree.map(_like, _differentiable_inputs(spec, saved))


def _output_gradient_types(spec: Spec, saved: Saved) -> OutputGradients:
    y, summed, statistics = _forward_types(spec, saved)
    return (
        OutputGradients(y, summed)
        if statistics is None
        else OutputGradients(y, summed, statistics.mean, statistics.var)
    )


def _pull_back(
    run: Callable[[Spec, BackwardInputs], InputGradients], spec: Spec, saved: Saved, given: OutputGradients
) -> InputGradients:
    """The inputs' gradients, from those of any of `forward`'s results. `run` is the backward pass of y."""
    found = InputGradients(given.summed) if given.y is None else run(spec, BackwardInputs(saved, given.y, given.summed))
    if given.mean is None and given.var is None:
        return found
    return formulas.plus(found, formulas.through_statistics(spec, saved, given.mean, given.var))


def _tangent_formula(spec: Spec, operands: TangentInputs) -> OutputGradients:
    pull_back = functools.partial(_pull_back, formulas.backward, spec, operands.saved)
    return pushed_forward(pull_back, _output_gradient_types(spec, operands.saved), operands.changes)


def _forward_jvp(spec: Spec, inputs: Inputs, changes: Inputs) -> tuple[Outputs, Outputs]:
    if changes.epsilon is not None:  # The hand-derived formulas leave ε out.
        return forward.differentiate_formula(spec, inputs, changes)
    outputs = forward(spec._replace(for_backward=True), inputs)
    moving = formulas.plus(_differentiable_inputs(spec, changes), InputGradients(changes.residual))
    found = tangent(spec, TangentInputs(formulas.save(inputs, outputs), moving))
    statistics = None if found.var is None else Statistics(found.mean, None, found.var)
    return outputs, Outputs(found.y, found.summed, statistics)


def _tangent_transpose(spec: Spec, operands: TangentInputs, given: OutputGradients) -> TangentInputs:
    return operands._replace(changes=_pull_back(backward, spec, operands.saved, given))


def _without_unread_y(spec: Spec, inputs: Inputs, read: Outputs) -> tuple[Spec, Inputs] | None:
    """Under `jax.checkpoint`, a pass is often redone for its statistics alone. The GPU kernels have no such pass."""
    if read.y is None or read.y or spec.given or spec.implementation == "gpu":
        return None
    measured = Inputs(
        inputs.x, mask=inputs.mask, residual=inputs.residual, gate=inputs.gate if spec.gate_first else None
    )
    return spec._replace(dtype=None, activation=None), measured


def _forward_batch(spec: Spec, inputs: Inputs, axis: MappedAxis) -> Outputs:
    epsilon, scale, bias, mask = axis.added((inputs.epsilon, inputs.scale, inputs.bias, inputs.mask))
    whole = axis.filled(inputs._replace(epsilon=None, scale=None, bias=None, mask=None))
    outputs = forward(spec, whole._replace(epsilon=epsilon, scale=scale, bias=bias, mask=mask))
    if axis.maps((inputs.x, inputs.residual, inputs.mask, inputs.gate if spec.gate_first else None)):
        return outputs
    # Nothing that the statistics depend on is mapped, so all but y stay unmapped, as in the formula.
    return jax.tree.map(lambda a: a[0], outputs._replace(y=None))._replace(y=outputs.y)


def _saved_batch(saved: Saved, axis: MappedAxis) -> Saved:
    """An operand with a gradient gets one for each example, so it needs the whole axis."""
    whole = axis.filled(saved._replace(epsilon=None, mask=None))
    return whole._replace(epsilon=axis.added(saved.epsilon), mask=axis.added(saved.mask))


def _tangent_batch(spec: Spec, operands: TangentInputs, axis: MappedAxis) -> OutputGradients:
    return tangent(spec, TangentInputs(_saved_batch(operands.saved, axis), axis.filled(operands.changes)))


def _backward_batch(spec: Spec, operands: BackwardInputs, axis: MappedAxis) -> InputGradients:
    saved, dy, d_summed = operands
    return backward(spec, BackwardInputs(_saved_batch(saved, axis), axis.filled(dy), axis.filled(d_summed)))


forward: Operation[Spec, Inputs, Outputs] = Operation(
    "forward",
    formulas.forward,
    types=_forward_types,
    x_of=lambda inputs: inputs.x,
    lowering=Lowering(lambda backend: backend.forward, lambda *call: across.forward_on_shard(forward, *call)),
)
tangent: Operation[Spec, TangentInputs, OutputGradients] = Operation(
    "tangent",
    _tangent_formula,
    types=lambda spec, operands: _output_gradient_types(spec, operands.saved),
    x_of=lambda operands: operands.saved.x,
)
backward: Operation[Spec, BackwardInputs, InputGradients] = Operation(
    "backward",
    formulas.backward,
    types=lambda spec, operands: _input_gradient_types(spec, operands.saved),
    x_of=lambda operands: operands.saved.x,
    lowering=Lowering(lambda backend: backend.backward, lambda *call: across.backward_on_shard(backward, *call)),
)
forward.set_jvp(_forward_jvp)
tangent.set_transpose(_tangent_transpose)
forward.set_pruning(_without_unread_y)
forward.set_batching(_forward_batch)
tangent.set_batching(_tangent_batch)
backward.set_batching(_backward_batch)
