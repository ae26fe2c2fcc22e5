"""Stable statistics of sets, and their merging across batches and devices."""

import dataclasses
import math
import random
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._axes import Axes, collapsed, others
from jaxnorm._inputs import as_array
from jaxnorm._sharding import shard_like

_SAMPLES = 27
Groups = Sequence[Sequence[int]] | None


class Statistics(NamedTuple):
    """What a normalization keeps of each set, at x's rank.

    The true mean is `mean + low`: one float alone would leave an error of 0.03 at a mean of 1e6.
    Both are None for an uncentred set. `count` is None where every position is a member.
    """

    mean: Any = None
    low: Any = None
    var: Any = None
    count: Any = None


def wide_dtype(*dtypes: Any) -> np.dtype:
    """The dtype that arithmetic runs in: at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *(d for d in dtypes if jnp.dtype(d).itemsize > 2))


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype))


def total(x: Array, axes: Axes) -> Array:
    """The sum over `axes`, keeping them."""
    # XLA is far faster at summing columns and then their groups than at doing both at once.
    last_kept = max(others(x.ndim, axes), default=-1)
    outer, inner = tuple(i for i in axes if i < last_kept), tuple(i for i in axes if i > last_kept)
    short = all(isinstance(x.shape[i], int) for i in inner) and math.prod(x.shape[i] for i in inner) < 64
    for step in (outer, inner) if short else (inner, outer):
        x = x.sum(step, keepdims=True) if step else x
    return x


def members(x: Array, axes: Axes, mask: Array | None) -> Array:
    """The size of each set, as a real array that broadcasts against the statistics."""
    dtype = jnp.finfo(wide_dtype(x.dtype)).dtype
    sizes = [jnp.asarray(x.shape[i]).astype(dtype) for i in axes if mask is None or mask.shape[i] == 1]
    count = jnp.ones((1,) * x.ndim, dtype) if mask is None else total(mask.astype(dtype), axes)
    return math.prod(sizes, start=count)


def _square(x: Array) -> Array:
    return (x * x.conj()).real if jnp.iscomplexobj(x) else x * x


def rounded(x: Array) -> Array:
    """x, which XLA can no longer merge into a fused multiply-add.

    XLA repeats cheap work in each loop that needs it, merging in some and not in others. A mean that
    is rounded in two ways no longer fits its remainder. `optimization_barrier` does not stop this on CPU.
    """
    return jnp.where(abs(x) < jnp.inf, x, jnp.nan)


def _split(origin: Array, shift: Array) -> tuple[Array, Array]:
    """`origin + shift` as its nearest float and the remainder."""
    mean = origin + rounded(shift)
    return mean, shift - (mean - origin)


def _sampled_median(x: Array, axes: Axes) -> Array:
    """A member near the middle of each set: a median of medians of scattered positions."""
    pick = random.Random(0).randrange  # a regular stride fails on data with the same period
    starts = np.array([[pick(x.shape[i]) for i in axes] for _ in range(_SAMPLES)])
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), axes)
    sample = lax.gather(x, starts, numbers, collapsed(x.shape, axes), mode="promise_in_bounds")
    while len(sample) > 1:
        # As a reduction, which XLA does not repeat for every element of x.
        triples = sample.reshape(3, -1, *sample.shape[1:])
        sample = jnp.minimum(triples, jnp.roll(triples, 1, 0)).max(0)
    return sample[0]


def _can_sample(x: Array, axes: Axes) -> bool:
    static = all(isinstance(size, int) and 0 < size < 2**31 for size in x.shape)
    simple = static and not jnp.iscomplexobj(x) and not any(jax.typeof(x).sharding.spec)
    rows = axes == tuple(range(x.ndim - len(axes), x.ndim))  # which stay in cache between passes unless long
    return simple and math.prod(x.shape[i] for i in axes) >= (8192 if rows else 8 * _SAMPLES)


def _average(x: Array, axes: Axes, mask: Array | None) -> Array:
    """A mask of floats holds weights."""
    count, x = members(x, axes, mask), _member(x, mask)
    weighted = x if mask is None or mask.dtype == bool else x * mask
    return total(weighted, axes) / jnp.where(count > 0, count, 1).astype(x.dtype)


def _member(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask, x, 0)


def near_mean(x: Array, axes: Axes, mask: Array | None = None) -> Array:
    """A pivot: a value so near each set's mean that sums around it do not cancel.

    A long set takes it from a sample, at next to no cost. Any other takes two passes over x.
    """
    x = lax.stop_gradient(x)
    if mask is None and _can_sample(x, axes):
        return widen(_sampled_median(x, axes))
    first = rounded(_average(widen(x), axes, mask))
    return first + rounded(_average(widen(x) - first, axes, mask))


def around(pivot: Array, shift: Array, square: Array) -> Statistics:
    """The statistics from the means of x − pivot and of its square."""
    var = square - _square(shift)
    return Statistics(*_split(pivot, shift), jnp.where(var < 0, 0, var))


def statistics(x: Array, axes: Axes, mask: Array | None = None, center: bool = True) -> Statistics:
    """Each set's mean and variance, or without `center` its mean square."""
    pivot = near_mean(x, axes, mask) if center else None
    deviation = _member(widen(x) if pivot is None else widen(x) - pivot, mask)
    square = _average(_square(deviation), axes, mask)
    out = Statistics(var=square) if pivot is None else around(pivot, _average(deviation, axes, mask), square)
    if mask is not None:
        out = out._replace(count=jnp.zeros_like(square) + members(x, axes, mask))
    return lax.optimization_barrier(out)  # or XLA may join the subtractions of the mean and its remainder


def pool(parts: Statistics, axis: int, where: Array | bool = True) -> Statistics:
    """The statistics of the union of the sets that lie along `axis`, keeping that axis."""
    count = jnp.where(where, parts.count, 0)
    union = count.sum(axis, keepdims=True)
    weight = count / jnp.where(union > 0, union, 1)

    def average(value: Array) -> Array:
        return (weight * jnp.where(count > 0, value, 0)).sum(axis, keepdims=True)

    if parts.mean is None:
        return Statistics(var=average(parts.var), count=union)
    # Offsets from the largest part's mean are small where precision matters.
    largest = count == count.max(axis, keepdims=True)
    origin = jnp.where(largest & where, lax.stop_gradient(parts.mean), -jnp.inf).max(axis, keepdims=True)
    origin = jnp.where(union > 0, origin, 0)
    offset = jnp.where(count > 0, (parts.mean - origin) + parts.low, 0)
    shift = average(offset)
    spread = jnp.where(count > 0, offset - shift, 0)
    return Statistics(*_split(origin, shift), average(parts.var + _square(spread)), union)


def _from_each_device(local: Array, axis_name: Hashable, groups: Groups) -> tuple[Array, Array | bool]:
    """Every device's value, stacked, and which of them are in this device's group.

    Each fills its own slot of a table of zeros, so one sum over devices collects them exactly.
    """
    size, me = lax.axis_size(axis_name), lax.axis_index(axis_name)
    slots = np.arange(size).reshape(size, *(1,) * local.ndim)
    table = lax.psum(jnp.where(slots == me, local[None], 0), axis_name)
    if groups is None:
        return table, True
    if sorted(i for group in groups for i in group) != list(range(size)):
        raise ValueError(
            f"axis_index_groups={groups} must name each index from 0 to {size - 1} of axis {axis_name!r} exactly once."
        )
    group_of = {i: number for number, group in enumerate(groups) for i in group}
    label = jnp.array([group_of[i] for i in range(size)])
    return table, label.reshape(slots.shape) == label[me]


def across_devices(local: Statistics, axis_name: Hashable, groups: Groups = None) -> Statistics:
    """Merge each device's statistics by count, with one collective."""
    fields, tree = jax.tree.flatten(local)
    table, peers = _from_each_device(jnp.stack(jnp.broadcast_arrays(*fields)), axis_name, groups)
    parts = jax.tree.unflatten(tree, jnp.split(table, len(fields), 1))
    return jax.tree.map(lambda field: field[0, 0], pool(parts, 0, peers))


def sum_over_devices(local: Array, axis_name: Hashable, groups: Groups) -> Array:
    """`lax.psum`, whose own index groups work neither under `vmap` nor in a checked `shard_map`."""
    if groups is None:
        return lax.psum(local, axis_name)
    table, peers = _from_each_device(local, axis_name, groups)
    return jnp.where(peers, table, 0).sum(0)


def running_average(old: Array, new: Array, momentum: float, usable: Array) -> Array:
    old = widen(old)
    return jnp.where(usable, momentum * old + (1 - momentum) * lax.stop_gradient(new), old)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Moments:
    """The mean, biased variance and size of each set: a pytree.

    >>> a, b = jn.moments([1.0, 2.0, 3.0, 4.0], axis=0), jn.moments([20.0], axis=0)
    >>> print(f"{a.merge(b).mean:.1f} {a.merge(b).var:.1f}")
    6.0 50.0
    """

    mean: Array
    var: Array
    count: Array | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, as_array(value, f"Moments: {name}"))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in vars(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Any]) -> "Moments":
        moments = object.__new__(cls)  # JAX passes leaves that are not arrays
        vars(moments).update(zip(("mean", "var", "count"), leaves, strict=True))
        return moments

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets together, weighted by count."""
        if self.count is None or other.count is None:
            raise ValueError("Moments.merge needs the count of both sets. Pass Moments(mean, var, count).")
        if self.mean.shape != other.mean.shape:
            raise ValueError(
                f"Moments.merge: the shapes {self.mean.shape} and {other.mean.shape} differ. "
                "Take both over the same axes."
            )
        other = other._sharded_as(self)
        mean, var, count = jax.tree.leaves(
            jax.tree.map(lambda a, b: widen(jnp.stack(jnp.broadcast_arrays(a, b, self.mean)[:2])), self, other)
        )
        union = pool(Statistics(mean, 0.0, var, count), 0)
        return Moments(union.mean[0], union.var[0], union.count[0])

    def update(self, batch: "Moments", momentum: float) -> "Moments":
        """The running average `momentum · self + (1 − momentum) · batch`, in at least float32.

        A set that is empty or not finite in `batch` keeps its old values.
        """
        batch = batch._sharded_as(self)
        usable = batch.usable
        return Moments(
            running_average(self.mean, batch.mean, momentum, usable),
            running_average(self.var, batch.var, momentum, usable),
        )

    def _sharded_as(self, other: "Moments") -> "Moments":
        """Stored statistics keep their explicit sharding, however a batch's channels were split."""
        return jax.tree.map(lambda a: shard_like(a, other.mean) if a.shape == other.mean.shape else a, self)

    @property
    def usable(self) -> Array:
        """Which sets are finite and not empty."""
        return jnp.isfinite(self.mean) & jnp.isfinite(self.var) & (True if self.count is None else self.count > 0)
