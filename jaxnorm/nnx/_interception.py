"""Step into the calls of a model's layers while a tool traces it.

nnx has no interceptors, and a subclass may call `nnx.BatchNorm.__call__` by name. So that method is swapped for
as long as the trace takes. Other threads' calls pass through.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from flax import nnx
from jax import Array

from jaxnorm._layers.recalibration import AddedOptions, watching
from jaxnorm.nnx._norms import Norm

_one_at_a_time = threading.RLock()


class Real(NamedTuple):
    """The method that was called, and the class that defines it."""

    cls: type[nnx.Module]
    call: Callable[..., Array]


def added_options(real: Real, layer: nnx.Module) -> AddedOptions:
    return AddedOptions(*(getattr(layer, name) for name in AddedOptions._fields if issubclass(real.cls, Norm)))


@contextlib.contextmanager
def _intercepted(cls: type[nnx.Module], instead: Callable[..., object]) -> Iterator[None]:
    real = Real(cls, vars(cls)["__call__"])

    @functools.wraps(real.call)
    def call(*args: object, **kwargs: object) -> object:
        return instead(real, *args, **kwargs) if watching.value else real.call(*args, **kwargs)

    type.__setattr__(cls, "__call__", call)
    try:
        yield
    finally:
        type.__setattr__(cls, "__call__", real.call)


def _no_dropout(real: Real, layer: nnx.Dropout, inputs: Array, **options: object) -> Array:
    return inputs


@contextlib.contextmanager
def intercepting(classes: Iterable[type[nnx.Module]], instead: Callable[..., object]) -> Iterator[None]:
    """Calls of `classes` go to `instead(real, layer, *args, **kwargs)`, and `Dropout` is off."""
    with _one_at_a_time, contextlib.ExitStack() as stack:
        stack.enter_context(_intercepted(nnx.Dropout, _no_dropout))
        for cls in classes:
            stack.enter_context(_intercepted(cls, instead))
        yield
