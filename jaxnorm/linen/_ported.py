"""Build a layer from one of PyTorch's or Keras's."""

from __future__ import annotations

from types import EllipsisType
from typing import Self, TypeVar

from jax import Array

from jaxnorm._layers import porting
from jaxnorm._layers.porting import KerasSettings, KerasSource, Port, TorchSource

Layer = TypeVar("Layer")


Variables = dict[str, dict[str, Array]]


def _built(cls: type[Layer], port: Port, options: dict[str, object]) -> tuple[Layer, Variables]:
    variables = {"params": {name: a for name, a in port.arrays.items() if name in ("scale", "bias")}}
    if "mean" in port.arrays:
        variables["batch_stats"] = {name: port.arrays[name] for name in ("mean", "var")}
    return cls(**{**port.options, **options}), variables


class Ported:
    @classmethod
    def from_torch(
        cls,
        state: TorchSource,
        *,
        momentum: float | EllipsisType | None = ...,
        eps: float | None = None,
        num_groups: int | None = None,
        **options: object,
    ) -> tuple[Self, Variables]:
        """The layer and its variables. The arguments are as in `jaxnorm.nnx`."""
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
    ) -> tuple[Self, Variables]:
        """The layer and its variables. The arguments are as in `jaxnorm.nnx`."""
        settings = KerasSettings(momentum, epsilon, scale, center, groups)
        return _built(cls, porting.from_keras(porting.kind_of(cls), weights, settings, "axis_name" in options), options)
