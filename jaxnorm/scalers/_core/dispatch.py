"""Choose between the host and a device, and carry data there and back."""

import os
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.sharding import left_to_xla
from jaxnorm.scalers._core.precise import Real, split, stored_dtype
from jaxnorm.scalers._core.reading import Reading

Result = TypeVar("Result")

_FIRST_PROCESS = os.getpid()


def fits_on_host(x: Real, weights: Real | None, axis_name: Hashable) -> bool:
    """Whether NumPy can read the data where it lies."""
    if axis_name is not None or isinstance(x, jax.core.Tracer) or isinstance(weights, jax.core.Tracer):
        return False
    return isinstance(x, np.ndarray) or [device.platform for device in x.devices()] == ["cpu"]


def devices_under(x: Real) -> int:
    """The most devices that x can be split over. A traced x does not say."""
    if isinstance(x, jax.core.Tracer):
        return jax.device_count()
    return 1 if isinstance(x, np.ndarray) else len(x.devices())


class Origin(NamedTuple):
    """The part of a `Reading` that is static under `jit`."""

    source: np.dtype
    computed: bool

    def reading(self, arrays: tuple[Array, ...]) -> Reading:
        return Reading(arrays[0], self.source, None, arrays[1:], self.computed)


def for_device(reading: Reading) -> tuple[Origin, tuple[Real, ...]]:
    """Host data that JAX would round goes in pieces."""
    x = reading.values
    wide = isinstance(x, np.ndarray) and x.itemsize > stored_dtype().itemsize
    return Origin(reading.source, reading.computed), tuple(split(x)) if wide else (x, *reading.lower)


def freely(function: Callable[..., Result], x: Array, *, like_x: bool) -> Callable[..., Result]:
    """`function`, free to broadcast and to gather. Its results are sharded like x, or replicated.

    A scaler's arrays lack the data's leading axes, which may differ from call to call.
    """

    def run(*args: object) -> Result:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision("highest"),
        ):
            return function(*args)

    return left_to_xla(run, x, like_x=like_x)


def deliver(y: Real) -> Real:
    """A JAX array, except in a forked process such as a data loader's worker, where JAX would wait for ever."""
    if not isinstance(y, np.ndarray) or y.itemsize > stored_dtype().itemsize or os.getpid() != _FIRST_PROCESS:
        return y
    # `device_put` can take a large result over without a copy, and `asarray` costs less for a small one.
    return jax.device_put(y) if y.size > 1 << 15 else jnp.asarray(y)
