"""Vectors scaled to length 1."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._axes import Axes, Axis, Checks
from jaxnorm._core import floating
from jaxnorm._inputs import Data, compiled
from jaxnorm._kernels import selected
from jaxnorm._moments import rounded, widen


def _size(x: Array, axes: Axes, order: float) -> Array:
    """‖x‖, or for L2 its square."""
    if order == jnp.inf:
        return jnp.max(abs(x), axes, keepdims=True, initial=0)
    return ((x * x.conj()).real if order == 2 else abs(x)).sum(axes, keepdims=True)


def _length(x: Array, axes: Axes, order: float) -> tuple[Array, Array]:
    """‖x‖ as two factors. Dividing by the first, the largest entry, keeps the squares in range."""

    def careful() -> tuple[Array, Array]:
        peak = lax.stop_gradient(_size(x, axes, jnp.inf))
        largest = 2.0 ** (jnp.finfo(x.dtype).maxexp - 8)  # whose reciprocal does not underflow
        unit = jnp.where(peak == 0, 1, jnp.minimum(peak, largest))
        return unit, jnp.where(peak == 0, 1, _size(x / unit, axes, order))

    def careful_if_needed() -> tuple[Array, Array]:
        size = _size(x, axes, order)
        return lax.cond(((size > 1e-20) & (size < 1e30)).all(), lambda: (jnp.ones_like(size), size), careful)

    # On an accelerator, a branch would wait for the host.
    unit, size = lax.platform_dependent(cpu=careful_if_needed, default=careful)
    return unit, jnp.sqrt(size) if order == 2 else size


def _divide(x: Array, unit: Array, length: Array) -> Array:
    return rounded(x * (1 / unit)) * (1 / length)  # or XLA would join the two into a factor that overflows


def pull_back(dy: Array, x: Array, axes: Axes, order: float, factors: tuple[Array, Array] | None = None) -> Array:
    unit, length = factors or _length(x, axes, order)
    y = _divide(x, unit, length)
    slope = y if order == 2 else jnp.sign(y)  # ∂‖x‖/∂x
    if order == jnp.inf:
        largest = abs(x) == _size(x, axes, order)
        slope = jnp.where(largest, slope, 0) / largest.sum(axes, keepdims=True).astype(y.dtype)
    return (dy - slope * (dy * y).sum(axes, keepdims=True)) * (1 / length / unit)


def _plain(x: Array, axes: Axes, order: float) -> Array:
    return _divide(x, *_length(x, axes, order))


_unit = jax.custom_jvp(_plain, nondiff_argnums=(1, 2))


@_unit.defjvp
def _unit_jvp(axes: Axes, order: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    factors = _length(x, axes, order)
    return _divide(x, *factors), jax.linear_transpose(lambda dy: pull_back(dy, x, axes, order, factors), x)(*tangents)[
        0
    ]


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
    return (_plain if plain else _unit)(widen(x), axes, ord).astype(x.dtype)
