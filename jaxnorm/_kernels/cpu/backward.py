"""The backward kernel: sum the gradient over each part, pool the sums by set, write ∂ℓ/∂x."""

from typing import Generic, NamedTuple, TypeVar

from jaxnorm._kernels.cpu.codegen.call import Call, Floats, advance, inlined
from jaxnorm._kernels.cpu.codegen.cursor import Cursor
from jaxnorm._kernels.cpu.codegen.sweep import sweep
from jaxnorm._kernels.cpu.codegen.vector import LANES, Llvm, Vector
from jaxnorm._kernels.cpu.forward import element, source
from jaxnorm._kernels.cpu.scratch import (
    GradientSums,
    ParameterSums,
    Standardization,
    fill,
    gradient_sums,
    means,
    place_of,
    spread,
    standardization,
    sums_by_lane,
)
from jaxnorm._math.activations import ACTIVATIONS
from jaxnorm._math.elementwise import gate_slopes, harmless

T = TypeVar("T")


class _ChannelValues(NamedTuple, Generic[T]):
    """A channel's `Standardization` and `Means`, which is all that ∂ℓ/∂x needs."""

    mean: T
    remainder: T
    rstd: T
    mean_g: T
    mean_g_x_hat: T


def _keeps_slopes(at: Cursor) -> bool:
    """Whether the slopes of a gate that comes first wait in dx and d_gate between the passes."""
    return at.variant.gate_first and at.is_exact(at.buffers.dx) and at.is_exact(at.buffers.d_gate)


def _keeps_dz(at: Cursor) -> bool:
    """Whether ∂ℓ/∂z waits in dx between the passes, which saves an exponential but must not round it."""
    name, is_gated = at.variant.activation, at.buffers.gate is not None and not at.variant.gate_first
    costly = is_gated or (name is not None and ACTIVATIONS[name].costly)
    return costly and at.is_exact(at.buffers.dx) and not _keeps_slopes(at)


def _gate_slopes(at: Cursor) -> tuple[Vector, Vector]:
    return gate_slopes(harmless(at.load(at.buffers.x), at.mask()), at.load(at.buffers.gate))


@sweep(needs=lambda buffers: buffers.x)
def _sum(at: Cursor, by: Standardization[Vector], running: ParameterSums[Llvm]) -> GradientSums[Vector | None]:
    buffers = at.buffers
    at.prefetch(at.plan.sum_prefetch, buffers.x, buffers.dy, buffers.d_summed, buffers.shortcut, buffers.gate)
    e, dy = element(at, source(at), by.mean, by.remainder, by.rstd), at.load(buffers.dy)
    dz = e.dz(dy)
    # These are computed before the first store, after which LLVM would load and compute their parts again.
    d_gate, slopes = None if e.gate is None else e.d_gate(dy), _gate_slopes(at) if _keeps_slopes(at) else None
    if buffers.d_shortcut:
        at.store(buffers.d_shortcut, dz)
    if buffers.d_gate and d_gate is not None:
        at.store(buffers.d_gate, d_gate)
    if _keeps_dz(at):
        at.store(buffers.dx, dz, read_again=True)
    if slopes is not None:
        at.store(buffers.dx, slopes[0], read_again=True)
        at.store(buffers.d_gate, slopes[1], read_again=True)
    if at.variant.by_channel:  # γ multiplies the sums afterwards.
        return GradientSums(e.if_live(dz), dz * e.x_hat, dz if buffers.mask else None)
    if buffers.d_scale:
        at.accumulate(running.scale, dz * e.x_hat)
    if buffers.d_bias:
        at.accumulate(running.bias, dz)
    g = e.dx_hat(dz)
    return GradientSums(g if at.variant.center else None, g * e.x_hat, None)


@sweep(needs=lambda buffers: buffers.dx)
def _write(at: Cursor, values: _ChannelValues[Vector]) -> None:
    buffers, kept = at.buffers, _keeps_slopes(at)
    at.prefetch(at.plan.write_prefetch, buffers.x, buffers.dy, buffers.shortcut, buffers.gate)
    x = at.load(buffers.x) * at.load(buffers.dx) if kept else source(at)
    e = element(at, x, values.mean, values.remainder, values.rstd)
    dz = at.load(buffers.dx) if _keeps_dz(at) else e.dz(at.load(buffers.dy))
    dx = e.dx(e.dx_hat(dz), values.mean_g if at.variant.center else None, values.mean_g_x_hat)
    if at.variant.gate_first:
        by_x, by_gate = (at.load(buffers.dx), at.load(buffers.d_gate)) if kept else _gate_slopes(at)
        at.store(buffers.d_gate, dx * by_gate, read_again=kept)
        dx = dx * by_x
    dx = dx + at.load(buffers.d_summed) if buffers.d_summed else dx
    at.store(buffers.dx, dx, read_again=kept or _keeps_dz(at))


@inlined
def _conclude(call: Call, scratch: int, sample: int, first: int, groups: int) -> None:
    """Add up the parts; hand out ∂ℓ/∂γ and ∂ℓ/∂β by channel; pool Σ g and Σ g · x̂ by group."""
    plan, sums, mean = call.plan, gradient_sums(call, scratch, 0), means(call, scratch)
    width, first_set = plan.width, sample * plan.groups + first
    for part in range(1, plan.parts):
        other = gradient_sums(call, scratch, part)
        for c in range(groups * width):
            sums.g[c] += other.g[c]
            sums.g_x_hat[c] += other.g_x_hat[c]
            if call.has.mask:
                sums.dz[c] += other.dz[c]
    if call.variant.by_channel:
        scale = advance(call.at.scale, sample // plan.samples_per_table * plan.features + first * width)
        for c in range(groups * width):
            if call.has.bias:
                call.at.bias_sums[first_set * width + c] = sums.dz[c] if call.has.mask else sums.g[c]
            if call.has.scale:
                call.at.scale_sums[first_set * width + c] = sums.g_x_hat[c]
                sums.g[c] *= scale[c]
                sums.g_x_hat[c] *= scale[c]
    if width > 1:
        for group in range(groups):
            g = g_x_hat = 0.0
            for c in range(group * width, (group + 1) * width):
                g += sums.g[c]
                g_x_hat += sums.g_x_hat[c]
            sums.g[group], sums.g_x_hat[group] = g, g_x_hat
    size = float(plan.rows * width * plan.run)
    for group in range(groups):
        if call.variant.given:
            call.at.sum_g[first_set + group], call.at.sum_g_x_hat[first_set + group] = (
                sums.g[group],
                sums.g_x_hat[group],
            )
        else:
            share = 1 / (max(float(call.at.members[first_set + group]), 1.0) if call.has.members else size)
            mean.g[group], mean.g_x_hat[group] = sums.g[group] * share, sums.g_x_hat[group] * share
    for entries in mean:
        spread(entries, groups, width)


@inlined
def _fold_lanes(sums: Floats, into: Floats, rows: int) -> None:
    for row in range(rows):
        total = 0.0
        for lane in range(LANES):
            total += sums[row * LANES + lane]
        into[row] = total


@inlined
def _add_up(call: Call, sums: Floats, gradient: Floats) -> None:
    """A parameter's gradient from its partial sums, added in pairs, which keeps long sums accurate."""
    plan = call.plan
    units_per_table = plan.samples_per_table * plan.units_per_sample
    count = plan.samples_per_table if call.variant.by_channel else units_per_table
    length = plan.features if call.variant.by_channel else plan.padded_features
    for table in range(plan.units // units_per_table):
        own, left = advance(sums, table * count * length), count
        while left > 1:
            half = (left + 1) // 2
            other = advance(own, half * length)
            for i in range((left - half) * length):
                own[i] += other[i]
            left = half
        for i in range(plan.features):
            gradient[table * plan.features + i] = own[i]


def backward(call: Call, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    """The steps are those of the forward kernel. The unit after the last adds up what the others left."""
    plan = call.plan
    if unit == plan.units:
        if call.has.scale:
            _add_up(call, call.at.scale_sums, call.at.d_scale)
        if call.has.bias:
            _add_up(call, call.at.bias_sums, call.at.d_bias)
        return
    sample, start = unit // plan.units_per_sample, unit % plan.units_per_sample * plan.span
    stop, offset = min(start + plan.span, plan.groups), unit * plan.padded_features
    own = ParameterSums(advance(call.at.scale_sums, offset), advance(call.at.bias_sums, offset))
    running = sums_by_lane(call, scratch) if call.variant.by_row else own
    if not call.variant.by_channel:
        for i in range(LANES * plan.rows if call.variant.by_row else plan.padded_features):
            if call.has.scale:
                running.scale[i] = 0
            if call.has.bias:
                running.bias[i] = 0
    for first in range(start, stop, plan.tile):
        groups = min(plan.tile, stop - first)
        for step in range(first_step, last_step):
            part = min(step, 2 * plan.parts - step)
            place, by = place_of(call, sample, first, groups, part), standardization(call, scratch, part)
            if step < plan.parts:
                fill(call, by, sample * plan.groups + first, groups)
                sums = gradient_sums(call, scratch, part)
                for c in range(place.channels):
                    sums.g[c] = sums.g_x_hat[c] = sums.dz[c] = 0
                _sum(call, place, by, sums, running)
            elif step > plan.parts:
                mean = means(call, scratch)
                _write(call, place, _ChannelValues(by.mean, by.remainder, by.rstd, mean.g, mean.g_x_hat), None, None)
            else:
                _conclude(call, scratch, sample, first, groups)
    if call.variant.by_row and call.has.scale:
        _fold_lanes(running.scale, own.scale, plan.rows)
    if call.variant.by_row and call.has.bias:
        _fold_lanes(running.bias, own.bias, plan.rows)
