"""The inner loops over host data, compiled by Numba. `plain_loops` defines what they compute."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import numba
import numpy as np
from numba.extending import overload

from jaxnorm._numba import cached

P = ParamSpec("P")

_LINE = 512  # Short rows are joined into lines of about this length, so that the loops vectorize.


def _compiled(function: Callable[P, None]) -> Callable[P, None]:
    """Compile `function` for the dtypes of its first and last argument, which are all that varies."""
    versions: dict[tuple[np.dtype, np.dtype], Callable[..., None]] = {}

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        dtypes = args[0].dtype, args[-1].dtype  # type: ignore[attr-defined]
        if dtypes not in versions:
            signature = tuple(map(numba.typeof, args))
            jit = functools.partial(numba.njit, [signature], nogil=True, error_model="numpy", fastmath={"contract"})
            versions[dtypes] = cached(jit, function, "_".join(dtype.name for dtype in dtypes))
        versions[dtypes](*args)

    return call


def _minus(value: float, high: float, low: float) -> float:
    """value − (high + low) in float64. Only compiled code calls this."""
    raise NotImplementedError


@overload(_minus, strict=False)
def _compiled_minus(value: numba.types.Type, high: object, low: object) -> Callable[..., float]:
    if value in (numba.int64, numba.uint64):  # These go in two halves, as they may not fit.
        bits, rest = value.cast_python_value(11), value.cast_python_value(2047)
        return lambda value, high, low: (np.float64(value >> bits) * 2048 - high) + (np.float64(value & rest) - low)
    return lambda value, high, low: (np.float64(value) - high) - low


@_compiled
def scan(x: np.ndarray, weights: np.ndarray, with_sums: bool, sums: np.ndarray, extremes: np.ndarray) -> None:
    columns, weighted = x.shape[1], len(weights) > 0
    line = columns if weighted else columns * max(min(_LINE // columns, len(x)), 1)
    origin, count, shifts, squares = np.zeros(line), np.zeros(line), np.zeros(line), np.zeros(line)
    least, most, seen = np.zeros(line, x.dtype), np.zeros(line, x.dtype), np.zeros(line, np.int32)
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
            seen[k] += value == value
            least[k], most[k] = (value if value < least[k] else least[k]), (value if value > most[k] else most[k])
        for k in range(len(values) if weight > 0 and with_sums else 0):
            value = values[k]
            deviation = _minus(value, origin[k], 0.0) if value == value else 0.0
            shifts[k] += weight * deviation
            squares[k] += weight * deviation * deviation
        for k in range(len(values) if weighted else 0):
            count[k] += weight if values[k] == values[k] else 0.0
    for j in range(columns):
        for k in range(j, line, columns):
            sums[1, j] += count[k] if weighted else seen[k]
            sums[2, j], sums[3, j] = sums[2, j] + shifts[k], sums[3, j] + squares[k]
            extremes[0, j], extremes[1, j] = min(extremes[0, j], least[k]), max(extremes[1, j], most[k])


@_compiled
def split(numbers: np.ndarray, out: np.ndarray) -> None:
    for i in range(numbers.shape[1]):
        out[0, i] = numbers[0, i] + numbers[1, i]
        out[1, i] = rest = 0.0 if np.isinf(out[0, i]) else (numbers[0, i] - out[0, i]) + numbers[1, i]
        out[2, i] = rest - out[1, i]


@_compiled
def affine(x: np.ndarray, terms: np.ndarray, shift: float, lowest: float, highest: float, out: np.ndarray) -> None:
    columns = x.shape[1]
    line = columns * max(min(_LINE // columns, len(x)), 1)
    high, low, factor = np.empty(line), np.empty(line), np.empty(line)
    for j in range(columns):
        for k in range(j, line, columns):
            high[k], low[k], factor[k] = terms[0, j], terms[1, j], terms[2, j]
    flat, flat_out = x.ravel(), out.ravel()
    for start in range(0, len(flat), line):
        values, results = flat[start : start + line], flat_out[start : start + line]
        for k in range(len(values)):
            y = _minus(values[k], high[k], low[k]) * factor[k] + shift
            y = lowest if y < lowest else y
            results[k] = highest if y > highest else y


@_compiled
def search(x: np.ndarray, ordered: np.ndarray, inclusive: bool, out: np.ndarray) -> None:
    # All of a column's searches take each step together, so that none waits for its own last load.
    values, found = np.empty(len(x)), np.empty(len(x), np.uint64)
    for j in range(x.shape[1]):
        known, size = ordered[:, j].copy(), len(ordered)
        for i in range(len(x)):
            values[i], found[i] = x[i, j], 0
        while size > 0:
            step = np.uint64(size - size // 2)
            for i in range(len(x)):
                probe = known[found[i] + step - np.uint64(1)]
                found[i] += step * np.uint64(probe <= values[i] if inclusive else probe < values[i])
            size //= 2
        for i in range(len(x)):
            out[i, j] = found[i]
