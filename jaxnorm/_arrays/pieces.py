"""Data that one float cannot hold, such as timestamps, as a sum of floats.

In float32, 1700000000 + [0, 10, 20, 30] is one number four times. So integers and 64-bit host data reach
a norm in pieces, and it subtracts each set's mean before it adds them up.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LOW_BITS = 2047  # Without these, an integer fits the float of its own width.


class Pieces(NamedTuple):
    rounded: Array
    lower: tuple[Array, ...] = ()  # Each holds what rounding left of those before it.

    def __jax_array__(self) -> Array:
        return self.rounded


def needs_pieces(dtype: np.dtype) -> bool:
    """Whether host data of this dtype has more digits than the float that a norm takes it as."""
    return (dtype.kind in "iu" and dtype.itemsize >= 4) or (
        dtype.kind == "f" and dtype.itemsize > 4 and not jax.config.jax_enable_x64
    )


def split_on_host(array: np.ndarray) -> Pieces | np.ndarray:
    """Three float32 pieces, or the plain array if the first is exact."""
    low = array & LOW_BITS if array.dtype.kind in "iu" else 0
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = array.astype(np.float32)
        rest = np.where(np.isfinite(rounded), ((array - low).astype(np.float64) - rounded) + low, 0)
    if not rest.any():
        return rounded
    second = rest.astype(np.float32)
    return Pieces(rounded, (second, (rest - second).astype(np.float32)))  # type: ignore[arg-type]


def split_on_device(x: Array) -> Pieces:
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 4:
        return Pieces(x)
    wide, low, rounded = f"float{8 * x.dtype.itemsize}", x & LOW_BITS, x.astype(jnp.float32)
    rest = ((x - low).astype(wide) - rounded.astype(wide)) + low.astype(wide)
    second = rest.astype(jnp.float32)
    return Pieces(
        rounded, (second,) if x.dtype.itemsize == 4 else (second, (rest - second.astype(wide)).astype(jnp.float32))
    )


class Centred(NamedTuple):
    """x is `near + first + second`, where the last two are the same throughout a set."""

    near: Array
    first: Array
    second: Array


def centre(x: Pieces, mean_of: Callable[[Array], Array]) -> Centred:
    """Before each piece is added, the mean so far is taken out, which makes room for the piece's digits."""
    near, means = x.rounded, []
    for piece in x.lower:
        means.append(jax.lax.stop_gradient(mean_of(near)))
        # The barrier keeps XLA from adding the pieces first, should they be constants.
        near = jax.lax.optimization_barrier(near - means[-1]) + piece
    first, *rest = means
    return Centred(near, first, sum(rest, jnp.zeros_like(first)))
