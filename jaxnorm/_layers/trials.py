"""Compare a user's own norm with ours, on inputs that bring out the usual near misses."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import jax
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Shape
from jaxnorm._kernels.choose import use_implementation
from jaxnorm._layers.recipe import Recipe, Refusal, follow, read_off

# A layer as a pure function of its arrays and its input.
Function: TypeAlias = Callable[[Sequence[Array], Array], Array]

_FLOAT32 = np.dtype(np.float32)
NOT_ONE_ARRAY = "does not return one array of its input's shape"


def _error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want)) if want.any() else float(np.abs(got).max())


def _with_gradients(function: Function) -> Callable[..., list[np.ndarray]]:
    @jax.jit
    def step(arrays: Sequence[Array], x: Array, dy: Array) -> list[Array]:
        y, pull_back = jax.vjp(function, arrays, x)
        return jax.tree.leaves((y, pull_back(dy.astype(y.dtype))))

    return lambda *args: [np.asarray(a, float) for a in step(*jax.tree.map(np.float32, args))]


def _trials(
    recipe: Recipe, shapes: Sequence[Shape], z: np.ndarray
) -> Iterator[tuple[str, list[np.ndarray], np.ndarray]]:
    """What each trial would reveal, the layer's arrays, and its input."""
    random = np.random.default_rng(1)
    arrays = [random.normal(size=shape) for shape in shapes]
    yield "on ordinary inputs", arrays, 100 * (z + 0.3)
    for size in {math.sqrt(recipe.epsilon) or 1e-9, 1e-3}:
        yield "on inputs small enough for ε to matter. Its ε may lie outside the root", arrays, size * (z + 0.3)
    spiked = z.copy()
    spiked.flat[:2] = 1e6, -1e3
    for x in (spiked, -spiked):
        yield "on outliers. It may clip its input or its output", arrays, x
    yield "with large parameters. It may clip its output", [1e6 * a for a in arrays], z


def _try(function: Function, shapes: Sequence[Shape], shape: Shape) -> Recipe:
    abstract = [jax.ShapeDtypeStruct(s, _FLOAT32) for s in shapes], jax.ShapeDtypeStruct(shape, _FLOAT32)
    program, result = jax.make_jaxpr(function, return_shape=True)(*abstract)
    if getattr(result, "shape", None) != shape:
        raise Refusal(NOT_ONE_ARRAY)
    is_half = re.search(r"\bb?f16\[", str(program)) is not None
    tolerance, z = 1e-2 if is_half else 1e-5, np.random.default_rng(0).normal(size=shape)
    theirs = _with_gradients(function)
    recipe = read_off(lambda arrays, x: theirs(list(arrays), x, z)[0], shapes, z, digits=2 if is_half else 5)
    ours = _with_gradients(functools.partial(follow, recipe, dtype=_FLOAT32))
    dy, members = np.random.default_rng(2).normal(size=shape), recipe.set_size(shape)
    for number, (where, arrays, x) in enumerate(_trials(recipe, shapes, z)):
        (got, *our_gradients), (want, *gradients) = ours(arrays, x, dy), theirs(arrays, x, dy)
        if not (error := _error(got, want)) <= tolerance:
            # With the unbiased variance, all but β is smaller by a known share.
            shortfall = (got - ours(arrays, 0 * x, dy)[0]) * (1 - math.sqrt(1 - 1 / members))
            if number == 0 and _error(got - want, shortfall) < 0.2:
                raise Refusal("divides by the unbiased variance, where ours takes the biased one")
            raise Refusal(f"differs from ours by {error:.1g} {where}")
        # Outliers leave a gradient that is all rounding.
        if number < 2 and not (error := max(map(_error, our_gradients, gradients))) <= max(5 * tolerance, 1e-3):
            raise Refusal(f"has our values, but its gradients differ by {error:.1g}. It may stop a gradient")
    return recipe


def _of_one_device(mesh: jax.sharding.AbstractMesh) -> jax.sharding.Mesh | None:
    """A mesh with the same axes, on which the layer's own sharding constraints fit any input."""
    if mesh.empty or mesh.manual_axes:
        return None
    return jax.make_mesh((1,) * len(mesh.axis_names), mesh.axis_names, mesh.axis_types)


def recognize(function: Function, shapes: Sequence[Shape], shape: Shape) -> Recipe:
    """The recipe of a layer with arrays of `shapes`, on inputs of `shape`. It raises `Refusal` if there is none.

    The trials run in a thread of their own, which is outside all of the caller's traces and modules.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def run() -> Recipe:
        small = _of_one_device(mesh)
        with jax.set_mesh(small), use_implementation("xla"), jax.numpy_rank_promotion("allow"), jax.debug_nans(False):
            return _try(function, shapes, shape)

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except Refusal:
            raise
        except Exception as error:  # This is the user's code, which may raise anything.
            raise Refusal(f"cannot be called on an input of shape {shape}: {type(error).__name__}: {error}") from error
