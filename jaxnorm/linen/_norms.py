"""The norms without state, as subclasses of Flax's, whose fields they keep. These only fetch and store variables."""

from typing import Any

from flax import linen
from jax import Array

from jaxnorm._axes import Axis, Checks
from jaxnorm._inputs import Data, as_array
from jaxnorm._layers import stateless


def feature_shape(layer: Any, x: Data, axes: Axis) -> list[int]:
    check = Checks.of(type(layer).__name__, as_array(x, f"{type(layer).__name__}: x"))
    return [check.shape[i] for i in check.axes(axes, "the feature axis")]


def parameters(layer: Any, shape: list[int]) -> tuple[Any, Any]:
    """γ, then β: Flax's order, so that one key gives the same initial values."""
    init = layer.scale_init
    if getattr(layer, "zero_centered", False) and init is linen.initializers.ones:
        init = linen.initializers.zeros
    scale = layer.param("scale", init, shape, layer.param_dtype) if layer.use_scale else None
    use_bias = getattr(layer, "use_bias", False)
    return scale, layer.param("bias", layer.bias_init, shape, layer.param_dtype) if use_bias else None


class LayerNorm(linen.LayerNorm, kw_only=True):
    """`flax.linen.LayerNorm`, with two more options.

    Attributes:
        activation: "relu", "silu" or "gelu", applied in the same pass.
        zero_centered: Multiply by 1 + `scale`, which starts at 0, so weight decay pulls γ to 1.
    """

    activation: str | None = None
    zero_centered: bool = False

    @linen.compact
    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        scale, bias = parameters(self, feature_shape(self, x, self.feature_axes))
        return stateless.layer_norm(self, x, scale, bias, mask, True, self.is_initializing())


class RMSNorm(linen.RMSNorm, kw_only=True):
    """`flax.linen.RMSNorm`, with `activation` and `zero_centered` as in `LayerNorm`."""

    activation: str | None = None
    zero_centered: bool = False

    @linen.compact
    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        scale, _ = parameters(self, feature_shape(self, x, self.feature_axes))
        return stateless.layer_norm(self, x, scale, None, mask, False, self.is_initializing())


class InstanceNorm(linen.InstanceNorm, kw_only=True):
    """`flax.linen.InstanceNorm`, with `activation` as in `LayerNorm`."""

    activation: str | None = None

    @linen.compact
    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        scale, bias = parameters(self, feature_shape(self, x, self.feature_axes))
        return stateless.instance_norm(self, x, scale, bias, mask, self.is_initializing())


class GroupNorm(linen.GroupNorm, kw_only=True):
    """`flax.linen.GroupNorm`, with `activation` as in `LayerNorm`. `feature_axis=1` is channels first."""

    activation: str | None = None
    feature_axis: int = -1

    def _groups(self, channels: int) -> Any:
        if (self.num_groups is None) == (self.group_size is None):
            raise ValueError(
                f"GroupNorm: num_groups={self.num_groups} and group_size={self.group_size}, but exactly one "
                "must be set. With group_size, pass num_groups=None."
            )
        if self.group_size is not None and (self.group_size < 1 or channels % self.group_size):
            raise ValueError(
                f"GroupNorm: group_size={self.group_size} does not divide the {channels} channels on axis "
                f"{self.feature_axis}. Pick a divisor of {channels}."
            )
        return self.num_groups if self.group_size is None else channels // self.group_size

    @linen.compact
    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        shape = feature_shape(self, x, self.feature_axis)
        scale, bias = parameters(self, shape)
        return stateless.group_norm(self, x, scale, bias, mask, self._groups(shape[0]), self.is_initializing())
