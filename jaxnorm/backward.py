"""The gradients of normalization, derived by hand.

`normalize` and `batch_norm_inference` run the very formulas that training runs, in `_math/elementwise.py`.
The functions `d_*` are the six chain-rule equations of the batch norm paper (Ioffe and Szegedy 2015,
section 3), for any set of m values; chained, they collapse into the one line of `normalize`.
"""

from __future__ import annotations

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis, others
from jaxnorm._arrays.checks import Checks, numeric
from jaxnorm._arrays.compiled import Ids, NonNegative, compiled
from jaxnorm._arrays.dtypes import floating, widen
from jaxnorm._arrays.inputs import Data
from jaxnorm._arrays.sharding import left_to_xla
from jaxnorm._functions.batch import given_statistics
from jaxnorm._functions.gradients import Gradients, as_passed, gradients_of
from jaxnorm._functions.local_response import window_of
from jaxnorm._functions.moments import Moments
from jaxnorm._functions.normalize import Options, Sets
from jaxnorm._functions.presets import group_sets
from jaxnorm._functions.segments import prepare_segments
from jaxnorm._functions.spectral import estimate
from jaxnorm._functions.unit import vector_axes
from jaxnorm._math import local_response, spectral, unit
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups
from jaxnorm._math.inverse_root import inverse_root_derivative
from jaxnorm._primitives.segments import backward_formula

__all__ = [
    "normalize",
    "Gradients",
    "batch_norm_inference",
    "group_norm",
    "segment_norm",
    "local_response_norm",
    "spectral_norm",
    "unit_norm",
    "d_x_hat",
    "d_var",
    "d_mean",
    "d_x",
    "d_scale",
    "d_bias",
    "inverse_root",
]


@compiled
def normalize(
    dy: Data,
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axis,
    center: bool = True,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Gradients:
    """The gradients of `jaxnorm.normalize` for any set S_i, given dy = ∂ℓ/∂y.

    With σ = √(σ² + ε), x̂ = (x − μ) / σ, g = γ · dy, and means over S_i:

        ∂ℓ/∂x = (g − mean(g) − x̂ · mean(g · x̂)) / σ
        ∂ℓ/∂γ = Σ dy · x̂
        ∂ℓ/∂β = Σ dy

    The sums run over the positions that share a parameter. Without `center`, mean(g) drops out.

    With z = γ · x̂ + β + shortcut and y = f(z) · silu(gate), dy above stands for ∂ℓ/∂z, and

        ∂ℓ/∂z = ∂ℓ/∂shortcut = dy · silu(gate) · f′(z)
        ∂ℓ/∂gate = dy · f(z) · silu′(gate)

    With `gate_first`, the first formula gives ∂ℓ/∂u for u = x · silu(gate), and

        ∂ℓ/∂x = ∂ℓ/∂u · silu(gate)
        ∂ℓ/∂gate = ∂ℓ/∂u · x · silu′(gate)

    >>> print(jn.backward.normalize([1.0, -2.0, 0.5], [1.0, 2.0, 4.0], axis=0).x.round(3))
    [ 0.974 -1.46   0.487]
    """
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return gradients_of(dy, x, Sets(Checks.of(x).axes(axis), None, center), scale, bias, options)


@compiled
def group_norm(
    dy: Data,
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    num_groups: int,
    feature_axis: int = -1,
    axis: Axis | None = None,
    center: bool = True,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Gradients:
    """The gradients of `jaxnorm.group_norm`: those of `normalize`, with the means taken over each group's set."""
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return gradients_of(dy, x, group_sets(Checks.of(x), num_groups, feature_axis, axis, center), scale, bias, options)


@compiled
def batch_norm_inference(
    dy: Data,
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    stats: Moments,
    feature_axis: Axis = -1,
    epsilon: NonNegative = 1e-5,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
) -> Gradients:
    """The gradients of `jaxnorm.batch_norm` with fixed `stats`.

    μ and σ² no longer depend on x, so both means drop out: ∂ℓ/∂x = γ · dy / √(σ² + ε).
    """
    check = Checks.of(x)
    features = check.axes(feature_axis, "feature_axis")
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut)
    sets = Sets(others(check.rank, features), features)
    return gradients_of(dy, x, sets, scale, bias, options, given_statistics(check, features, stats))


@compiled
def segment_norm(
    dy: Data,
    x: Data,
    segment_ids: Ids,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    num_segments: int,
    center: bool = True,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
) -> Gradients:
    """The gradients of `jaxnorm.segment_norm`: those of `normalize`, with the means taken over each segment.

    A row of padding gets 0, and adds only to ∂ℓ/∂β.
    """
    options = Options(epsilon, mask, activation=activation, dtype=dtype, shortcut=shortcut)
    spec, at = prepare_segments(x, segment_ids, scale, bias, num_segments, center, options)
    found = backward_formula(spec, at, Checks.of(x).same_shape(dy, "dy").reshape(at.inputs.x.shape))
    return as_passed(found, x, scale, bias, options)


@compiled
def unit_norm(dy: Data, x: Data, *, axis: Axis = -1, ord: float = 2) -> Array:
    """The gradient of `jaxnorm.unit_norm`: ∂ℓ/∂x = (dy − ∂‖x‖/∂x · Σ dy · y) / ‖x‖.

    ∂‖x‖/∂x is y for L2, sign(x) for L1, and for the maximum the sign of the largest entries, shared among them.
    """
    x = widen(numeric(x, "x"))
    axes = vector_axes(x, axis, ord)
    return unit.backward(widen(numeric(dy, "dy")), x, axes, ord, unit.length(x, axes, ord))


@compiled
def local_response_norm(
    dy: Data,
    x: Data,
    *,
    size: int | tuple[int, int] = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    feature_axis: int = -1,
) -> Array:
    """The gradient of `jaxnorm.local_response_norm`. With s = k + α Σ x²:

        ∂ℓ/∂x_i = dy_i · s_i^−β − 2 α β · x_i · Σ_j dy_j · x_j · s_j^(−β−1)

    where j runs over the channels whose windows hold i.
    """
    x = floating(numeric(x, "x"))
    window = window_of(x, size, alpha, beta, k, feature_axis)
    return local_response.backward(window, local_response.Linearized(x, numeric(dy, "dy")))


@compiled
def spectral_norm(dy: Data, kernel: Data, u: Data, *, steps: int = 1) -> Array:
    """The gradient of `jaxnorm.spectral_norm`'s kernel. The singular vectors u and v count as constants, so

    ∂ℓ/∂W = (dy − v uᵀ · Σ dy · y) / σ
    """
    weights, found = estimate(kernel, u, steps)
    gradient = widen(Checks.of(kernel).same_shape(dy, "dy"))
    return left_to_xla(spectral.backward, weights, like_x=True)(gradient, weights, found)


def inverse_root(d_matrix: Array, covariance: Array) -> Array:
    """∂ℓ/∂Σ from ∂ℓ/∂W, for ZCA's whitening matrix W = Σ^(−1/2). It is finite at equal eigenvalues.

    With Σ = U Λ Uᵀ and s = √λ, it is U (K ∘ Uᵀ · ∂ℓ/∂W · U) Uᵀ, where K_ij = −1 / (s_i s_j (s_i + s_j)).
    """
    return inverse_root_derivative(jnp.asarray(d_matrix), jnp.asarray(covariance))


def d_x_hat(dy: Array, scale: Array) -> Array:
    """∂ℓ/∂x̂ = ∂ℓ/∂y · γ."""
    return jnp.multiply(*jnp.broadcast_arrays(dy, scale))


def d_var(d_x_hat: Array, x: Array, mean: Array, var: Array, *, axis: Axis = 0, epsilon: float = 1e-5) -> Array:
    """∂ℓ/∂σ² = Σ ∂ℓ/∂x̂ · (x − μ) · −½ (σ² + ε)^(−3/2).

    `mean` and `var` broadcast against x, and so does the result: `axis` is kept, with size 1.
    """
    x_hat = (x - mean) / jnp.sqrt(var + epsilon)  # the power −3/2 alone underflows at large scale
    return -0.5 * jnp.sum(d_x_hat * x_hat, axis, keepdims=True) / (var + epsilon)


def d_mean(
    d_x_hat: Array, d_var: Array, x: Array, mean: Array, var: Array, *, axis: Axis = 0, epsilon: float = 1e-5
) -> Array:
    """∂ℓ/∂μ = Σ ∂ℓ/∂x̂ · −1 / √(σ² + ε) + ∂ℓ/∂σ² · Σ −2 (x − μ) / m. The second term sums to 0."""
    direct = -jnp.sum(d_x_hat, axis, keepdims=True) / jnp.sqrt(var + epsilon)
    return direct + d_var * jnp.mean(-2 * (x - mean), axis, keepdims=True)


def d_x(
    d_x_hat: Array, d_var: Array, d_mean: Array, x: Array, mean: Array, var: Array, *, epsilon: float = 1e-5
) -> Array:
    """∂ℓ/∂x = ∂ℓ/∂x̂ / √(σ² + ε) + ∂ℓ/∂σ² · 2 (x − μ) / m + ∂ℓ/∂μ / m."""
    m = x.size / d_mean.size
    return d_x_hat / jnp.sqrt(var + epsilon) + d_var * 2 * (x - mean) / m + d_mean / m


def d_scale(dy: Array, x_hat: Array, *, axis: Axis = 0) -> Array:
    """∂ℓ/∂γ = Σ ∂ℓ/∂y · x̂, over the axes that share γ."""
    return jnp.sum(dy * x_hat, axis)


def d_bias(dy: Array, *, axis: Axis = 0) -> Array:
    """∂ℓ/∂β = Σ ∂ℓ/∂y, over the axes that share β."""
    return jnp.sum(dy, axis)
