"""The norms with running statistics. These only fetch and store variables."""

from __future__ import annotations

import jax.numpy as jnp
from flax import linen
from jax import Array

from jaxnorm._arrays.compiled import AtLeastOne, NonNegative
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.decorrelated import Method, Whitening, identities
from jaxnorm._functions.moments import Moments
from jaxnorm._layers import batch
from jaxnorm._layers.batch import Mode, Running
from jaxnorm._layers.shared import Extras
from jaxnorm._math.activations import ActivationName
from jaxnorm.linen._norms import feature_shape, parameters
from jaxnorm.linen._ported import Ported


def _mode(layer: linen.BatchNorm, use_running_average: bool | None, update_stats: bool) -> Mode:
    if linen.merge_param("use_running_average", layer.use_running_average, use_running_average):
        return Mode.INFER
    return Mode.INITIALIZE if layer.is_initializing() else Mode.TRAIN if update_stats else Mode.MEASURE


class BatchNorm(Ported, linen.BatchNorm, kw_only=True):
    """`flax.linen.BatchNorm`, with the further options of `jaxnorm.nnx.BatchNorm`."""

    activation: ActivationName | None = None
    unbiased: bool = False
    ghost_batch_size: int | None = None
    renorm: bool = False
    r_max: AtLeastOne = 3.0
    d_max: NonNegative = 5.0
    renorm_warmup: int = 0

    @linen.compact
    def __call__(
        self,
        x: Data,
        use_running_average: bool | None = None,
        *,
        mask: Data | None = None,
        update_stats: bool = True,
        shortcut: Data | None = None,
    ) -> Array:
        shape, mode = feature_shape(self, x, self.axis), _mode(self, use_running_average, update_stats)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale, bias = parameters(self, shape)
        step = self.variable("batch_stats", "step", jnp.zeros, (), jnp.int32) if self.renorm_warmup else None
        stored = Running(Moments(mean.value, var.value), None if step is None else step.value)
        y, updated = batch.batch_norm(self, x, scale, bias, Extras(mask, shortcut), stored, mode, promote_running=False)
        if updated is not None:
            mean.value, var.value = updated.moments.mean, updated.moments.var
            if step is not None and updated.step is not None:
                step.value = updated.step
        return y


class DecorrelatedBatchNorm(linen.BatchNorm, kw_only=True):
    """`jaxnorm.decorrelated_batch_norm` with γ, β, a running mean and a running whitening matrix.

    It takes `num_groups`, `method` and `iterations` as that function does, and the options of `flax.linen.BatchNorm`.
    """

    activation: ActivationName | None = None
    num_groups: int = 1
    method: Method = "zca"
    iterations: int = 5

    @linen.compact
    def __call__(
        self,
        x: Data,
        use_running_average: bool | None = None,
        *,
        mask: Data | None = None,
        update_stats: bool = True,
        shortcut: Data | None = None,
    ) -> Array:
        shape, mode = feature_shape(self, x, self.axis), _mode(self, use_running_average, update_stats)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        with called_as(type(self).__name__):
            matrix = self.variable("batch_stats", "matrix", identities, shape[0], self.num_groups)
        scale, bias = parameters(self, shape)
        y, updated = batch.decorrelated(
            self, x, scale, bias, Extras(mask, shortcut), Whitening(mean.value, matrix.value), mode
        )
        if updated is not None:
            mean.value, matrix.value = updated.mean, updated.matrix
        return y
