"""The norms with running statistics. These only fetch and store variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

import jax.numpy as jnp
from flax import linen
from jax import Array

from jaxnorm._arrays.compiled import AtLeastOne, NonNegative
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.decorrelated import Method, Whitening, identities
from jaxnorm._functions.moments import Moments
from jaxnorm._layers import batch, porting
from jaxnorm._layers.batch import Mode
from jaxnorm._math.activations import ActivationName
from jaxnorm.linen._norms import feature_shape, parameters

Variables = dict[str, dict[str, Array]]


def _mode(layer: linen.BatchNorm, use_running_average: bool | None) -> Mode:
    if linen.merge_param("use_running_average", layer.use_running_average, use_running_average):
        return Mode.INFER
    return Mode.INITIALIZE if layer.is_initializing() else Mode.TRAIN


class BatchNorm(linen.BatchNorm, kw_only=True):
    """`flax.linen.BatchNorm`, with the further options of `jaxnorm.nnx.BatchNorm`."""

    activation: ActivationName | None = None
    unbiased: bool = False
    ghost_batch_size: int | None = None
    renorm: bool = False
    r_max: AtLeastOne = 3.0
    d_max: NonNegative = 5.0

    @linen.compact
    def __call__(self, x: Data, use_running_average: bool | None = None, *, mask: Data | None = None) -> Array:
        shape, mode = feature_shape(self, x, self.axis), _mode(self, use_running_average)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale, bias = parameters(self, shape)
        running = Moments(mean.value, var.value)
        y, updated = batch.batch_norm(self, x, scale, bias, mask, running, mode, promote_running=False)
        if updated is not None:
            mean.value, var.value = updated.mean, updated.var
        return y

    @classmethod
    def _from_port(cls, port: porting.Port, options: dict[str, object]) -> tuple[Self, Variables]:
        params = {name: array for name, array in port.arrays._asdict().items() if array is not None}
        stats = {name: params.pop(name) for name in ("mean", "var")}
        return cls(**{**port.options, **options}), {"params": params, "batch_stats": stats}  # type: ignore[arg-type]

    @classmethod
    def from_torch(
        cls, state: Mapping[str, Data], *, momentum: float | None = 0.1, eps: float = 1e-5, **options: object
    ) -> tuple[Self, Variables]:
        """The layer and its variables, from one PyTorch layer's `state_dict()` and its settings.

        `options` go to the constructor.
        """
        return cls._from_port(porting.from_torch(state, momentum, eps), options)

    @classmethod
    def from_keras(
        cls,
        weights: Mapping[str, Data] | Sequence[Data],
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        scale: bool = True,
        center: bool = True,
        **options: object,
    ) -> tuple[Self, Variables]:
        """The layer and its variables, from one Keras layer's `get_weights()` and its settings."""
        return cls._from_port(porting.from_keras(weights, momentum, epsilon, scale, center), options)


class DecorrelatedBatchNorm(linen.BatchNorm, kw_only=True):
    """`jaxnorm.decorrelated_batch_norm` with γ, β, a running mean and a running whitening matrix.

    It takes `num_groups`, `method` and `iterations` as that function does, and the options of `flax.linen.BatchNorm`.
    """

    activation: ActivationName | None = None
    num_groups: int = 1
    method: Method = "zca"
    iterations: int = 5

    @linen.compact
    def __call__(self, x: Data, use_running_average: bool | None = None, *, mask: Data | None = None) -> Array:
        shape, mode = feature_shape(self, x, self.axis), _mode(self, use_running_average)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        with called_as(type(self).__name__):
            matrix = self.variable("batch_stats", "matrix", identities, shape[0], self.num_groups)
        scale, bias = parameters(self, shape)
        y, updated = batch.decorrelated(self, x, scale, bias, mask, Whitening(mean.value, matrix.value), mode)
        if updated is not None:
            mean.value, matrix.value = updated.mean, updated.matrix
        return y
