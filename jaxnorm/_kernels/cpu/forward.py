"""The forward kernel: sum each part around a pivot, merge the parts, write y."""

import math
from typing import NamedTuple

from numba import float64

from jaxnorm._kernels.cpu.codegen.call import Call, Floats, inlined
from jaxnorm._kernels.cpu.codegen.cursor import Cursor
from jaxnorm._kernels.cpu.codegen.sweep import Place, sweep
from jaxnorm._kernels.cpu.codegen.vector import Vector, ones_like, where
from jaxnorm._kernels.cpu.scratch import (
    MomentSums,
    Pivot,
    Standardization,
    fill,
    moment_sums,
    pivots,
    place_of,
    standardization,
)
from jaxnorm._math import merging
from jaxnorm._math.elementwise import Element, deviation_of, gated, standardize

_recentred = inlined(merging.recentred)
_ATTEMPTS = 5


def source(at: Cursor) -> Vector:
    """What is normalized."""
    x = at.load(at.buffers.summed or at.buffers.x)
    return gated(x, at.load(at.buffers.gate)) if at.variant.gate_first else x


def element(at: Cursor, x: Vector, mean: Vector, remainder: Vector, rstd: Vector) -> Element[Vector]:
    deviation = deviation_of(x, mean if at.variant.center else None, remainder)
    return standardize(deviation, rstd, *at.parameters(), at.mask(), at.variant.activation)._replace(
        shortcut=at.load_if_present(at.buffers.shortcut),
        gate=None if at.variant.gate_first else at.load_if_present(at.buffers.gate),
    )


def _keeps_source(at: Cursor) -> bool:
    """Whether the gated x waits in y between the passes, which saves an exponential."""
    return at.variant.gate_first and not at.variant.given and at.is_exact(at.buffers.y)


@sweep(needs=lambda buffers: buffers.residual)
def _add(at: Cursor) -> None:
    at.store(at.buffers.summed, at.load(at.buffers.x) + at.load(at.buffers.residual), read_again=True)


@sweep(needs=lambda buffers: buffers.x)
def _sum(at: Cursor, around: Pivot[Vector]) -> MomentSums[Vector | None]:
    at.prefetch(at.plan.sum_prefetch, at.buffers.x)
    x = source(at)
    if _keeps_source(at):
        at.store(at.buffers.y, x, read_again=True)
    deviation = x - around.pivot if at.variant.center else x
    mask, member = at.mask(), None
    if mask is not None:
        deviation, member = where(mask, deviation, 0), where(mask, ones_like(deviation), 0)
    return MomentSums(member, deviation if at.variant.center else None, deviation * deviation)


@sweep(needs=lambda buffers: buffers.y)
def _write(at: Cursor, by: Standardization[Vector]) -> None:
    buffers = at.buffers
    at.prefetch(at.plan.write_prefetch, buffers.x, buffers.residual, buffers.shortcut, buffers.gate)
    x = at.load(buffers.y) if _keeps_source(at) else source(at)
    at.store(buffers.y, element(at, x, by.mean, by.remainder, by.rstd).output(), read_again=_keeps_source(at))


@inlined
def _measure(call: Call, scratch: int, place: Place, part: int) -> None:
    """Each channel's count, Σ(x − pivot) and Σ(x − pivot)², with a pivot within 2σ of the mean.

    Then the variance cannot cancel. The first guess is 0, or the mean of a large part's first rows.
    A miss moves the pivot to the mean that it found, and sums the part again while it is in cache.
    """
    sums, pivot = moment_sums(call, scratch, part), pivots(call, scratch, part)
    for c in range(place.channels):
        pivot[c] = 0
    stop = place.top + 16 if call.variant.center and place.bottom - place.top >= 128 else place.bottom
    for attempt in range(_ATTEMPTS):
        size = 0 if call.has.mask else (stop - place.top) * call.plan.run
        for c in range(place.channels):
            sums.members[c], sums.shifts[c], sums.squares[c] = size, 0, 0
        _sum(call, Place(place.sample, place.first_channel, place.channels, place.top, stop), Pivot(pivot), sums, None)
        if not call.variant.center or attempt == _ATTEMPTS - 1:
            break
        misses = 0
        for c in range(place.channels):
            count, shifts, squares = sums.members[c], sums.shifts[c], sums.squares[c]
            far = (5 * shifts * shifts > 4 * squares * count) | (squares == math.inf)
            far |= (stop < place.bottom) & (count > 0)
            pivot[c] += shifts / count if far else 0.0
            misses += far
        if misses == 0 and stop == place.bottom:
            break
        stop = place.bottom


class _Summed(NamedTuple):
    """One channel's or group's `MomentSums`, with their pivot."""

    pivot: float
    members: float
    shifts: float
    squares: float


@inlined
def _read(pivot: Floats, sums: MomentSums[Floats], c: int) -> _Summed:
    return _Summed(float64(pivot[c]), sums.members[c], sums.shifts[c], sums.squares[c])


@inlined
def _merged(a: _Summed, b: _Summed) -> _Summed:
    pivot = a.pivot if a.members > 0 else b.pivot
    shifts, squares = _recentred(b.members, b.shifts, b.squares, b.pivot - pivot)
    return _Summed(pivot, a.members + b.members, a.shifts + shifts, a.squares + squares)


@inlined
def _conclude(call: Call, scratch: int, first_set: int, groups: int) -> None:
    """Merge the parts, then each group's channels, into the statistics."""
    pivot, sums, width = pivots(call, scratch, 0), moment_sums(call, scratch, 0), call.plan.width
    for part in range(1, call.plan.parts):
        other_pivot, other_sums = pivots(call, scratch, part), moment_sums(call, scratch, part)
        for c in range(groups * width):
            both = _merged(_read(pivot, sums, c), _read(other_pivot, other_sums, c))
            pivot[c], sums.members[c], sums.shifts[c], sums.squares[c] = both
    if width > 1:
        for g in range(groups):
            group = _Summed(float64(pivot[g * width]), 0.0, 0.0, 0.0)
            for c in range(g * width, (g + 1) * width):
                group = _merged(group, _read(pivot, sums, c))
            pivot[g], sums.members[g], sums.shifts[g], sums.squares[g] = group
    for g in range(groups):
        share = 1 / max(sums.members[g], 1.0)
        shift = sums.shifts[g] * share
        var = sums.squares[g] * share - shift * shift
        call.at.var[first_set + g] = 0.0 if var < 0 else var
        if call.variant.center:
            mean = call.real(pivot[g] + shift)
            call.at.mean[first_set + g] = mean
            call.at.remainder[first_set + g] = (float64(pivot[g]) - mean) + shift
        if call.has.members:
            call.at.members[first_set + g] = sums.members[g]


def forward(call: Call, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    """Steps below `parts` sum a part, step `parts` merges them, and later steps write a part."""
    plan = call.plan
    if unit == plan.units:  # Only the backward kernel has closing work.
        return
    sample, start = unit // plan.units_per_sample, unit % plan.units_per_sample * plan.span
    stop = min(start + plan.span, plan.groups)
    by = standardization(call, scratch, 0)
    for first in range(start, stop, plan.tile):
        groups, first_set = min(plan.tile, stop - first), sample * plan.groups + first
        for step in range(first_step, last_step):
            # Writing starts with the part that was read last.
            place = place_of(call, sample, first, groups, min(step, 2 * plan.parts - step))
            if step < plan.parts:
                _add(call, place, None, None, None)
                if not call.variant.given:
                    _measure(call, scratch, place, step)
            elif step > plan.parts:
                _write(call, place, by, None, None)
            else:
                if not call.variant.given:
                    _conclude(call, scratch, first_set, groups)
                if call.has.y:
                    fill(call, by, first_set, groups)
