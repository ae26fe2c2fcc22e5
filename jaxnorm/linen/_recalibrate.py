"""Replace the running statistics in a linen model's variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import cast

import jax
import jax.numpy as jnp
from flax import linen, traverse_util
from flax.linen.module import InterceptorContext
from flax.typing import Collection, VariableDict

from jaxnorm._arrays.inputs import Data
from jaxnorm._layers import recalibration
from jaxnorm._layers.report import Report, Reporter, log, path_name
from jaxnorm._layers.shared import Extras
from jaxnorm.linen._batch import BatchNorm
from jaxnorm.linen._calls import Args, Call, Kwargs, added_options, defining_class
from jaxnorm.linen._rewrite import is_frozen, may_be_frozen


def _count(layer: linen.BatchNorm, x: Data, use_running_average: bool | None = None, **keywords: object) -> jax.Array:
    added = added_options(layer)
    scale, bias = (linen.unbox(layer.get_variable("params", name)) for name in ("scale", "bias"))
    counted = recalibration.count_batch(
        layer, added, x, scale, bias, Extras.among(keywords), layer.get_variable("batch_stats", "tally")
    )
    for name, value in (("tally", counted.tally), ("mean", counted.mean), ("var", counted.var)):
        layer.put_variable("batch_stats", name, value)
    return counted.y


def _intercept(call: Call, args: Args, kwargs: Kwargs, context: InterceptorContext) -> object:
    """Batch norms count their input, and dropout is off. A subclass's own method runs, on its way to these."""
    layer = context.module
    if defining_class(context, [linen.Dropout]):
        return args[0] if args else kwargs["inputs"]
    counts = defining_class(context, [linen.BatchNorm, BatchNorm]) and layer.has_variable("batch_stats", "tally")
    if counts and not is_frozen(layer):
        return cast(Call, _count)(layer, *args, **kwargs)
    return call(*args, **kwargs)


def recalibrate(
    module: linen.Module,
    variables: VariableDict,
    batches: Iterable[object],
    *,
    progress: bool = True,
    report: Reporter = log,
    **kwargs: object,
) -> dict[str, Collection]:
    """`variables`, with each BatchNorm's `batch_stats` replaced as `jaxnorm.nnx.recalibrate` describes.

    `kwargs` go to `module.apply`. `Dropout` layers are off; pass what ends other randomness, such as `train=False`.
    """
    old = traverse_util.flatten_dict(variables.get("batch_stats", {}))
    layers = [path[:-1] for path in old if path[-1] == "var" and (*path[:-1], "mean") in old]
    if not layers:
        raise ValueError("recalibrate: the variables hold no batch norm's 'batch_stats'.")
    tallies = {(*path, "tally"): recalibration.empty_tally(old[*path, "mean"]) for path in layers}
    state = traverse_util.unflatten_dict(old | tallies)

    @jax.jit
    def step(variables: VariableDict, state: Collection, *args: object) -> Collection:
        apply = cast(Callable[..., tuple[object, VariableDict]], module.apply)
        with linen.intercept_methods(_intercept):
            return apply({**variables, "batch_stats": state}, *args, mutable="batch_stats", **kwargs)[1]["batch_stats"]

    def count(*args: object) -> None:
        nonlocal state
        state = step(variables, state, *args)

    recalibration.for_each_batch("recalibrate", count, batches, progress)
    new, changed = traverse_util.flatten_dict(state), []
    left_alone = {path_name(path[:-1]): recalibration.WHITENING for path in old if path[-1] == "matrix"}
    for path in layers:
        measured = recalibration.measured(new[*path, "tally"])
        for key in ((*path, "mean"), (*path, "var")):
            old[key] = jnp.where(measured, new[key], old[key])
        if measured.any():
            changed.append(path_name(path))
        if reason := recalibration.what_is_missing(new[*path, "tally"]):
            left_alone[path_name(path)] = reason + (", or it is frozen" if may_be_frozen(module) else "")
    report(Report("recalibrate", changed, left_alone))
    return {**variables, "batch_stats": traverse_util.unflatten_dict(old)}
