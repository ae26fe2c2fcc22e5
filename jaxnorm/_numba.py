"""Numba's disk cache, made safe for code that spans files, for shared folders, and against damage."""

import contextlib
import functools
import types
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target

Compiled = TypeVar("Compiled")


@functools.cache
def _processor() -> str:
    """A short name for the instruction sets that Numba compiles for here."""
    return f"{zlib.crc32(repr(cpu_target.target_context.codegen().magic_tuple()).encode()):08x}"


def cached(
    decorator: Callable[..., Callable[[Callable[..., object]], Compiled]], function: Callable[..., object], tag: str
) -> Compiled:
    """`decorator(cache=True)(function)`, with cache files of its own for each `tag` and processor.

    Numba names the files after the function, and watches only that function's source file. Two processes
    that add different entries to one index can also overwrite each other's code. The decorator must compile
    at once, so that trouble with the cache shows here, where it costs only a compilation.
    """
    named = types.FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{tag}_{_processor()}"
    try:
        return decorator(cache=True)(named)
    except Exception:  # A cut file can raise almost anything as it is read. An error in the code is raised again below.
        with contextlib.suppress(RuntimeError, OSError):  # There may be no folder that can be written.
            for file in Path(FunctionCache(named).cache_path).glob(f"*.{named.__qualname__}-*"):
                file.unlink()
        return decorator(cache=False)(named)
