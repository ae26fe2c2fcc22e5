"""The norms without state, as subclasses of Flax's, whose fields they keep. These only fetch and store variables."""

from __future__ import annotations

import dataclasses
from typing import overload

from flax import linen
from flax.typing import Initializer
from jax import Array

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data, as_array
from jaxnorm._layers import stateless
from jaxnorm._layers.shared import Extras, default_scale_init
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
    layer: linen.LayerNorm | RMSNorm | linen.InstanceNorm | linen.GroupNorm | linen.BatchNorm, shape: list[int]
) -> Array | None:
    return layer.param("bias", layer.bias_init, shape, layer.param_dtype) if layer.use_bias else None


def parameters(
    layer: linen.InstanceNorm | linen.GroupNorm | linen.BatchNorm, shape: list[int]
) -> tuple[Array | None, Array | None]:
    """γ, then β: Flax's order, so that one key gives the same initial values."""
    scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype) if layer.use_scale else None
    return scale, _bias(layer, shape)


class LayerNorm(Ported, linen.LayerNorm, kw_only=True):
    """`flax.linen.LayerNorm`, with more options.

    Attributes:
        activation: Applied in the same pass, as in `jaxnorm.normalize`.
        zero_centered: Multiply by 1 + `scale`, which starts at 0, so weight decay pulls γ to 1.
        gate_first: A call's `gate` multiplies the input, and not the result.
    """

    scale_init: Initializer = dataclasses.field(default=default_scale_init, kw_only=False)
    activation: ActivationName | None = None
    gate_first: bool = False
    zero_centered: bool = False

    @overload
    def __call__(
        self,
        x: Data,
        *,
        mask: Data | None = None,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: None = None,
    ) -> Array: ...
    @overload
    def __call__(
        self,
        x: Data,
        *,
        mask: Data | None = None,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: Data,
    ) -> tuple[Array, Array]: ...
    @linen.compact
    def __call__(
        self,
        x: Data,
        *,
        mask: Data | None = None,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: Data | None = None,
    ) -> Array | tuple[Array, Array]:
        """`shortcut` and `gate` are as in `jaxnorm.normalize`.

        With `residual`, it normalizes x + residual, and returns the result and that sum.
        """
        shape, extras = feature_shape(self, x, self.feature_axes), Extras(mask, shortcut, gate, residual)
        scale, bias = _scale(self, shape), _bias(self, shape)
        return stateless.layer_norm(self, x, scale, bias, extras, center=True, initializing=self.is_initializing())


class RMSNorm(Ported, linen.RMSNorm, kw_only=True):
    """`flax.linen.RMSNorm`, with the further options of `LayerNorm`. With `use_bias` it has a `bias` too."""

    scale_init: Initializer = dataclasses.field(default=default_scale_init, kw_only=False)
    activation: ActivationName | None = None
    gate_first: bool = False
    zero_centered: bool = False
    use_bias: bool = False
    bias_init: Initializer = linen.initializers.zeros

    @overload
    def __call__(
        self,
        x: Data,
        *,
        mask: Data | None = None,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: None = None,
    ) -> Array: ...
    @overload
    def __call__(
        self,
        x: Data,
        *,
        mask: Data | None = None,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: Data,
    ) -> tuple[Array, Array]: ...
    @linen.compact
    def __call__(
        self,
        x: Data,
        *,
        mask: Data | None = None,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: Data | None = None,
    ) -> Array | tuple[Array, Array]:
        """The arguments are as in `LayerNorm`."""
        shape, extras = feature_shape(self, x, self.feature_axes), Extras(mask, shortcut, gate, residual)
        scale, bias = _scale(self, shape), _bias(self, shape)
        return stateless.layer_norm(self, x, scale, bias, extras, center=False, initializing=self.is_initializing())


class InstanceNorm(Ported, linen.InstanceNorm, kw_only=True):
    """`flax.linen.InstanceNorm`, with `activation` and `gate_first` as in `LayerNorm`."""

    activation: ActivationName | None = None
    gate_first: bool = False

    @linen.compact
    def __call__(
        self, x: Data, *, mask: Data | None = None, shortcut: Data | None = None, gate: Data | None = None
    ) -> Array:
        scale, bias = parameters(self, feature_shape(self, x, self.feature_axes))
        return stateless.instance_norm(
            self, x, scale, bias, Extras(mask, shortcut, gate), initializing=self.is_initializing()
        )


class GroupNorm(Ported, linen.GroupNorm, kw_only=True):
    """`flax.linen.GroupNorm`, with `activation` and `gate_first` as in `LayerNorm`.

    `feature_axis=1` is channels first, and `center=False` is grouped RMS norm.
    """

    activation: ActivationName | None = None
    gate_first: bool = False
    feature_axis: int = -1
    center: bool = True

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
    def __call__(
        self, x: Data, *, mask: Data | None = None, shortcut: Data | None = None, gate: Data | None = None
    ) -> Array:
        shape = feature_shape(self, x, self.feature_axis)
        scale, bias = parameters(self, shape)
        groups = self._groups(*shape)
        return stateless.group_norm(
            self, x, scale, bias, Extras(mask, shortcut, gate), groups=groups, initializing=self.is_initializing()
        )
