"""The three primitives of local response norm."""

from typing import Any

import jax
from jax.interpreters import ad

from jaxnorm import _window
from jaxnorm._formula import Operands
from jaxnorm._primitives.operation import Names, Operation, Pass
from jaxnorm._window import Window


def _like_x(name: str) -> Pass:
    return lambda _, a: {name: a["x"].update(weak_type=False)}


def _tangent_formula(spec: Window, a: Operands) -> Operands:
    push = jax.linear_transpose(lambda dy: _window.backward(spec, {"x": a["x"], "d_y": dy})["d_x"], a["x"])
    return {"d_y": push(a["d_x"])[0]}


def _forward_jvp(args: Any, tangents: Any, *, spec: Window, names: Names) -> Any:
    (x,), (dx,) = args, tangents
    return [forward(spec, {"x": x})["y"]], [tangent(spec, {"x": x, "d_x": ad.instantiate_zeros(dx)})["d_y"]]


def _tangent_transpose(cotangents: Any, x: Any, _: Any, *, spec: Window, names: Names) -> list[Any]:
    return [None, backward(spec, {"x": x, "d_y": ad.instantiate_zeros(cotangents[0])})["d_x"]]


forward: Operation = Operation("local_forward", _window.forward, _like_x("y"), lambda spec, _, a: forward(spec, a))
tangent = Operation("local_tangent", _tangent_formula, _like_x("d_y"))
backward: Operation = Operation(
    "local_backward", _window.backward, _like_x("d_x"), lambda spec, _, a: backward(spec, a)
)
ad.primitive_jvps[forward.primitive] = _forward_jvp
ad.primitive_transposes[tangent.primitive] = _tangent_transpose
