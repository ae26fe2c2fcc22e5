"""What recalibration does at one batch norm, and how it goes through the batches.

Meanwhile each layer has one more variable, its tally: the fields of the `Moments` of all that it has
seen, stacked on a last axis. As a variable, it follows the layer through `scan`, `vmap` and `jit`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, Protocol, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis, others
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.batch import batch_norm, unbiased_statistics
from jaxnorm._functions.moments import Moments, moments, only_usable, statistics_of
from jaxnorm._layers.shared import Extras, FlaxLayer, PassedOn, result_dtype, unflattened
from jaxnorm._math.activations import ActivationName

# This is part of jit's cache key, so a block that the model jits itself never reuses a trace from one of the tools.
watching = jax.make_user_context(None)

WHITENING = "only BatchNorm is recalibrated"


class FlaxBatchNorm(FlaxLayer, Protocol):
    """The options that Flax's batch norms and ours have in common."""

    @property
    def axis(self) -> int: ...
    @property
    def momentum(self) -> float | Array: ...


class AddedOptions(NamedTuple):
    """The options that only ours have. In a subclass of Flax's layer, these names may mean something else."""

    activation: ActivationName | None = None
    unbiased: bool = False
    ghost_batch_size: int | None = None


class Counted(NamedTuple):
    y: Array
    tally: Array
    mean: Array
    var: Array


def empty_tally(mean: Data) -> Array:
    zeros = jnp.zeros_like(widen(jnp.asarray(mean)))
    return jnp.stack(jax.tree.leaves(Moments(zeros, zeros, zeros)), axis=-1)


def moments_in(tally: Array) -> Moments:
    return jax.tree.unflatten(jax.tree.structure(Moments(0.0, 0.0, 0.0)), jnp.unstack(tally, axis=-1))


def measured(tally: Array) -> Array:
    """Which channels have seen a finite batch."""
    return moments_in(tally).usable


def what_is_missing(tally: Array) -> str | None:
    """Why a layer, or a part of it, keeps its old statistics."""
    missing = int((~measured(tally)).sum())
    if missing == tally[..., 0].size:
        return "no finite batch reached it"
    return f"{missing} of its channels saw no finite batch, and keep their statistics" if missing else None


@compiled
def _count(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    tally: Data,
    *,
    axis: Axis,
    unbiased: bool,
    ghost_batch_size: int | None,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> Counted:
    check, seen = Checks.of(x), moments_in(jnp.asarray(tally))
    features, dtype = check.axes(axis), result_dtype(dtype, x, scale, bias, options["shortcut"])
    scale, bias = unflattened(check, scale, features), unflattened(check, bias, features)
    y, _ = batch_norm(x, scale, bias, feature_axis=features, ghost_batch_size=ghost_batch_size, dtype=dtype, **options)
    batch = moments(
        x,
        axis=others(check.rank, features),
        mask=options["mask"],
        axis_name=options["axis_name"],
        axis_index_groups=options["axis_index_groups"],
    )
    seen = seen.merge(jax.tree.map(lambda a: a.reshape(seen.mean.shape), only_usable(batch)))
    var = unbiased_statistics(statistics_of(seen)).var if unbiased else seen.var
    return Counted(y, jnp.stack(jax.tree.leaves(seen), axis=-1), seen.mean, var)


def _mapped(axis_name: Hashable) -> Hashable:
    """The names that the model maps itself. Others belong to the training loop, and here the batch is whole."""
    names = []
    for name in jax.tree.leaves(axis_name):
        with contextlib.suppress(NameError):
            jax.lax.axis_size(name)
            names.append(name)
    return tuple(names) or None


def count_batch(
    layer: FlaxBatchNorm,
    added: AddedOptions,
    x: Data,
    scale: Data | None,
    bias: Data | None,
    extras: Extras,
    tally: Array,
) -> Counted:
    """The layer's output with the batch's own statistics, and the tally and statistics that include the batch."""
    axis_name = _mapped(layer.axis_name)
    return _count(
        x,
        scale,
        bias,
        tally,
        axis=layer.axis,
        unbiased=added.unbiased,
        ghost_batch_size=added.ghost_batch_size,
        dtype=layer.dtype,
        epsilon=layer.epsilon,
        axis_name=axis_name,
        axis_index_groups=layer.axis_index_groups if axis_name else None,
        activation=added.activation,
        mask=extras.mask,
        shortcut=extras.shortcut,
    )


def for_each_batch(caller: str, call: Callable[..., object], batches: Iterable[object], progress: bool) -> None:
    from tqdm import tqdm

    if hasattr(batches, "shape"):
        raise TypeError(
            f"{caller}: batches is one array of shape {batches.shape}. Pass a list of batches, such as [x]."
        )
    batch = None
    for batch in tqdm(batches, desc=caller, unit="batch", disable=not progress):
        try:
            with watching(caller):
                call(*(batch if isinstance(batch, tuple) else (batch,)))
        except (TypeError, ValueError, AttributeError) as error:
            if not isinstance(batch, tuple | list) or len(batch) < 2:
                raise
            raise TypeError(
                f"{caller}: the model failed on a batch of {len(batch)} parts. If they are inputs and labels, "
                f"pass the inputs alone, as in (x for x, _ in loader). The model's error: {error}"
            ) from error
    if batch is None:
        raise ValueError(f"{caller}: batches is empty. Pass at least one; an iterator may be used up.")
