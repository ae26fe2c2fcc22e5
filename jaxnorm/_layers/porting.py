"""Batch norm from other libraries."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypedDict, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import Data, as_array

T = TypeVar("T")


class BatchNormState(NamedTuple, Generic[T]):
    """Something for each of a batch norm's variables, under Flax's names."""

    scale: T
    bias: T
    mean: T
    var: T


class PortedOptions(TypedDict):
    momentum: float
    epsilon: float
    unbiased: bool
    use_scale: bool
    use_bias: bool


class Port(NamedTuple):
    channels: int
    options: PortedOptions
    arrays: BatchNormState[Array | None]


_TORCH = BatchNormState("weight", "bias", "running_mean", "running_var")
_KERAS = BatchNormState("gamma", "beta", "moving_mean", "moving_variance")


def _port(
    caller: str, given: Mapping[str, Data], names: BatchNormState[str], momentum: float, epsilon: float, unbiased: bool
) -> Port:
    unknown = given.keys() - {*names, "num_batches_tracked"}
    if unknown or given.get(names.mean) is None or given.get(names.var) is None:
        raise ValueError(
            f"{caller}: got the arrays {list(given)}. Pass one layer's {tuple(names)}; the first two are optional."
        )

    def array(value: Data) -> Array:
        is_tensor = hasattr(value, "detach")  # NumPy cannot read a tensor that has a gradient or is in bfloat16.
        return widen(jnp.asarray(as_array(value.tolist() if is_tensor and hasattr(value, "tolist") else value, caller)))

    found = {name: array(given[name]) for name in names if given.get(name) is not None}
    shapes = {name: a.shape for name, a in found.items()}
    if len(set(shapes.values())) > 1 or found[names.mean].ndim != 1:
        raise ValueError(f"{caller}: the arrays have shapes {shapes}. Each needs one value a channel.")
    options = PortedOptions(
        momentum=momentum,
        epsilon=epsilon,
        unbiased=unbiased,
        use_scale=names.scale in found,
        use_bias=names.bias in found,
    )
    return Port(len(found[names.mean]), options, BatchNormState._make(map(found.get, names)))


def from_torch(state: Mapping[str, Data], momentum: float | None, eps: float) -> Port:
    """PyTorch's momentum weights the new value, and its running variance is unbiased."""
    if momentum is None:
        raise ValueError(
            "from_torch: momentum=None, a cumulative average, has no counterpart. Pass a number, and use recalibrate."
        )
    return _port("from_torch", state, _TORCH, 1 - momentum, eps, unbiased=True)


def from_keras(
    weights: Mapping[str, Data] | Sequence[Data], momentum: float, epsilon: float, scale: bool, center: bool
) -> Port:
    if not isinstance(weights, Mapping):
        names = [name for name, used in zip(_KERAS, (scale, center, True, True), strict=True) if used]
        if len(weights) != len(names):
            raise ValueError(
                f"from_keras: got {len(weights)} arrays for {names}. Pass the layer's scale and center too."
            )
        weights = dict(zip(names, weights, strict=True))
    return _port("from_keras", weights, _KERAS, momentum, epsilon, unbiased=False)
