"""The norms without state, as subclasses of Flax's, which construct them. These only fetch and store variables."""

from typing import Any

from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array

from jaxnorm._inputs import Data
from jaxnorm._layers import stateless


class Norm(nnx.Module):
    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def _fetch(self: Any, x: Data, *names: str) -> tuple[Any, ...]:
        variables = (getattr(self, name, None) for name in names)
        arrays = (x, *(None if variable is None else variable[...] for variable in variables))
        # Flax's default would round x and the statistics to `dtype` before normalizing.
        return arrays if self.promote_dtype is promote_dtype else self.promote_dtype(arrays, dtype=self.dtype)


class _FeatureNorm(Norm):
    zero_centered: bool = False

    def __init__(self, *args: Any, zero_centered: bool = False, **kwargs: Any) -> None:
        if zero_centered:
            kwargs.setdefault("scale_init", nnx.initializers.zeros)
        super().__init__(*args, **kwargs)
        self.zero_centered = zero_centered


class LayerNorm(_FeatureNorm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with two more options.

    Args:
        activation: "relu", "silu" or "gelu", applied in the same pass.
        zero_centered: Multiply by 1 + `scale`, which starts at 0, so weight decay pulls γ to 1.
    """

    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        x, scale, bias = self._fetch(x, "scale", "bias")
        return stateless.layer_norm(self, x, scale, bias, mask, center=True)


class RMSNorm(_FeatureNorm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with `activation` and `zero_centered` as in `LayerNorm`."""

    def __call__(self, x: Data, mask: Data = None) -> Array:
        x, scale = self._fetch(x, "scale")
        return stateless.layer_norm(self, x, scale, None, mask, center=False)


class InstanceNorm(Norm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with `activation` as in `LayerNorm`."""

    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        x, scale, bias = self._fetch(x, "scale", "bias")
        return stateless.instance_norm(self, x, scale, bias, mask)


class GroupNorm(Norm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with `activation` as in `LayerNorm`. `feature_axis=1` is channels first."""

    def __init__(self, *args: Any, feature_axis: int = -1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.feature_axis = feature_axis

    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        x, scale, bias = self._fetch(x, "scale", "bias")
        return stateless.group_norm(self, x, scale, bias, mask, self.num_groups)
