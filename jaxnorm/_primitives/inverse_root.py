"""Σ^(−1/2), with its hand-derived derivative."""

import jax.numpy as jnp
from jax import Array

from jaxnorm._math import inverse_root as formulas
from jaxnorm._primitives.derivatives import with_derivative


def _formula(covariance: Array, noise: Array) -> Array:
    return formulas.inverse_root(covariance, noise)


def _jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (covariance, noise), (step, _) = primals, tangents
    return inverse_root(covariance, noise), formulas.inverse_root_derivative(step, covariance, noise)


inverse_root = with_derivative(_formula, _jvp)


def _rotation_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _nearest_rotation(*primals), formulas.nearest_rotation_derivative(*tangents, *primals)


_nearest_rotation = with_derivative(formulas.nearest_rotation, _rotation_jvp)


def whitening_matrix(covariance: Array) -> Array:
    """Σ^(−1/2), also where the channels' scales differ by more than the eigenvalues of Σ could resolve.

    With D holding the standard deviations and R the correlations, D⁻¹ R^(−1/2) already whitens. Rotating
    its output keeps it white, and the rotation that makes the matrix symmetric gives Σ^(−1/2).
    """
    variances = jnp.diagonal(covariance, axis1=-2, axis2=-1)
    inverse_std = 1 / jnp.sqrt(jnp.where(variances == 0, 1, variances))[..., None]
    whitening = inverse_std * inverse_root(covariance * inverse_std * inverse_std.mT, jnp.zeros_like(variances))
    return formulas.matmul(whitening, _nearest_rotation(whitening).mT)
