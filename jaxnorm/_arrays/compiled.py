"""Compile each public function as one program."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data, as_array

P = ParamSpec("P")
R = TypeVar("R")

_SIMPLE = frozenset({type(None), bool, int, float, str})


def hashable(value: object) -> Hashable:
    """An option as a key of `jit`'s cache."""
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(map(hashable, value)) if isinstance(value, list | tuple | range | set) else value


def _is_traced(value: object) -> bool:
    """Whether an argument is a value of an outer trace, or a record of arrays such as `Moments`."""
    return isinstance(value, jax.core.Tracer) or dataclasses.is_dataclass(value) or hasattr(value, "_fields")


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Jit `function`. Its parameters of type `Data` arrive as JAX arrays, and its options are static.

    An eager call then costs one dispatch, and its checks run once for each shape.
    """
    caller, parameters = function.__name__, inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    data = {name for name, kind in typing.get_type_hints(function).items() if kind in (Data, Data | None)}

    def run(static: tuple[tuple[str, Hashable], ...], traced: dict[str, object]) -> R:
        with called_as(caller):
            return function(**traced, **dict(static))  # type: ignore[call-arg, arg-type]

    run.__name__ = caller  # Profiles and compiled programs show this name.
    jitted = jax.jit(run, static_argnums=0)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            return function(*args, **kwargs)  # This raises Python's own TypeError.
        static: list[tuple[str, Hashable]] = []
        traced: dict[str, object] = {}
        for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
            if name in data and isinstance(value, jax.Array):
                traced[name] = value
            elif name in data and value is not None:
                with called_as(caller):
                    traced[name] = as_array(typing.cast(Data, value), name)
            elif type(value) in _SIMPLE:
                static.append((name, value))
            elif _is_traced(value):
                traced[name] = value
            else:
                static.append((name, hashable(value)))
        return jitted(tuple(static), traced)

    return call
