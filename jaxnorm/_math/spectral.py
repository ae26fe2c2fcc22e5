"""A matrix over its largest singular value, which power iteration estimates."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._math.inverse_root import matmul
from jaxnorm._math.sums import only_derivative


class Singular(NamedTuple):
    """W u ≈ σ v, for W of shape (inputs, outputs). A matrix of zeros has σ = 1, and so stays as it is."""

    value: Array
    v: Array
    u: Array


def _direction(vector: Array, otherwise: Array | float) -> tuple[Array, Array]:
    """The vector at length 1, and its length. Dividing by the largest entry keeps the squares in range."""
    peak = abs(vector).max()
    scaled = vector / jnp.where(peak == 0, 1, peak)
    length = jnp.sqrt((scaled * scaled).sum())
    return jnp.where(peak == 0, otherwise, scaled / jnp.where(peak == 0, 1, length)), peak * length


def _as_matrix(kernel: Array) -> Array:
    return kernel.reshape(-1, kernel.shape[-1])


def iterate(kernel: Array, u: Array, steps: int) -> Singular:
    """A u of zeros, or one that the matrix sends to 0, is replaced. It would otherwise be 0 from then on."""
    matrix, u = lax.stop_gradient((_as_matrix(kernel), u))

    def step(u: Array) -> tuple[Array, Array, Array]:
        v, _ = _direction(matmul(matrix, u), jnp.cos(jnp.arange(len(matrix), dtype=matrix.dtype)))
        v, _ = _direction(v, 0)
        new, length = _direction(matmul(v, matrix), u)
        return new, v, length

    u, _ = _direction(u, 0)
    u, v, length = step(lax.fori_loop(0, steps - 1, lambda _, u: step(u)[0], u) if steps > 1 else u)
    return Singular(jnp.where(length == 0, 1, length), v, u)


def forward(kernel: Array, found: Singular) -> Array:
    """σ = vᵀ W u. Its value is known, so that product is computed only for a derivative."""
    return kernel / (found.value + only_derivative(matmul(found.v, _as_matrix(kernel), found.u)))


def backward(dy: Array, kernel: Array, found: Singular) -> Array:
    return (dy - jnp.outer(found.v, found.u).reshape(dy.shape) * ((dy * kernel).sum() / found.value)) / found.value
