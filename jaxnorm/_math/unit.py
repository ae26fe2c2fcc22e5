"""The formulas of vectors that are scaled to length 1."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes
from jaxnorm._math.statistics import square
from jaxnorm._math.sums import rounded


class Length(NamedTuple):
    """‖x‖ as the product of two factors. Dividing by `unit`, the largest entry, keeps the squares in range."""

    unit: Array
    in_units: Array

    def divide(self, x: Array) -> Array:
        # Without `rounded`, XLA would join the two factors into one that overflows.
        return rounded(x * (1 / self.unit)) * (1 / self.in_units)


def _size(x: Array, axes: Axes, order: float) -> Array:
    """‖x‖, or for L2 its square."""
    if order == jnp.inf:
        return jnp.max(abs(x), axes, keepdims=True, initial=0)
    return (square(x) if order == 2 else abs(x)).sum(axes, keepdims=True)


def length(x: Array, axes: Axes, order: float) -> Length:
    def careful() -> tuple[Array, Array]:
        peak = lax.stop_gradient(_size(x, axes, jnp.inf))
        largest = 2.0 ** (jnp.finfo(x.dtype).maxexp - 8)  # Its reciprocal does not underflow.
        unit = jnp.where(peak == 0, 1, jnp.minimum(peak, largest))
        return unit, jnp.where(peak == 0, 1, _size(x / unit, axes, order))

    def careful_if_needed() -> tuple[Array, Array]:
        size = _size(x, axes, order)
        return lax.cond(((size > 1e-20) & (size < 1e30)).all(), lambda: (jnp.ones_like(size), size), careful)

    # On an accelerator, a branch would wait for the host.
    unit, size = lax.platform_dependent(cpu=careful_if_needed, default=careful)
    return Length(unit, jnp.sqrt(size) if order == 2 else size)


def backward(dy: Array, x: Array, axes: Axes, order: float, norm: Length) -> Array:
    y = norm.divide(x)
    slope = y if order == 2 else jnp.sign(y)  # ∂‖x‖/∂x
    if order == jnp.inf:
        largest = abs(x) == _size(x, axes, order)
        slope = jnp.where(largest, slope, 0) / largest.sum(axes, keepdims=True).astype(y.dtype)
    return (dy - slope * (dy * y).sum(axes, keepdims=True)) * (1 / norm.in_units / norm.unit)
