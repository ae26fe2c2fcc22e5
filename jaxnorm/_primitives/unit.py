"""Vectors of length 1, with their hand-derived derivative."""

import jax
from jax import Array

from jaxnorm._arrays.axes import Axes
from jaxnorm._math import unit
from jaxnorm._primitives.derivatives import with_derivative


def _formula(x: Array, axes: Axes, order: float) -> Array:
    return unit.length(x, axes, order).divide(x)


def _jvp(axes: Axes, order: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,) = primals
    length = unit.length(x, axes, order)
    (dy,) = jax.linear_transpose(lambda dy: unit.backward(dy, x, axes, order, length), x)(*tangents)
    return length.divide(x), dy


to_unit_length = with_derivative(_formula, _jvp, static=(1, 2))
