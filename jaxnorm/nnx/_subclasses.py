"""The classes that a user's class becomes. A subclass of a Flax layer keeps its own methods, and its super() changes.

They are made on demand. Their names say how, so that pickle finds them in another process too.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import cast

from flax import nnx
from jax import Array

from jaxnorm.nnx._batch import BatchNorm, RunningNorm
from jaxnorm.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.nnx._own_classes import TakenOver

OURS: dict[type[nnx.Module], type[nnx.Module]] = {
    nnx.BatchNorm: BatchNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.InstanceNorm: InstanceNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
}


def flax_base(cls: type[nnx.Module]) -> type[nnx.Module]:
    return next(base for base in cls.__mro__ if base in OURS)


def _named(maker: str, cls: type[nnx.Module], *bases: type) -> type[nnx.Module]:
    qualified = f"{maker} {cls.__module__}:{cls.__qualname__}".replace(".", "/")  # Pickle splits names at dots.
    return type(cls.__name__, bases, {"__module__": __name__, "__qualname__": qualified})


@functools.cache
def converted(cls: type[nnx.Module]) -> type[nnx.Module]:
    return OURS.get(cls) or _named("converted", cls, cls, OURS[flax_base(cls)])


class _AlwaysInfers(nnx.BatchNorm):
    """Stands between a subclass and Flax's layer."""

    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        return super().__call__(x, True, mask=mask)


class FrozenSubclass(nnx.Module):
    """Stands before a subclass, which may skip super() and call `nnx.BatchNorm.__call__` by name."""

    mean: nnx.Variable[Array]
    var: nnx.Variable[Array]
    use_running_average = property(lambda self: True, lambda self, value: None)

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = cast(Callable[..., object], super().__call__)  # type: ignore[misc]
        bound = inspect.signature(call).bind(*args, **kwargs)
        if "use_running_average" in bound.signature.parameters:
            bound.arguments["use_running_average"] = True
        elif "use_running_average" in kwargs:
            bound = bound.signature.bind(*args, **kwargs | {"use_running_average": True})
        mean, var = self.mean.get_value(), self.var.get_value()
        y = call(*bound.args, **bound.kwargs)
        if self.mean.get_value() is not mean or self.var.get_value() is not var:
            self.mean.set_value(mean)
            self.var.set_value(var)
            raise ValueError(
                f"freeze: {type(self).__name__} updates its statistics although it is frozen. "
                "Let it call super().__call__, or call it in evaluation mode."
            )
        return y


def is_frozen(layer: nnx.Module) -> bool:
    return isinstance(layer, FrozenSubclass) or (isinstance(layer, RunningNorm) and layer.frozen)


@functools.cache
def frozen(cls: type[nnx.Module]) -> type[nnx.Module]:
    between = () if issubclass(cls, BatchNorm) or cls is nnx.BatchNorm else (_AlwaysInfers,)
    return cls if issubclass(cls, FrozenSubclass) else _named("frozen", cls, FrozenSubclass, cls, *between)


@functools.cache
def taken_over(cls: type[nnx.Module]) -> type[nnx.Module]:
    return _named("taken_over", cls, TakenOver, cls)


def __getattr__(name: str) -> type[nnx.Module]:
    maker, _, original = name.partition(" ")
    if not original or "<locals>" in original:
        raise AttributeError(name)
    module, _, qualified = original.partition(":")
    own = module == __name__.replace(".", "/")
    cls = __getattr__(qualified) if own else pkgutil.resolve_name(original.replace("/", "."))
    return {"converted": converted, "frozen": frozen, "taken_over": taken_over}[maker](cls)
