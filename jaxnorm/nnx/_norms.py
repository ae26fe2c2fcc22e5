"""The norms without state, as subclasses of Flax's, which construct them. These only fetch and store variables.

Each added option has its default on the class too, for layers that Flax built and `convert` took over.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import cast, overload

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Initializer, PromoteDtypeFn
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.inputs import Data
from jaxnorm._layers import stateless
from jaxnorm._layers.shared import Extras, default_scale_init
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


class GatedNorm(Norm):
    gate_first: bool = False


def _scale_init(given: Initializer, zero_centered: bool) -> Initializer:
    return nnx.initializers.zeros if zero_centered and given is default_scale_init else given


class LayerNorm(Ported, GatedNorm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, with more options.

    Args:
        activation: Applied in the same pass, as in `jaxnorm.normalize`.
        zero_centered: Multiply by 1 + `scale`, which starts at 0, so weight decay pulls γ to 1.
        gate_first: A call's `gate` multiplies the input, and not the result.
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
        gate_first: bool = False,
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
        self.activation, self.zero_centered, self.gate_first = activation, zero_centered, gate_first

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
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        return stateless.layer_norm(self, x, scale, bias, Extras(mask, shortcut, gate, residual), center=True)


class RMSNorm(Ported, GatedNorm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, with the further options of `LayerNorm`. With `use_bias` it has a `bias` too."""

    zero_centered: bool = False
    _adds_bias: bool = False  # A subclass may have a `bias` and a `use_bias` of its own.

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
        gate_first: bool = False,
        use_bias: bool = False,
        bias_init: Initializer = nnx.initializers.zeros,
        bias_metadata: Metadata = NO_METADATA,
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
        self.activation, self.zero_centered, self.gate_first = activation, zero_centered, gate_first
        if use_bias:
            self.bias = nnx.Param(bias_init(rngs.params(), (num_features,), param_dtype), **bias_metadata)  # type: ignore[arg-type]
            self._adds_bias = True

    @overload
    def __call__(
        self,
        x: Data,
        mask: Data | None = None,
        *,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: None = None,
    ) -> Array: ...
    @overload
    def __call__(
        self,
        x: Data,
        mask: Data | None = None,
        *,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: Data,
    ) -> tuple[Array, Array]: ...
    def __call__(
        self,
        x: Data,
        mask: Data | None = None,
        *,
        shortcut: Data | None = None,
        gate: Data | None = None,
        residual: Data | None = None,
    ) -> Array | tuple[Array, Array]:
        """The arguments are as in `LayerNorm`."""
        x, (scale, *bias) = self._fetch(x, self.scale, *([self.bias] if self._adds_bias else []))
        return stateless.layer_norm(
            self, x, scale, bias[0] if bias else None, Extras(mask, shortcut, gate, residual), center=False
        )


class InstanceNorm(Ported, GatedNorm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`, with `activation` and `gate_first` as in `LayerNorm`."""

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
        gate_first: bool = False,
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
        self.activation, self.gate_first = activation, gate_first

    def __call__(
        self, x: Data, *, mask: Data | None = None, shortcut: Data | None = None, gate: Data | None = None
    ) -> Array:
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        return stateless.instance_norm(self, x, scale, bias, Extras(mask, shortcut, gate))


class GroupNorm(Ported, GatedNorm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, with `activation` and `gate_first` as in `LayerNorm`.

    `feature_axis=1` is channels first, and `center=False` is grouped RMS norm.
    """

    center: bool = True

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
        center: bool = True,
        gate_first: bool = False,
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
        self.activation, self.feature_axis, self.center, self.gate_first = activation, feature_axis, center, gate_first

    def __call__(
        self, x: Data, *, mask: Data | None = None, shortcut: Data | None = None, gate: Data | None = None
    ) -> Array:
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        return stateless.group_norm(self, x, scale, bias, Extras(mask, shortcut, gate), groups=self.num_groups)
