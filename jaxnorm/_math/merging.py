"""The statistics of a union of sets, from those of its parts."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._math.operands import Statistics
from jaxnorm._math.statistics import settled
from jaxnorm._math.sums import inside, rounded, two_sum

Number = TypeVar("Number", float, np.ndarray, Array)


def recentred(count: Number, shifts: Number, squares: Number, step: Number) -> tuple[Number, Number]:
    """Σ(x − q) and Σ|x − q|², from the same sums around a pivot p that lies `step` above q.

    Parts can be added once their sums have one pivot. JAX, NumPy and the CPU kernels all merge with this.
    """
    return shifts + count * step, squares + (step.conjugate() * (2 * shifts + count * step)).real


def pool(parts: Statistics, axis: int, where: Array | bool = True) -> Statistics:
    """The statistics of the union of the counted sets that lie along `axis`, keeping that axis."""
    assert parts.count is not None
    count = jnp.where(where, parts.count, 0)
    union = count.sum(axis, keepdims=True)
    weight = count / jnp.where(union > 0, union, 1)

    def average(value: Array) -> Array:
        return (weight * jnp.where(count > 0, value, 0)).sum(axis, keepdims=True)

    if parts.mean is None or parts.remainder is None:
        return Statistics(None, None, average(parts.var), union)
    # Offsets from the largest part's mean are small where precision matters.
    largest = count == count.max(axis, keepdims=True)
    pivot = jnp.where(largest & where, lax.stop_gradient(parts.mean), -jnp.inf).max(axis, keepdims=True)
    pivot = jnp.where(union > 0, pivot, 0)
    offset = jnp.where(count > 0, (parts.mean - pivot) + parts.remainder, 0)
    shift = average(offset)
    step = jnp.where(count > 0, offset - shift, 0)
    _, mean_square = recentred(jnp.ones_like(step), jnp.zeros_like(step), parts.var, step)
    return settled(Statistics(pivot, shift, average(mean_square), union))


class Tally(NamedTuple):
    """Counted statistics with what rounding left of each, so that very many small merges add up exactly."""

    mean: tuple[Array, Array]
    var: tuple[Array, Array]
    members: tuple[Array, Array]


def _advanced(number: tuple[Array, Array], step: Array) -> tuple[Array, Array]:
    """A number in two floats, plus `step`. The barrier keeps XLA from regrouping sums of constants."""
    return two_sum(*lax.optimization_barrier((number[0], number[1] + rounded(step))))


def merge_pair(a: Tally, b: Tally) -> Tally:
    """The larger set moves towards the smaller by a step, whose own rounding is then far below the result's."""
    swap = b.members[0] > a.members[0]
    a, b = (jax.tree.map(lambda first, second: jnp.where(swap, second, first), *pair) for pair in ((a, b), (b, a)))
    members, present = _advanced(_advanced(a.members, b.members[0]), b.members[1]), b.members[0] > 0
    share = b.members[0] / jnp.where(present, members[0], 1)

    def gap(own: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
        return inside((other[0] - own[0]) + (other[1] - own[1]), present)

    apart = gap(a.mean, b.mean)
    _, growth = recentred(1 - share.astype(apart.dtype), jnp.zeros_like(apart), gap(a.var, b.var), apart)
    merged = Tally(_advanced(a.mean, share * apart), _advanced(a.var, share * growth), members)
    return jax.tree.map(lambda field: inside(field, members[0] > 0), merged)
