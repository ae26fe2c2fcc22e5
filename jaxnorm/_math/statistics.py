"""The mean and variance of each set, without cancellation."""

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.dtypes import widen
from jaxnorm._math.operands import Statistics
from jaxnorm._math.pivot import pivot_of, two_pass_pivot
from jaxnorm._math.sums import Summer, inside, means, members, nan_if_infinite, rounded, sum_each


def square(x: Array) -> Array:
    return (x * x.conj()).real if jnp.iscomplexobj(x) else x * x


def around(pivot: Array, shift: Array, mean_square: Array) -> Statistics:
    """The statistics, from the means of x − pivot and of its square. The pivot stands as the first part of the mean."""
    var = mean_square - square(shift)
    return Statistics(pivot, shift, jnp.where(var < 0, 0, var))


def settled(statistics: Statistics) -> Statistics:
    """The same statistics, with `mean` as the float that is nearest to the true mean."""
    pivot, shift = statistics.mean, statistics.remainder
    if pivot is None or shift is None:
        return statistics
    mean = pivot + rounded(shift)
    return statistics._replace(mean=mean, remainder=shift - (mean - pivot))


def counted(statistics: Statistics, x: Array, axes: Axes, mask: Array | None) -> Statistics:
    """The statistics of x with a count for each set, also where there is no mask."""
    if statistics.count is not None:
        return statistics
    return statistics._replace(count=jnp.zeros_like(statistics.var) + members(x, axes, mask))


def measure(
    x: Array, axes: Axes, mask: Array | None = None, center: bool = True, summer: Summer = sum_each
) -> Statistics:
    """Each set's mean and variance, or without `center` its mean square. A mask of floats holds weights.

    This form is safe to differentiate and to shard in any way. The XLA path has faster ones.
    """
    if center:
        pivot = pivot_of(x, axes, None) if mask is None else two_pass_pivot(x, axes, mask)
        deviation = inside(widen(x) - pivot, mask)
        found = around(pivot, *means([deviation, square(deviation)], axes, mask, summer))
    else:
        found = Statistics(None, None, *means([square(inside(widen(x), mask))], axes, mask, summer))
    # Without the barrier, XLA may join the subtractions of the mean and its remainder.
    return lax.optimization_barrier(settled(found if mask is None else counted(found, x, axes, mask)))


def reciprocal_std(var: Array, epsilon: Array | float, count: Array | None = None) -> Array:
    """1 / √(σ² + ε): 0 for an empty set, and NaN, not a plausible 0, where σ² overflowed."""
    var = nan_if_infinite(var) + epsilon
    if count is None:
        return 1 / jnp.sqrt(var)  # The derivative of lax.rsqrt underflows at large scale.
    return jnp.where(count > 0, 1 / jnp.sqrt(jnp.where(count > 0, var, 1)), 0)


def running_average(old: Array, new: Array, rate: float | Array, usable: Array) -> Array:
    """`rate` is 1 − momentum, the weight of the new value."""
    old = widen(jnp.asarray(old))
    return jnp.where(usable, (1 - rate) * old + rate * lax.stop_gradient(new), old)
