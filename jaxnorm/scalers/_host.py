"""Passes over host data, in float64 and a chunk at a time, so that 64-bit values keep their precision."""

import functools
import logging
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxnorm._arrays.axes import Axes, others
from jaxnorm._math.merging import recentred

_CHUNK = 1 << 19  # elements


@functools.cache
def _inner_loops() -> Any:
    """The two inner loops: compiled by Numba, or in NumPy where that cannot be imported."""
    try:
        from jaxnorm.scalers import _loops
    except Exception as failure:
        logging.getLogger("jaxnorm").warning("jaxnorm's scalers run slower, as Numba failed to import: %s", failure)
        return SimpleNamespace(scan=_scan_in_numpy, affine=_affine_in_numpy)
    return _loops


def _scan_in_numpy(x: np.ndarray, weights: np.ndarray, sums: np.ndarray, extremes: np.ndarray) -> None:
    if not len(x):
        return
    weight = ~np.isnan(x) * (weights[:, None] if len(weights) else 1.0)
    seen = weight > 0
    first = np.where(seen.any(0), x[seen.argmax(0), np.arange(x.shape[1])], 0)
    x, sums[0] = np.where(seen, x, first), first
    deviation = (x.astype(np.longdouble) - sums[0]).astype(np.float64)
    sums[1:] = weight.sum(0), (weight * deviation).sum(0), (weight * deviation * deviation).sum(0)
    extremes[:] = x.min(0), x.max(0)


def _affine_in_numpy(
    x: np.ndarray, terms: np.ndarray, shift: float, least: float, most: float, out: np.ndarray
) -> None:
    high, low, factor = terms
    out[...] = np.clip((x.astype(np.longdouble) - high - low) * factor + shift, least, most)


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
        _inner_loops().scan(chunk, _UNWEIGHTED if weights is None else plain(weights[part]), sums, extremes)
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
    _inner_loops().affine(chunk, terms, float(shift), float(least), float(most), out)
    return out


def map_rows(
    write: Callable[[np.ndarray, np.ndarray], Any], x: np.ndarray, axes: Axes, dtype: Any, for_blas: bool = False
) -> np.ndarray:
    """Call `write(chunk, out)` on all of x, as rows of features."""
    rows = as_rows(x, axes)
    out = aligned(rows.shape, dtype)
    list((map if for_blas else in_parallel)(lambda part: write(rows[part], out[part]), chunks(rows, for_blas)))
    return from_rows(out, x.shape, axes)
