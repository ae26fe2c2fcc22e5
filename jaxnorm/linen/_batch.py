"""The norms with running statistics. These only fetch and store variables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen, traverse_util
from jax import Array

from jaxnorm._decorrelate import Whitening
from jaxnorm._inputs import Data
from jaxnorm._layers import batch, porting
from jaxnorm._moments import Moments, widen
from jaxnorm.linen._norms import feature_shape, parameters


def _mode(layer: Any, use_running_average: bool | None) -> str:
    if linen.merge_param("use_running_average", layer.use_running_average, use_running_average):
        return "infer"
    return "init" if layer.is_initializing() else "train"


class BatchNorm(linen.BatchNorm, kw_only=True):
    """`flax.linen.BatchNorm`, with the further options of `jaxnorm.nnx.BatchNorm`."""

    activation: str | None = None
    unbiased: bool = False
    ghost_batch_size: int | None = None
    renorm: bool = False
    r_max: float = 3.0
    d_max: float = 5.0

    @linen.compact
    def __call__(self, x: Data, use_running_average: bool | None = None, *, mask: Data = None) -> Array:
        shape, mode = feature_shape(self, x, self.axis), _mode(self, use_running_average)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        y, running = batch.batch_norm(
            self, x, *parameters(self, shape), mask, Moments(mean.value, var.value), mode, False
        )
        if mode == "train":
            mean.value, var.value = running.mean, running.var
        return y

    @classmethod
    def _from_port(cls, port: porting.Port, options: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        stats = {name: port[1].pop(name) for name in ("mean", "var")}
        return cls(**port[0] | options), {"params": port[1], "batch_stats": stats}

    @classmethod
    def from_torch(
        cls, state: Mapping[str, Data], *, momentum: float | None = 0.1, eps: float = 1e-5, **options: Any
    ) -> tuple[Self, dict[str, Any]]:
        """The layer and its variables, from one PyTorch layer's `state_dict()` and its settings."""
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
        **options: Any,
    ) -> tuple[Self, dict[str, Any]]:
        """The layer and its variables, from one Keras layer's `get_weights()` and its settings."""
        return cls._from_port(porting.from_keras(weights, momentum, epsilon, scale, center), options)


class DecorrelatedBatchNorm(linen.BatchNorm, kw_only=True):
    """`jaxnorm.decorrelated_batch_norm` with γ, β, a running mean and a running whitening matrix.

    It takes `num_groups`, `method` and `iterations` as that function does, and the options of `flax.linen.BatchNorm`.
    """

    activation: str | None = None
    num_groups: int = 1
    method: str = "zca"
    iterations: int = 5

    @linen.compact
    def __call__(self, x: Data, use_running_average: bool | None = None, *, mask: Data = None) -> Array:
        shape, mode = feature_shape(self, x, self.axis), _mode(self, use_running_average)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        matrix = self.variable("batch_stats", "matrix", batch.identities, shape[0], self.num_groups)
        y, running = batch.decorrelated(
            self, x, *parameters(self, shape), mask, Whitening(mean.value, matrix.value), mode
        )
        if mode == "train":
            mean.value, matrix.value = running.mean, running.matrix
        return y


def _count_instead(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Intercepts each batch norm, Flax's or ours, to merge its input into its statistics."""
    layer = context.module
    if not (
        isinstance(layer, linen.BatchNorm)
        and context.method_name == "__call__"
        and layer.has_variable("batch_stats", "tally")
    ):
        return call(*args, **kwargs)
    if call.func.__qualname__ != "BatchNorm.__call__":  # a subclass's own method, on its way to ours or Flax's
        return call(*args, **kwargs)
    names, x = ("mean", "var", "tally"), args[0] if args else kwargs["x"]
    scale, bias = (linen.unbox(layer.get_variable("params", name)) for name in ("scale", "bias"))
    seen = Moments(*(layer.get_variable("batch_stats", name) for name in names))
    y, seen = batch.batch_norm(layer, x, scale, bias, kwargs.get("mask"), seen, "count", False)
    for name, value in zip(names, vars(seen).values(), strict=True):
        layer.put_variable("batch_stats", name, value)
    return y


def recalibrate(
    module: linen.Module, variables: Mapping[str, Any], batches: Iterable[Any], *, progress: bool = True, **kwargs: Any
) -> dict[str, Any]:
    """`variables`, with each BatchNorm's `batch_stats` replaced as `jaxnorm.nnx.recalibrate` describes.

    `kwargs` go to `module.apply`: pass what turns dropout off, such as `train=False`.
    """
    old = traverse_util.flatten_dict(variables.get("batch_stats", {}))
    layers = [path[:-1] for path in old if path[-1] == "var" and (*path[:-1], "mean") in old]
    if not layers:
        raise ValueError("recalibrate: the variables hold no batch norm's 'batch_stats'.")
    state = traverse_util.unflatten_dict(
        old | {(*path, "tally"): 0 * widen(jnp.asarray(old[*path, "var"])) for path in layers}
    )

    @jax.jit
    def count(variables: Any, state: Any, *args: Any) -> Any:
        with linen.intercept_methods(_count_instead):
            return module.apply({**variables, "batch_stats": state}, *args, mutable="batch_stats", **kwargs)[1][
                "batch_stats"
            ]

    for args in porting.each_batch(batches, progress):
        state = count(variables, state, *args)
    new = traverse_util.flatten_dict(state)
    for key in ((*path, name) for path in layers for name in ("mean", "var")):
        old[key] = jnp.where(new[*key[:-1], "tally"] > 0, new[key], old[key])
    return {**variables, "batch_stats": traverse_util.unflatten_dict(old)}
