"""Build a layer from one of PyTorch's or Keras's."""

from __future__ import annotations

import math
from types import EllipsisType
from typing import Self, TypeVar

from flax import nnx

from jaxnorm._layers import porting
from jaxnorm._layers.porting import KerasSettings, KerasSource, Port, TorchSource

Layer = TypeVar("Layer")


def _built(cls: type[Layer], port: Port, options: dict[str, object]) -> Layer:
    known = {} if port.features is None else {"num_features": math.prod(port.features)}
    if not (known or "num_features" in options):
        raise TypeError(f"{cls.__name__}: the source has no arrays to show its size. Pass num_features.")
    if "mean" in port.arrays and port.training is not None:
        known["use_running_average"] = not port.training
    layer = cls(**{"rngs": nnx.Rngs(0), **known, **port.options, **options})
    for name, array in port.arrays.items():
        if (variable := getattr(layer, name)) is not None:
            variable[...] = array.reshape(variable.shape).astype(variable.dtype)
    return layer


class Ported(nnx.Module):
    @classmethod
    def from_torch(
        cls,
        state: TorchSource,
        *,
        momentum: float | EllipsisType | None = ...,
        eps: float | None = None,
        num_groups: int | None = None,
        **options: object,
    ) -> Self:
        """From a PyTorch layer, or from its `state_dict()` and whichever of its settings are not PyTorch's defaults.

        `options` go to the constructor. The new layer takes channels last. For channels first, pass `axis=1` to
        `BatchNorm`, `feature_axis=1` to `GroupNorm` or `feature_axes=1` to `InstanceNorm`.
        """
        return _built(cls, porting.from_torch(porting.kind_of(cls), state, momentum, eps, num_groups), options)

    @classmethod
    def from_keras(
        cls,
        weights: KerasSource,
        *,
        momentum: float | None = None,
        epsilon: float | None = None,
        scale: bool | None = None,
        center: bool | None = None,
        groups: int | None = None,
        **options: object,
    ) -> Self:
        """From a Keras layer, or from its `get_weights()` and whichever of its settings are not Keras's defaults.

        `InstanceNorm` takes a `GroupNormalization` with a group for each channel.
        """
        settings = KerasSettings(momentum, epsilon, scale, center, groups)
        return _built(cls, porting.from_keras(porting.kind_of(cls), weights, settings, "axis_name" in options), options)
