"""The forward kernel: sum each part around a pivot, merge the parts, write y."""

import math
from typing import Any

from numba import float64

from jaxnorm._elements import Element
from jaxnorm._kernels.cpu.call import inlined
from jaxnorm._kernels.cpu.scratch import fill_tables, part_of, tables, totals
from jaxnorm._kernels.cpu.sweep import Cursor, sweep
from jaxnorm._kernels.cpu.vector import Vector, ones_like, where


def _input(at: Cursor) -> Vector:
    return at.load("total" if at.has("total") else "x")


def element(at: Cursor, mean: Vector, low: Vector, rstd: Vector) -> Element:
    return Element.of(
        _input(at),
        mean if at.variant.center else None,
        low,
        rstd,
        at.parameter("scale"),
        at.parameter("bias"),
        at.mask(),
        at.variant.activation,
    )


@sweep(needs="residual")
def _add(at: Cursor) -> None:
    at.store("total", at.load("x") + at.load("residual"), read_again=True)


@sweep(needs="x")
def _sum(at: Cursor, pivot: Vector) -> Any:
    at.prefetch("x", "ahead")
    deviation, mask, member = _input(at) - pivot if at.variant.center else _input(at), at.mask(), None
    if mask is not None:
        deviation, member = where(mask, deviation, 0), where(mask, ones_like(pivot), 0)
    return member, deviation if at.variant.center else None, deviation * deviation


@sweep(needs="y")
def _write(at: Cursor, mean: Vector, low: Vector, rstd: Vector) -> None:
    at.prefetch("x", "beyond")
    at.prefetch("residual", "beyond")
    at.store("y", element(at, mean, low, rstd).output())


@inlined
def _measure(call: Any, scratch: int, place: Any, part: int) -> None:
    """Each channel's count, Σ(x − pivot) and Σ(x − pivot)², with a pivot within 2σ of the mean.

    Then the variance cannot cancel. The first guess is 0, or the mean of a large part's first rows.
    A miss moves the pivot to the mean that it found, and sums the part again while it is in cache.
    """
    sample, first, channels, top, bottom = place
    count, shifts, squares = totals(call, scratch, part)
    pivot = tables(call, scratch, part)[0]
    for c in range(channels):
        pivot[c] = 0
    stop = top + 16 if call.center and bottom - top >= 128 else bottom
    for attempt in range(5):
        size = 0 if call.has_mask else (stop - top) * call.run
        for c in range(channels):
            count[c], shifts[c], squares[c] = size, 0, 0
        _sum(call, (sample, first, channels, top, stop), (pivot,), (count, shifts, squares), ())
        if not call.center or attempt == 4:
            break
        misses = 0
        for c in range(channels):
            far = (5 * shifts[c] * shifts[c] > 4 * squares[c] * count[c]) | (squares[c] == math.inf)
            far |= (stop < bottom) & (count[c] > 0)
            pivot[c] += shifts[c] / count[c] if far else 0.0
            misses += far
        if misses == 0 and stop == bottom:
            break
        stop = bottom


@inlined
def _merged(a: Any, b: Any) -> Any:
    """Two sums of the form (pivot, count, Σ(x − pivot), Σ(x − pivot)²) as one."""
    pivot = a[0] if a[1] > 0 else b[0]
    step = float64(b[0]) - float64(pivot)
    return pivot, a[1] + b[1], a[2] + (b[2] + b[1] * step), a[3] + (b[3] + step * (2 * b[2] + b[1] * step))


@inlined
def _conclude(call: Any, scratch: int, first_set: int, groups: int) -> None:
    """Merge the parts, then each group's channels, into the statistics."""
    pivots, (count, shifts, squares), width = tables(call, scratch, 0)[0], totals(call, scratch, 0), call.width
    for part in range(1, call.parts):
        origins, more = tables(call, scratch, part)[0], totals(call, scratch, part)
        for c in range(groups * width):
            own, other = (pivots[c], count[c], shifts[c], squares[c]), (origins[c], more[0][c], more[1][c], more[2][c])
            pivots[c], count[c], shifts[c], squares[c] = _merged(own, other)
    if width > 1:
        for g in range(groups):
            group = pivots[g * width], 0.0, 0.0, 0.0
            for c in range(g * width, (g + 1) * width):
                group = _merged(group, (pivots[c], count[c], shifts[c], squares[c]))
            pivots[g], count[g], shifts[g], squares[g] = group
    for g in range(groups):
        share = 1 / max(count[g], 1.0)
        shift = shifts[g] * share
        var = squares[g] * share - shift * shift
        call.var[first_set + g] = 0.0 if var < 0 else var
        if call.center:
            mean = call.real(pivots[g] + shift)
            call.mean[first_set + g] = mean
            call.low[first_set + g] = (float64(pivots[g]) - mean) + shift
        if call.has_count:
            call.count[first_set + g] = count[g]


def forward(call: Any, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    """Steps below `parts` sum a part, step `parts` merges them, and later steps write a part."""
    if unit == call.units:  # only the backward kernel has closing work
        return
    sample, start = unit // call.chunks, unit % call.chunks * call.span
    stop = min(start + call.span, call.groups)
    table = tables(call, scratch, 0)
    for first in range(start, stop, call.tile):
        groups, first_set = min(call.tile, stop - first), sample * call.groups + first
        for step in range(first_step, last_step):
            # Writing starts with the part that was read last.
            place = part_of(call, sample, first, groups, min(step, 2 * call.parts - step))
            if step < call.parts:
                _add(call, place, (), (), ())
                if not call.given:
                    _measure(call, scratch, place, step)
            elif step > call.parts:
                _write(call, place, table, (), ())
            else:
                if not call.given:
                    _conclude(call, scratch, first_set, groups)
                if call.has_y:
                    fill_tables(call, table, first_set, groups)
