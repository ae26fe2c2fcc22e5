"""Batch norm and its decorrelated form, with their running statistics."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import NamedTuple, Protocol, Unpack

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis, others, size_of
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import AtLeastOne, NonNegative, compiled, read_number
from jaxnorm._arrays.errors import bad_value, called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions import batch as functions
from jaxnorm._functions.decorrelated import Method, Whitening, decorrelated_batch_norm, whitening_moved_towards
from jaxnorm._functions.moments import Moments, moved_towards
from jaxnorm._layers.shared import Extras, Layer, PassedOn, passed_on, result_dtype, unflattened
from jaxnorm._math.collectives import IndexGroups


class Mode(enum.Enum):
    INFER = enum.auto()  # Use the running statistics.
    TRAIN = enum.auto()  # Use the batch's, and update the running ones.
    MEASURE = enum.auto()  # Use the batch's, and leave the running ones as they are.
    INITIALIZE = enum.auto()  # Use the batch's, of an example that need not fit the devices or the ghost batches.


class RunningLayer(Layer, Protocol):
    @property
    def axis(self) -> int: ...
    @property
    def momentum(self) -> float | Array: ...


class BatchLayer(RunningLayer, Protocol):
    @property
    def unbiased(self) -> bool: ...
    @property
    def ghost_batch_size(self) -> int | None: ...
    @property
    def renorm(self) -> bool: ...
    @property
    def r_max(self) -> float | Array: ...
    @property
    def d_max(self) -> float | Array: ...
    @property
    def renorm_warmup(self) -> int: ...


class Running(NamedTuple):
    """What a batch norm stores."""

    moments: Moments
    step: Array | None = None  # Only a layer with a warm-up counts its training steps, and only to the end of that.


class DecorrelatedLayer(RunningLayer, Protocol):
    @property
    def num_groups(self) -> int: ...
    @property
    def method(self) -> Method: ...
    @property
    def iterations(self) -> int: ...


def _rate(layer: RunningLayer) -> float | Array:
    """The weight of a new batch in the running statistics."""
    momentum = read_number(layer.momentum, "momentum")
    if isinstance(momentum, float) and momentum > 1:
        raise bad_value(f"momentum is {momentum}, but must lie between 0 and 1.")
    return 1 - momentum


@compiled
def _batch_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    *,
    stored: Running,
    infer: bool,
    axis: Axis,
    rate: NonNegative,
    promote_running: bool,
    unbiased: bool,
    ghost_batch_size: int | None,
    renorm: bool,
    r_max: AtLeastOne,
    d_max: NonNegative,
    renorm_warmup: int,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> tuple[Array, Running | None]:
    check, (running, step) = Checks.of(x), stored
    features = check.axes(axis)
    dtype = result_dtype(dtype, x, scale, bias, options["shortcut"], running.mean if promote_running else None)
    scale, bias, running = jax.tree.map(lambda a: unflattened(check, a, features), (scale, bias, running))
    check.by_feature(running.mean, "the running mean", features)
    y, batch = functions.batch_norm(
        x,
        scale,
        bias,
        stats=running if infer else None,
        feature_axis=features,
        unbiased=unbiased,
        ghost_batch_size=ghost_batch_size,
        renorm=renorm,
        running=running if renorm else None,
        r_max=r_max,
        d_max=d_max,
        renorm_warmup=renorm_warmup,
        step=step,
        dtype=dtype,
        **options,
    )
    if infer:
        return y, None
    moved = jax.tree.map(lambda a: a.reshape(stored.moments.mean.shape), moved_towards(running, batch, rate))
    return y, Running(moved, None if step is None else step + (step < renorm_warmup).astype(step.dtype))


def batch_norm(
    layer: BatchLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    extras: Extras,
    stored: Running,
    mode: Mode,
    *,
    promote_running: bool,
) -> tuple[Array, Running | None]:
    """y, and in training the new running statistics. With `promote_running`, their dtype joins y's, as in nnx."""
    with called_as(type(layer).__name__):
        y, updated = _batch_norm(
            x,
            scale,
            bias,
            stored=stored,
            infer=mode is Mode.INFER,
            axis=layer.axis,
            rate=_rate(layer),
            promote_running=promote_running,
            unbiased=layer.unbiased,
            ghost_batch_size=None if mode is Mode.INITIALIZE else layer.ghost_batch_size,
            renorm=layer.renorm,
            r_max=layer.r_max,
            d_max=layer.d_max,
            renorm_warmup=layer.renorm_warmup,
            dtype=layer.dtype,
            **passed_on(layer, extras, mode is Mode.INITIALIZE),
        )
    return y, updated if mode is Mode.TRAIN else None


def _if_enough_rows(
    batch: Whitening, check: Checks, axis: int, axis_name: Hashable, groups: IndexGroups | None
) -> Whitening:
    """The batch, which counts as empty if a mask left it too small. A shape that is too small is an error.

    Few rows leave some directions with almost no variance. The batch's matrix amplifies those hugely,
    which does no harm to the batch itself, but would to all other data in evaluation.
    """
    _, size, _ = batch.matrix.shape
    devices = 1 if axis_name is None else max(map(len, groups)) if groups else jax.lax.axis_size(axis_name)
    rows = size_of(check.shape, others(check.rank, (axis,))) * devices
    if isinstance(rows, int) and 0 < rows < 2 * size:
        raise bad_value(
            f"a batch of {rows} rows is too small to whiten groups of {size} channels, which takes {2 * size} or more. "
            "Raise num_groups or the batch size, or pass method='newton'."
        )
    assert batch.count is not None
    return batch._replace(count=batch.count * (batch.count >= 2 * size))


@compiled
def _decorrelated(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    *,
    running: Whitening,
    mode: Mode,
    axis: int,
    rate: NonNegative,
    num_groups: int,
    method: Method,
    iterations: int,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> tuple[Array, Whitening | None]:
    check = Checks.of(x)
    check.by_feature(running.mean, "the running mean", check.axes(axis))
    y, batch = decorrelated_batch_norm(
        x,
        scale,
        bias,
        stats=running if mode is Mode.INFER else None,
        num_groups=num_groups,
        method=method,
        iterations=iterations,
        feature_axis=axis,
        dtype=result_dtype(dtype, x, scale, bias, options["shortcut"]),
        **options,
    )
    if mode is not Mode.TRAIN:
        return y, None
    if method == "zca":
        batch = _if_enough_rows(
            batch, check, check.one_axis(axis, "axis"), options["axis_name"], options["axis_index_groups"]
        )
    return y, whitening_moved_towards(running, batch, rate)


def decorrelated(
    layer: DecorrelatedLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    extras: Extras,
    running: Whitening,
    mode: Mode,
) -> tuple[Array, Whitening | None]:
    """y, and in training the new running statistics."""
    with called_as(type(layer).__name__):
        return _decorrelated(
            x,
            scale,
            bias,
            running=running,
            mode=mode,
            axis=layer.axis,
            rate=_rate(layer),
            num_groups=layer.num_groups,
            method=layer.method,
            iterations=layer.iterations,
            dtype=layer.dtype,
            **passed_on(layer, extras, mode is Mode.INITIALIZE),
        )
