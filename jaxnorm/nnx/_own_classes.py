"""A user's own norm class in nnx, as `convert` takes it over."""

import functools
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxnorm._arrays.axes import Shape
from jaxnorm._layers import takeover
from jaxnorm._layers.examination import noted
from jaxnorm._layers.recipe import Refusal
from jaxnorm._layers.takeover import Original
from jaxnorm._layers.trials import Function, recognize
from jaxnorm.nnx._graph import become, find


def array_shapes(layer: nnx.Module) -> dict[str, Shape]:
    variables = find(layer, nnx.Variable).items()
    return {path[1:]: getattr(a, "shape", ()) for path, a in variables if not isinstance(a, nnx.RngState)}


def _graph_and_arrays(layer: nnx.Module) -> tuple[Hashable, list[Array]]:
    """Many layers keep the `Rngs` that they were built with. Those are no parameters."""
    graph, *states = nnx.split(layer, nnx.RngState, ...)
    return graph, jax.tree.leaves(states[1])


def _as_function(layer: nnx.Module, settings: Sequence[object], keywords: dict[str, object]) -> Function:
    graph, *states = nnx.split(layer, nnx.RngState, ...)
    random, state = states
    structure, (kinds, streams) = jax.tree.structure(state), jax.tree.flatten(jax.eval_shape(lambda: random))

    def call(arrays: Sequence[Array], x: Array) -> Array:
        unused = jax.tree.unflatten(streams, [jnp.zeros(kind.shape, kind.dtype) for kind in kinds])
        copy = nnx.merge(graph, unused, jax.tree.unflatten(structure, arrays))
        before = jax.tree.leaves(nnx.state(copy))
        if isinstance(copy, TakenOver):
            become(copy, type(copy).__bases__[1])
        y = cast(Callable[..., Array], copy)(x, *settings, **keywords)
        after = jax.tree.leaves(nnx.state(copy))
        if len(after) != len(before) or any(a is not b for a, b in zip(after, before, strict=True)):
            raise Refusal("changes its own state when it is called")
        return y

    return call


def _original(layer: nnx.Module, settings: Sequence[object], keywords: dict[str, object]) -> Original:
    precise = nnx.clone(layer)
    for module in find(precise, nnx.Module).values():
        vars(module).update({name: takeover.in_float32(option) for name, option in vars(module).items()})
    return Original(_as_function(layer, settings, keywords), _as_function(precise, settings, keywords))


@functools.cache
def _log_once(message: str) -> None:
    logging.getLogger("jaxnorm").warning("%s", message)


class TakenOver(nnx.Module):
    """Stands before a user's class. A new kind of input, or a changed attribute, is tried anew before ours runs."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        reason = "was called with further arrays"
        if takeover.is_plain_call(args, kwargs):
            (graph, arrays), x = _graph_and_arrays(self), cast(Array, args[0])
            key = graph, args[1:], *kwargs.items()
            try:
                plan = takeover.plan(key, lambda: _original(self, args[1:], kwargs), arrays, x)
            except Refusal as refusal:
                reason = str(refusal)
            else:
                return noted(vars(self).get("diagnosed_as", ""), self, plan.recipe, x, plan(arrays, x))
        _log_once(f"convert: for one kind of call, {type(self).__name__} runs its own code, as it {reason}.")
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def _likely_calls(layer: nnx.Module) -> Iterator[tuple[list[Shape], Shape]]:
    """The shapes of the layer's arrays and of an input. Stacking for `scan` adds axes to the arrays."""
    shapes = [a.shape for a in _graph_and_arrays(layer)[1]]
    sizes = [size for size in vars(layer).values() if type(size) is int and size > 1]
    for stacked in (1, 0, 2):
        if stacked and not (shapes and min(map(len, shapes)) > stacked):
            continue
        own = [shape[stacked:] for shape in shapes]
        largest = max(own, key=math.prod, default=())
        widths = [math.prod(largest)] if math.prod(largest) > 1 else [*sorted(sizes, reverse=True), 96]
        if len(features := tuple(size for size in largest if size > 1)) > 1:
            yield own, (3, 5, *features)
        for width in widths:
            for shape in (
                (3, 5, width),
                (3, 5, 7, width),
                (3, width),
                (3, width, 5, 7),
                (3, width, 5),
                (3, 2, 5, 7, width),
            ):
                yield own, shape


_verdicts: dict[object, Refusal | None] = {}


def _refusal(layer: nnx.Module) -> Refusal | None:
    """None if any likely call is recognized. Otherwise the first refusal that is more than a wrong shape."""
    function, refusals = _original(layer, (), {}).precise, []
    for shapes, shape in _likely_calls(layer):
        try:
            recognize(function, shapes, shape)
        except Refusal as refusal:
            refusals.append(refusal)
            if sum(found.__cause__ is None for found in refusals) == 2:
                break
        else:
            return None
    return min(refusals, key=lambda refusal: refusal.__cause__ is not None)


def check_before_use(layer: nnx.Module, path: str) -> None:
    """Refuse a class at once, although its real inputs are not known yet."""
    graph, arrays = _graph_and_arrays(layer)
    key = graph, *(a.shape for a in arrays)
    if key not in _verdicts:
        _verdicts[key] = _refusal(layer)
    if (refusal := _verdicts[key]) is not None:
        raise ValueError(takeover.refusal_message(type(layer), path, refusal))
