"""Sums in the forms that XLA's GPU compiler turns into one kernel each, with no array of x's size in between."""

import functools
from collections.abc import Sequence

from jax import Array, lax

from jaxnorm._arrays.axes import Axes, is_static, size_of
from jaxnorm._kernels.xla.general import Strategy, measure
from jaxnorm._math.sums import Summer

_UNSPLIT = 4096  # XLA sums a column of up to this many elements in one block of threads.


def _as_complex(summer: Summer, terms: Sequence[Array], axes: Axes) -> list[Array]:
    """Two terms are summed as one complex number. Given two sums, XLA would store what they have in common."""
    if len(terms) != 2:
        return summer(terms, axes)
    (both,) = summer([lax.complex(*terms)], axes)
    return [both.real, both.imag]


def stored_sums(terms: Sequence[Array], axes: Axes) -> list[Array]:
    """Without the barrier, XLA merges each later sum of these into one over x, and reads x again for it."""
    return [lax.optimization_barrier(term.sum(axes, keepdims=True)) for term in terms]


def rows_in_a_block(rows: int) -> int | None:
    """A number of rows that divides `rows`, and is large enough for partial sums over them to be cheap."""
    return next((size for size in range(min(rows, 256), 63, -1) if rows % size == 0), None)


def _in_blocks(terms: Sequence[Array], axes: Axes) -> list[Array]:
    """A sum of columns in two steps, if it is too short for XLA to split it by itself.

    Unsplit, it has few blocks of threads, and XLA then moves the work around it into other kernels.
    """
    shape = terms[0].shape
    adjacent = bool(axes) and axes == tuple(range(axes[0], axes[-1] + 1)) and axes[-1] < len(shape) - 1
    short = adjacent and is_static(shape, tuple(range(len(shape)))) and 512 <= size_of(shape, axes) <= _UNSPLIT
    block = rows_in_a_block(size_of(shape, axes)) if short and 0 not in shape else None
    if block is None:
        return stored_sums(terms, axes)
    before, after = shape[: axes[0]], shape[axes[-1] + 1 :]
    partial = stored_sums([term.reshape(*before, -1, block, *after) for term in terms], (len(before) + 1,))
    return stored_sums([sums.reshape(*before, -1, *[1] * (len(axes) - 1), *after) for sums in partial], axes)


def strategy(partitioned: bool, activation: bool) -> Strategy:
    """Blocks of rows would cut across the shards of a partitioned x."""
    in_blocks = stored_sums if partitioned else _in_blocks
    by_channel = functools.partial(_as_complex, in_blocks if activation else stored_sums)
    by_parameter = functools.partial(_as_complex, in_blocks)
    return Strategy(functools.partial(measure, partitioned=partitioned), by_channel, by_parameter, partitioned)
