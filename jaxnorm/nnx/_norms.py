"""The five norms as subclasses of Flax's, which construct them. These only fetch and store variables."""

from typing import Any

from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array

from jaxnorm import _layers
from jaxnorm._inputs import Data
from jaxnorm._moments import Moments


def store(variable: nnx.Variable, value: Array) -> None:
    """Update a running statistic. One that was cast to half precision, where it would stall, becomes float32."""
    if variable.dtype.itemsize < 4:
        variable.set_value(value)
    else:
        variable[...] = value


class _Norm(nnx.Module):
    activation: str | None = None

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def _fetch(self: Any, x: Data, *names: str) -> tuple[Any, ...]:
        variables = (getattr(self, name, None) for name in names)
        arrays = (x, *(None if variable is None else variable[...] for variable in variables))
        # Flax's default would round x and the statistics to `dtype` before normalizing.
        return arrays if self.promote_dtype is promote_dtype else self.promote_dtype(arrays, dtype=self.dtype)


class _FeatureNorm(_Norm):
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
        return _layers.layer_norm(self, x, scale, bias, mask, center=True)


class RMSNorm(_FeatureNorm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with `activation` and `zero_centered` as in `LayerNorm`."""

    def __call__(self, x: Data, mask: Data = None) -> Array:
        x, scale = self._fetch(x, "scale")
        return _layers.layer_norm(self, x, scale, None, mask, center=False)


class InstanceNorm(_Norm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with `activation` as in `LayerNorm`."""

    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        x, scale, bias = self._fetch(x, "scale", "bias")
        return _layers.instance_norm(self, x, scale, bias, mask)


class GroupNorm(_Norm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with `activation` as in `LayerNorm`. `feature_axis=1` is channels first."""

    def __init__(self, *args: Any, feature_axis: int = -1, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.feature_axis = feature_axis

    def __call__(self, x: Data, *, mask: Data = None) -> Array:
        x, scale, bias = self._fetch(x, "scale", "bias")
        return _layers.group_norm(self, x, scale, bias, mask, self.num_groups)


class BatchNorm(_Norm, nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with `activation` as in `LayerNorm`."""

    def __call__(self, x: Data, use_running_average: bool | None = None, *, mask: Data = None) -> Array:
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None:
            raise ValueError(
                "BatchNorm: use_running_average is None. Pass it to the constructor or the call, "
                "or set it with train(), eval() or nnx.view."
            )
        x, mean, var, scale, bias = self._fetch(x, "mean", "var", "scale", "bias")
        training = not use_running_average
        running = Moments(self.mean[...], self.var[...]) if training else Moments(mean, var)
        y, running = _layers.batch_norm(self, x, scale, bias, mask, running, training, promote_running=True)
        if training:
            store(self.mean, running.mean)
            store(self.var, running.var)
        return y
