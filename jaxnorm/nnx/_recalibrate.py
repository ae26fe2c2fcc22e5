"""Replace the running statistics of an nnx model."""

import functools
from collections.abc import Callable, Iterable
from typing import cast

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxnorm._layers import recalibration
from jaxnorm._layers.report import Report, Reporter, log
from jaxnorm._layers.shared import Extras
from jaxnorm.nnx._batch import BatchNorm, DecorrelatedBatchNorm, store
from jaxnorm.nnx._graph import M, find
from jaxnorm.nnx._interception import Real, added_options, intercepting
from jaxnorm.nnx._subclasses import is_frozen


def _count(
    real: Real, layer: nnx.BatchNorm, x: Array, use_running_average: bool | None = None, **keywords: object
) -> Array:
    if "tally" not in vars(layer):
        return real.call(layer, x, use_running_average, **keywords)
    added = added_options(real, layer)
    scale, bias = (None if variable is None else variable[...] for variable in (layer.scale, layer.bias))
    tally = vars(layer)["tally"]
    counted = recalibration.count_batch(layer, added, x, scale, bias, Extras.among(keywords), tally[...])
    for variable, value in ((tally, counted.tally), (layer.mean, counted.mean), (layer.var, counted.var)):
        store(variable, value)
    return counted.y


def recalibrate(
    model: M, batches: Iterable[object], *, progress: bool = True, report: Reporter = log, **kwargs: object
) -> M:
    """A copy of `model` in which each BatchNorm has the mean and variance of all that it sees in `batches`.

    As in the paper, each batch is normalized by its own statistics meanwhile. `Dropout` is off, and all other
    layers are in evaluation mode. A frozen layer keeps its statistics, and so does a channel that sees no
    finite batch. An `axis_name` that the model does not map itself is ignored, so pass whole batches.

    Args:
        batches: Each is the model's argument, or a tuple of its arguments. They may differ in size.
        progress: Whether to show a progress bar.
        report: Takes the `Report`.
        kwargs: Passed to every call of the model.
    """
    working, model = nnx.clone(model), nnx.clone(model)
    working.eval()
    norms = find(working, nnx.BatchNorm)
    left_alone = {path: "it is frozen" for path, layer in norms.items() if is_frozen(layer)}
    layers = {path: layer for path, layer in norms.items() if path not in left_alone}
    if not layers:
        raise ValueError("recalibrate: the model has no BatchNorm that is not frozen.")
    for layer in layers.values():
        layer.tally = layer.mean.replace(recalibration.empty_tally(layer.mean[...]))  # type: ignore[attr-defined]

    @nnx.jit
    def count(model: nnx.Module, *args: object) -> None:
        with intercepting((nnx.BatchNorm, BatchNorm), _count):
            cast(Callable[..., object], model)(*args, **kwargs)

    recalibration.for_each_batch("recalibrate", functools.partial(count, working), batches, progress)
    changed, targets = [], find(model, nnx.BatchNorm)
    for path, layer in layers.items():
        tally = vars(layer)["tally"][...]
        measured = recalibration.measured(tally)
        for old, new in ((targets[path].mean, layer.mean), (targets[path].var, layer.var)):
            store(old, jnp.where(measured, new[...], old[...]))
        if measured.any():
            changed.append(path)
        if reason := recalibration.what_is_missing(tally):
            left_alone[path] = reason
    left_alone |= dict.fromkeys(find(model, DecorrelatedBatchNorm), recalibration.WHITENING)
    counters = find(working, nnx.RngCount)
    for path, before in find(model, nnx.RngCount).items():
        if (before[...] != counters[path][...]).any():
            left_alone[path] = "it still drew random numbers. Pass what turns that off, such as train=False"
    report(Report("recalibrate", changed, left_alone))
    return model
