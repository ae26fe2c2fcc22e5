"""The kernels for sets of fewer than 16 values, forward and backward.

The other kernels spend as long on each set's statistics as on some 50 of its values. Here a vector holds one
member of each of 16 sets, so the statistics are vector arithmetic too, and a set never leaves the registers.
"""

import functools
import operator
from collections.abc import Iterable

from jaxnorm._kernels.cpu.codegen.block import Block, on_block
from jaxnorm._kernels.cpu.codegen.call import Call
from jaxnorm._kernels.cpu.codegen.vector import Vector, sqrt
from jaxnorm._kernels.cpu.plan import LANES
from jaxnorm._math.elementwise import Element, deviation_of, standardize


def _mean(terms: Iterable[Vector], count: int) -> Vector:
    return functools.reduce(operator.add, terms) * (1 / count)


def _elements(at: Block, deviations: list[Vector], var: Vector) -> list[Element[Vector]]:
    """1 / σ follows `reciprocal_std`. Its last term is NaN for an infinity."""
    rstd = 1 / sqrt(var + at.epsilon()) + (var - var)
    members = zip(deviations, at.parameter(at.buffers.scale), at.parameter(at.buffers.bias), strict=True)
    return [
        standardize(deviation, rstd, scale, bias, None, at.variant.activation) for deviation, scale, bias in members
    ]


def _forward(at: Block) -> None:
    buffers, x = at.buffers, at.members(at.buffers.x)
    # The first member is the pivot. The variance comes from a second pass, so it cannot cancel.
    mean, remainder = (x[0], _mean((value - x[0] for value in x), len(x))) if at.variant.center else (None, None)
    deviations = [deviation_of(value, mean, remainder) for value in x]
    var = _mean((deviation * deviation for deviation in deviations), len(x))
    if buffers.y:
        at.store_members(buffers.y, [element.output() for element in _elements(at, deviations, var)])
    for buffer, value in ((buffers.mean, mean), (buffers.remainder, remainder), (buffers.var, var)):
        if value is not None:
            at.store_statistic(buffer, value)


def _backward(at: Block) -> None:
    buffers, center = at.buffers, at.variant.center
    mean, remainder = (at.statistic(buffers.mean), at.statistic(buffers.remainder)) if center else (None, None)
    deviations = [deviation_of(value, mean, remainder) for value in at.members(buffers.x)]
    elements = _elements(at, deviations, at.statistic(buffers.var))
    dz = [element.dz(dy) for element, dy in zip(elements, at.members(buffers.dy), strict=True)]
    g = [element.dx_hat(value) for element, value in zip(elements, dz, strict=True)]
    mean_g = _mean(g, len(g)) if center else None
    mean_g_x_hat = _mean((value * element.x_hat for element, value in zip(elements, g, strict=True)), len(g))
    at.store_members(buffers.dx, [e.dx(value, mean_g, mean_g_x_hat) for e, value in zip(elements, g, strict=True)])
    if buffers.scale_sums:
        at.accumulate(buffers.scale_sums, [value * e.x_hat for e, value in zip(elements, dz, strict=True)])
    if buffers.bias_sums:
        at.accumulate(buffers.bias_sums, dz)


@on_block
def _run(at: Block) -> None:
    (_backward if at.buffers.dy else _forward)(at)


def short(call: Call, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    """A unit is a stretch of the sets in each of several samples, for which it sums the gradients of γ and β."""
    plan = call.plan
    if unit == plan.units:
        return
    batch, start = unit // plan.units_per_sample, unit % plan.units_per_sample * plan.span
    for row in range(batch * plan.run, (batch + 1) * plan.run):  # A table has a row for each member with its own γ.
        for entry in range(row * plan.groups + start, row * plan.groups + min(start + plan.span, plan.groups)):
            if call.has.scale_sums:
                call.at.scale_sums[entry] = 0
            if call.has.bias_sums:
                call.at.bias_sums[entry] = 0
    for sample in range(batch * plan.samples_per_table, (batch + 1) * plan.samples_per_table):
        stop = min(start + plan.span, plan.groups, plan.sets - sample * plan.groups)
        for first in range(start, stop, LANES):
            _run(call, batch, sample, first, stop - first)
