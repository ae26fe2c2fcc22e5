"""Layer, RMS, instance and group norm, and the rules that all layers share."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnorm import _normalize
from jaxnorm._axes import Axes, Axis, Checks
from jaxnorm._inputs import compiled
from jaxnorm._moments import widen


def compact(check: Checks, value: Any, features: Axes) -> Any:
    """nnx flattens a parameter over several feature axes."""
    shape = tuple(check.shape[i] for i in features)
    return value.reshape(shape) if value is not None and value.shape == (math.prod(shape),) else value


def result_dtype(dtype: Any, *arrays: Array | None) -> Any:
    """Flax's rule: `dtype`, or else the promotion of the input and the parameters."""
    if dtype is not None:
        return dtype
    dtype = jnp.result_type(*(a for a in arrays if a is not None))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32


def shared(layer: Any, mask: Any, initializing: bool) -> dict[str, Any]:
    return {
        "mask": mask,
        "epsilon": layer.epsilon,
        "dtype": layer.dtype,
        "axis_name": None if initializing else layer.axis_name,
        "axis_index_groups": layer.axis_index_groups,
        "activation": getattr(layer, "activation", None),
    }


@compiled
def _layer_norm(
    x: Array,
    scale: Any,
    bias: Any,
    *,
    axis: Axis,
    feature_axes: Axis,
    center: bool,
    offset: bool,
    dtype: Any,
    **rest: Any,
) -> Array:
    check = Checks.of("LayerNorm" if center else "RMSNorm", x)
    features, dtype = check.axes(feature_axes, "feature_axes"), result_dtype(dtype, x, scale, bias)
    if offset and scale is not None:
        scale = 1 + widen(scale)
    scale = check.place(compact(check, scale, features), "scale", features)
    bias = check.place(compact(check, bias, features), "bias", features)
    axes = check.axes(axis, "reduction_axes")
    return _normalize.normalize(x, scale, bias, axis=axes, center=center, dtype=dtype, **rest)


def layer_norm(layer: Any, x: Any, scale: Any, bias: Any, mask: Any, center: bool, initializing: bool = False) -> Array:
    return _layer_norm(
        x,
        scale,
        bias,
        axis=layer.reduction_axes,
        feature_axes=layer.feature_axes,
        center=center,
        offset=layer.zero_centered,
        **shared(layer, mask, initializing),
    )


@compiled
def _instance_norm(x: Array, scale: Any, bias: Any, *, feature_axes: Axis, dtype: Any, **rest: Any) -> Array:
    check = Checks.of("InstanceNorm", x)
    features, dtype = check.axes(feature_axes, "feature_axes"), result_dtype(dtype, x, scale, bias)
    scale, bias = compact(check, scale, features), compact(check, bias, features)
    return _normalize.instance_norm(x, scale, bias, feature_axis=features, dtype=dtype, **rest)


def instance_norm(layer: Any, x: Any, scale: Any, bias: Any, mask: Any, initializing: bool = False) -> Array:
    return _instance_norm(x, scale, bias, feature_axes=layer.feature_axes, **shared(layer, mask, initializing))


@compiled
def _group_norm(x: Array, scale: Any, bias: Any, *, dtype: Any, **rest: Any) -> Array:
    return _normalize.group_norm(x, scale, bias, dtype=result_dtype(dtype, x, scale, bias), **rest)


def group_norm(layer: Any, x: Any, scale: Any, bias: Any, mask: Any, groups: int, initializing: bool = False) -> Array:
    return _group_norm(
        x,
        scale,
        bias,
        num_groups=groups,
        feature_axis=layer.feature_axis,
        axis=layer.reduction_axes,
        **shared(layer, mask, initializing),
    )
