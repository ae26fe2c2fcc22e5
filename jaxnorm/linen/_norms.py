"""The norms without state, as subclasses of Flax's, whose fields they keep. These only fetch and store variables."""

from __future__ import annotations

import dataclasses

from flax import linen
from flax.typing import Initializer
from jax import Array

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data, as_array
from jaxnorm._layers import stateless
from jaxnorm._layers.shared import default_scale_init
from jaxnorm._math.activations import ActivationName
from jaxnorm.linen._ported import Ported


def feature_shape(layer: linen.Module, x: Data, axes: Axis) -> list[int]:
    with called_as(type(layer).__name__):
        check = Checks(as_array(x, "x").shape)
        return [check.shape[i] for i in check.axes(axes, "the feature axis")]


def _scale(layer: LayerNorm | RMSNorm, shape: list[int]) -> Array | None:
    starts_at_zero = layer.zero_centered and layer.scale_init is default_scale_init
    init = linen.initializers.zeros if starts_at_zero else layer.scale_init
    return layer.param("scale", init, shape, layer.param_dtype) if layer.use_scale else None


def _bias(
    layer: linen.LayerNorm | linen.InstanceNorm | linen.GroupNorm | linen.BatchNorm, shape: list[int]
) -> Array | None:
    return layer.param("bias", layer.bias_init, shape, layer.param_dtype) if layer.use_bias else None


def parameters(
    layer: linen.InstanceNorm | linen.GroupNorm | linen.BatchNorm, shape: list[int]
) -> tuple[Array | None, Array | None]:
    """γ, then β: Flax's order, so that one key gives the same initial values."""
    scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype) if layer.use_scale else None
    return scale, _bias(layer, shape)


class LayerNorm(Ported, linen.LayerNorm, kw_only=True):
    """`flax.linen.LayerNorm`, with two more options.

    Attributes:
        activation: Applied in the same pass, as in `jaxnorm.normalize`.
        zero_centered: Multiply by 1 + `scale`, which starts at 0, so weight decay pulls γ to 1.
    """

    scale_init: Initializer = dataclasses.field(default=default_scale_init, kw_only=False)
    activation: ActivationName | None = None
    zero_centered: bool = False

    @linen.compact
    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        shape = feature_shape(self, x, self.feature_axes)
        scale, bias = _scale(self, shape), _bias(self, shape)
        return stateless.layer_norm(self, x, scale, bias, mask, center=True, initializing=self.is_initializing())


class RMSNorm(Ported, linen.RMSNorm, kw_only=True):
    """`flax.linen.RMSNorm`, with `activation` and `zero_centered` as in `LayerNorm`."""

    scale_init: Initializer = dataclasses.field(default=default_scale_init, kw_only=False)
    activation: ActivationName | None = None
    zero_centered: bool = False

    @linen.compact
    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        scale = _scale(self, feature_shape(self, x, self.feature_axes))
        return stateless.layer_norm(self, x, scale, None, mask, center=False, initializing=self.is_initializing())


class InstanceNorm(Ported, linen.InstanceNorm, kw_only=True):
    """`flax.linen.InstanceNorm`, with `activation` as in `LayerNorm`."""

    activation: ActivationName | None = None

    @linen.compact
    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        scale, bias = parameters(self, feature_shape(self, x, self.feature_axes))
        return stateless.instance_norm(self, x, scale, bias, mask, initializing=self.is_initializing())


class GroupNorm(Ported, linen.GroupNorm, kw_only=True):
    """`flax.linen.GroupNorm`, with `activation` as in `LayerNorm`. `feature_axis=1` is channels first."""

    activation: ActivationName | None = None
    feature_axis: int = -1

    def _groups(self, channels: int) -> int:
        if self.num_groups is not None and self.group_size is None:
            return self.num_groups
        if self.num_groups is not None or self.group_size is None:
            raise ValueError(
                f"GroupNorm: num_groups={self.num_groups} and group_size={self.group_size}, but exactly one "
                "must be set. With group_size, pass num_groups=None."
            )
        if self.group_size < 1 or channels % self.group_size:
            raise ValueError(
                f"GroupNorm: group_size={self.group_size} does not divide the {channels} channels on axis "
                f"{self.feature_axis}. Pick a divisor of {channels}."
            )
        return channels // self.group_size

    @linen.compact
    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        shape = feature_shape(self, x, self.feature_axis)
        scale, bias = parameters(self, shape)
        groups = self._groups(*shape)
        return stateless.group_norm(self, x, scale, bias, mask, groups=groups, initializing=self.is_initializing())
