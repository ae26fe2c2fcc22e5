"""Look values up in a list that each feature has. The lists lie along the first axis, before the table's shape."""

import math

import numpy as np
from jax import lax

from jaxnorm.scalers._core.chunks import inner_loops, plain
from jaxnorm.scalers._core.precise import Precise, Real, namespace


def along_first(numbers: Real, like: Real) -> Real:
    """A vector as a list that all features share. `like` has a value for each feature."""
    return numbers.reshape(-1, *[1] * like.ndim)


def collapsed_if_equal(count: Real) -> Real:
    """Features without gaps have one count, so NumPy need compute their ranks only once."""
    if isinstance(count, np.ndarray) and count.size > 1 and count.min() == count.max():
        return count.ravel()[:1].reshape((1,) * count.ndim)
    return count


def take(lists: Real, index: Real) -> Real:
    """Each feature's entry at `index`, which ends in the table's shape."""
    xp, shape = namespace(lists, index), lists.shape[1:]
    flat = index * math.prod(shape) + xp.arange(math.prod(shape), dtype=index.dtype).reshape(shape)
    return xp.take(lists.ravel(), flat, mode="clip")


def take_precise(lists: Precise, index: Real) -> Precise:
    return namespace(lists, index).stack([take(pieces, index) for pieces in lists])


def search(ordered: Real, x: Real, *, inclusive: bool) -> Real:
    """How many entries of each feature's list lie below x, or if `inclusive` do not lie above it."""
    xp = namespace(ordered, x)
    if xp is np:
        features = math.prod(ordered.shape[1:])
        rows, lists = (plain(np.asarray(a, np.float64).reshape(-1, features)) for a in (x, ordered))
        out = np.empty(rows.shape, np.intp)
        inner_loops().search(rows, lists, inclusive, out)
        return out.reshape(x.shape)
    sizes = [len(ordered) >> i for i in range(len(ordered).bit_length())]

    def advance(found: Real, step: Real) -> tuple[Real, None]:
        probe = take(ordered, found + (step - 1))
        return found + xp.where(probe <= x if inclusive else probe < x, step, 0), None

    # A first step outside the loop gives the carry its type under `shard_map`.
    steps = np.array([size - size // 2 for size in sizes], np.int32)
    return lax.scan(advance, advance(xp.zeros_like(x, np.int32), steps[0])[0], steps[1:])[0]
