"""Means and variances as values that users hold, merge and average."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import Axes, Axis
from jaxnorm._arrays.checks import Checks, numeric
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.dtypes import floating, widen
from jaxnorm._arrays.inputs import Data, as_array
from jaxnorm._arrays.sharding import shard_like
from jaxnorm._functions.normalize import run
from jaxnorm._kernels.choose import selected
from jaxnorm._math.collectives import Devices, IndexGroups
from jaxnorm._math.merging import pool
from jaxnorm._math.operands import Inputs, Spec, Statistics
from jaxnorm._math.statistics import counted, running_average, settled


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False)
class Moments:
    """The mean, biased variance and size of each set: a pytree.

    >>> a, b = jn.moments([1.0, 2.0, 3.0, 4.0], axis=0), jn.moments([20.0], axis=0)
    >>> print(f"{a.merge(b).mean:.1f} {a.merge(b).var:.1f}")
    6.0 50.0
    """

    mean: Array
    var: Array
    count: Array | None = None

    def __init__(self, mean: Data, var: Data, count: Data | None = None) -> None:
        vars(self).update(
            mean=as_array(mean, "Moments: mean"),
            var=as_array(var, "Moments: var"),
            count=None if count is None else as_array(count, "Moments: count"),
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Array | None]], None]:
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in vars(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[object]) -> Moments:
        moments = object.__new__(cls)  # JAX also passes leaves that are not arrays.
        vars(moments).update(zip(("mean", "var", "count"), leaves, strict=True))
        return moments

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets together, weighted by count."""
        if self.count is None or other.count is None:
            raise ValueError("Moments.merge needs the count of both sets. Pass Moments(mean, var, count).")
        if self.mean.shape != other.mean.shape:
            raise ValueError(
                f"Moments.merge: the shapes {self.mean.shape} and {other.mean.shape} differ. "
                "Take both over the same axes."
            )
        other = other._sharded_as(self)
        both = jax.tree.map(lambda a, b: widen(jnp.stack(jnp.broadcast_arrays(a, b, self.mean)[:2])), self, other)
        return moments_of(pool(statistics_of(both), 0), (0,))

    def update(self, batch: Moments, momentum: float | Array) -> Moments:
        """The running average `momentum · self + (1 − momentum) · batch`, in at least float32.

        A set that is empty or not finite in `batch` keeps its old values.
        """
        batch = batch._sharded_as(self)
        usable = batch.usable
        return Moments(
            running_average(self.mean, batch.mean, momentum, usable),
            running_average(self.var, batch.var, momentum, usable),
        )

    def _sharded_as(self, other: Moments) -> Moments:
        """Stored statistics keep their explicit sharding, however a batch's channels were split."""
        return jax.tree.map(lambda a: shard_like(a, other.mean) if a.shape == other.mean.shape else a, self)

    @property
    def usable(self) -> Array:
        """Which sets are finite and not empty."""
        return jnp.isfinite(self.mean) & jnp.isfinite(self.var) & (True if self.count is None else self.count > 0)


def statistics_of(moments: Moments) -> Statistics:
    return Statistics(moments.mean, jnp.zeros_like(moments.mean), moments.var, moments.count)


def moments_of(statistics: Statistics, axes: Axes) -> Moments:
    """Centred statistics as users see them, without the reduced `axes`."""
    statistics = settled(statistics)
    assert statistics.mean is not None
    return jax.tree.map(lambda a: a.squeeze(axes), Moments(statistics.mean, statistics.var, statistics.count))


def only_usable(moments: Moments) -> Moments:
    """Counted moments in which a set that is not finite is empty, so that merging skips it."""
    assert moments.count is not None
    return dataclasses.replace(moments, count=jnp.where(moments.usable, moments.count, 0))


@compiled
def moments(
    x: Data,
    *,
    axis: Axis,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
) -> Moments:
    """The mean, biased variance and count over `axis`, which is dropped. An empty set gives zeros.

    >>> print(jn.moments([[1, 2], [3, 6]], axis=0).var)
    [1. 4.]
    """
    check, x = Checks.of(x), floating(numeric(x, "x"))
    spec = Spec(check.axes(axis), implementation=selected.value)
    found = run(spec, Inputs(x, mask=check.mask(mask)), Devices(axis_name, axis_index_groups)).statistics
    assert found is not None
    return moments_of(counted(found, x, spec.axes, None), spec.axes)
