"""Σ^(−1/2) and the eigenvectors of Σ, with their hand-derived derivatives."""

import jax.numpy as jnp
from jax import Array

from jaxnorm._math.inverse_root import decompose, decomposition_derivative
from jaxnorm._primitives.derivatives import with_derivative


def _formula(covariance: Array, noise: Array, each_vector: bool) -> Array:
    return jnp.stack(decompose(covariance, noise, each_vector)[:2])


def _jvp(each_vector: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    root, vectors = both = differentiable_decomposition(*primals, each_vector)
    at = decompose(*primals, each_vector)._replace(inverse_root=root, vectors=vectors)
    return both, jnp.stack(decomposition_derivative(tangents[0], at))


differentiable_decomposition = with_derivative(_formula, _jvp, static=(2,))


def whitening_matrix(covariance: Array) -> Array:
    return differentiable_decomposition(covariance, jnp.zeros(covariance.shape[:-1], covariance.dtype), False)[0]
