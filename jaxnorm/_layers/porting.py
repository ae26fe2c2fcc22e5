"""Batch norm from other libraries, and into the layer before it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnorm._formula import reciprocal_std
from jaxnorm._inputs import Data, as_array
from jaxnorm._moments import widen

Port = tuple[dict[str, Any], dict[str, Array]]  # constructor options, and arrays by Flax's names
_OURS = ("scale", "bias", "mean", "var")
_TORCH = ("weight", "bias", "running_mean", "running_var")
_KERAS = ("gamma", "beta", "moving_mean", "moving_variance")


def _port(caller: str, given: Mapping[str, Data], names: Sequence[str], **options: Any) -> Port:
    unknown = given.keys() - {*names, "num_batches_tracked"}
    if unknown or any(given.get(name) is None for name in names[2:]):
        raise ValueError(
            f"{caller}: got the arrays {list(given)}. Pass one layer's {names}; the first two are optional."
        )

    def array(value: Data) -> Array:
        return widen(jnp.asarray(as_array(value.tolist() if hasattr(value, "detach") else value, caller)))

    found = {name: array(given[name]) for name in names if given.get(name) is not None}
    shapes = {name: a.shape for name, a in found.items()}
    if len(set(shapes.values())) > 1 or found[names[2]].ndim != 1:
        raise ValueError(f"{caller}: the arrays have shapes {shapes}. Each needs one value a channel.")
    arrays = {ours: found[theirs] for ours, theirs in zip(_OURS, names, strict=True) if theirs in found}
    return options | {"use_scale": "scale" in arrays, "use_bias": "bias" in arrays}, arrays


def from_torch(state: Mapping[str, Data], momentum: float | None, eps: float) -> Port:
    """PyTorch's momentum weights the new value, and its running variance is unbiased."""
    if momentum is None:
        raise ValueError(
            "from_torch: momentum=None, a cumulative average, has no counterpart. Pass a number, and use recalibrate."
        )
    return _port("from_torch", state, _TORCH, momentum=1 - momentum, epsilon=eps, unbiased=True)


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
    return _port("from_keras", weights, _KERAS, momentum=momentum, epsilon=epsilon)


def fold(
    kernel: Data, bias: Data, params: Mapping[str, Data], stats: Mapping[str, Data], *, epsilon: float
) -> tuple[Array, Array]:
    """The kernel and bias of a Conv or Dense layer with the inference batch norm after it folded in.

    Args:
        kernel: With the output features last.
        bias: The layer's own, or None. The folded layer needs `use_bias=True`.
        params: The batch norm's "scale" and "bias", either of which may be missing.
        stats: Its "mean" and "var".
        epsilon: Its ε. Real models have channels whose variance is smaller.
    """
    kernel = jnp.asarray(kernel)
    named = {
        "the layer's bias": bias,
        "scale": params.get("scale"),
        "bias": params.get("bias"),
        "mean": stats["mean"],
        "var": stats["var"],
    }
    a = {name: widen(jnp.asarray(value)) for name, value in named.items() if value is not None}
    for name, value in a.items():
        if value.shape != kernel.shape[-1:]:
            raise ValueError(
                f"fold: {name} has shape {value.shape}, but the kernel {kernel.shape} has {kernel.shape[-1]} outputs."
            )
    gain = a.get("scale", 1) * reciprocal_std(a["var"], epsilon)
    folded_bias = (a.get("the layer's bias", 0) - a["mean"]) * gain + a.get("bias", 0)
    return (kernel * gain).astype(kernel.dtype), folded_bias.astype(kernel.dtype)


def each_batch(batches: Iterable[Any], progress: bool) -> Iterator[tuple[Any, ...]]:
    """The arguments of each call that recalibration makes."""
    from tqdm import tqdm

    if hasattr(batches, "shape"):
        raise TypeError(
            f"recalibrate: batches is one array of shape {batches.shape}. Pass a list of batches, such as [x]."
        )
    batch = None
    for batch in tqdm(batches, desc="recalibrate", unit="batch", disable=not progress):
        yield batch if isinstance(batch, tuple) else (batch,)
    if batch is None:
        raise ValueError("recalibrate: batches is empty. Pass at least one; an iterator may be used up.")
