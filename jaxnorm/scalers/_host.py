"""Passes over host data, in float64 and a chunk at a time, so that 64-bit values keep their precision."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from jaxnorm._arrays.axes import Axes, others
from jaxnorm._math.merging import recentred
from jaxnorm._numba import cached

_CHUNK = 1 << 19  # elements
_LINE = 512  # short rows are joined into lines of about this length, so that the loops vectorize


@functools.cache
def _kernel(function: Callable[..., None], *dtypes: np.dtype) -> Any:
    jit = functools.partial(numba.njit, nogil=True, error_model="numpy", fastmath={"contract"})
    return cached(jit, function, "_".join(dtype.name for dtype in dtypes))


def _minus(value: Any, high: float, low: float) -> float:
    """value − (high + low) in float64. A 64-bit integer goes in two halves, as it may not fit."""
    return float(np.longdouble(value) - high - low)


@overload(_minus, strict=False)
def _compiled_minus(value: Any, high: Any, low: Any) -> Any:
    if value in (numba.int64, numba.uint64):
        bits, rest = value.cast_python_value(11), value.cast_python_value(2047)
        return lambda value, high, low: (np.float64(value >> bits) * 2048 - high) + (np.float64(value & rest) - low)
    return lambda value, high, low: (np.float64(value) - high) - low


def _scan(x: Any, weights: Any, sums: Any, extremes: Any) -> None:
    """Each column's origin, count, Σ(x − origin) and Σ(x − origin)², and its extremes, skipping NaN."""
    columns, weighted = x.shape[1], len(weights) > 0
    line = columns if weighted else columns * max(_LINE // columns, 1)
    origin, count, shifts, squares = np.zeros(line), np.zeros(line), np.zeros(line), np.zeros(line)
    least, most = np.zeros(line, x.dtype), np.zeros(line, x.dtype)
    for j in range(columns):
        for i in range(len(x)):
            if x[i, j] == x[i, j] and not (weighted and weights[i] == 0):
                sums[0, j], extremes[0, j], extremes[1, j] = x[i, j], x[i, j], x[i, j]
                break
        for k in range(j, line, columns):
            origin[k], least[k], most[k] = sums[0, j], extremes[0, j], extremes[1, j]
    flat = x.ravel()
    for i in range(-(-len(flat) // line)):
        values, weight = flat[i * line : (i + 1) * line], weights[i] if weighted else 1.0
        for k in range(len(values) if weight > 0 else 0):
            value = values[k]
            deviation = _minus(value, origin[k], 0.0) if value == value else 0.0
            count[k] += weight if value == value else 0.0
            shifts[k] += weight * deviation
            squares[k] += weight * deviation * deviation
            least[k] = value if value < least[k] else least[k]
            most[k] = value if value > most[k] else most[k]
    for j in range(columns):
        for k in range(j, line, columns):
            sums[1, j], sums[2, j], sums[3, j] = sums[1, j] + count[k], sums[2, j] + shifts[k], sums[3, j] + squares[k]
            extremes[0, j], extremes[1, j] = min(extremes[0, j], least[k]), max(extremes[1, j], most[k])


def _affine(x: Any, terms: Any, shift: float, least: float, most: float, out: Any) -> None:
    columns = x.shape[1]
    line = columns * max(_LINE // columns, 1)
    high, low, factor = np.empty(line), np.empty(line), np.empty(line)
    for j in range(columns):
        for k in range(j, line, columns):
            high[k], low[k], factor[k] = terms[0, j], terms[1, j], terms[2, j]
    flat, flat_out = x.ravel(), out.ravel()
    for start in range(0, len(flat), line):
        values, results = flat[start : start + line], flat_out[start : start + line]
        for k in range(len(values)):
            y = _minus(values[k], high[k], low[k]) * factor[k] + shift
            y = least if y < least else y
            results[k] = most if y > most else y


def as_rows(x: np.ndarray, axes: Axes) -> np.ndarray:
    """x as (members, features): a view where the reduced axes lead."""
    if x.ndim == 2 and axes == (0,):
        return x
    kept = others(x.ndim, axes)
    return x.transpose(axes + kept).reshape(math.prod(x.shape[i] for i in axes), math.prod(x.shape[i] for i in kept))


def from_rows(rows: np.ndarray, shape: tuple[int, ...], axes: Axes) -> np.ndarray:
    if len(shape) == 2 and axes == (0,):
        return rows
    order = axes + others(len(shape), axes)
    return rows.reshape([shape[i] for i in order]).transpose(np.argsort(order))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as a fork inherits no threads."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8))


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    items = list(items)
    return list((_pool(os.getpid()).map if len(items) > 1 else map)(function, items))


def chunks(rows: np.ndarray, for_blas: bool = False) -> list[slice]:
    """An even number of them for threads; or ones that stay in cache for BLAS, which has its own."""
    if rows.size <= _CHUNK // 2:
        return [slice(None)]
    step = max(_CHUNK // 4 // rows.shape[1], 1024) if for_blas else -(-len(rows) // (rows.size // _CHUNK // 2 * 2 + 2))
    step = max(step, 64)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def plain(chunk: np.ndarray) -> np.ndarray:
    """Contiguous, read-only and of one of a few dtypes, which are all that the kernels are compiled for."""
    dtype = chunk.dtype.newbyteorder("=")
    if dtype.char not in "fdlLqQ":
        dtype = np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    view = np.ascontiguousarray(chunk, dtype).view()
    view.setflags(write=False)
    return view


_UNWEIGHTED = plain(np.zeros(0))


@np.errstate(invalid="ignore")  # infinity is refused afterwards
def summarize(rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Each column's count, mean, standard deviation, minimum and maximum, as long doubles."""

    def scan(part: slice) -> np.ndarray:
        chunk = plain(rows[part])
        sums, extremes = np.zeros((4, rows.shape[1])), np.zeros((2, rows.shape[1]), chunk.dtype)
        _kernel(_scan, chunk.dtype)(chunk, _UNWEIGHTED if weights is None else plain(weights[part]), sums, extremes)
        return np.concatenate([sums, extremes], dtype=np.longdouble)

    first, *rest = in_parallel(scan, chunks(rows))
    for other in rest:  # move each chunk's sums to the first origin
        first[[0, 4, 5]] = np.where(first[1] > 0, first[[0, 4, 5]], other[[0, 4, 5]])
        step, seen = other[0] - first[0], other[1] > 0
        first[1:4] += other[1], *recentred(other[1], other[2], other[3], step)
        first[4:] = np.where(seen, (np.minimum(first[4], other[4]), np.maximum(first[5], other[5])), first[4:])
    origin, count = first[:2]
    shift, square = first[2:4] / (count + (count == 0))
    first[2], first[3] = origin + shift, np.sqrt(abs(square - shift * shift))
    return first[1:]


def quantiles(rows: np.ndarray, fractions: tuple[float, ...]) -> np.ndarray:
    """Each column's count and its quantiles, interpolated linearly, as long doubles."""

    @np.errstate(invalid="ignore")
    def of_block(start: int) -> np.ndarray:
        block = rows[:, start : start + width]
        columns = np.empty(block.shape[::-1], plain(block[:0]).dtype)
        for top in range(0, len(block), 2048):  # a transpose is fast only a cache-sized piece at a time
            columns[:, top : top + 2048] = block[top : top + 2048].T
        columns.sort()  # NaN goes last
        count = np.full(len(columns), len(block))
        for j in np.flatnonzero(np.isnan(columns[:, -1])):
            count[j] = np.searchsorted(columns[j], np.nan)
        position, which = np.multiply.outer(fractions, np.maximum(count - 1, 0)), np.arange(len(columns))
        below, above = (
            columns[which, round_(position).astype(int)].astype(np.longdouble) for round_ in (np.floor, np.ceil)
        )
        return np.vstack([count, below + np.where(above > below, above - below, 0) * (position % 1)])

    width = max(8, _CHUNK // len(rows))
    return np.hstack(in_parallel(of_block, range(0, rows.shape[1], width)))


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX can take over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _CHUNK // 4:  # copying is cheaper than aligning
        return np.empty(shape, dtype)
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def affine_terms(center: np.ndarray, factor: Any) -> np.ndarray:
    terms = np.empty((3, center.size))
    terms[0] = center.ravel()
    terms[1], terms[2] = center.ravel() - terms[0], np.ravel(factor)
    return terms


def affine(
    chunk: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
    shift: float = 0,
    least: float = -np.inf,
    most: float = np.inf,
) -> np.ndarray:
    """out = (chunk − center) · factor + shift, clipped."""
    chunk = plain(chunk)
    _kernel(_affine, chunk.dtype, out.dtype)(chunk, terms, float(shift), float(least), float(most), out)
    return out


def map_rows(
    write: Callable[[np.ndarray, np.ndarray], Any], x: np.ndarray, axes: Axes, dtype: Any, for_blas: bool = False
) -> np.ndarray:
    """Call `write(chunk, out)` on all of x, as rows of features."""
    rows = as_rows(x, axes)
    out = aligned(rows.shape, dtype)
    list((map if for_blas else in_parallel)(lambda part: write(rows[part], out[part]), chunks(rows, for_blas)))
    return from_rows(out, x.shape, axes)
