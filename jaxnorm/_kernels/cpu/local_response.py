"""The kernel of local response norm, forward and backward."""

from typing import Generic, NamedTuple, TypeVar

from jaxnorm._kernels.cpu.codegen.call import Call, advance, pointer
from jaxnorm._kernels.cpu.codegen.cursor import Cursor
from jaxnorm._kernels.cpu.codegen.sweep import Place, sweep
from jaxnorm._kernels.cpu.codegen.vector import Llvm, Vector
from jaxnorm._kernels.cpu.plan import Plan
from jaxnorm._math import local_response as formulas

T = TypeVar("T")


class _Kept(NamedTuple, Generic[T]):
    """What the backward pass keeps in scratch memory for each element of a tile, since its neighbours need it."""

    powers: T
    pressures: T


def scratch_bytes(plan: Plan, itemsize: int) -> int:
    return len(_Kept._fields) * itemsize * plan.tile * plan.run


def _response(at: Cursor) -> tuple[Vector, Vector]:
    buffers, (below, above) = at.buffers, at.variant.window
    at.prefetch(at.plan.write_prefetch, buffers.x)
    neighbours = (at.neighbour(buffers.x, i) for i in range(-below, above + 1))
    return formulas.response(neighbours, at.scalar(buffers.alpha), at.scalar(buffers.beta), at.scalar(buffers.k))


@sweep(needs=lambda buffers: buffers.y)
def _write(at: Cursor) -> None:
    _, power = _response(at)
    at.store(at.buffers.y, at.load(at.buffers.x) * power)


@sweep(needs=lambda buffers: buffers.dx)
def _prepare(at: Cursor, kept: _Kept[Llvm]) -> None:
    at.prefetch(at.plan.write_prefetch, at.buffers.dy)
    s, power = _response(at)
    at.keep(kept.powers, power)
    at.keep(kept.pressures, formulas.pressure(at.load(at.buffers.dy), at.load(at.buffers.x), s, power))


@sweep(needs=lambda buffers: buffers.dx)
def _write_gradient(at: Cursor, kept: _Kept[Llvm]) -> None:
    buffers, (below, above) = at.buffers, at.variant.window
    pressures = (at.kept(kept.pressures, i) for i in range(-above, below + 1))
    alpha_beta = at.scalar(buffers.alpha) * at.scalar(buffers.beta)
    dx = formulas.gradient(at.load(buffers.dy), at.load(buffers.x), at.kept(kept.powers), pressures, alpha_beta)
    at.store(buffers.dx, dx)


def local_response(call: Call, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    plan, powers = call.plan, pointer(scratch, call.real)
    kept = _Kept(powers, advance(powers, plan.tile * plan.run))
    stop = min((unit + 1) * plan.span, plan.groups)
    for first in range(unit * plan.span, stop, plan.tile):
        place = Place(sample=0, first_channel=first, channels=min(plan.tile, stop - first), top=0, bottom=1)
        _write(call, place, None, None, None)
        _prepare(call, place, None, None, kept)
        _write_gradient(call, place, None, None, kept)
