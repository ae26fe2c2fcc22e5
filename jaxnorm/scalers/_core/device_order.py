"""Order statistics on devices. They bisect the floats' bits by counting, so a sharded x is never gathered."""

import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._math.collectives import Devices
from jaxnorm._math.sums import Summer, only_derivative
from jaxnorm.scalers._core.lookup import search, take

_FEW = 8  # For more ranks than this, sorting first costs less than a pass over x for each bit.


def _keys(x: Array) -> Array:
    """Unsigned integers that are ordered as the floats are, with NaN last."""
    raw = lax.bitcast_convert_type(lax.stop_gradient(jnp.where(x == 0, 0, x)), f"uint{8 * x.dtype.itemsize}")
    top = np.array(1 << 8 * x.dtype.itemsize - 1, raw.dtype)
    return jnp.where(jnp.isnan(x), ~(top * 0), jnp.where(raw >= top, ~raw, raw | top))


def _floats(keys: Array) -> Array:
    top = np.array(1 << 8 * keys.dtype.itemsize - 1, keys.dtype)
    return lax.bitcast_convert_type(jnp.where(keys >= top, keys ^ top, ~keys), f"float{8 * keys.dtype.itemsize}")


def _bisect(number_below: Callable[[Array], Array], ranks: Array, dtype: np.dtype) -> Array:
    """The largest keys that have at most `ranks` values below them."""
    bits = 8 * dtype.itemsize

    def refine(i: Array, found: Array) -> Array:
        trial = found | np.array(1 << bits - 1, dtype) >> i.astype(dtype)
        return jnp.where(number_below(trial) <= ranks, trial, found)

    return lax.fori_loop(0, bits, refine, jnp.zeros_like(ranks, dtype))


def _by_counting(x: Array, ranks: Array, devices: Devices, summer: Summer) -> Array:
    keys = _keys(x)

    def number_below(trials: Array) -> Array:
        return devices.sum(jnp.concatenate(summer([(keys < trial).astype(ranks.dtype) for trial in trials], (0,))))

    found = _bisect(number_below, ranks, keys.dtype)
    # The values that tie share the derivative.
    change, equal = x - lax.stop_gradient(x), [keys == key for key in found]
    moved = jnp.stack([jnp.where(flags, change, 0).sum(0) for flags in equal])
    ties = jnp.stack([flags.sum(0) for flags in equal])
    return _floats(found) + only_derivative(devices.sum(moved) / jnp.maximum(devices.sum(ties), 1))


def _by_sorting(x: Array, ranks: Array, devices: Devices, shards: int) -> Array:
    """Each shard of the rows is sorted where it lies."""
    blocks = x.reshape(shards, -1, x.shape[1])
    keys = lax.sort(_keys(blocks), 1, is_stable=False)
    if shards == 1 and devices.axis_name is None:
        found = jnp.asarray(take(keys[0], ranks))
    else:
        below = jax.vmap(functools.partial(search, inclusive=False), (0, None))
        found = _bisect(lambda trial: devices.sum(jnp.sum(below(keys, trial), 0)), ranks, keys.dtype)

    def of_block(block: Array) -> tuple[Array, Array]:
        keys, change = lax.sort((_keys(block), block - lax.stop_gradient(block)), 0, num_keys=1)
        index = search(keys, found, inclusive=False)
        hit = take(keys, index) == found
        return jnp.where(hit, take(change, index), 0), jnp.asarray(hit)

    moved, hits = (devices.sum(a.sum(0)) for a in jax.vmap(of_block)(blocks))
    return _floats(found) + only_derivative(moved / jnp.maximum(hits, 1))


def values_at(x: Array, ranks: Array, count: Array, axis_name: Hashable, devices: int, summer: Summer) -> Array:
    """x is (rows, features), with `count` values that are not NaN, and may be spread over `devices`."""
    last = jnp.maximum(count - 1, 0)
    ranks = jnp.where(ranks >= last.astype(ranks.dtype), last, jnp.maximum(ranks, 0).astype(count.dtype))
    if len(ranks) <= _FEW or not len(x):
        found = _by_counting(x, ranks, Devices(axis_name), summer) if len(x) else jnp.zeros(ranks.shape, x.dtype)
    else:
        found = _by_sorting(x, ranks, Devices(axis_name), math.gcd(len(x), devices) if axis_name is None else 1)
    return jnp.where(count > 0, found, 0)
