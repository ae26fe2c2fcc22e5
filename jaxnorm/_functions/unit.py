"""Vectors scaled to length 1."""

from __future__ import annotations

import math

from jax import Array

from jaxnorm._arrays.axes import Axes, Axis
from jaxnorm._arrays.checks import Checks, numeric
from jaxnorm._arrays.compiled import Rounded, compiled
from jaxnorm._arrays.dtypes import floating, widen
from jaxnorm._arrays.errors import bad_value
from jaxnorm._primitives.unit import to_unit_length


def vector_axes(x: Array, axis: Axis, order: float) -> Axes:
    if order not in (1, 2, math.inf):
        raise bad_value(f"ord is {order!r}. Pass 1, 2 or math.inf.")
    return Checks.of(x).axes(axis)


@compiled
def unit_norm(x: Rounded, *, axis: Axis = -1, ord: float = 2) -> Array:
    """y = x / ‖x‖ over `axis`, in the L1, L2 or maximum norm: `ord` is 1, 2 or inf. A zero vector stays zero.

    >>> print(jn.unit_norm([3e20, 4e20]).round(3))
    [0.6 0.8]
    """
    x = floating(numeric(x, "x"))
    return to_unit_length(widen(x), vector_axes(x, axis, ord), ord).astype(x.dtype)
