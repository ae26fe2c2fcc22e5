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

from jaxnorm._axes import Axes, others
from jaxnorm._numba import cached

_CHUNK = 1 << 19  # elements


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
    origin, count, shifts, squares = sums[0], sums[1], sums[2], sums[3]
    least, most = extremes[0], extremes[1]
    for j in range(x.shape[1]):
        for i in range(len(x)):
            if x[i, j] == x[i, j] and (len(weights) == 0 or weights[i] > 0):
                origin[j] = x[i, j]
                least[j] = most[j] = x[i, j]
                break
    for i in range(len(x)):
        row, weight = x[i], weights[i] if len(weights) else 1.0
        if weight > 0:
            for j in range(len(row)):
                present = row[j] == row[j]
                deviation = _minus(row[j], origin[j], 0.0) if present else 0.0
                count[j] += weight if present else 0.0
                shifts[j] += weight * deviation
                squares[j] += weight * deviation * deviation
            for j in range(len(row)):
                least[j] = row[j] if row[j] < least[j] else least[j]
                most[j] = row[j] if row[j] > most[j] else most[j]


def _affine(x: Any, terms: Any, shift: float, least: float, most: float, out: Any) -> None:
    high, low, factor = terms[0], terms[1], terms[2]
    for i in range(len(x)):
        row, result = x[i], out[i]
        for j in range(len(row)):
            y = _minus(row[j], high[j], low[j]) * factor[j] + shift
            y = least if y < least else y
            result[j] = most if y > most else y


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


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(function, items))


def chunks(rows: np.ndarray, least: int = 64) -> list[slice]:
    step = max(_CHUNK // max(rows.shape[1], 1), least)
    return [slice(start, start + step) for start in range(0, max(len(rows), 1), step)]


def plain(chunk: np.ndarray) -> np.ndarray:
    """Contiguous, read-only and of one of four dtypes, which are all that the kernels are compiled for."""
    dtype = chunk.dtype.newbyteorder("=")
    if dtype.char not in "fdlLqQ":
        dtype = np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    view = np.ascontiguousarray(chunk, dtype).view()
    view.flags.writeable = False
    return view


_UNWEIGHTED = plain(np.zeros(0))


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
        first[1:4] += other[1], other[2] + other[1] * step, other[3] + step * (2 * other[2] + other[1] * step)
        first[4:] = np.where(seen, (np.minimum(first[4], other[4]), np.maximum(first[5], other[5])), first[4:])
    origin, count = first[:2]
    shift, square = first[2:4] / np.where(count > 0, count, 1)
    first[3], first[2], first[1] = np.sqrt(np.maximum(square - shift * shift, 0)), origin + shift, count
    return first[1:]


def quantiles(rows: np.ndarray, fractions: tuple[float, ...]) -> np.ndarray:
    """Each column's count and its quantiles, interpolated linearly, as long doubles."""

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
        below, above = (columns[which, round_(position).astype(int)].astype(np.longdouble) for round_ in (np.floor, np.ceil))
        return np.vstack([count, below + np.where(above > below, above - below, 0) * (position % 1)])

    width = max(8, _CHUNK // len(rows))
    return np.hstack(in_parallel(of_block, range(0, max(rows.shape[1], 1), width)))


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX can take over on a CPU without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def affine_terms(center: np.ndarray, factor: Any) -> np.ndarray:
    terms = np.empty((3, center.size))
    terms[0] = center.ravel()
    terms[1], terms[2] = center.ravel() - terms[0], np.ravel(factor)
    return terms


def affine(
    chunk: np.ndarray, terms: np.ndarray, out: np.ndarray, shift: float = 0, least: float = -np.inf, most: float = np.inf
) -> np.ndarray:
    """out = (chunk − center) · factor + shift, clipped."""
    chunk = plain(chunk)
    _kernel(_affine, chunk.dtype, out.dtype)(chunk, terms, float(shift), float(least), float(most), out)
    return out


def map_rows(write: Callable[[np.ndarray, np.ndarray], Any], x: np.ndarray, axes: Axes, dtype: Any, threads: bool = True) -> np.ndarray:
    """Call `write(chunk, out)` on all of x, as rows of features."""
    rows = as_rows(x, axes)
    out = aligned(rows.shape, dtype)
    list((in_parallel if threads else map)(lambda part: write(rows[part], out[part]), chunks(rows)))
    return from_rows(out, x.shape, axes)
