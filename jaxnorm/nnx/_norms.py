"""The norms without state, as subclasses of Flax's, which construct them. These only fetch and store variables.

Each added option has its default on the class too, for layers that Flax built and `convert` took over.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import cast

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Initializer, PromoteDtypeFn
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.inputs import Data
from jaxnorm._layers import stateless
from jaxnorm._layers.shared import default_scale_init
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups
from jaxnorm.nnx._ported import Ported

Metadata = Mapping[str, object]
NO_METADATA: Metadata = MappingProxyType({})


class Norm(nnx.Module):
    dtype: DTypeLike | None
    promote_dtype: PromoteDtypeFn
    activation: ActivationName | None = None

    def _fetch(self, x: Data, *variables: nnx.Variable[Array] | None) -> tuple[Data, list[Array | None]]:
        """x and the variables' values, after a `promote_dtype` of the user's own."""
        values = [None if variable is None else variable[...] for variable in variables]
        # Flax's default would round x and the statistics to `dtype` before normalizing.
        if self.promote_dtype is not dtypes.promote_dtype:
            promoted = self.promote_dtype((x, *values), dtype=self.dtype)
            return cast(Data, promoted[0]), cast(list[Array | None], list(promoted[1:]))
        return x, values


def _scale_init(given: Initializer, zero_centered: bool) -> Initializer:
    return nnx.initializers.zeros if zero_centered and given is default_scale_init else given


class LayerNorm(Ported, Norm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with two more options.

    Args:
        activation: Applied in the same pass, as in `jaxnorm.normalize`.
        zero_centered: Multiply by 1 + `scale`, which starts at 0, so weight decay pulls γ to 1.
    """

    zero_centered: bool = False

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = default_scale_init,
        reduction_axes: Axis = -1,
        feature_axes: Axis = -1,
        axis_name: str | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        activation: ActivationName | None = None,
        zero_centered: bool = False,
    ) -> None:
        super().__init__(
            num_features,
            epsilon=epsilon,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            use_scale=use_scale,
            bias_init=bias_init,
            scale_init=_scale_init(scale_init, zero_centered),
            reduction_axes=reduction_axes,
            feature_axes=feature_axes,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance,
            promote_dtype=promote_dtype,
            rngs=rngs,
            bias_metadata=bias_metadata,
            scale_metadata=scale_metadata,
        )
        self.activation, self.zero_centered = activation, zero_centered

    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        return stateless.layer_norm(self, x, scale, bias, mask, center=True)


class RMSNorm(Ported, Norm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with `activation` and `zero_centered` as in `LayerNorm`."""

    zero_centered: bool = False

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: Initializer = default_scale_init,
        reduction_axes: Axis = -1,
        feature_axes: Axis = -1,
        axis_name: str | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        scale_metadata: Metadata = NO_METADATA,
        activation: ActivationName | None = None,
        zero_centered: bool = False,
    ) -> None:
        super().__init__(
            num_features,
            epsilon=epsilon,
            dtype=dtype,
            param_dtype=param_dtype,
            use_scale=use_scale,
            scale_init=_scale_init(scale_init, zero_centered),
            reduction_axes=reduction_axes,
            feature_axes=feature_axes,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance,
            promote_dtype=promote_dtype,
            rngs=rngs,
            scale_metadata=scale_metadata,
        )
        self.activation, self.zero_centered = activation, zero_centered

    def __call__(self, x: Data, mask: Data | None = None) -> Array:
        x, (scale,) = self._fetch(x, self.scale)
        return stateless.layer_norm(self, x, scale, None, mask, center=False)


class InstanceNorm(Ported, Norm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with `activation` as in `LayerNorm`."""

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        feature_axes: Axis = -1,
        axis_name: str | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        activation: ActivationName | None = None,
    ) -> None:
        super().__init__(
            num_features,
            epsilon=epsilon,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            use_scale=use_scale,
            bias_init=bias_init,
            scale_init=scale_init,
            feature_axes=feature_axes,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance,
            promote_dtype=promote_dtype,
            rngs=rngs,
            bias_metadata=bias_metadata,
            scale_metadata=scale_metadata,
        )
        self.activation = activation

    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        return stateless.instance_norm(self, x, scale, bias, mask)


class GroupNorm(Ported, Norm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with `activation` as in `LayerNorm`. `feature_axis=1` is channels first."""

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        reduction_axes: Axis | None = None,
        axis_name: str | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        activation: ActivationName | None = None,
        feature_axis: int = -1,
    ) -> None:
        super().__init__(
            num_features,
            num_groups,
            group_size,
            epsilon=epsilon,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            use_scale=use_scale,
            bias_init=bias_init,
            scale_init=scale_init,
            reduction_axes=reduction_axes,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance,
            promote_dtype=promote_dtype,
            rngs=rngs,
            bias_metadata=bias_metadata,
            scale_metadata=scale_metadata,
        )
        self.activation, self.feature_axis = activation, feature_axis

    def __call__(self, x: Data, *, mask: Data | None = None) -> Array:
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        return stateless.group_norm(self, x, scale, bias, mask, groups=self.num_groups)
