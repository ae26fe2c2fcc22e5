"""Swap a model's norms for ours, and fix the mode of its batch norms. Each tool leaves its argument as it was."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import cast

import jax
import numpy as np
from flax import nnx

from jaxnorm._kernels.choose import use_implementation
from jaxnorm._layers import takeover
from jaxnorm._layers.filters import EVERY_LAYER, Filter, checked_filter, matches
from jaxnorm._layers.report import Report, Reporter, log, path_name, warn_if_unchanged
from jaxnorm.nnx import _subclasses as subclasses
from jaxnorm.nnx._batch import BatchNorm, DecorrelatedBatchNorm, RunningNorm
from jaxnorm.nnx._graph import M, become, find, seen_as
from jaxnorm.nnx._norms import Norm
from jaxnorm.nnx._own_classes import TakenOver, array_shapes, check_before_use
from jaxnorm.nnx._subclasses import is_frozen

_SMALL = 3  # The size of a trial input's axes, other than the features.


@functools.cache
def _added_names(theirs: type[nnx.Module]) -> set[str]:
    return {name for name in {*dir(subclasses.OURS[theirs])} - {*dir(theirs)} if not name.startswith(("__", "from_"))}


def _features(layer: nnx.Module) -> int:
    return layer.num_groups * layer.group_size if isinstance(layer, nnx.GroupNorm) else vars(layer)["num_features"]


def _trial_shapes(layer: nnx.Module) -> list[tuple[int, ...]]:
    options = vars(layer)
    axes = np.atleast_1d(options.get("feature_axes", options.get("axis", -1)))
    shapes = []
    for rank in (4, 3, 2, 5, 6):
        if all(-rank <= axis < rank for axis in axes):
            shape = np.full(rank, _SMALL)
            shape[axes], shape[axes[-1:]] = 1, _features(layer)
            shapes.append(tuple(map(int, shape)))
    return shapes


def _trial_output(layer: nnx.Module, cls: type[nnx.Module], shape: tuple[int, ...]) -> np.ndarray:
    """The output of `cls` with the layer's options. Its input and variables are random, and the same for any class."""
    random, trial = np.random.default_rng(0), seen_as(layer, cls)
    variables = [name for name, value in vars(layer).items() if isinstance(value, nnx.Variable)]
    values = {name: random.uniform(0.5, 2, _features(layer)).astype(np.float32) for name in sorted(variables)}

    @jax.jit
    def run(x: jax.Array, values: dict[str, jax.Array]) -> jax.Array:
        state = {name: nnx.Variable(values[name]) for name in variables}
        vars(trial).update(state, dtype=None, axis_name=None, axis_index_groups=None, use_running_average=False)
        return cast(Callable[[jax.Array], jax.Array], trial)(x)

    with jax.core.eval_context(), jax.numpy_rank_promotion("allow"), use_implementation("xla"):
        return np.asarray(run(random.normal(size=shape).astype(np.float32), values))


def _differs(layer: nnx.Module, theirs: type[nnx.Module]) -> str | None:
    for shape in _trial_shapes(layer):
        try:
            want = _trial_output(layer, theirs, shape)
            got = _trial_output(layer, subclasses.OURS[theirs], shape)
        except (TypeError, ValueError, IndexError, AssertionError):  # The layer's axes do not fit this rank.
            continue
        # Flax's variance loses digits in sets as small as these.
        agrees = got.shape == want.shape and np.median(np.abs(got - want)) < 1e-3
        return None if agrees else f"on an input of shape {shape}, Flax computes something else"
    return "no trial input fits its options, so the two could not be compared"


def _obstacle(layer: nnx.Module, compared: dict[Hashable, str | None]) -> str | None:
    """Why `layer` must stay Flax's. `compared` remembers the trials, since a model repeats few kinds of layer."""
    theirs = subclasses.flax_base(type(layer))
    if isinstance(layer, subclasses.FrozenSubclass):
        return "it is a frozen subclass. Convert before you freeze"
    if clashes := sorted(name for name in _added_names(theirs) if hasattr(layer, name)):
        return f"it has its own {' and '.join(clashes)}, which our layer would take for an option"
    if isinstance(layer, nnx.GroupNorm) and layer.reduction_axes is not None:
        return "with reduction_axes, Flax's GroupNorm can spread its statistics over other axes than ours does"
    options = inspect.signature(theirs.__init__).parameters.keys() - {"bias_init", "scale_init"}
    key = theirs, repr({name: value for name, value in vars(layer).items() if name in options})
    if key not in compared:
        compared[key] = _differs(layer, theirs)
    return compared[key]


def convert(model: M, classes: Sequence[type[nnx.Module]] = (), *, report: Reporter = log) -> M:
    """A copy of `model` with jaxnorm's layers in place of Flax's, keeping their options, state and sharding.

    Each kind of layer is first compared with the original on trial inputs. One of Flax's that differs stays
    as it is. It warns if it changes nothing.

    Args:
        classes: Your own classes of layer, RMS or group norm, to be taken over too. Their parameters may have any
            names, and γ may be stored as γ − 1. One that computes something else is refused with a ValueError.
        report: Takes the `Report`, which also names the other classes that look like norms.
    """
    named = takeover.checked_classes(classes, nnx.Module)
    model, changed, left_alone, compared = nnx.clone(model), [], {}, dict[Hashable, str | None]()
    for path, layer in find(model, nnx.Module).items():
        if isinstance(layer, Norm | TakenOver):
            continue
        if isinstance(layer, named) and type(layer) not in subclasses.OURS:
            check_before_use(layer, path)
            become(layer, subclasses.taken_over(type(layer)))
            changed.append(path)
        elif not isinstance(layer, tuple(subclasses.OURS)):
            if takeover.looks_like_a_norm(type(layer), array_shapes(layer)):
                left_alone[path] = takeover.not_named(type(layer))
        elif reason := _obstacle(layer, compared):
            left_alone[path] = reason
        else:
            become(layer, subclasses.converted(type(layer)))
            changed.append(path)
    left_alone |= {cls.__name__: "the model has no layer of this class" for cls in named if not find(model, cls)}
    report(outcome := Report("convert", changed, left_alone))
    warn_if_unchanged(outcome)
    return model


def _batch_norms(caller: str, model: nnx.Module, filter: Filter) -> dict[str, nnx.Module]:
    filter, kinds = checked_filter(caller, filter), (nnx.BatchNorm, DecorrelatedBatchNorm)
    norms = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, kinds)}
    chosen: dict[str, nnx.Module] = {
        path_name(path): layer for path, layer in norms.items() if matches(filter, path, layer)
    }
    if norms and not chosen:
        raise ValueError(f"{caller}: the filter {filter!r} picks none of {', '.join(map(path_name, norms))}.")
    return chosen


def _as_ours_if_plain(layer: nnx.Module) -> None:
    if type(layer) is nnx.BatchNorm and not any(hasattr(layer, name) for name in _added_names(nnx.BatchNorm)):
        become(layer, BatchNorm)


def freeze(model: M, filter: Filter = EVERY_LAYER, *, report: Reporter = log) -> M:
    """A copy of `model` whose batch norms use their running statistics for good, through `train()` too.

    γ and β still learn. A subclass that gets around this raises an error, and keeps its statistics.

    Args:
        filter: Which of them. Text matches whole names anywhere in a layer's path, as `"backbone"` or
            `"stage[12]/*/bn1"`, and from the model's root if it starts with "/". It can also be a class, a function of
            the path and the layer such as `nnx.PathContains("stem")`, or a list of filters.
    """
    model = nnx.clone(model)
    layers = _batch_norms("freeze", model, filter)
    for layer in layers.values():
        _as_ours_if_plain(layer)
        if isinstance(layer, RunningNorm):
            layer.frozen = True
        if isinstance(layer, nnx.BatchNorm) and type(layer) is not BatchNorm:
            become(layer, subclasses.frozen(type(layer)))
    report(outcome := Report("freeze", list(layers), {}))
    warn_if_unchanged(outcome)
    return model


def use_batch_statistics(model: M, filter: Filter = EVERY_LAYER, *, report: Reporter = log) -> M:
    """A copy of `model` whose batch norms use each batch's own statistics, in evaluation too, and store nothing.

    This adapts a model to shifted data at test time. `filter` is as in `freeze`. Frozen layers stay frozen.
    """
    model, changed, left_alone = nnx.clone(model), [], {}
    for path, layer in _batch_norms("use_batch_statistics", model, filter).items():
        _as_ours_if_plain(layer)
        if is_frozen(layer):
            left_alone[path] = "it is frozen"
        elif isinstance(layer, RunningNorm):
            layer.adapts = True
            changed.append(path)
        else:
            left_alone[path] = "it is a subclass of Flax's layer. Convert the model first"
    report(outcome := Report("use_batch_statistics", changed, left_alone))
    warn_if_unchanged(outcome)
    return model
