"""Vectors scaled to length 1."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._axes import Axes, Axis, Checks
from jaxnorm._core import floating
from jaxnorm._inputs import Data, compiled
from jaxnorm._kernels import selected
from jaxnorm._moments import rounded, widen


def _direction_and_length(x: Array, axes: Axes, order: float) -> tuple[Array, Array, Array]:
    """x / ‖x‖, and ‖x‖ as two factors. Dividing by the first, the largest entry, keeps the squares in range."""
    peak = lax.stop_gradient(jnp.max(abs(x), axes, keepdims=True, initial=0))
    empty = peak == 0
    peak = jnp.where(
        empty, 1, jnp.minimum(peak, 2.0**120 if x.itemsize == 4 else 2.0**1000)
    )  # 1 / peak must not underflow
    x = rounded(x / peak)  # or XLA would divide once, by a product that overflows
    size = abs(x) if order != 2 else (x * x.conj()).real
    size = jnp.max(size, axes, keepdims=True, initial=0) if order == jnp.inf else size.sum(axes, keepdims=True)
    length = jnp.where(empty, 1, size) ** (0.5 if order == 2 else 1)
    return x / length, peak, length


def pull_back(dy: Array, x: Array, axes: Axes, order: float) -> Array:
    y, peak, length = _direction_and_length(x, axes, order)
    slope = y if order == 2 else jnp.sign(y)  # ∂‖x‖/∂x
    if order == jnp.inf:
        largest = abs(x) == jnp.max(abs(x), axes, keepdims=True, initial=0)
        slope = jnp.where(largest, slope, 0) / largest.sum(axes, keepdims=True).astype(y.dtype)
    return (dy - slope * (dy * y).sum(axes, keepdims=True)) / length / peak


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _unit(x: Array, axes: Axes, order: float) -> Array:
    return _direction_and_length(x, axes, order)[0]


@_unit.defjvp
def _unit_jvp(axes: Axes, order: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    return _unit(x, axes, order), jax.linear_transpose(lambda dy: pull_back(dy, x, axes, order), x)(*tangents)[0]


def checked(caller: str, x: Array, axis: Axis, order: float) -> Axes:
    check = Checks.of(caller, x)
    if order not in (1, 2, jnp.inf):
        raise check.error(f"ord is {order!r}. Pass 1, 2 or math.inf.")
    return check.axes(axis)


@compiled
def unit_norm(x: Data, *, axis: Axis = -1, ord: float = 2) -> Array:
    """y = x / ‖x‖ over `axis`, in the L1, L2 or maximum norm: `ord` is 1, 2 or inf. A zero vector stays zero.

    >>> print(jn.unit_norm([3e20, 4e20]).round(3))
    [0.6 0.8]
    """
    axes, x = checked("unit_norm", x, axis, ord), floating(x)
    plain = selected.value == "plain" or jnp.iscomplexobj(x)
    return (_unit.fun if plain else _unit)(widen(x), axes, ord).astype(x.dtype)
