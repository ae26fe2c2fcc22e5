"""Normalization of a layer's weights: S_i holds all that feed one output feature."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import Axis, others, size_of
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import NonNegative, compiled
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.normalize import Options, Sets, normalize_sets, output


@compiled
def weight_standardization(
    kernel: Data, scale: Data | None = None, *, feature_axis: Axis = -1, epsilon: NonNegative = 1e-5
) -> Array:
    """Give each output feature's weights mean 0 and standard deviation `scale`. Qiao et al. 2019, arXiv:1903.10520.

    >>> print(jn.weight_standardization([[1.0], [5.0]]).round(3).T)
    [[-1.  1.]]
    """
    check = Checks.of(kernel)
    features = check.axes(feature_axis, "feature_axis")
    return output(normalize_sets(kernel, Sets(others(check.rank, features), features), scale, None, Options(epsilon)))


@compiled
def weight_norm(
    kernel: Data, scale: Data | None = None, *, feature_axis: Axis = -1, epsilon: NonNegative = 1e-12
) -> Array:
    """w = scale · v / √(‖v‖² + ε) for each output feature. Salimans and Kingma 2016, arXiv:1602.07868.

    >>> print(jn.weight_norm([[3.0], [4.0]], [10.0]).round(3).T)
    [[6. 8.]]
    """
    check = Checks.of(kernel)
    features = check.axes(feature_axis, "feature_axis")
    sets = Sets(others(check.rank, features), None, center=False)
    # ‖v‖² is the mean square times the size of the set, so this is RMS norm with another γ and ε.
    size = max(size_of(check.shape, sets.axes), 1)
    gain = jnp.ones(()) if scale is None else widen(check.parameter(scale, "scale", features))
    return output(normalize_sets(kernel, sets, gain / math.sqrt(size), None, Options(epsilon / size)))
