"""A user's own norm, in our terms, and how to read it off the norm's behaviour."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axes, Shape, only, size_of
from jaxnorm._arrays.dtypes import widen
from jaxnorm._functions.normalize import Options, Sets, normalize_sets, output

# A layer as a function of its arrays and its input, in NumPy's float64.
Behaviour: TypeAlias = Callable[[Sequence[np.ndarray], np.ndarray], np.ndarray]


class Refusal(Exception):
    """Why a class is not the norm that it seems to be. The text follows the class's name."""


class Parameter(NamedTuple):
    position: int  # among the layer's arrays
    axes: Axes  # those of x along which it varies


class Recipe(NamedTuple):
    sets: Sets
    epsilon: float
    scale: Parameter | None
    bias: Parameter | None
    zero_centered: bool

    def set_size(self, shape: Shape) -> int:
        grouped = size_of(shape, self.sets.features or ()) // (self.sets.groups or 1)
        return size_of(shape, self.sets.axes) * grouped


@functools.partial(jax.jit, static_argnums=(0, 3))
def follow(recipe: Recipe, arrays: Sequence[Array], x: Array, dtype: np.dtype) -> Array:
    scale, bias = (
        None if found is None else widen(arrays[found.position]).reshape(only(x.shape, found.axes))
        for found in (recipe.scale, recipe.bias)
    )
    scale = 1 + scale if recipe.zero_centered and scale is not None else scale
    return output(normalize_sets(x, recipe.sets, scale, bias, Options(recipe.epsilon, dtype=dtype)))


def _with_first(array: np.ndarray, value: float) -> np.ndarray:
    changed = array.copy()
    changed.flat[0] = value
    return changed


def _reach(before: np.ndarray, after: np.ndarray) -> list[int]:
    """How many outputs changed along each axis."""
    changed = before != after
    return [int(np.moveaxis(changed, i, 0).reshape(size, -1).any(1).sum()) for i, size in enumerate(changed.shape)]


def _parameters(layer: Behaviour, ones: list[np.ndarray], x: np.ndarray) -> tuple[Parameter | None, Parameter | None]:
    """γ and β. Only β shows in the output for an input of zeros."""
    found: dict[bool, Parameter] = {}
    for i, array in enumerate(ones):
        nudged = [*ones[:i], _with_first(array, 3), *ones[i + 1 :]]
        is_bias = bool((layer(nudged, 0 * x) != layer(ones, 0 * x)).any())
        reach = _reach(layer(ones, x), layer(nudged, x))
        axes = tuple(axis for axis, size in enumerate(x.shape) if reach[axis] < size)
        if is_bias in found or size_of(x.shape, axes) != array.size or not any(reach):
            raise Refusal(f"has an array of shape {array.shape} that is neither its one scale nor its one bias")
        found[is_bias] = Parameter(i, axes)
    return found.get(False), found.get(True)


def _sets(layer: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> Sets:
    """The outputs that one input reaches are its set."""
    y = layer(x)
    reach = _reach(y, layer(_with_first(x, 30 * x.std() * x.size**0.5)))
    whole = tuple(i for i, size in enumerate(x.shape) if 1 < reach[i] == size)
    partial = [i for i, size in enumerate(x.shape) if 1 < reach[i] < size]
    if not (whole or partial):
        raise Refusal("does not normalize: each output depends on one input alone")
    if len(partial) > 1 or any(x.shape[i] % reach[i] for i in partial):
        raise Refusal("takes its statistics over neither whole axes nor equal groups of channels")
    center = bool(np.abs(layer(x + x.std()) - y).mean() < 0.1 * np.abs(y).mean())
    return (
        Sets(whole, tuple(partial), center, x.shape[partial[0]] // reach[partial[0]])
        if partial
        else Sets(whole, None, center)
    )


def _epsilon(layer: Callable[[np.ndarray], np.ndarray], x: np.ndarray, plain: np.ndarray, digits: int) -> float:
    """`plain` is x normalized with no ε. On tiny inputs ε is all of the divisor, or else it is 0."""
    size = 1e-12
    shrunk = np.vdot(layer(x * size), plain) / np.vdot(plain, plain)
    if not 0 < shrunk < math.inf:
        raise Refusal("gives no usable result on tiny inputs")
    if shrunk > 0.99:
        return 0.0
    return float(f"{(size * _mean_std(x, plain) / shrunk) ** 2:.{digits - 1}e}")


def _mean_std(x: np.ndarray, plain: np.ndarray) -> float:
    """The sets' mean deviation, since x − μ is σ · plain."""
    return float(np.vdot(x, plain) / np.vdot(plain, plain))


def read_off(layer: Behaviour, shapes: Sequence[Shape], x: np.ndarray, digits: int) -> Recipe:
    """The recipe that the layer follows, if it follows any. x is standard normal, and ε is found to `digits`."""
    if len(shapes) > 2:
        raise Refusal(f"has {len(shapes)} arrays, where a layer, RMS or group norm has at most a scale and a bias")
    ones, large = [np.ones(shape) for shape in shapes], 1e3 * x
    if not np.isfinite(layer(ones, 0 * x)).all():
        raise Refusal("gives NaN for an input of zeros, so it has no ε inside the root")
    scale, bias = _parameters(layer, ones, large)
    zeros = [np.zeros(shape) for shape in shapes]
    zero_centered = scale is not None and bool(layer(zeros, large).any())
    is_one = scale is not None and not zero_centered
    neutral = functools.partial(
        layer, [ones[i] if is_one and scale and i == scale.position else a for i, a in enumerate(zeros)]
    )
    sets = _sets(neutral, large)
    plain = np.asarray(follow(Recipe(sets, 0.0, None, None, False), [], np.float32(x), np.dtype(np.float32)), float)
    return Recipe(sets, _epsilon(neutral, x, plain, digits), scale, bias, zero_centered)
