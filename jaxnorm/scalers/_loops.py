"""The inner loops over host data, compiled by Numba."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from jaxnorm._numba import cached

_LINE = 512  # Short rows are joined into lines of about this length, so that the loops vectorize.


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` for the dtypes of its first and last argument, which are all that varies."""
    versions: dict[tuple[np.dtype, np.dtype], Callable[..., None]] = {}

    def call(*args: Any) -> None:
        dtypes = args[0].dtype, args[-1].dtype
        if dtypes not in versions:
            signature = tuple(map(numba.typeof, args))
            jit = functools.partial(numba.njit, [signature], nogil=True, error_model="numpy", fastmath={"contract"})
            versions[dtypes] = cached(jit, function, "_".join(dtype.name for dtype in dtypes))
        versions[dtypes](*args)

    return call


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


scan, affine = _compiled(_scan), _compiled(_affine)
