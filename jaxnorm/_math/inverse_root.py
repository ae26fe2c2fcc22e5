"""The inverse square root of a covariance matrix, with a derivative that is finite at equal eigenvalues."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

# The scalers run these formulas in NumPy's float64 too.
Matrix = TypeVar("Matrix", np.ndarray, Array)


def matmul(first: Matrix, *rest: Matrix) -> Matrix:
    """At full precision, which accelerators do not give by default."""
    for matrix in rest:
        if isinstance(first, np.ndarray) and isinstance(matrix, np.ndarray):
            first = first @ matrix
        else:
            first = jnp.matmul(first, matrix, precision="highest")  # type: ignore[assignment]
    return first


def spectrum(covariance: Matrix, noise: Matrix | None = None) -> tuple[Matrix, Matrix, Matrix]:
    """Eigenvalues, eigenvectors in columns, and which eigenvalues stand above the `noise` of each variance."""
    xp = covariance.__array_namespace__()
    values, vectors = xp.linalg.eigh(covariance)
    if noise is None:
        return values, vectors, xp.ones_like(values, bool)
    floor = (vectors * vectors * noise[..., None]).sum(-2) + 2 * xp.finfo(values.dtype).eps * values[..., -1:]
    return values, vectors, ~(values <= floor)


def roots(values: Matrix, resolved: Matrix) -> Matrix:
    """The standard deviation in each direction. One that holds only noise is constant, and gets the divisor 1."""
    xp = values.__array_namespace__()
    return xp.sqrt(xp.where(resolved, values, 1))


def inverse_root(covariance: Matrix, noise: Matrix | None = None) -> Matrix:
    values, vectors, resolved = spectrum(covariance, noise)
    return matmul(vectors / roots(values, resolved)[..., None, :], vectors.mT)


def inverse_root_derivative(step: Array, covariance: Array, noise: Array | None = None) -> Array:
    """How Σ^(−1/2) changes as Σ does by `step`. The map is its own transpose, so this is also the backward pass.

    With Σ = U Λ Uᵀ and s = √λ, it is U (K ∘ Uᵀ · step · U) Uᵀ, where

        K_ij = (1/s_i − 1/s_j) / (λ_i − λ_j) = −1 / (s_i s_j (s_i + s_j))

    The second form has no difference of eigenvalues, which is what makes `eigh`'s own gradient NaN.
    """
    values, vectors, resolved = spectrum(covariance, noise)
    s = roots(values, resolved)
    row, column = s[..., :, None], s[..., None, :]
    both, mixed = resolved[..., :, None] & resolved[..., None, :], resolved[..., :, None] ^ resolved[..., None, :]
    apart = jnp.where(mixed, values[..., :, None] - values[..., None, :], 1)
    rotated = matmul(vectors.mT, (step + step.mT) / 2, vectors)
    changed = jnp.where(both, -rotated / (row * column) / (row + column), rotated * ((1 / row - 1 / column) / apart))
    return matmul(vectors, changed, vectors.mT)


def nearest_rotation(matrix: Array) -> Array:
    """The orthogonal Q of the polar form `matrix` = Q P, with P symmetric."""
    left, _, right = jnp.linalg.svd(matrix, full_matrices=False)
    return matmul(left, right)


def nearest_rotation_derivative(step: Array, matrix: Array) -> Array:
    """With `matrix` = U S Vᵀ and B = Uᵀ · step · V, it is U ((B − Bᵀ) / (s_i + s_j)) Vᵀ, which is finite at equal s."""
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    rotated = matmul(left.mT, step, right.mT)
    return matmul(left, (rotated - rotated.mT) / (values[..., :, None] + values[..., None, :]), right)


def newton_inverse_root(covariance: Array, iterations: int) -> Array:
    """IterNorm's P ← (3 P − P³ Σ) / 2 on Σ / tr Σ, in the coupled form, which does not diverge by rounding."""
    trace = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None]
    identity = jnp.eye(covariance.shape[1], dtype=covariance.dtype)[None]
    root, inverse = covariance / trace, identity
    for _ in range(iterations):
        step = 1.5 * identity - 0.5 * matmul(inverse, root)
        root, inverse = matmul(root, step), matmul(step, inverse)
    return inverse / jnp.sqrt(trace)
