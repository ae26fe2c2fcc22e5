"""The formulas of local response norm. The first three run on JAX arrays and on a kernel's vectors alike."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.dtypes import narrow, widen
from jaxnorm._math.lanes import Value, functions_of
from jaxnorm._math.operands import Implementation


class Window(NamedTuple):
    """The static part of local response norm."""

    axes: Axes  # This holds the channel axis alone.
    below: int
    above: int
    alpha: float
    beta: float
    k: float
    implementation: Implementation


class Linearized(NamedTuple):
    """The operands of a derivative at x: the tangent of x going forward, or the gradient of y going backward."""

    x: Array
    change: Array


def response(
    neighbours: Iterable[Value], alpha: Value | float, beta: Value | float, k: Value | float
) -> tuple[Value, Value]:
    """s = k + α Σ x², and s^−β: NaN, not a plausible 0, where s overflowed."""
    first, *rest = (x * x for x in neighbours)
    s = sum(rest, first) * alpha + k
    xp = functions_of(s)
    return s, xp.where(xp.isfinite(s), xp.exp(-(xp.log(s) * beta)), s - s)


def pressure(dy: Value, x: Value, s: Value, power: Value) -> Value:
    """dy · x · s^(−β−1): how hard an output pulls on its window."""
    return dy * (x * power) / s


def gradient(dy: Value, x: Value, power: Value, pressures: Iterable[Value], alpha_beta: Value | float) -> Value:
    first, *rest = pressures
    return dy * power - x * (alpha_beta * 2) * sum(rest, first)


def _neighbours(x: Array, axis: int, below: int, above: int) -> list[Array]:
    padded = jnp.pad(x, [(below, above) if i == axis else (0, 0) for i in range(x.ndim)])
    return [lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(below + above + 1)]


def _response(w: Window, x: Array) -> tuple[Array, Array]:
    return response(_neighbours(x, w.axes[0], w.below, w.above), w.alpha, w.beta, w.k)


def forward(w: Window, x: Array) -> Array:
    return narrow(widen(x) * _response(w, widen(x))[1], x.dtype)


def pressures_at(w: Window, at: Linearized) -> Array:
    x = widen(at.x)
    return pressure(widen(at.change), x, *_response(w, x))


def finish_backward(w: Window, at: Linearized, pressures: Array) -> Array:
    x, around = widen(at.x), _neighbours(pressures, w.axes[0], w.above, w.below)
    return narrow(gradient(widen(at.change), x, _response(w, x)[1], around, w.alpha * w.beta), at.x.dtype)


def backward(w: Window, at: Linearized) -> Array:
    return finish_backward(w, at, pressures_at(w, at))
