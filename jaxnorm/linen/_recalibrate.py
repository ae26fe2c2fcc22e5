"""Replace the running statistics in a linen model's variables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, traverse_util
from flax.linen.module import InterceptorContext

from jaxnorm._arrays.dtypes import widen
from jaxnorm._functions.moments import Moments
from jaxnorm._layers.recalibration import count_batch, each_batch


def _count_instead(call: Any, args: Any, kwargs: Any, context: InterceptorContext) -> object:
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
    y, seen = count_batch(
        x,
        scale,
        bias,
        kwargs.get("mask"),
        seen=seen,
        axis=layer.axis,
        ghost_batch_size=getattr(layer, "ghost_batch_size", None),
        dtype=layer.dtype,
        epsilon=layer.epsilon,
        axis_name=layer.axis_name,
        axis_index_groups=layer.axis_index_groups,
        activation=getattr(layer, "activation", None),
    )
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

    for args in each_batch(batches, progress):
        state = count(variables, state, *args)
    new = traverse_util.flatten_dict(state)
    for key in ((*path, name) for path in layers for name in ("mean", "var")):
        old[key] = jnp.where(new[*key[:-1], "tally"] > 0, new[key], old[key])
    return {**variables, "batch_stats": traverse_util.unflatten_dict(old)}
