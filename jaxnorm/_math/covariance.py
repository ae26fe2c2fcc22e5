"""Covariance matrices."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes
from jaxnorm._math.collectives import Devices


def covariance(deviations: Array, axes: Axes, count: Array, devices: Devices, groups: Axes = ()) -> Array:
    """The mean of d dᵀ over `axes` and `devices`, apart for each position on `groups`.

    The deviations are 0 outside the set, which has `count` members on all devices together.
    The result is replicated where they are explicitly sharded.
    """
    sharding = jax.typeof(deviations).sharding
    replicated = sharding.update(spec=jax.P()) if any(sharding.spec.partitions) else None
    dimensions = (axes, axes), (groups, groups)
    products = lax.dot_general(deviations, deviations, dimensions, "highest", out_sharding=replicated)
    return devices.sum(products) / jnp.maximum(count, 1)
