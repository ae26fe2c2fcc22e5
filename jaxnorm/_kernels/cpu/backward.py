"""The backward kernel: sum the gradient over each part, pool the sums by set, write ∂ℓ/∂x."""

from typing import Any

from jaxnorm._kernels.cpu.call import advance, inlined, pointer
from jaxnorm._kernels.cpu.forward import element
from jaxnorm._kernels.cpu.scratch import fill_tables, part_of, spread, tables, totals
from jaxnorm._kernels.cpu.sweep import Cursor, sweep
from jaxnorm._kernels.cpu.vector import LANES, Vector


def _keeps_dz(at: Cursor) -> bool:
    """Whether ∂ℓ/∂z waits in d_x between the passes, which saves an exponential but must not round it."""
    return at.variant.activation in ("silu", "gelu") and at.dtype("d_x") in ("float32", "float64")


@sweep(needs="x")
def _sum(at: Cursor, mean: Vector, low: Vector, rstd: Vector, d_scale: Any, d_bias: Any) -> Any:
    at.prefetch("x", "ahead")
    at.prefetch("d_y", "ahead")
    at.prefetch("d_total", "ahead")
    e = element(at, mean, low, rstd)
    dz = e.dz(at.load("d_y"))
    if _keeps_dz(at):
        at.store("d_x", dz, read_again=True)
    if at.variant.by_channel:  # γ multiplies the sums afterwards
        return e.if_live(dz), dz * e.x_hat, dz if at.has("mask") else None
    if at.has("d_scale"):
        at.accumulate(d_scale, dz * e.x_hat)
    if at.has("d_bias"):
        at.accumulate(d_bias, dz)
    g = e.dx_hat(dz)
    return g if at.variant.center else None, g * e.x_hat


@sweep(needs="d_x")
def _write(at: Cursor, mean: Vector, low: Vector, rstd: Vector, mean_g: Vector, mean_g_x_hat: Vector) -> None:
    at.prefetch("x", "beyond")
    at.prefetch("d_y", "beyond")
    e = element(at, mean, low, rstd)
    dz = at.load("d_x") if _keeps_dz(at) else e.dz(at.load("d_y"))
    dx = e.dx(e.dx_hat(dz), mean_g if at.variant.center else None, mean_g_x_hat)
    at.store("d_x", dx + at.load("d_total") if at.has("d_total") else dx, read_again=_keeps_dz(at))


@inlined
def _conclude(call: Any, scratch: int, means: Any, sample: int, first: int, groups: int) -> None:
    """Add up the parts; hand out ∂ℓ/∂γ and ∂ℓ/∂β by channel; pool Σ g and Σ g · x̂ by group."""
    plain, weighted, unmasked = totals(call, scratch, 0)
    width, first_set = call.width, sample * call.groups + first
    for part in range(1, call.parts):
        other = totals(call, scratch, part)
        for c in range(groups * width):
            plain[c] += other[0][c]
            weighted[c] += other[1][c]
            if call.has_mask:
                unmasked[c] += other[2][c]
    if call.by_channel:
        scale = advance(call.scale, sample // call.per_table * call.features + first * width)
        for c in range(groups * width):
            if call.has_bias:
                call.bias_sums[first_set * width + c] = unmasked[c] if call.has_mask else plain[c]
            if call.has_scale:
                call.scale_sums[first_set * width + c] = weighted[c]
                plain[c] *= scale[c]
                weighted[c] *= scale[c]
    if width > 1:
        for g in range(groups):
            a = b = 0.0
            for c in range(g * width, (g + 1) * width):
                a += plain[c]
                b += weighted[c]
            plain[g], weighted[g] = a, b
    size = float(call.rows * width * call.run)
    for g in range(groups):
        if call.given:
            call.sum_g[first_set + g], call.sum_g_x_hat[first_set + g] = plain[g], weighted[g]
        else:
            share = 1 / (max(float(call.count[first_set + g]), 1.0) if call.has_count else size)
            means[0][g], means[1][g] = plain[g] * share, weighted[g] * share
    for table in means:
        spread(table, groups, width)


@inlined
def _fold_lanes(sums: Any, into: Any, rows: int) -> None:
    for row in range(rows):
        total = 0.0
        for lane in range(LANES):
            total += sums[row * LANES + lane]
        into[row] = total


@inlined
def _add_up(call: Any, sums: Any, gradient: Any) -> None:
    """A parameter's gradient from its partial sums, added in pairs, which keeps long sums accurate."""
    count, length = (call.per_table, call.features) if call.by_channel else (call.per_table * call.chunks, call.padded)
    for table in range(call.units // (call.chunks * call.per_table)):
        own, left = advance(sums, table * count * length), count
        while left > 1:
            half = (left + 1) // 2
            other = advance(own, half * length)
            for i in range((left - half) * length):
                own[i] += other[i]
            left = half
        for i in range(call.features):
            gradient[table * call.features + i] = own[i]


def backward(call: Any, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    """The steps are those of the forward kernel. The unit after the last adds up what the others left."""
    if unit == call.units:
        if call.has_scale:
            _add_up(call, call.scale_sums, call.d_scale)
        if call.has_bias:
            _add_up(call, call.bias_sums, call.d_bias)
        return
    sample, start = unit // call.chunks, unit % call.chunks * call.span
    stop = min(start + call.span, call.groups)
    shared = scratch + 48 * call.pitch * call.parts
    means = pointer(shared, call.real), pointer(shared + 8 * call.pitch, call.real)
    # Where γ varies within a channel, each unit keeps running sums for it.
    d_scale, d_bias = advance(call.scale_sums, unit * call.padded), advance(call.bias_sums, unit * call.padded)
    running, length = (d_scale, d_bias), call.padded
    if call.is_planes:
        lanes, length = pointer(shared + 16 * call.pitch, call.real), LANES * call.rows
        running = lanes, advance(lanes, length)
    if not call.by_channel:
        for i in range(length):
            if call.has_scale:
                running[0][i] = 0
            if call.has_bias:
                running[1][i] = 0
    for first in range(start, stop, call.tile):
        groups = min(call.tile, stop - first)
        for step in range(first_step, last_step):
            part = min(step, 2 * call.parts - step)
            place, table = part_of(call, sample, first, groups, part), tables(call, scratch, part)
            if step < call.parts:
                fill_tables(call, table, sample * call.groups + first, groups)
                sums = totals(call, scratch, part)
                for c in range(place[2]):
                    sums[0][c] = sums[1][c] = sums[2][c] = 0
                _sum(call, place, table, sums, running)
            elif step > call.parts:
                _write(call, place, table + means, (), ())
            else:
                _conclude(call, scratch, means, sample, first, groups)
    if call.is_planes and call.has_scale:
        _fold_lanes(running[0], d_scale, call.rows)
    if call.is_planes and call.has_bias:
        _fold_lanes(running[1], d_bias, call.rows)
