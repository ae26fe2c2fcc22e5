"""Normalization of a layer's weights: S_i holds all that feed one output feature."""

import math

import jax.numpy as jnp
from jax import Array

from jaxnorm._axes import Axis, Checks, others
from jaxnorm._inputs import Data, compiled
from jaxnorm._moments import widen
from jaxnorm._normalize import normalize


@compiled
def weight_standardization(
    kernel: Data, scale: Data = None, *, feature_axis: Axis = -1, epsilon: float = 1e-5
) -> Array:
    """Give each output feature's weights mean 0 and standard deviation `scale`. Qiao et al. 2019, arXiv:1903.10520.

    >>> print(jn.weight_standardization([[1.0], [5.0]]).round(3).T)
    [[-1.  1.]]
    """
    check = Checks.of("weight_standardization", kernel)
    features = check.axes(feature_axis, "feature_axis")
    return normalize(kernel, check.place(scale, "scale", features), axis=others(kernel.ndim, features), epsilon=epsilon)


@compiled
def weight_norm(kernel: Data, scale: Data = None, *, feature_axis: Axis = -1, epsilon: float = 1e-12) -> Array:
    """w = scale · v / √(‖v‖² + ε) for each output feature. Salimans and Kingma 2016, arXiv:1602.07868.

    >>> print(jn.weight_norm([[3.0], [4.0]], [10.0]).round(3).T)
    [[6. 8.]]
    """
    check = Checks.of("weight_norm", kernel)
    features = check.axes(feature_axis, "feature_axis")
    axes = others(kernel.ndim, features)
    size = max(math.prod(kernel.shape[i] for i in axes), 1)
    gain = jnp.ones(()) if scale is None else widen(check.place(scale, "scale", features))
    return normalize(kernel, gain / math.sqrt(size), axis=axes, center=False, epsilon=epsilon / size)
