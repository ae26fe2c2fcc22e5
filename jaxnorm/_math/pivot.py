"""A pivot: a value so near a set's mean that sums around it do not cancel.

The variance is mean((x − p)²) − mean(x − p)². Its rounding error grows with the square of the distance
from the pivot p to the mean, in standard deviations, so a pivot within a few of them is as good as any.
A small sample gives one without a pass over x. The first element alone would not do, as it may be an outlier.

A sample has three parts, and the pivot is the median of their means. With k members in a part, of n in the
set, it is at most √(n / 2k) deviations off, and that only if two whole parts lie in the same far tail.
"""

import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.axes import Axes, collapsed, is_static, others, size_of
from jaxnorm._arrays.dtypes import widen
from jaxnorm._math.sums import inside, masks_whole_sets, means, rounded

_PARTS = 3
_SHORT = 16  # No member of a set of n is more than √n deviations off, so up to this size any will do.
GOLDEN = 0x9E3779B1  # Multiplying by this odd number scatters positions evenly over 32 bits, and can be undone.


def two_pass_pivot(x: Array, axes: Axes, mask: Array | None) -> Array:
    """The mean, refined once so that a constant set gives exactly its value. This works for every x."""
    x = widen(lax.stop_gradient(x))
    first = rounded(*means([inside(x, mask)], axes, mask))
    return first + rounded(*means([inside(x - first, mask)], axes, mask))


def first_member(x: Array, axes: Axes) -> Array:
    return widen(lax.slice(lax.stop_gradient(x), (0,) * x.ndim, collapsed(x.shape, axes)))


def _part_size(members: int, most: int = 8) -> int:
    """A power of two, which keeps the worst case within 6σ until it reaches `most`."""
    return min(1 << ((members - 1) // 64).bit_length(), most)


def _median_of_means(sample: Array, axis: int) -> Array:
    """The three parts lie along the first axis, and the members of each along `axis`. A constant stays exact."""
    dtype, sample = sample.dtype, widen(lax.stop_gradient(sample))
    while sample.shape[axis] > 1:
        first, second = jnp.split(sample, 2, axis)
        sample = 0.5 * first + 0.5 * second  # Halving is exact, so a fused multiply-add changes nothing.
    # This ends in a reduction, which XLA does not repeat for every element of x. On a CPU, a plain `max`
    # would go to a library, along with the subtraction of the pivot, whose result would then be stored.
    smaller, lowest = jnp.minimum(sample, jnp.roll(sample, 1, 0)), jnp.array(-jnp.inf, sample.dtype)
    median = lax.reduce(smaller, lowest, lambda a, b: lax.select(a > b, a, b), (0,))
    # The barrier makes XLA store the pivot once, in x's own dtype, and keeps it out of other kernels.
    return widen(lax.optimization_barrier(median.astype(dtype)))


def _from_gathered(sample: Array) -> Array:
    return _median_of_means(sample.reshape(_PARTS, len(sample) // _PARTS, *sample.shape[1:]), 1)[0]


def _scattered(size: int, count: int) -> list[int]:
    """Fixed positions, which repeat only in a set that has too few. A regular stride would fail on periodic data."""
    picks = random.Random(0).sample(range(size), min(count, size))
    return (picks * count)[:count]


def _from_positions(x: Array, axes: Axes) -> Array:
    size = size_of(x.shape, axes)
    starts = np.stack(np.unravel_index(_scattered(size, _PARTS * _part_size(size)), [x.shape[i] for i in axes]), -1)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), axes)
    return _from_gathered(lax.gather(x, starts, numbers, collapsed(x.shape, axes), mode="promise_in_bounds"))


def _from_runs(x: Array) -> Array:
    """A part is a stretch of a row. Scattered positions would touch most of a short row's cache lines."""
    size = _part_size(x.shape[-1], most=16)
    starts = (size * number for number in _scattered(x.shape[-1] // size, _PARTS))
    return _median_of_means(jnp.stack([x[..., start : start + size] for start in starts]), x.ndim)


def sampled_numbers(number: Array, mask: Array, count: int, highest: Callable[[Array], Array]) -> Array:
    """The `number` of `count` members of each set, on a new first axis. `highest` takes each set's maximum.

    Each sample gives every position a scattered rank, and takes the member with the highest. That is one
    pass over the mask, however few the members are. An empty set gets an arbitrary number.
    """
    offsets = np.array(_scattered(2**32, count), np.uint32).reshape(count, *[1] * mask.ndim)
    ranks = jnp.where(mask[None], number[None] * np.uint32(GOLDEN) + offsets, 0)
    return (highest(ranks) - offsets) * np.uint32(pow(GOLDEN, -1, 2**32))


def _member_positions(mask: Array, axes: Axes, count: int) -> list[Array]:
    """`count` members of each set, as their index on each of `axes`, with the samples on a new first axis."""
    number = jnp.zeros((1,) * mask.ndim, jnp.uint32)
    for i in axes:
        number = number * np.uint32(mask.shape[i]) + lax.broadcasted_iota(jnp.uint32, mask.shape, i)
    number = sampled_numbers(number, mask, count, lambda ranks: ranks.max(tuple(i + 1 for i in axes), keepdims=True))
    indices: list[Array] = []
    for i in reversed(axes):
        number, index = jnp.divmod(number, np.uint32(mask.shape[i]))
        indices.insert(0, index.astype(jnp.int32))
    return indices


def _from_members(x: Array, axes: Axes, mask: Array) -> Array:
    # Every sample ranks the whole mask, so a mask that is as large as x gets few of them.
    count = _PARTS * _part_size(size_of(x.shape, axes), most=2 if mask.shape == x.shape else 8)
    masked = tuple(i for i in axes if mask.shape[i] > 1)
    index = dict(zip(masked, _member_positions(mask, masked, count), strict=True))
    for i in axes:
        if i not in masked:
            index[i] = jnp.array(_scattered(x.shape[i], count), jnp.int32).reshape(count, *[1] * x.ndim)
    # Sets have positions of their own on the kept axes along which the mask varies, and share them along the others.
    own = tuple(i for i in others(x.ndim, axes) if mask.shape[i] != 1)
    shared = others(x.ndim, axes + own)
    starts = jnp.stack(jnp.broadcast_arrays(*(index[i] for i in axes)), -1).squeeze(tuple(i + 1 for i in axes + shared))
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(i + 1 for i in sorted(axes + shared)),
        collapsed_slice_dims=(),
        start_index_map=axes,
        operand_batching_dims=own,
        start_indices_batching_dims=tuple(range(1, len(own) + 1)),
    )
    return _from_gathered(lax.gather(x, starts, numbers, collapsed(x.shape, axes + own), mode="promise_in_bounds"))


def pivot_of(x: Array, axes: Axes, mask: Array | None, may_slice: bool = False) -> Array:
    """A pivot for each set, by the cheapest way that x allows. That of an empty set can be anything, NaN too.

    `may_slice` says that x lies on one device. Slicing a sharded axis would send data around.
    """
    sized = is_static(x.shape, axes) and 0 < size_of(x.shape, axes) < 2**31 and 0 not in x.shape
    if not (sized and axes) or jnp.iscomplexobj(x) or any(jax.typeof(x).sharding.spec.partitions):
        return two_pass_pivot(x, axes, mask)
    if mask is not None and not masks_whole_sets(mask, axes):
        return _from_members(x, axes, mask)
    if may_slice and size_of(x.shape, axes) <= _SHORT:
        return first_member(x, axes)
    if may_slice and axes == (x.ndim - 1,) and x.shape[-1] <= 2048:
        return _from_runs(x)
    return _from_positions(x, axes)
