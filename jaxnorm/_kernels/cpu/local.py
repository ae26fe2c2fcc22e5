"""The kernel of local response norm, forward and backward."""

from typing import Any

from jaxnorm import _window
from jaxnorm._kernels.cpu.call import advance, pointer
from jaxnorm._kernels.cpu.sweep import Cursor, sweep
from jaxnorm._kernels.cpu.vector import Vector


def _response(at: Cursor) -> tuple[Vector, Vector]:
    at.prefetch("x", "beyond")
    below, above = at.variant.window
    return _window.response(
        (at.neighbour("x", i) for i in range(-below, above + 1)), *map(at.scalar, ("alpha", "beta", "k"))
    )


@sweep(needs="y")
def _write(at: Cursor) -> None:
    at.store("y", at.load("x") * _response(at)[1])


@sweep(needs="d_x")
def _prepare(at: Cursor, powers: Any, pressures: Any) -> None:
    at.prefetch("d_y", "beyond")
    s, power = _response(at)
    at.keep(powers, power)
    at.keep(pressures, _window.pressure(at.load("d_y"), at.load("x"), s, power))


@sweep(needs="d_x")
def _write_gradient(at: Cursor, powers: Any, pressures: Any) -> None:
    below, above = at.variant.window
    around = (at.neighbour(pressures, i) for i in range(-above, below + 1))
    terms = at.load("d_y"), at.load("x"), at.neighbour(powers, 0), around, at.scalar("alpha"), at.scalar("beta")
    at.store("d_x", _window.gradient(*terms))


def local(call: Any, scratch: int, unit: int, first_step: int, last_step: int) -> None:
    powers = pointer(scratch, call.real)
    kept = powers, advance(powers, call.tile * call.run)
    stop = min((unit + 1) * call.span, call.groups)
    for first in range(unit * call.span, stop, call.tile):
        place = 0, first, min(call.tile, stop - first), 0, 1
        _write(call, place, (), (), ())
        _prepare(call, place, (), (), kept)
        _write_gradient(call, place, (), (), kept)
