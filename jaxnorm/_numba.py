"""Numba's disk cache, made safe for code that spans files and for processes that start together."""

import types
from collections.abc import Callable
from typing import TypeVar

Compiled = TypeVar("Compiled")


def cached(
    decorator: Callable[..., Callable[[Callable[..., object]], Compiled]], function: Callable[..., object], tag: str
) -> Compiled:
    """`decorator(cache=True)(function)`, with cache files of its own for each `tag`.

    Numba names them after the function, and watches only that function's source file. Two processes
    that add different signatures to one index can also overwrite each other's entries.
    """
    named = types.FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{tag}"
    try:
        return decorator(cache=True)(named)
    except (RuntimeError, OSError):  # no folder can be written
        return decorator(cache=False)(named)
