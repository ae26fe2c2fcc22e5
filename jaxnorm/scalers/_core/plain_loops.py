"""The inner loops over host data in NumPy, for where Numba cannot be imported. x is (rows, features)."""

import numpy as np

from jaxnorm._arrays.pieces import LOW_BITS


def _minus(x: np.ndarray, high: np.ndarray) -> np.ndarray:
    low = x & LOW_BITS if x.dtype.kind in "iu" else 0
    return ((x - low).astype(np.float64) - high) + low


def scan(x: np.ndarray, weights: np.ndarray, with_sums: bool, sums: np.ndarray, extremes: np.ndarray) -> None:
    """Each column's origin, count, Σ(x − origin) and Σ(x − origin)², and its extremes, skipping NaN."""
    if not len(x):
        return
    weight = ~np.isnan(x) * (weights[:, None] if len(weights) else 1.0)
    seen = weight > 0
    first = np.where(seen.any(0), x[seen.argmax(0), np.arange(x.shape[1])], 0)
    x, sums[0], sums[1] = np.where(seen, x, first), first, weight.sum(0)
    extremes[:] = x.min(0), x.max(0)
    if with_sums:
        deviation = _minus(x, sums[0])
        sums[2:] = (weight * deviation).sum(0), (weight * deviation * deviation).sum(0)


@np.errstate(invalid="ignore", over="ignore")
def split(numbers: np.ndarray, out: np.ndarray) -> None:
    """The sum of the two rows of `numbers` as three pieces."""
    out[0] = numbers[0] + numbers[1]
    out[1] = rest = np.where(np.isinf(out[0]), 0, (numbers[0] - out[0]) + numbers[1])
    out[2] = rest - out[1]


def affine(x: np.ndarray, terms: np.ndarray, shift: float, lowest: float, highest: float, out: np.ndarray) -> None:
    high, low, factor = terms
    out[...] = np.clip((_minus(x, high) - low) * factor + shift, lowest, highest)


def search(x: np.ndarray, ordered: np.ndarray, inclusive: bool, out: np.ndarray) -> None:
    """How many of each column of `ordered` lie below x, or if `inclusive` do not lie above it."""
    for j in range(x.shape[1]):
        out[:, j] = np.searchsorted(ordered[:, j], x[:, j], "right" if inclusive else "left")
