"""Compile each public function as one program. Its annotations say how each argument gets there."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Hashable
from typing import Annotated, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array

from jaxnorm._arrays.errors import bad_value, called_as
from jaxnorm._arrays.inputs import Data, as_array, as_ids, as_input
from jaxnorm._arrays.pieces import Pieces
from jaxnorm._arrays.sharding import outside_reduced

P = ParamSpec("P")
R = TypeVar("R")


class _AtLeast(NamedTuple):
    bound: float


# Numbers that may change from call to call, as on a schedule. They are traced, so a new value compiles nothing.
NonNegative: TypeAlias = Annotated[float | Array, _AtLeast(0)]
AtLeastOne: TypeAlias = Annotated[float | Array, _AtLeast(1)]

# An input from which no mean is taken, so the digits that float32 has no room for do not matter.
Rounded: TypeAlias = Annotated[Data, "rounded"]

# Labels that count from 0.
Ids: TypeAlias = Annotated[Data, "ids"]

_SIMPLE = frozenset({type(None), bool, int, float, str})
Reader = Callable[[object, str], object]


def hashable(value: object) -> Hashable:
    """An option as a key of `jit`'s cache."""
    if isinstance(value, np.ndarray | Array):
        value = value.tolist()
    return tuple(map(hashable, value)) if isinstance(value, list | tuple | range | set) else value


def _is_traced(value: object) -> bool:
    """Whether an argument is a value of an outer trace, or a record of arrays such as `Moments`."""
    return isinstance(value, jax.core.Tracer) or dataclasses.is_dataclass(value) or hasattr(value, "_fields")


def read_number(value: object, name: str, least: float = 0) -> float | Array:
    """A number or a scalar array, which may be held in a variable. A traced one cannot be checked."""
    if hasattr(value, "__jax_array__") and not isinstance(value, Array):
        value = value.__jax_array__()
    if isinstance(value, jax.core.Tracer):
        return typing.cast(Array, value)
    number = value.item() if isinstance(value, Array | np.ndarray | np.generic) and value.size == 1 else value
    if not (isinstance(number, int | float) and number >= least):
        raise bad_value(f"{name} is {number!r}, but must be {least} or more.")
    return float(number)


def _readers(function: Callable[..., object]) -> dict[str, Reader]:
    """How to read each parameter that is traced. A required array is the input, whose every digit counts."""
    hints = typing.get_type_hints(function, include_extras=True)
    for hint in list(hints.values()):
        if typing.get_origin(hint) is typing.Unpack:
            hints |= typing.get_type_hints(typing.get_args(hint)[0], include_extras=True)
    known: dict[object, Callable[..., object]] = {
        Data: as_input,
        Data | None: as_array,
        Rounded: as_array,
        Ids: as_ids,
        NonNegative: read_number,
        AtLeastOne: functools.partial(read_number, least=1),
    }
    return {name: known[hint] for name, hint in hints.items() if hint in known}


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Jit `function`. Parameters of type `Data`, `NonNegative` or `AtLeastOne` are traced, and other options static.

    An eager call then costs one dispatch, and its checks run once for each shape.
    """
    caller, parameters, readers = function.__name__, inspect.signature(function).parameters.values(), _readers(function)
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    data = {name for name, reader in readers.items() if reader in (as_input, as_array, as_ids)}

    def run(static: tuple[tuple[str, Hashable], ...], traced: dict[str, object]) -> R:
        with called_as(caller):
            return outside_reduced(lambda arrays: function(**arrays, **dict(static)), traced)  # type: ignore[call-arg, arg-type]

    run.__name__ = caller  # Profiles and compiled programs show this name.
    jitted = jax.jit(run, static_argnums=0)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            return function(*args, **kwargs)  # This raises Python's own TypeError.
        static: list[tuple[str, Hashable]] = []
        traced: dict[str, object] = {}
        for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
            if name in data and (value is None or isinstance(value, Array | Pieces)):
                traced[name] = value
            elif name in readers:
                with called_as(caller):
                    traced[name] = readers[name](value, name)
            elif type(value) in _SIMPLE:
                static.append((name, value))
            elif _is_traced(value):
                traced[name] = value
            else:
                static.append((name, hashable(value)))
        return jitted(tuple(static), traced)

    return call
