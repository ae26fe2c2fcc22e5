"""Means and variances as values that users hold, merge and average."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import Axes, Axis
from jaxnorm._arrays.checks import Checks, in_pieces, numeric
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.dtypes import floating, widen
from jaxnorm._arrays.inputs import Data, as_array, as_input
from jaxnorm._arrays.pieces import Pieces
from jaxnorm._arrays.sharding import shard_like
from jaxnorm._functions.passes import run, run_in_pieces
from jaxnorm._kernels.choose import selected
from jaxnorm._math.collectives import Devices, IndexGroups
from jaxnorm._math.merging import Tally, merge_pair
from jaxnorm._math.operands import Inputs, Spec, Statistics
from jaxnorm._math.statistics import counted, running_average, settled


class Remainders(NamedTuple):
    """What rounding to one float left of each field of `Moments`."""

    mean: Array
    var: Array
    members: Array


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False)
class Moments:
    """The mean, biased variance and size of each set: a pytree.

    Moments with a count also carry what rounding left of each field, so that merging any number of
    them stays as precise as one pass over all the data.

    >>> a, b = jn.moments([1.0, 2.0, 3.0, 4.0], axis=0), jn.moments([20.0], axis=0)
    >>> print(f"{a.merge(b).mean:.1f} {a.merge(b).var:.1f}")
    6.0 50.0
    """

    mean: Array
    var: Array
    count: Array | None = None
    remainders: Remainders | None = dataclasses.field(default=None, init=False, repr=False)

    def __init__(self, mean: Data, var: Data, count: Data | None = None) -> None:
        fields = {"mean": as_array(mean, "Moments: mean"), "var": as_array(var, "Moments: var")}
        if count is None:
            vars(self).update(fields, count=None, remainders=None)
            return
        fields["count"] = as_array(count, "Moments: count")
        remainders = Remainders(*(jnp.zeros_like(widen(jnp.asarray(value))) for value in fields.values()))
        given = as_input(mean, "Moments: mean")
        vars(self).update(
            fields, remainders=remainders._replace(mean=given.lower[0]) if isinstance(given, Pieces) else remainders
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, object]], None]:
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in vars(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[object]) -> Moments:
        moments = object.__new__(cls)  # JAX also passes leaves that are not arrays.
        vars(moments).update(zip(("mean", "var", "count", "remainders"), leaves, strict=True))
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
        return _merged(self, other)

    def update(self, batch: Moments, momentum: float | Array) -> Moments:
        """The running average `momentum · self + (1 − momentum) · batch`, in at least float32.

        A set that is empty or not finite in `batch` keeps its old values.
        """
        return moved_towards(self, batch, 1 - momentum)

    @property
    def usable(self) -> Array:
        """Which sets are finite and not empty."""
        return jnp.isfinite(self.mean) & jnp.isfinite(self.var) & (True if self.count is None else self.count > 0)


def _sharded_as(moments: Moments, stored: Moments) -> Moments:
    """Stored statistics keep their explicit sharding, however a batch's channels were split."""
    return jax.tree.map(lambda a: shard_like(a, stored.mean) if a.shape == stored.mean.shape else a, moments)


def moved_towards(running: Moments, batch: Moments, rate: float | Array) -> Moments:
    """`Moments.update`, from 1 − momentum, which float32 holds far better than a momentum near 1."""
    batch = _sharded_as(batch, running)
    usable = batch.usable
    return Moments(
        *(
            running_average(old, new, rate, usable)
            for old, new in ((running.mean, batch.mean), (running.var, batch.var))
        )
    )


def _tally_of(moments: Moments) -> Tally:
    left = moments.remainders
    assert moments.count is not None and left is not None
    tally = Tally((moments.mean, left.mean), (moments.var, left.var), (moments.count, left.members))
    return jax.tree.map(lambda field: widen(field) + jnp.zeros_like(moments.var, jnp.float32), tally)


@jax.jit
def _merged(first: Moments, second: Moments) -> Moments:
    rounded, left = zip(*merge_pair(_tally_of(first), _tally_of(_sharded_as(second, first))), strict=True)
    return Moments.tree_unflatten(None, (*rounded, Remainders(*left)))


def statistics_of(moments: Moments) -> Statistics:
    remainder = jnp.zeros_like(moments.mean) if moments.remainders is None else moments.remainders.mean
    return Statistics(moments.mean, remainder, moments.var, moments.count)


def moments_of(statistics: Statistics, axes: Axes) -> Moments:
    """Centred, counted statistics as users see them, without the reduced `axes`."""
    mean, remainder, var, count = jax.tree.map(lambda a: a.squeeze(axes), settled(statistics))
    return Moments.tree_unflatten(
        None, (mean, var, count, Remainders(remainder, jnp.zeros_like(var), jnp.zeros_like(count)))
    )


def only_usable(moments: Moments) -> Moments:
    """Counted moments in which a set that is not finite is empty, so that merging skips it."""
    usable = moments.usable
    return jax.tree.map(lambda field: jnp.where(usable, field, 0), moments)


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
    check, rounded = Checks.of(x), floating(numeric(x, "x"))
    spec, passes = (
        Spec(check.axes(axis), implementation=selected.value),
        functools.partial(run, devices=Devices(axis_name, axis_index_groups)),
    )
    found = run_in_pieces(passes, spec, Inputs(rounded, mask=check.mask(mask)), in_pieces(x)).statistics
    assert found is not None
    return moments_of(counted(found, rounded, spec.axes, None), spec.axes)
