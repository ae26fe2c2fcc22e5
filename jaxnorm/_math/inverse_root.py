"""The inverse square root of a covariance matrix, with a derivative that is finite at equal eigenvalues."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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


class Decomposition(NamedTuple, Generic[Matrix]):
    """Σ = U diag(s²) Uᵀ, with the largest s first. A direction that holds only noise gets the divisor 1."""

    inverse_root: Matrix  # Σ^(−1/2)
    vectors: Matrix  # U
    roots: Matrix  # s
    resolved: Matrix  # whether s stands above the noise


def _spectrum(matrix: Matrix, noise: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """Falling eigenvalues, their vectors in columns, and which stand above the `noise` of the diagonal."""
    xp = matrix.__array_namespace__()
    values, vectors = (a[..., ::-1] for a in xp.linalg.eigh(matrix))
    floor = (vectors * vectors * noise[..., None]).sum(-2) + 2 * xp.finfo(values.dtype).eps * values[..., :1]
    return values, vectors, ~(values <= floor)


def _finer_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """LAPACK's usual method mixes up the singular vectors whose values are below rounding beside the largest."""
    slower = functools.partial(lax.linalg.svd, algorithm=lax.linalg.SvdAlgorithm.QR)
    return lax.platform_dependent(matrix, cpu=slower, default=lax.linalg.svd)


def decompose(covariance: Matrix, noise: Matrix | None = None, each_vector: bool = False) -> Decomposition[Matrix]:
    """This holds also where the features' scales differ by more than the eigenvalues of Σ could resolve.

    With D holding the deviations, the correlations D⁻¹ Σ D⁻¹ = V Λ Vᵀ show which directions hold more than the
    `noise` of each variance, and D⁻¹ V Λ^(−1/2) already whitens. A rotation keeps that output white. The singular
    vectors of Λ^(1/2) Vᵀ D give the one that makes the matrix symmetric. `each_vector` says that the columns of U
    matter one by one, and not only through Σ^(−1/2).
    """
    xp = covariance.__array_namespace__()
    variances = xp.linalg.diagonal(covariance)
    noise = xp.zeros_like(variances) if noise is None else noise
    if xp is np and variances.min() > 1e-5 * variances.max():  # NumPy can branch, and most tables are this easy.
        values, vectors, resolved = _spectrum(covariance, noise)
        if resolved.all() and values.min() > 1e-5 * values.max():
            roots = xp.sqrt(values)
            return Decomposition(matmul(vectors / roots[..., None, :], vectors.mT), vectors, roots, resolved)

    varies = ~(variances <= noise)
    std = xp.sqrt(xp.where(varies, variances, 1))
    per_std, std = varies / std, varies * std
    values, vectors, live = _spectrum(
        covariance * per_std[..., None] * per_std[..., None, :], noise * per_std * per_std
    )
    roots, live = xp.sqrt(xp.where(live, values, 1))[..., None, :], live[..., None, :]
    whitening, factor = per_std[..., None] * vectors * (live / roots), (std[..., None] * vectors * (live * roots)).mT

    # With the large features first, the small singular values keep their digits.
    svd: Callable[..., tuple[Matrix, Matrix, Matrix]]
    svd = _finer_svd if each_vector and xp is jnp else xp.linalg.svd  # type: ignore[assignment]
    order = xp.argsort(-std, -1)[..., None, :]
    rotation, roots, vectors = svd(xp.take_along_axis(factor, order, -1))
    vectors = xp.take_along_axis(vectors, xp.argsort(order, -1), -1).mT
    resolved = xp.sort(live, -1)[..., ::-1]
    unresolved, principal = vectors * ~resolved, matmul(whitening, rotation)
    principal = principal - matmul(unresolved, matmul(unresolved.mT, principal)) + unresolved
    return Decomposition(matmul(principal, vectors.mT), vectors, roots, resolved[..., 0, :])


def decomposition_derivative(step: Array, at: Decomposition[Array]) -> tuple[Array, Array]:
    """How Σ^(−1/2) and U change as Σ does by `step`.

    The first map is its own transpose, so it is also the backward pass. It is U (K ∘ Uᵀ · step · U) Uᵀ, where

        K_ij = (1/s_i − 1/s_j) / (s_i² − s_j²) = −1 / (s_i s_j (s_i + s_j))

    The second form has no difference of eigenvalues, which is what makes `eigh`'s own gradient NaN.
    The step is whitened first, which brings features of all scales to one size.
    """
    principal = matmul(at.inverse_root, at.vectors)
    whitened = matmul(principal.mT, (step + step.mT) / 2, principal)
    s, values = jnp.where(at.resolved, at.roots, 1), jnp.where(at.resolved, at.roots * at.roots, 0)
    row, column, apart = s[..., :, None], s[..., None, :], values[..., None, :] - values[..., :, None]
    turn = jnp.where(apart == 0, 0, row * column / jnp.where(apart == 0, 1, apart))
    both = at.resolved[..., :, None] & at.resolved[..., None, :]
    share = jnp.where(both, -row / (row + column), turn * (row / column - 1))
    return matmul(principal, share * whitened, at.vectors.mT), matmul(at.vectors, turn * whitened)


def inverse_root_derivative(step: Array, covariance: Array) -> Array:
    return decomposition_derivative(step, decompose(covariance))[0]


def newton_inverse_root(covariance: Array, iterations: int) -> Array:
    """IterNorm's P ← (3 P − P³ Σ) / 2 on Σ / tr Σ, in the coupled form, which does not diverge by rounding."""
    trace = jnp.trace(covariance, axis1=1, axis2=2)[:, None, None]
    identity = jnp.eye(covariance.shape[1], dtype=covariance.dtype)[None]
    root, inverse = covariance / trace, identity
    for _ in range(iterations):
        step = 1.5 * identity - 0.5 * matmul(inverse, root)
        root, inverse = matmul(root, step), matmul(step, inverse)
    return inverse / jnp.sqrt(trace)
