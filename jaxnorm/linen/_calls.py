"""Recognize an intercepted call of a linen layer, and run another class's code in its place."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias, cast

from flax import linen, traverse_util
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict
from jax import Array

from jaxnorm._layers.recalibration import AddedOptions
from jaxnorm._layers.takeover import looks_like_a_norm
from jaxnorm.linen._batch import BatchNorm
from jaxnorm.linen._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm

Call: TypeAlias = Callable[..., object]
Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]

OURS: dict[type[linen.Module], type[linen.Module]] = {
    linen.BatchNorm: BatchNorm,
    linen.GroupNorm: GroupNorm,
    linen.InstanceNorm: InstanceNorm,
    linen.LayerNorm: LayerNorm,
    linen.RMSNorm: RMSNorm,
}

_MARK = "jaxnorm at "


def defining_class(context: InterceptorContext, classes: Iterable[type[linen.Module]]) -> type[linen.Module] | None:
    """The one of `classes` whose own `__call__` this is. A subclass's method runs on its way to it."""
    function = getattr(context.orig_method, "func", None)
    for cls in classes:
        if isinstance(context.module, cls) and function is inspect.unwrap(cls.__call__):
            return cls
    return None


def added_options(layer: linen.Module) -> AddedOptions:
    return AddedOptions(*(getattr(layer, name) for name in AddedOptions._fields if isinstance(layer, BatchNorm)))


def call_as(cls: type[linen.Module], layer: linen.Module, args: Args, kwargs: Kwargs, **fields: object) -> object:
    """Run the `__call__` of `cls` with the layer's options and variables."""
    own = vars(layer)
    if not isinstance(layer, cls):  # In a subclass of Flax's layer, the names of our options may mean something else.
        added = {f.name for f in dataclasses.fields(cls)} - {f.name for f in dataclasses.fields(cls.__bases__[-1])}
        own = {name: value for name, value in own.items() if name not in added}
    view = object.__new__(cls)
    vars(view).update(own, **fields)
    return inspect.unwrap(cls.__call__)(view, *args, **kwargs)


def input_of(args: Args, kwargs: Kwargs) -> Array:
    """The x of a call of a norm."""
    return cast(Array, args[0] if args else kwargs["x"])


def uses_running_average(layer: linen.Module, args: Args, kwargs: Kwargs) -> bool:
    passed = args[1] if len(args) > 1 else kwargs.get("use_running_average")
    return bool(linen.merge_param("use_running_average", vars(layer)["use_running_average"], passed))


def own_arrays(layer: linen.Module, *collections: str) -> dict[str, Array]:
    """The layer's variables and its children's, by path and without their boxes."""
    trees = (linen.unbox(layer.variables.get(name, {})) for name in collections)
    flat = {path: a for tree in trees for path, a in traverse_util.flatten_dict(tree, sep="/").items()}
    return {path: a for path, a in flat.items() if a is not None}


def is_lookalike(layer: linen.Module) -> bool:
    """Whether a layer that is no norm of Flax's or ours looks like one."""
    arrays = own_arrays(layer, "params", "batch_stats")
    return looks_like_a_norm(type(layer), {name: getattr(a, "shape", ()) for name, a in arrays.items()})


def marked(variables: VariableDict) -> VariableDict:
    """The variables with an empty entry in each batch norm, which is named after its path.

    `linen.jit` shares one trace among equal blocks, whatever their names. The marks make their variables differ.
    """
    flat = traverse_util.flatten_dict(variables.get("batch_stats", {}), keep_empty_nodes=True)
    marks = {(*path[:-1], _MARK + "/".join(path)): None for path in flat if path[-1] == "mean"}
    return {**variables, "batch_stats": traverse_util.unflatten_dict(flat | marks)} if marks else variables


def is_marked(layer: linen.Module) -> bool:
    return any(name.startswith(_MARK) for name in layer.variables.get("batch_stats", {}))


def unmarked(tree: Mapping[str, object]) -> Mapping[str, object]:
    kept = {k: unmarked(v) if isinstance(v, Mapping) else v for k, v in tree.items() if not k.startswith(_MARK)}
    return type(tree)(kept)  # type: ignore[call-arg]
