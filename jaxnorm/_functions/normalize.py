"""The one normalization, which every norm calls.

A norm is a choice of sets. For x of shape (N, H, W, C), layer norm says `Sets(axes=(3,), features=(3,))`:
a set is one pixel's channels, and γ has a value for each channel. Batch norm says
`Sets(axes=(0, 1, 2), features=(3,))`. `normalize_sets` checks the remaining arguments, brings every array
to x's rank and to the working dtype, and calls the forward primitive.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axes, Axis
from jaxnorm._arrays.checks import Checks, in_pieces, numeric
from jaxnorm._arrays.compiled import NonNegative, compiled
from jaxnorm._arrays.dtypes import floating, real_dtype, wide_dtype, widen
from jaxnorm._arrays.errors import bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.passes import run, run_in_groups, run_in_pieces
from jaxnorm._kernels.choose import selected
from jaxnorm._math.activations import ACTIVATIONS, ActivationName
from jaxnorm._math.collectives import Devices, IndexGroups
from jaxnorm._math.elementwise import harmless
from jaxnorm._math.operands import Inputs, Outputs, Spec, Statistics


class Sets(NamedTuple):
    """Which positions share their statistics, and where γ and β lie."""

    axes: Axes
    features: Axes | None  # γ and β have the shape of these axes. With None they broadcast against x.
    center: bool = True
    groups: int | None = None  # A set also spans one of this many stretches of the one feature axis.


class Options(NamedTuple):
    """The arguments that all norms share. `normalize` explains them."""

    epsilon: NonNegative
    mask: Data | None = None
    axis_name: Hashable = None
    axis_index_groups: IndexGroups | None = None
    activation: ActivationName | None = None
    dtype: DTypeLike | None = None
    shortcut: Data | None = None
    gate: Data | None = None
    gate_first: bool = False

    @property
    def devices(self) -> Devices:
        return Devices(self.axis_name, self.axis_index_groups)


def _result_dtype(arrays: list[Array], wanted: DTypeLike | None) -> np.dtype:
    dtype = jax.dtypes.canonicalize_dtype(jnp.result_type(*arrays) if wanted is None else wanted)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise bad_value(f"dtype={dtype} cannot hold a normalized value. Pass a floating dtype.")
    return dtype


def _joining(check: Checks, value: Data | None, name: str, mask: Array | None) -> Array | None:
    """A shortcut or a gate. Its padding may hold anything, as that of x may."""
    if value is None:
        return None
    array = floating(check.same_shape(value, name))
    return array if mask is None else harmless(widen(array), mask).astype(array.dtype)


def prepare(
    x: Data,
    sets: Sets,
    scale: Data | None,
    bias: Data | None,
    options: Options,
    residual: Array | None = None,
    statistics: Statistics | None = None,
) -> tuple[Spec, Inputs]:
    """Check the arguments, and turn them into those of the forward pass."""
    check, x = Checks.of(x), floating(numeric(x, "x"))
    scale, bias = check.parameter(scale, "scale", sets.features), check.parameter(bias, "bias", sets.features)
    if options.activation is not None and options.activation not in ACTIVATIONS:
        raise bad_value(f"activation={options.activation!r} is unknown. Pass one of {list(ACTIVATIONS)}, or None.")
    if residual is not None:
        both = jnp.result_type(x, floating(residual))
        x, residual = x.astype(both), residual.astype(both)
    mask = check.mask(options.mask)
    shortcut, gate = _joining(check, options.shortcut, "shortcut", mask), _joining(check, options.gate, "gate", mask)
    if gate is not None and (jnp.iscomplexobj(x) or jnp.iscomplexobj(gate)):
        raise bad_value(f"x is {x.dtype} and the gate is {gate.dtype}. With a gate, both must be real.")
    dtype = _result_dtype(jax.tree.leaves((x, shortcut, gate)), options.dtype)

    # Arithmetic runs in x's wide dtype, so x is converted if the result or a complex operand needs more.
    complex_operands = [a.dtype for a in jax.tree.leaves((scale, bias, statistics, shortcut)) if jnp.iscomplexobj(a)]
    needed = wide_dtype(x.dtype, dtype, *complex_operands)
    if needed != wide_dtype(x.dtype) and residual is None:
        x = x.astype(needed)
    wide, real = wide_dtype(x.dtype), real_dtype(x.dtype)
    scale, bias = jax.tree.map(lambda a: a.astype(wide), (scale, bias))
    if statistics is not None:
        mean, remainder = jax.tree.map(lambda a: a.astype(wide), (statistics.mean, statistics.remainder))
        var, count = jax.tree.map(lambda a: a.astype(real), (statistics.var, statistics.count))
        statistics = Statistics(mean, remainder, var, count)

    epsilon = jnp.asarray(options.epsilon, real).reshape((1,) * x.ndim)
    given, adds_residual = statistics is not None, residual is not None
    spec = Spec(sets.axes, sets.center, options.activation, dtype, given, adds_residual, selected.value)
    inputs = Inputs(x, epsilon, scale, bias, mask, residual, statistics, shortcut=shortcut, gate=gate)
    return spec._replace(gate_first=bool(options.gate_first) and gate is not None), inputs


def normalize_sets(
    x: Data,
    sets: Sets,
    scale: Data | None,
    bias: Data | None,
    options: Options,
    residual: Array | None = None,
    statistics: Statistics | None = None,
) -> Outputs:
    """Normalize x, or x + `residual`, with `statistics` or else with its own."""
    spec, inputs = prepare(x, sets, scale, bias, options, residual, statistics)
    passes = functools.partial(run, devices=options.devices)
    if sets.groups is not None and sets.features is not None:
        (axis,) = sets.features
        passes = functools.partial(run_in_groups, devices=options.devices, axis=axis, groups=sets.groups)
    return run_in_pieces(passes, spec, inputs, in_pieces(x))


def output(outputs: Outputs) -> Array:
    """y, of a pass that has one."""
    assert outputs.y is not None
    return outputs.y


@compiled
def normalize(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axis,
    center: bool = True,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Array:
    """Normalize over any set of axes.

        y = γ · (x − μ) / √(σ² + ε) + β

    μ and σ² are taken over the set S_i: all positions that differ from i only on `axis`.

    Args:
        x: An array of any rank, a nested list or a table.
        scale: γ, which broadcasts against x. A shape such as (batch, 1, C) gives each sample its own.
        bias: β, likewise.
        axis: The reduced axes.
        center: Whether to subtract μ. Without it, σ² is the mean square.
        epsilon: ε.
        mask: Booleans that broadcast against x, and are True at the members of S_i. Other positions are
            still normalized, and give β if they are not finite or are huge. A set with no members gives β.
        axis_name: A mapped axis of `shard_map`, `pmap` or `vmap`, or several, that S_i also spans.
        axis_index_groups: Lists of indices on that axis; each list pools its statistics apart.
        activation: Applied in the same pass. "relu", "leaky_relu", "silu" and "gelu" are those of
            `jax.nn`, with their defaults. "gelu_exact" is GELU without the approximation, as in PyTorch.
        dtype: The result's dtype; by default x's, and float32 for integers. Arithmetic runs in at
            least float32 and is rounded once.
        shortcut: An array of x's shape that is added before the activation, as in a ResNet block.
        gate: An array of x's shape. The result is multiplied by silu(gate), as in Mamba-2. A shortcut or
            gate of a wider dtype than x's makes that the result's dtype.
        gate_first: Multiply x by silu(gate) before it is normalized, and not the result.

    >>> print(jn.normalize([5000.25, 5000.5, 5000.75, 5001.5], axis=0).round(3))
    [-1.069 -0.535  0.     1.604]
    """
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return output(normalize_sets(x, Sets(Checks.of(x).axes(axis), None, center), scale, bias, options))
