"""Run the hand-derived backward pass of the one formula by itself, for `jaxnorm.backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaxnorm._arrays.checks import Checks, in_pieces, numeric
from jaxnorm._arrays.errors import bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.normalize import Options, Sets, prepare
from jaxnorm._functions.passes import run_in_pieces, split_into_groups
from jaxnorm._math import norm
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec, Statistics


class _OfPositionalArguments(NamedTuple):
    x: Array
    scale: Array | None
    bias: Array | None


@jax.tree_util.register_pytree_node_class
class Gradients(_OfPositionalArguments):
    """∂ℓ/∂x, ∂ℓ/∂γ and ∂ℓ/∂β, each in its argument's shape; None for an absent parameter.

    It unpacks into those three, the forward function's positional arguments. The gradients of the
    keyword arguments `shortcut` and `gate` are attributes of the same names.
    """

    shortcut: Array | None = None
    gate: Array | None = None

    def tree_flatten(self) -> tuple[tuple[Array | None, ...], None]:
        return (*self, self.shortcut, self.gate), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Array | None]) -> Gradients:
        gradients = cls._make(leaves[:3])
        gradients.shortcut, gradients.gate = leaves[3:]
        return gradients


def as_passed(found: InputGradients, x: Data, scale: Data | None, bias: Data | None, options: Options) -> Gradients:
    """The gradients in the shapes in which their arguments were passed."""
    flat = found.x, found.scale, found.bias, found.shortcut, found.gate
    pairs = zip(flat, (x, scale, bias, options.shortcut, options.gate), strict=True)
    shaped = [None if gradient is None else gradient.reshape(numeric(a, "an input").shape) for gradient, a in pairs]
    return Gradients.tree_unflatten(None, shaped)


def gradients_of(
    dy: Data,
    x: Data,
    sets: Sets,
    scale: Data | None,
    bias: Data | None,
    options: Options,
    statistics: Statistics | None = None,
) -> Gradients:
    spec, inputs = prepare(x, sets, scale, bias, options, statistics=statistics)
    if options.axis_name is not None:
        raise bad_value("axis_name is not supported here. Use jax.vjp of the forward function.")
    pieces, cotangent = in_pieces(x), Checks.of(x).same_shape(dy, "dy")
    if sets.groups is not None and sets.features is not None:
        (axis,) = sets.features
        arrays = inputs, pieces, cotangent
        spec, (inputs, pieces, cotangent) = split_into_groups(spec, arrays, axis, cotangent.shape[axis], sets.groups)
    saved: list[Saved] = []

    def measure(spec: Spec, inputs: Inputs) -> Outputs:
        outputs = norm.forward(spec._replace(dtype=None), inputs)
        saved.append(norm.save(inputs, outputs))
        return outputs

    run_in_pieces(measure, spec, inputs, pieces)  # Its last call has the x and the statistics that y comes from.
    return as_passed(norm.backward(spec, BackwardInputs(saved[-1], cotangent)), x, scale, bias, options)
