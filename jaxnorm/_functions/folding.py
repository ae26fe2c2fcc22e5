"""Fold an inference batch norm into the weights of the layer before it."""

from __future__ import annotations

from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import Data
from jaxnorm._math.statistics import reciprocal_std


def fold(
    kernel: Data, bias: Data | None, params: Mapping[str, Data], stats: Mapping[str, Data], *, epsilon: float
) -> tuple[Array, Array]:
    """The kernel and bias of a Conv or Dense layer with the inference batch norm after it folded in.

    Both are at least float32: the mean cancels after they are rounded, which half precision does not bear.

    Args:
        kernel: With the output features last.
        bias: The layer's own, or None. The folded layer needs `use_bias=True`.
        params: The batch norm's "scale" and "bias", either of which may be missing.
        stats: Its "mean" and "var".
        epsilon: Its ε. Real models have channels whose variance is smaller.
    """
    weights = jnp.asarray(kernel)

    def by_output(value: Data | None, name: str, default: float) -> Array:
        array = jnp.full(weights.shape[-1:], default) if value is None else jnp.asarray(value)
        if array.shape != weights.shape[-1:]:
            raise ValueError(
                f"fold: {name} has shape {array.shape}, but the kernel {weights.shape} has {weights.shape[-1]} outputs."
            )
        return widen(array)

    mean, var = by_output(stats["mean"], "mean", 0), by_output(stats["var"], "var", 1)
    gain = by_output(params.get("scale"), "scale", 1) * reciprocal_std(var, epsilon)
    shift = (by_output(bias, "the layer's bias", 0) - mean) * gain + by_output(params.get("bias"), "bias", 0)
    kernel = widen(weights) * jnp.broadcast_to(gain, weights.shape)
    return kernel, shift.astype(kernel.dtype)
