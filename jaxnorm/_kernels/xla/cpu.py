"""Sums in the form that XLA's CPU compiler runs fastest.

A plain sum goes to a library, which takes in only the simplest work before it. So x − pivot, which two
sums need, would be written out and read again. A sum of several operands stays with XLA, which computes
the terms in the same loop, and vectorizes it as long as the results lie side by side. So a long sum is
folded, about 16 terms at a time. Such short chains also round less than the library's long ones.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes, is_static, size_of
from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._kernels.xla import general
from jaxnorm._kernels.xla.general import Strategy
from jaxnorm._math.operands import Statistics
from jaxnorm._math.pivot import first_member
from jaxnorm._math.statistics import around, square
from jaxnorm._math.sums import means, sum_each

_LONGEST_ROW = 1 << 16  # The library's sums of longer rows round too much.
_SHORT = 64  # This many terms are added in one chain.
_FOLDS = (16, 20, 14, 12, 24, 10, 18, 15, 8, 28, 32, 13, 11, 17, 19, 9, 7)  # The first that divides an axis is taken.


def _together(terms: Sequence[Array], axes: Axes) -> list[Array]:
    def add(totals: list[Array], values: list[Array]) -> list[Array]:
        if len(totals) > 1:
            return list(map(lax.add, totals, values))
        (total,), (value,) = totals, values
        return [lax.select(total == total, total + value, total)]  # This is an addition that the library does not know.

    sums = lax.reduce(list(terms), [jnp.zeros((), term.dtype) for term in terms], add, axes)
    return [lax.expand_dims(value, axes) for value in sums]


def _fold(terms: Sequence[Array], axis: int) -> list[Array]:
    """The terms with `axis` many times shorter, and the same sum along it."""
    shape = terms[0].shape
    size, is_last = shape[axis], axis == len(shape) - 1
    if size <= (_FOLDS[0] if is_last else _SHORT // 2):
        return _together(terms, (axis,))
    fold = next((n for n in _FOLDS if size % n == 0), None)
    if is_last and size < 256 and size % 8 == 0:  # The results then fill whole vectors.
        fold = size // (16 if size % 16 == 0 else 8)
    if fold is None:
        whole = size - size % _FOLDS[0]
        heads = _fold([lax.slice_in_dim(term, 0, whole, axis=axis) for term in terms], axis)
        tails = [lax.slice_in_dim(term, whole, size, axis=axis) for term in terms]
        return [jnp.concatenate(pair, axis) for pair in zip(heads, tails, strict=True)]
    # Along the last axis the results are to be neighbours, and along another the terms, which share cache lines.
    halves, folded = ((fold, size // fold), axis) if is_last else ((size // fold, fold), axis + 1)
    sums = _together([term.reshape(*shape[:axis], *halves, *shape[axis + 1 :]) for term in terms], (folded,))
    return [value.squeeze(folded) for value in sums]


def _folded_sums(terms: Sequence[Array], axes: Axes) -> list[Array]:
    shape = terms[0].shape
    if not axes or not is_static(shape, axes):
        return sum_each(terms, axes)
    while size_of(shape, axes) > _SHORT:
        outer = [i for i in axes if i < len(shape) - 1 and shape[i] >= 4]
        terms = _fold(terms, max(outer) if outer else max(axes, key=shape.__getitem__))
        shape = terms[0].shape
    return _together(terms, axes)


def is_tiny(x: Array, axes: Axes) -> bool:
    """Whether a pass costs less for its arithmetic than for the number of its operations."""
    if not is_static(x.shape, tuple(range(x.ndim))):
        return False
    return 0 < x.size <= (1024 if size_of(x.shape, axes) == x.size else 256)


def _measure_in_float64(x: Array, axes: Axes) -> Statistics:
    """In float64, any member will do as the pivot of a tiny set, which saves the operations that choose one."""
    pivot = first_member(x, axes)
    with jax.enable_x64():
        deviation = x.astype(jnp.float64) - pivot.astype(jnp.float64)
        shift, mean_square = means([deviation, deviation * deviation], axes, None, _folded_sums)
        return Statistics(pivot, shift.astype(pivot.dtype), (mean_square - shift * shift).astype(pivot.dtype))


def computed_once(dx: Array) -> Array:
    """XLA would compute a single row's ∂ℓ/∂x anew for each row of the next layer's weights. It repeats no division."""
    return dx / jnp.where(dx == dx, 1, dx)


def _measure(x: Array, axes: Axes, mask: Array | None, center: bool) -> Statistics:
    """Rows are first summed around 0, which the library does faster than anything else, and which suits most.

    If some row's mean is more than its deviation, all are summed again around a pivot, and that row takes
    the second result. A branch costs next to nothing on a CPU.
    """
    if center and mask is None and wide_dtype(x.dtype) == jnp.float32 and is_tiny(x, axes):
        return _measure_in_float64(x, axes)
    carefully = functools.partial(general.measure, x, axes, mask, center, summer=_folded_sums, partitioned=False)
    plain_rows = axes == (x.ndim - 1,) and mask is None and is_static(x.shape, axes) and x.shape[-1] <= _LONGEST_ROW
    if plain_rows and not center:
        return general.measure(x, axes, mask, center, partitioned=False)
    # Folding wins on short rows, and on half precision, which XLA would first store in float32.
    if not plain_rows or x.shape[-1] <= 128 or x.dtype.itemsize <= 2:
        return carefully()
    mean, mean_square = means([x, square(x)], axes, None)
    quick = around(jnp.zeros_like(mean), mean, mean_square)
    near = ((2 * mean * mean < mean_square) | (mean == 0)) & (mean_square < jnp.inf)
    return lax.cond(
        near.all(), lambda: quick, lambda: jax.tree.map(functools.partial(jnp.where, near), quick, carefully())
    )


def _sums_of_shards(devices: int, terms: Sequence[Array], axes: Axes) -> list[Array]:
    """Only an axis whose folds lie within one device's shard, however it is split, is folded."""
    last = terms[0].ndim - 1
    for axis in (i for i in axes if i < last and is_static(terms[0].shape, (i,))):
        while terms[0].shape[axis] > _SHORT and terms[0].shape[axis] % (_FOLDS[0] * devices) == 0:
            terms = _fold(terms, axis)
    return sum_each(terms, axes)


def strategy(devices: int, costly_activation: bool) -> Strategy:
    """Storing x̂ is faster than computing it twice under a costly activation, and on several devices."""
    if devices == 1:
        return Strategy(
            _measure,
            by_channel=_folded_sums,
            by_parameter=sum_each,
            partitioned=False,
            recomputes=not costly_activation,
        )
    summer = functools.partial(_sums_of_shards, devices)  # A branch would make all devices wait for each other.
    measure = functools.partial(general.measure, summer=summer, partitioned=True)
    return Strategy(measure, summer, sum_each, partitioned=True, recomputes=False)
