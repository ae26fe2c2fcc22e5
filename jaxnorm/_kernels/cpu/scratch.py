"""A unit's scratch memory. This file alone knows where things lie in it.

It is a row of slots, each with room for one float64 for every channel of a tile. Every part has slots
for its sums and its `Standardization`. After those come the `Means` of the backward pass, and in the
planes family the running sums for γ and β.
"""

import math
from typing import Generic, NamedTuple, TypeVar

from numba import float64

from jaxnorm._kernels.cpu.codegen.call import Call, Floats, advance, inlined, pointer
from jaxnorm._kernels.cpu.codegen.sweep import Place
from jaxnorm._kernels.cpu.plan import LANES, Plan
from jaxnorm._kernels.cpu.variant import Variant

T = TypeVar("T")  # A kernel holds pointers in these records, and the body of a sweep vectors.


class MomentSums(NamedTuple, Generic[T]):
    """The forward pass's sums of 1, of x − pivot, and of its square."""

    members: T
    shifts: T
    squares: T


class GradientSums(NamedTuple, Generic[T]):
    """The backward pass's sums. They use the slots of `MomentSums`."""

    g: T
    g_x_hat: T
    dz: T  # This is summed only with a mask, where it differs from g.


class Pivot(NamedTuple, Generic[T]):
    """What a part is summed around. It uses the slot of the mean, which is not yet known."""

    pivot: T


class Standardization(NamedTuple, Generic[T]):
    mean: T
    remainder: T
    rstd: T


class Means(NamedTuple, Generic[T]):
    g: T
    g_x_hat: T


class ParameterSums(NamedTuple, Generic[T]):
    """A unit's running sums of ∂ℓ/∂γ and ∂ℓ/∂β, where γ varies within a channel."""

    scale: T
    bias: T


_ENTRY_BYTES = 8
_SUM_SLOTS = len(MomentSums._fields)
_PART_SLOTS = _SUM_SLOTS + len(Standardization._fields)
_MEANS_SLOTS = len(Means._fields)


def scratch_bytes(variant: Variant, plan: Plan) -> int:
    by_lane = len(ParameterSums._fields) * LANES * plan.rows if variant.by_row else 0
    return _ENTRY_BYTES * ((_PART_SLOTS * plan.parts + _MEANS_SLOTS) * plan.pitch + by_lane)


@inlined
def _slot(call: Call, scratch: int, part: int, number: int) -> int:
    return scratch + _ENTRY_BYTES * call.plan.pitch * (_PART_SLOTS * part + number)


@inlined
def moment_sums(call: Call, scratch: int, part: int) -> MomentSums[Floats]:
    first, pitch = pointer(_slot(call, scratch, part, 0), float64), call.plan.pitch
    return MomentSums(first, advance(first, pitch), advance(first, 2 * pitch))


@inlined
def gradient_sums(call: Call, scratch: int, part: int) -> GradientSums[Floats]:
    first, second, third = moment_sums(call, scratch, part)
    return GradientSums(first, second, third)


@inlined
def standardization(call: Call, scratch: int, part: int) -> Standardization[Floats]:
    return Standardization(
        pointer(_slot(call, scratch, part, _SUM_SLOTS), call.real),
        pointer(_slot(call, scratch, part, _SUM_SLOTS + 1), call.real),
        pointer(_slot(call, scratch, part, _SUM_SLOTS + 2), call.real),
    )


@inlined
def pivots(call: Call, scratch: int, part: int) -> Floats:
    return standardization(call, scratch, part).mean


@inlined
def means(call: Call, scratch: int) -> Means[Floats]:
    parts = call.plan.parts
    return Means(pointer(_slot(call, scratch, parts, 0), call.real), pointer(_slot(call, scratch, parts, 1), call.real))


@inlined
def sums_by_lane(call: Call, scratch: int) -> ParameterSums[Floats]:
    """One vector for each row, in the planes family."""
    first = pointer(_slot(call, scratch, call.plan.parts, _MEANS_SLOTS), call.real)
    return ParameterSums(first, advance(first, LANES * call.plan.rows))


@inlined
def place_of(call: Call, sample: int, first_group: int, groups: int, part: int) -> Place:
    """One part of a tile. With segments, a sample is a stretch of the `order` of x's rows."""
    top, rows, parts, width = 0, call.plan.rows, call.plan.parts, call.plan.width
    if call.has.starts:
        top, rows, sample = int(call.at.starts[sample]), int(call.at.starts[sample + 1] - call.at.starts[sample]), 0
    bottom = top + (part + 1) * rows // parts
    return Place(sample, first_group * width, groups * width, top + part * rows // parts, bottom)


@inlined
def spread(entries: Floats, groups: int, width: int) -> None:
    """Repeat each group's entry for all its channels, in place."""
    if width > 1:
        for group in range(groups - 1, -1, -1):
            value = entries[group]
            for channel in range(group * width, (group + 1) * width):
                entries[channel] = value


@inlined
def fill(call: Call, into: Standardization[Floats], first_set: int, groups: int) -> None:
    """From the statistics' buffers. 1 / σ follows `reciprocal_std`."""
    epsilon = call.at.epsilon[0]
    for group in range(groups):
        if call.variant.center:
            into.mean[group] = call.at.mean[first_set + group]
            into.remainder[group] = call.at.remainder[first_set + group]
        var = call.at.var[first_set + group]
        inverse = call.real(1) / math.sqrt(var + epsilon) + (var - var)  # The last term is NaN for an infinity.
        into.rstd[group] = 0 if call.has.members and call.at.members[first_set + group] == 0 else inverse
    for entries in into:
        spread(entries, groups, call.plan.width)
