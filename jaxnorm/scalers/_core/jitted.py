"""A scaler's four operations on a device, each as one compiled program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm.scalers._core import narrowing
from jaxnorm.scalers._core.device import DeviceBatch, DeviceSample
from jaxnorm.scalers._core.dispatch import Origin, freely
from jaxnorm.scalers._core.precise import Real, nan_where
from jaxnorm.scalers._core.reading import Reading, result_dtype
from jaxnorm.scalers._core.rows import Batch
from jaxnorm.scalers._core.table import Table

if TYPE_CHECKING:
    from jaxnorm.scalers._core.fitted import Fitted, O, S

F = TypeVar("F", bound="Fitted")


class Site(NamedTuple):
    """What is static about data that is fitted on a device."""

    kind: str
    table: Table
    origin: Origin
    axis_name: Hashable
    devices: int

    def sample(self, arrays: tuple[Array, ...], weights: Array | None) -> DeviceSample:
        return DeviceSample(self.kind, self.table, self.origin.reading(arrays), weights, self.axis_name, self.devices)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def fit(cls: type[Fitted[O, S]], site: Site, options: O, arrays: tuple[Array, ...], weights: Array | None) -> S:
    def run(arrays: tuple[Array, ...], weights: Array | None) -> S:
        return cls._fit(site.sample(arrays, weights), options)

    return freely(run, arrays[0], like_x=False)(arrays, weights)


@functools.partial(jax.jit, static_argnums=0)
def update(site: Site, scaler: F, arrays: tuple[Array, ...], weights: Array | None) -> F:
    def run(scaler: F, arrays: tuple[Array, ...], weights: Array | None) -> F:
        return scaler._with(scaler._updated(site.sample(arrays, weights)), site.origin.source.itemsize)

    return freely(run, arrays[0], like_x=False)(scaler, arrays, weights)


@jax.jit
def merge(first: F, second: F) -> F:
    """A traced merge cannot raise, so unlike scalers give one that is blank."""

    def run() -> F:
        unlike = nan_where(jnp.any(first._settings() != second._settings()))
        return first._with(first._merged(second.fitted), second._array("data_bytes") + unlike)

    return freely(run, jnp.zeros(()), like_x=False)()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def transform(
    origin: Origin, inverse: bool, final: bool, scaler: Fitted, arrays: tuple[Array, ...]
) -> tuple[tuple[Real, ...], tuple[()] | None]:
    """The result's pieces, and whether it is `computed`, as a structure that `jit` can return."""

    def run(scaler: Fitted, arrays: tuple[Array, ...]) -> tuple[tuple[Real, ...], tuple[()] | None]:
        batch, data_bytes = DeviceBatch(scaler.table, origin.reading(arrays), final), scaler._array("data_bytes")
        run: Callable[[Batch], Reading] = scaler._backward if inverse else scaler._forward
        y, extent = run(batch), None if inverse else scaler._extent()
        # Where values cannot raise, a blank scaler and data that has lost its digits give NaN.
        lost = False if extent is None else (data_bytes > 4) & narrowing.loses(extent, origin.source)
        values = y.values + jax.lax.stop_gradient(nan_where(lost | jnp.isnan(data_bytes)))
        if final:
            dtype = result_dtype(origin.source)
            return (values.astype(jnp.promote_types(dtype, jnp.float32) if inverse else dtype),), ()
        return (values, *y.lower), () if y.computed else None

    return freely(run, arrays[0], like_x=True)(scaler, arrays)
