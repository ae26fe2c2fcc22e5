"""A unit's scratch memory: for each part, three float64 totals and three tables, an entry a channel."""

import math
from typing import Any

from numba import float64

from jaxnorm._kernels.cpu.call import inlined, pointer


@inlined
def totals(call: Any, scratch: int, part: int) -> Any:
    start, size = scratch + 48 * call.pitch * part, 8 * call.pitch
    return pointer(start, float64), pointer(start + size, float64), pointer(start + 2 * size, float64)


@inlined
def tables(call: Any, scratch: int, part: int) -> Any:
    """The channels' mean, its remainder and 1 / σ."""
    start, size = scratch + 48 * call.pitch * part + 24 * call.pitch, 8 * call.pitch
    return pointer(start, call.real), pointer(start + size, call.real), pointer(start + 2 * size, call.real)


@inlined
def part_of(call: Any, sample: int, first: int, groups: int, part: int) -> Any:
    """The place that a sweep takes for one part of a tile."""
    top, bottom = part * call.rows // call.parts, (part + 1) * call.rows // call.parts
    return sample, first * call.width, groups * call.width, top, bottom


@inlined
def spread(table: Any, groups: int, width: int) -> None:
    """Repeat each group's entry for all its channels, in place."""
    if width > 1:
        for group in range(groups - 1, -1, -1):
            value = table[group]
            for channel in range(group * width, (group + 1) * width):
                table[channel] = value


@inlined
def fill_tables(call: Any, table: Any, first_set: int, groups: int) -> None:
    """From the statistics' buffers. 1 / σ follows `_formula.reciprocal_std`."""
    mean, low, rstd = table
    epsilon = call.epsilon[0]
    for group in range(groups):
        if call.center:
            mean[group], low[group] = call.mean[first_set + group], call.low[first_set + group]
        var = call.var[first_set + group]
        inverse = call.real(1) / math.sqrt(var + epsilon) + (var - var)
        rstd[group] = 0 if call.has_count and call.count[first_set + group] == 0 else inverse
    for entries in table:
        spread(entries, groups, call.width)
