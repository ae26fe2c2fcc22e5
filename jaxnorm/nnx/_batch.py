"""The norms with running statistics. These only fetch and store variables."""

from __future__ import annotations

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from flax.typing import Initializer, PromoteDtypeFn
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.compiled import AtLeastOne, NonNegative
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.decorrelated import Method, Whitening, identities
from jaxnorm._functions.moments import Moments
from jaxnorm._layers import batch
from jaxnorm._layers.batch import Mode, Running
from jaxnorm._layers.shared import Extras
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups
from jaxnorm.nnx._norms import NO_METADATA, Metadata, Norm
from jaxnorm.nnx._ported import Ported


def store(variable: nnx.Variable[Array], value: Array) -> None:
    """A statistic that was cast to half precision, where its average would stall, becomes float32."""
    if variable.dtype.itemsize < 4:
        variable.set_value(value)
    else:
        variable[...] = value


class RunningNorm(Norm):
    use_running_average: bool | None
    frozen: bool = False  # `freeze` sets this.
    adapts: bool = False  # `use_batch_statistics` sets this.


def mode_of(layer: RunningNorm | nnx.BatchNorm, use_running_average: bool | None, update_stats: bool = True) -> Mode:
    """The mode of a call, which may override the layer's."""
    if isinstance(layer, RunningNorm) and layer.frozen:
        return Mode.INFER
    if isinstance(layer, RunningNorm) and layer.adapts:
        return Mode.MEASURE
    choice = layer.use_running_average if use_running_average is None else use_running_average
    if choice is None:
        raise ValueError(
            f"{type(layer).__name__}: use_running_average is None. Pass it to the constructor or the call, "
            "or set it with train(), eval() or nnx.view."
        )
    return Mode.INFER if choice else Mode.TRAIN if update_stats else Mode.MEASURE


class BatchNorm(Ported, RunningNorm, nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with more options.

    Args:
        activation: Applied in the same pass, as in `jaxnorm.normalize`.
        unbiased: Track the unbiased variance, as the paper and PyTorch do. The output still uses the biased one.
        ghost_batch_size: Normalize each this many samples on their own. The running statistics follow their average.
        renorm: Batch renormalization: correct the output towards the running statistics, by a factor of
            at most `r_max` and a shift of at most `d_max`.
        renorm_warmup: For this many training steps it is plain batch norm. The statistic `step` counts them.
    """

    unbiased: bool = False
    ghost_batch_size: int | None = None
    renorm: bool = False
    r_max: AtLeastOne = 3.0
    d_max: NonNegative = 5.0
    renorm_warmup: int = 0

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: str | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        activation: ActivationName | None = None,
        unbiased: bool = False,
        ghost_batch_size: int | None = None,
        renorm: bool = False,
        r_max: AtLeastOne = 3.0,
        d_max: NonNegative = 5.0,
        renorm_warmup: int = 0,
    ) -> None:
        super().__init__(
            num_features,
            use_running_average=use_running_average,
            axis=axis,
            momentum=momentum,
            epsilon=epsilon,
            dtype=dtype,
            param_dtype=param_dtype,
            use_bias=use_bias,
            use_scale=use_scale,
            bias_init=bias_init,
            scale_init=scale_init,
            axis_name=axis_name,
            axis_index_groups=axis_index_groups,
            use_fast_variance=use_fast_variance,
            promote_dtype=promote_dtype,
            rngs=rngs,
            bias_metadata=bias_metadata,
            scale_metadata=scale_metadata,
        )
        self.activation, self.unbiased, self.ghost_batch_size = activation, unbiased, ghost_batch_size
        self.renorm, self.r_max, self.d_max, self.renorm_warmup = renorm, r_max, d_max, renorm_warmup
        if renorm_warmup:
            self.step = nnx.BatchStat(jnp.zeros((), jnp.int32))

    def __call__(
        self,
        x: Data,
        use_running_average: bool | None = None,
        *,
        mask: Data | None = None,
        update_stats: bool = True,
        shortcut: Data | None = None,
    ) -> Array:
        """With `update_stats=False`, training mode leaves the running statistics as they are.

        `shortcut` is added before the activation.
        """
        mode = mode_of(self, use_running_average, update_stats)
        x, (mean, var, scale, bias) = self._fetch(x, self.mean, self.var, self.scale, self.bias)
        if mode is Mode.TRAIN:  # As in Flax, the update starts from the stored values, whatever `promote_dtype` did.
            mean, var = self.mean[...], self.var[...]
        assert mean is not None and var is not None
        stored = Running(Moments(mean, var), self.step[...] if self.renorm_warmup else None)
        y, updated = batch.batch_norm(self, x, scale, bias, Extras(mask, shortcut), stored, mode, promote_running=True)
        if updated is not None:
            store(self.mean, updated.moments.mean)
            store(self.var, updated.moments.var)
            if updated.step is not None:
                self.step[...] = updated.step
        return y


class DecorrelatedBatchNorm(RunningNorm):
    """`jaxnorm.decorrelated_batch_norm` with γ, β, a running mean and a running whitening matrix.

    It takes `num_groups`, `method` and `iterations` as that function does, and the options of `flax.nnx.BatchNorm`.
    """

    set_view = nnx.BatchNorm.set_view

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool | None = False,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = nnx.initializers.zeros,
        scale_init: Initializer = nnx.initializers.ones,
        axis_name: str | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: PromoteDtypeFn = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        activation: ActivationName | None = None,
        num_groups: int = 1,
        method: Method = "zca",
        iterations: int = 5,
    ) -> None:
        # Flax's layer draws γ and β, so that one key gives the same values in both.
        plain = nnx.BatchNorm(
            num_features,
            param_dtype=param_dtype,
            use_bias=use_bias,
            use_scale=use_scale,
            bias_init=bias_init,
            scale_init=scale_init,
            rngs=rngs,
            bias_metadata=bias_metadata,
            scale_metadata=scale_metadata,
        )
        self.scale, self.bias, self.mean = nnx.data(plain.scale), nnx.data(plain.bias), plain.mean
        with called_as(type(self).__name__):
            self.matrix = nnx.BatchStat(identities(num_features, num_groups))
        self.num_features, self.use_running_average, self.axis = num_features, use_running_average, axis
        self.momentum, self.epsilon, self.dtype, self.param_dtype = momentum, epsilon, dtype, param_dtype
        self.use_bias, self.use_scale, self.use_fast_variance = use_bias, use_scale, use_fast_variance
        self.axis_name, self.axis_index_groups, self.promote_dtype = axis_name, axis_index_groups, promote_dtype
        self.activation, self.num_groups, self.method, self.iterations = activation, num_groups, method, iterations

    def __call__(
        self,
        x: Data,
        use_running_average: bool | None = None,
        *,
        mask: Data | None = None,
        update_stats: bool = True,
        shortcut: Data | None = None,
    ) -> Array:
        x, (scale, bias) = self._fetch(x, self.scale, self.bias)
        running, mode = Whitening(self.mean[...], self.matrix[...]), mode_of(self, use_running_average, update_stats)
        y, updated = batch.decorrelated(self, x, scale, bias, Extras(mask, shortcut), running, mode)
        if updated is not None:
            store(self.mean, updated.mean)
            store(self.matrix, updated.matrix)
        return y
