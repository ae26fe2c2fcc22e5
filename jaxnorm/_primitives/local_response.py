"""The three primitives of local response norm."""

from jax import Array

from jaxnorm._math import local_response as formulas
from jaxnorm._math.local_response import Linearized, Window
from jaxnorm._primitives.operation import Lowering, Operation, pushed_forward, type_like


def _tangent_formula(window: Window, at: Linearized) -> Array:
    return pushed_forward(lambda dy: formulas.backward(window, Linearized(at.x, dy)), type_like(at.x), at.change)


forward: Operation[Window, Array, Array] = Operation(
    "local_forward",
    formulas.forward,
    types=lambda _, x: type_like(x),
    x_of=lambda x: x,
    lowering=Lowering(lambda backend: backend.local_response_forward, lambda window, _, x: forward(window, x)),
)
tangent: Operation[Window, Linearized, Array] = Operation(
    "local_tangent", _tangent_formula, types=lambda _, at: type_like(at.x), x_of=lambda at: at.x
)
backward: Operation[Window, Linearized, Array] = Operation(
    "local_backward",
    formulas.backward,
    types=lambda _, at: type_like(at.x),
    x_of=lambda at: at.x,
    lowering=Lowering(lambda backend: backend.local_response_backward, lambda window, _, at: backward(window, at)),
)
forward.set_jvp(lambda window, x, dx: (forward(window, x), tangent(window, Linearized(x, dx))))
tangent.set_transpose(lambda window, at, dy: at._replace(change=backward(window, Linearized(at.x, dy))))
