"""Batch norm and its decorrelated form, with their running statistics."""

from __future__ import annotations

import enum
from typing import Protocol, Unpack

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions import batch as functions
from jaxnorm._functions.decorrelated import Method, Whitening, decorrelated_batch_norm
from jaxnorm._functions.moments import Moments
from jaxnorm._layers.shared import Layer, PassedOn, passed_on, result_dtype, unflattened


class Mode(enum.Enum):
    INFER = enum.auto()  # Use the running statistics.
    TRAIN = enum.auto()  # Use the batch's, and update the running ones.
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


class DecorrelatedLayer(RunningLayer, Protocol):
    @property
    def num_groups(self) -> int: ...
    @property
    def method(self) -> Method: ...
    @property
    def iterations(self) -> int: ...


@compiled
def _batch_norm(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    mask: Data | None,
    *,
    running: Moments,
    infer: bool,
    axis: Axis,
    momentum: float | Array,
    promote_running: bool,
    unbiased: bool,
    ghost_batch_size: int | None,
    renorm: bool,
    r_max: float | Array,
    d_max: float | Array,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> tuple[Array, Moments | None]:
    check, stored_shape = Checks.of(x), running.mean.shape
    features = check.axes(axis)
    dtype = result_dtype(dtype, x, scale, bias, running.mean if promote_running else None)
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
        mask=mask,
        dtype=dtype,
        **options,
    )
    return y, None if infer else jax.tree.map(lambda a: a.reshape(stored_shape), running.update(batch, momentum))


def batch_norm(
    layer: BatchLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    mask: Data | None,
    running: Moments,
    mode: Mode,
    *,
    promote_running: bool,
) -> tuple[Array, Moments | None]:
    """y, and in training the new running statistics. With `promote_running`, their dtype joins y's, as in nnx."""
    with called_as(type(layer).__name__):
        y, updated = _batch_norm(
            x,
            scale,
            bias,
            mask,
            running=running,
            infer=mode is Mode.INFER,
            axis=layer.axis,
            momentum=layer.momentum,
            promote_running=promote_running,
            unbiased=layer.unbiased,
            ghost_batch_size=None if mode is Mode.INITIALIZE else layer.ghost_batch_size,
            renorm=layer.renorm,
            r_max=layer.r_max,
            d_max=layer.d_max,
            dtype=layer.dtype,
            **passed_on(layer, mode is Mode.INITIALIZE),
        )
    return y, updated if mode is Mode.TRAIN else None


@compiled
def _decorrelated(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    mask: Data | None,
    *,
    running: Whitening,
    infer: bool,
    axis: int,
    momentum: float | Array,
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
        stats=running if infer else None,
        num_groups=num_groups,
        method=method,
        iterations=iterations,
        feature_axis=axis,
        mask=mask,
        dtype=result_dtype(dtype, x, scale, bias),
        **options,
    )
    return y, None if infer else running.update(batch, momentum)


def decorrelated(
    layer: DecorrelatedLayer,
    x: Data,
    scale: Array | None,
    bias: Array | None,
    mask: Data | None,
    running: Whitening,
    mode: Mode,
) -> tuple[Array, Whitening | None]:
    """y, and in training the new running statistics."""
    with called_as(type(layer).__name__):
        y, updated = _decorrelated(
            x,
            scale,
            bias,
            mask,
            running=running,
            infer=mode is Mode.INFER,
            axis=layer.axis,
            momentum=layer.momentum,
            num_groups=layer.num_groups,
            method=layer.method,
            iterations=layer.iterations,
            dtype=layer.dtype,
            **passed_on(layer, mode is Mode.INITIALIZE),
        )
    return y, updated if mode is Mode.TRAIN else None
