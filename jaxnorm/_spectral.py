"""Covariance matrices, and their inverse square root with a derivative that is finite at equal eigenvalues."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._axes import Axes


def matmul(*matrices: Any) -> Any:
    """At full precision, which accelerators do not give by default."""
    first, *rest = matrices
    for matrix in rest:
        traced = isinstance(first, jax.Array) or isinstance(matrix, jax.Array)
        first = jnp.matmul(first, matrix, precision="highest") if traced else first @ matrix
    return first


def outer_products(x: Array, axes: Axes, groups: Axes = ()) -> Array:
    """Σ x xᵀ over `axes`, apart for each position on `groups`; replicated where x is explicitly sharded."""
    sharding = jax.typeof(x).sharding
    replicated = sharding.update(spec=jax.P()) if any(sharding.spec) else None
    return lax.dot_general(x, x, ((axes, axes), (groups, groups)), "highest", out_sharding=replicated)


def spectrum(covariance: Any, noise: Any = None) -> tuple[Any, Any, Any]:
    """Eigenvalues, eigenvectors in columns, and which eigenvalues stand above the `noise` of each variance."""
    xp = covariance.__array_namespace__()
    values, vectors = xp.linalg.eigh(covariance)
    if noise is None:
        return values, vectors, xp.ones_like(values, bool)
    floor = (vectors * vectors * noise[..., None]).sum(-2) + 2 * xp.finfo(values.dtype).eps * values[..., -1:]
    return values, vectors, ~(values <= floor)


def roots(values: Any, live: Any) -> Any:
    """The standard deviation in each direction. One that holds only noise is constant, and gets the divisor 1."""
    xp = values.__array_namespace__()
    return xp.sqrt(xp.where(live, values, 1))


def plain_inverse_root(covariance: Any, noise: Any = None) -> Any:
    values, vectors, live = spectrum(covariance, noise)
    return matmul(vectors / roots(values, live)[..., None, :], vectors.mT)


def inverse_root_derivative(step: Array, covariance: Array, noise: Any = None) -> Array:
    """How Σ^(−1/2) changes as Σ does by `step`. The map is its own transpose, so this is also the backward pass.

    With Σ = U Λ Uᵀ and s = √λ, it is U (K ∘ Uᵀ · step · U) Uᵀ, where

        K_ij = (1/s_i − 1/s_j) / (λ_i − λ_j) = −1 / (s_i s_j (s_i + s_j))

    The second form has no difference of eigenvalues, which is what makes `eigh`'s own gradient NaN.
    """
    values, vectors, live = spectrum(covariance, noise)
    s = roots(values, live)
    row, column = s[..., :, None], s[..., None, :]
    both, mixed = live[..., :, None] & live[..., None, :], live[..., :, None] ^ live[..., None, :]
    apart = jnp.where(mixed, values[..., :, None] - values[..., None, :], 1)
    rotated = matmul(vectors.mT, (step + step.mT) / 2, vectors)
    changed = jnp.where(both, -rotated / (row * column) / (row + column), rotated * ((1 / row - 1 / column) / apart))
    return matmul(vectors, changed, vectors.mT)


inverse_root = jax.custom_jvp(plain_inverse_root)
inverse_root.defjvp(lambda args, steps: (inverse_root(*args), inverse_root_derivative(steps[0], *args)))
