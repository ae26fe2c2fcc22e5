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
from jaxnorm._layers.shared import Extras, Layer, PassedOn, passed_on, result_dtype, unflattened


class GatedLayer(Layer, Protocol):
    @property
    def gate_first(self) -> bool: ...


class InstanceLayer(GatedLayer, Protocol):
    @property
    def feature_axes(self) -> Axis: ...


class FeatureLayer(InstanceLayer, Protocol):
    """Layer or RMS norm."""

    @property
    def reduction_axes(self) -> Axis: ...
    @property
    def zero_centered(self) -> bool: ...


class GroupLayer(GatedLayer, Protocol):
    @property
    def feature_axis(self) -> int: ...
    @property
    def reduction_axes(self) -> Axis | None: ...
    @property
    def center(self) -> bool: ...


class _Options(PassedOn):
    gate: Data | None
    gate_first: bool
    dtype: DTypeLike | None


def _options(layer: GatedLayer, extras: Extras, initializing: bool) -> _Options:
    shared = passed_on(layer, extras, initializing)
    return _Options(**shared, gate=extras.gate, gate_first=layer.gate_first, dtype=layer.dtype)


def _promoted(options: _Options, *arrays: Data | None) -> _Options:
    """The options, with the result's dtype by Flax's rule."""
    return {**options, "dtype": result_dtype(options["dtype"], *arrays, options["shortcut"], options["gate"])}


@compiled
def _layer_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    residual: Data | None,
    *,
    reduction_axes: Axis,
    feature_axes: Axis,
    center: bool,
    zero_centered: bool,
    **options: Unpack[_Options],
) -> Array | tuple[Array, Array]:
    check, options = Checks.of(x), _promoted(options, x, scale, bias, residual)
    features, axis = check.axes(feature_axes, "feature_axes"), check.axes(reduction_axes, "reduction_axes")
    # In Flax the features need not be the reduced axes, so the parameters go in at x's rank.
    scale = check.parameter(unflattened(check, scale, features), "scale", features)
    bias = check.parameter(unflattened(check, bias, features), "bias", features)
    if residual is None:
        plain = presets.layer_norm if center else presets.rms_norm
        return plain(x, scale, bias, axis=axis, zero_centered=zero_centered, **options)
    adding = presets.add_layer_norm if center else presets.add_rms_norm
    return adding(x, residual, scale, bias, axis=axis, zero_centered=zero_centered, **options)


def layer_norm(
    layer: FeatureLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    extras: Extras,
    *,
    center: bool,
    initializing: bool = False,
) -> Array | tuple[Array, Array]:
    with called_as(type(layer).__name__):
        return _layer_norm(
            x,
            scale,
            bias,
            extras.residual,
            reduction_axes=layer.reduction_axes,
            feature_axes=layer.feature_axes,
            center=center,
            zero_centered=layer.zero_centered,
            **_options(layer, extras, initializing),
        )


@compiled
def _instance_norm(
    x: Data, scale: Data | None, bias: Data | None, *, feature_axes: Axis, **options: Unpack[_Options]
) -> Array:
    check = Checks.of(x)
    features = check.axes(feature_axes, "feature_axes")
    scale, bias = unflattened(check, scale, features), unflattened(check, bias, features)
    return presets.instance_norm(x, scale, bias, feature_axis=features, **_promoted(options, x, scale, bias))


def instance_norm(
    layer: InstanceLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    extras: Extras,
    *,
    initializing: bool = False,
) -> Array:
    with called_as(type(layer).__name__):
        return _instance_norm(x, scale, bias, feature_axes=layer.feature_axes, **_options(layer, extras, initializing))


@compiled
def _group_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    *,
    num_groups: int,
    feature_axis: int,
    axis: Axis | None,
    center: bool,
    **options: Unpack[_Options],
) -> Array:
    options = _promoted(options, x, scale, bias)
    return presets.group_norm(
        x, scale, bias, num_groups=num_groups, feature_axis=feature_axis, axis=axis, center=center, **options
    )


def group_norm(
    layer: GroupLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    extras: Extras,
    *,
    groups: int,
    initializing: bool = False,
) -> Array:
    with called_as(type(layer).__name__):
        return _group_norm(
            x,
            scale,
            bias,
            num_groups=groups,
            feature_axis=layer.feature_axis,
            axis=layer.reduction_axes,
            center=layer.center,
            **_options(layer, extras, initializing),
        )
