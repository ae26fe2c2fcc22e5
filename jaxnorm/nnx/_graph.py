"""Find the layers of a model, and change their classes."""

from typing import TypeVar

from flax import nnx

from jaxnorm._layers.report import path_name

M = TypeVar("M", bound=nnx.Module)
T = TypeVar("T")


def find(model: nnx.Module, *kinds: type[T]) -> dict[str, T]:
    """The layers or variables of some kinds, each once, by path."""
    return {path_name(path): node for path, node in nnx.iter_graph(model) if isinstance(node, kinds)}


def become(layer: nnx.Module, cls: type[nnx.Module]) -> None:
    """Change a layer's class in place, so that all that refer to it follow."""
    object.__setattr__(layer, "__class__", cls)


def seen_as(layer: nnx.Module, cls: type[M]) -> M:
    """A layer of class `cls` with the same options and the very same variables."""
    view = object.__new__(cls)
    vars(view).update(vars(layer))
    return view
