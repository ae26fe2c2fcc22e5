"""The formulas of local response norm. The first three run on JAX arrays and on a kernel's vectors alike."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._axes import Axes
from jaxnorm._elements import Value
from jaxnorm._formula import Operands
from jaxnorm._moments import widen


class Window(NamedTuple):
    """The static part of local response norm."""

    axes: Axes  # the channel axis
    below: int
    above: int
    alpha: float
    beta: float
    k: float
    dtype: Any
    implementation: str


def response(neighbours: Iterable[Value], alpha: Value, beta: Value, k: Value) -> tuple[Value, Value]:
    """s = k + α Σ x², and s^−β: NaN, not a plausible 0, where s overflowed."""
    first, *rest = (x * x for x in neighbours)
    s = sum(rest, first) * alpha + k
    xp = s.__array_namespace__()
    return s, xp.where(xp.isfinite(s), xp.exp(xp.log(s) * -beta), float("nan"))


def pressure(dy: Value, x: Value, s: Value, power: Value) -> Value:
    """dy · x · s^(−β−1): how hard an output pulls on its window."""
    return dy * (x * power) / s


def gradient(dy: Value, x: Value, power: Value, pressures: Iterable[Value], alpha: Value, beta: Value) -> Value:
    first, *rest = pressures
    return dy * power - x * (2 * alpha * beta) * sum(rest, first)


def _neighbours(x: Array, axis: int, below: int, above: int) -> list[Array]:
    padded = jnp.pad(x, [(below, above) if i == axis else (0, 0) for i in range(x.ndim)])
    return [lax.slice_in_dim(padded, i, i + x.shape[axis], axis=axis) for i in range(below + above + 1)]


def _response(w: Window, x: Array) -> tuple[Array, Array]:
    return response(_neighbours(x, w.axes[0], w.below, w.above), w.alpha, w.beta, w.k)


def forward(w: Window, a: Operands) -> Operands:
    x = widen(a["x"])
    return {"y": (x * _response(w, x)[1]).astype(w.dtype)}


def backward(w: Window, a: Operands) -> Operands:
    x, dy = widen(a["x"]), widen(a["d_y"])
    s, power = _response(w, x)
    pressures = _neighbours(pressure(dy, x, s, power), w.axes[0], w.above, w.below)
    return {"d_x": gradient(dy, x, power, pressures, w.alpha, w.beta).astype(w.dtype)}
