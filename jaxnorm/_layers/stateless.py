"""Layer, RMS, instance and group norm. Each is one compiled call of the public function."""

from __future__ import annotations

from typing import Protocol, Unpack

from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions import presets
from jaxnorm._layers.shared import Layer, PassedOn, passed_on, result_dtype, unflattened


class InstanceLayer(Layer, Protocol):
    @property
    def feature_axes(self) -> Axis: ...


class FeatureLayer(InstanceLayer, Protocol):
    """Layer or RMS norm."""

    @property
    def reduction_axes(self) -> Axis: ...
    @property
    def zero_centered(self) -> bool: ...


class GroupLayer(Layer, Protocol):
    @property
    def feature_axis(self) -> int: ...
    @property
    def reduction_axes(self) -> Axis | None: ...


@compiled
def _layer_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    mask: Data | None,
    *,
    reduction_axes: Axis,
    feature_axes: Axis,
    center: bool,
    zero_centered: bool,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> Array:
    check, dtype = Checks.of(x), result_dtype(dtype, x, scale, bias)
    features, axis = check.axes(feature_axes, "feature_axes"), check.axes(reduction_axes, "reduction_axes")
    # In Flax the features need not be the reduced axes, so the parameters go in at x's rank.
    scale = check.parameter(unflattened(check, scale, features), "scale", features)
    bias = check.parameter(unflattened(check, bias, features), "bias", features)
    if center:
        return presets.layer_norm(
            x, scale, bias, axis=axis, zero_centered=zero_centered, mask=mask, dtype=dtype, **options
        )
    return presets.rms_norm(x, scale, axis=axis, zero_centered=zero_centered, mask=mask, dtype=dtype, **options)


def layer_norm(
    layer: FeatureLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    mask: Data | None,
    *,
    center: bool,
    initializing: bool = False,
) -> Array:
    with called_as(type(layer).__name__):
        return _layer_norm(
            x,
            scale,
            bias,
            mask,
            reduction_axes=layer.reduction_axes,
            feature_axes=layer.feature_axes,
            center=center,
            zero_centered=layer.zero_centered,
            dtype=layer.dtype,
            **passed_on(layer, initializing),
        )


@compiled
def _instance_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    mask: Data | None,
    *,
    feature_axes: Axis,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> Array:
    check, dtype = Checks.of(x), result_dtype(dtype, x, scale, bias)
    features = check.axes(feature_axes, "feature_axes")
    scale, bias = unflattened(check, scale, features), unflattened(check, bias, features)
    return presets.instance_norm(x, scale, bias, feature_axis=features, mask=mask, dtype=dtype, **options)


def instance_norm(
    layer: InstanceLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    mask: Data | None,
    *,
    initializing: bool = False,
) -> Array:
    with called_as(type(layer).__name__):
        options = passed_on(layer, initializing)
        return _instance_norm(x, scale, bias, mask, feature_axes=layer.feature_axes, dtype=layer.dtype, **options)


@compiled
def _group_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    mask: Data | None,
    *,
    num_groups: int,
    feature_axis: int,
    axis: Axis | None,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> Array:
    dtype = result_dtype(dtype, x, scale, bias)
    return presets.group_norm(
        x, scale, bias, num_groups=num_groups, feature_axis=feature_axis, axis=axis, mask=mask, dtype=dtype, **options
    )


def group_norm(
    layer: GroupLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    mask: Data | None,
    *,
    groups: int,
    initializing: bool = False,
) -> Array:
    with called_as(type(layer).__name__):
        return _group_norm(
            x,
            scale,
            bias,
            mask,
            num_groups=groups,
            feature_axis=layer.feature_axis,
            axis=layer.reduction_axes,
            dtype=layer.dtype,
            **passed_on(layer, initializing),
        )
