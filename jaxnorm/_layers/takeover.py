"""Take over a user's own norm class, once trials have shown that ours computes the same."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxnorm._arrays.axes import Shape
from jaxnorm._layers.data_flow import all_jaxprs
from jaxnorm._layers.recalibration import watching
from jaxnorm._layers.recipe import Recipe, Refusal, follow
from jaxnorm._layers.trials import NOT_ONE_ARRAY, Function, recognize

_LONGEST = 16  # A trial input's axes are cut to this, where they hold no features.
_SETTINGS = (type(None), bool, int, float, str, type, np.dtype, jax.sharding.Sharding, jax.sharding.PartitionSpec)
_NAMES = re.compile(r"norm(?!al(?!i[sz]))|^rms", re.IGNORECASE)
_SCALES, _BIASES = {"scale", "weight", "w", "gamma", "g"}, {"bias", "beta", "b", "offset", "shift"}


class Original(NamedTuple):
    call: Function
    precise: Function  # the same, with float32 for each option that names a half-precision dtype


def in_float32(option: object) -> object:
    """The option that `Original.precise` has in this one's place."""
    names_dtype = isinstance(option, np.dtype | type | str)
    return jnp.float32 if names_dtype and option in (jnp.bfloat16, jnp.float16, "bfloat16", "float16") else option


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


# A program's text says all that a layer does, and many layers share one. Text stands for a refusal.
_by_program: dict[Hashable, Recipe | str] = {}


@functools.lru_cache(1024)
def _slot(key: Hashable) -> list[Plan | str]:
    """Room for one plan, which is forgotten when it has long gone unused."""
    return []


def _planned(original: Original, arrays: Sequence[Array], x: Array) -> Plan:
    with watching(None):
        program, result = jax.make_jaxpr(original.call, return_shape=True)(arrays, x)
    if any(isinstance(constant, jax.core.Tracer) for constant in program.consts):
        raise Refusal("reads a traced value that is neither its input nor its parameter")
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise Refusal(NOT_ONE_ARRAY)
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
