"""Host data as chunks of rows, and the threads and loops that work on them."""

import contextlib
import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axes, Shape, others, size_of

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

LARGE = 1 << 19  # The elements in a chunk for a compiled loop, which makes one pass.
CACHED = 1 << 15  # The elements in a chunk that NumPy goes over many times.


@functools.cache
def inner_loops() -> ModuleType:
    try:
        from jaxnorm.scalers._core import loops
    except Exception as failure:
        from jaxnorm.scalers._core import plain_loops

        logging.getLogger("jaxnorm").warning("jaxnorm's scalers run slower, as Numba failed to import: %s", failure)
        return plain_loops
    return loops


def as_rows(x: np.ndarray, axes: Axes) -> np.ndarray:
    """x as (rows, features). It is a view where the reduced axes lead."""
    if x.ndim == 2 and axes == (0,):
        return x
    kept = others(x.ndim, axes)
    return x.transpose(axes + kept).reshape(size_of(x.shape, axes), size_of(x.shape, kept))


def from_rows(rows: np.ndarray, shape: Shape, axes: Axes) -> np.ndarray:
    if len(shape) == 2 and axes == (0,):
        return rows
    order = axes + others(len(shape), axes)
    return rows.reshape([shape[i] for i in order]).transpose(np.argsort(order))


def plain(chunk: np.ndarray) -> np.ndarray:
    """Contiguous, read-only and of one of a few dtypes, which are all that the loops are compiled for."""
    dtype = chunk.dtype if chunk.dtype.char in "fdlLqQ" else np.float32 if chunk.itemsize < 4 else np.float64
    view = np.ascontiguousarray(chunk, dtype).view()
    view.setflags(write=False)
    return view


def aligned(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """An empty array that JAX can take over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < LARGE // 4:  # Copying is cheaper than aligning.
        return np.empty(shape, dtype)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def slices(rows: np.ndarray, elements: int, fewest_rows: int = 64) -> list[slice]:
    """Chunks of equal size, and an even number of them for the threads. They do not depend on the machine."""
    if rows.size <= max(min(elements, LARGE // 2), CACHED):
        return [slice(None)]
    step = max(-(-len(rows) // (rows.size // elements // 2 * 2 + 2)), fewest_rows)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


_THREADS = min(os.cpu_count() or 1, 8)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as a fork inherits no threads."""
    return ThreadPoolExecutor(_THREADS)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """The results in order. Bad values raise no warning in the threads, as the callers check for them."""
    return (
        map(function, items) if len(items) < 2 else _pool(os.getpid()).map(np.errstate(all="ignore")(function), items)
    )


@functools.cache
def _blas(process: int) -> "tuple[threading.Lock, ThreadpoolController]":
    from threadpoolctl import ThreadpoolController

    return threading.Lock(), ThreadpoolController()


@contextlib.contextmanager
def _without_blas_threads() -> Iterator[None]:
    lock, controller = _blas(os.getpid())
    with lock, controller.limit(limits=1, user_api="blas"):
        yield


def with_blas(function: Callable[[slice], Result], rows: np.ndarray) -> Iterator[Result]:
    """Call a function of matrix products on each chunk.

    BLAS's own threads gain little on narrow matrices, and leave the other work on a chunk to one core.
    So narrow chunks go to our threads, and meanwhile BLAS has none.
    """
    parts = slices(rows, 4 * CACHED, fewest_rows=2048)
    if rows.size < LARGE or rows.shape[1] > 256:
        yield from map(function, parts)
    else:
        with _without_blas_threads():
            yield from in_parallel(function, parts)
