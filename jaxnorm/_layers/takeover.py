"""Take over a user's own norm class, once trials have shown that ours computes the same."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxnorm._arrays.axes import Shape
from jaxnorm._kernels.choose import use_implementation
from jaxnorm._layers.data_flow import all_jaxprs
from jaxnorm._layers.recalibration import watching
from jaxnorm._layers.recipe import Recipe, Refusal, follow, read_off

# A layer as a pure function of its arrays and its input.
Function: TypeAlias = Callable[[Sequence[Array], Array], Array]

_FLOAT32 = np.dtype(np.float32)
_NOT_ONE_ARRAY = "does not return one array of its input's shape"
_LONGEST = 16  # A trial input's axes are cut to this, where they hold no features.


class Original(NamedTuple):
    call: Function
    precise: Function  # the same, with float32 for each option that names a half-precision dtype


def in_float32(option: object) -> object:
    """The option that `Original.precise` has in this one's place."""
    names_dtype = isinstance(option, np.dtype | type | str)
    return jnp.float32 if names_dtype and option in (jnp.bfloat16, jnp.float16, "bfloat16", "float16") else option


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
        raise Refusal(_NOT_ONE_ARRAY)
    is_half = re.search(r"\bb?f16\[", str(program)) is not None
    tolerance, z = 1e-2 if is_half else 1e-5, np.random.default_rng(0).normal(size=shape)
    theirs = _with_gradients(function)
    recipe = read_off(lambda arrays, x: theirs(list(arrays), x, z)[0], shapes, z, digits=2 if is_half else 5)
    ours = _with_gradients(functools.partial(follow, recipe, dtype=_FLOAT32))
    dy, members = np.random.default_rng(2).normal(size=shape), recipe.set_size(shape)
    for number, (where, arrays, x) in enumerate(_trials(recipe, shapes, z)):
        (got, *our_gradients), (want, *gradients) = ours(arrays, x, dy), theirs(arrays, x, dy)
        if not (error := _error(got, want)) <= tolerance:
            if (
                number == 0
                and _error(
                    ours(arrays, x, dy)[0] - want, (got - ours(arrays, 0 * x, dy)[0]) * (1 - math.sqrt(1 - 1 / members))
                )
                < 0.2
            ):
                raise Refusal("divides by the unbiased variance, where ours takes the biased one")
            raise Refusal(f"differs from ours by {error:.1g} {where}")
        # Outliers leave a gradient that is all rounding.
        if number < 2 and not (error := max(map(_error, our_gradients, gradients))) <= max(5 * tolerance, 1e-3):
            raise Refusal(f"has our values, but its gradients differ by {error:.1g}. It may stop a gradient")
    return recipe


def recognize(function: Function, shapes: Sequence[Shape], shape: Shape) -> Recipe:
    """The recipe of a layer with arrays of `shapes`, on inputs of `shape`. It raises `Refusal` if there is none.

    The trials run in a thread of their own, which is outside all of the caller's traces and modules.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def run() -> Recipe:
        # A mesh of one device lets the layer's own sharding constraints run.
        small = (
            None
            if mesh.empty or mesh.manual_axes
            else jax.make_mesh((1,) * len(mesh.axis_names), mesh.axis_names, mesh.axis_types)
        )
        with jax.set_mesh(small), use_implementation("xla"), jax.numpy_rank_promotion("allow"), jax.debug_nans(False):
            return _try(function, shapes, shape)

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        except Refusal:
            raise
        except Exception as error:  # This is the user's code, which may raise anything.
            raise Refusal(f"cannot be called on an input of shape {shape}: {type(error).__name__}: {error}") from error


class Plan(NamedTuple):
    """How to run one call of a user's layer."""

    recipe: Recipe
    dtype: np.dtype
    placement: JaxprEqn | None  # the sharding constraint that the layer ends with

    def __call__(self, arrays: Sequence[Array], x: Array) -> Array:
        y = follow(self.recipe, arrays, x, self.dtype)
        return y if self.placement is None else self.placement.primitive.bind(y, **self.placement.params)


def _has_sums_for(program: ClosedJaxpr, sets: int) -> bool:
    equations = (e for jaxpr in all_jaxprs(program.jaxpr) for e in jaxpr.eqns)
    sums = (e.outvars[0].aval for e in equations if e.primitive.name in ("reduce_sum", "dot_general"))
    return min((aval.size for aval in sums), default=0) == sets  # type: ignore[attr-defined]


def _recipe_for(original: Original, program: ClosedJaxpr) -> Recipe:
    """Trials on a cut input are quick. They stand for the real one if its program has as many sets as they predict."""
    *shapes, shape = (aval.shape for aval in program.in_avals)  # type: ignore[attr-defined]
    features = {shape[-1], *(size for s in shapes for size in (*s, math.prod(s)))}
    cut = tuple(size if size in features else min(size, _LONGEST if i else 3) for i, size in enumerate(shape))
    try:
        recipe = recognize(original.precise, shapes, cut)
        if cut == shape or _has_sums_for(program, math.prod(shape) // recipe.set_size(shape)):
            return recipe
    except Refusal as refusal:
        if cut == shape or refusal.__cause__ is None:
            raise
    return recognize(original.precise, shapes, shape)


# Both hold a reason in place of a refusal. A program's text says all that the layer does, and many layers share one.
_by_program: dict[Hashable, Recipe | str] = {}


@functools.lru_cache(1024)
def _slot(key: Hashable) -> list[Plan | str]:
    return []


def _planned(original: Original, arrays: Sequence[Array], x: Array) -> Plan:
    with watching(None):
        program, result = jax.make_jaxpr(original.call, return_shape=True)(arrays, x)
    if any(isinstance(constant, jax.core.Tracer) for constant in program.consts):
        raise Refusal("reads a traced value that is neither its input nor its parameter")
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise Refusal(_NOT_ONE_ARRAY)
    key = str(program), *(np.asarray(constant).tobytes() for constant in program.consts)
    if key not in _by_program:
        try:
            _by_program[key] = _recipe_for(original, program)
        except Refusal as refusal:
            _by_program[key] = str(refusal)
    recipe = _by_program[key]
    if isinstance(recipe, str):
        raise Refusal(recipe)
    last = next(e for e in program.eqns if program.jaxpr.outvars[0] in e.outvars)
    return Plan(recipe, result.dtype, last if last.primitive.name in ("sharding_constraint", "reshard") else None)


def plan(key: Hashable, original: Callable[[], Original], arrays: Sequence[Array], x: Array) -> Plan:
    """The plan for a call, or a `Refusal`. Layers with equal keys do the same, which spares an eager call the trace."""
    slot = _slot((key, *map(jax.typeof, (*arrays, x)), jax.sharding.get_abstract_mesh()))
    if not slot:
        try:
            slot.append(_planned(original(), arrays, x))
        except Refusal as refusal:
            slot.append(str(refusal))
    if isinstance(slot[0], str):
        raise Refusal(slot[0])
    return slot[0]


def is_plain_call(args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether a call has one input, and otherwise only settings. With a mask, say, the class's own code must run."""
    settings = (*args[1:], *kwargs.values())
    is_input = bool(args) and isinstance(args[0], Array | np.ndarray) and jnp.issubdtype(args[0].dtype, jnp.floating)
    return is_input and args[0].size > 1 and all(isinstance(a, _SETTINGS) for a in settings)  # type: ignore[attr-defined]


_SETTINGS = (type(None), bool, int, float, str, type, np.dtype, jax.sharding.Sharding, jax.sharding.PartitionSpec)
_NAMES = re.compile(r"norm(?!al(?!i[sz]))|^rms", re.IGNORECASE)
_SCALES, _BIASES = {"scale", "weight", "w", "gamma", "g"}, {"bias", "beta", "b", "offset", "shift"}


def looks_like_a_norm(cls: type, shapes: dict[str, Shape]) -> bool:
    """For a layer that is no norm of Flax's or ours. `shapes` are those of all its arrays, by path."""
    if cls.__module__.startswith(("flax.", "jaxnorm.")) or len(shapes) > 4:
        return False
    vectors = all(max(shape, default=0) == math.prod(shape) for shape in shapes.values())
    by_arrays = vectors and bool(shapes.keys() & _SCALES) and shapes.keys() <= _SCALES | _BIASES
    return by_arrays or (_NAMES.search(cls.__name__) is not None and not any("/" in path for path in shapes))


def checked_classes(classes: Sequence[type] | type, base: type) -> tuple[type, ...]:
    classes = (classes,) if isinstance(classes, type) else tuple(classes)
    if wrong := [cls for cls in classes if not (isinstance(cls, type) and issubclass(cls, base))]:
        raise TypeError(f"convert: classes holds {wrong[0]!r}. Pass subclasses of {base.__module__}.{base.__name__}.")
    return classes


def refusal_message(cls: type, path: str, refusal: Refusal) -> str:
    return f"convert: {cls.__name__} at {path} {refusal}. Leave it out of classes."


def not_named(cls: type) -> str:
    return f"{cls.__name__} looks like a norm. To take it over, pass classes=[{cls.__name__}]"
