"""Σ^(−1/2), with its hand-derived derivative."""

from jax import Array

from jaxnorm._math import inverse_root as formulas
from jaxnorm._primitives.derivatives import with_derivative


def _formula(covariance: Array, noise: Array) -> Array:
    return formulas.inverse_root(covariance, noise)


def _jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (covariance, noise), (step, _) = primals, tangents
    return inverse_root(covariance, noise), formulas.inverse_root_derivative(step, covariance, noise)


inverse_root = with_derivative(_formula, _jvp)
