"""The activations that a norm can apply in the same pass.

To add one, write a function from z to its value and slope, with the operations in `lanes.py`.
Then name it in `ActivationName` and `ACTIVATIONS`. XLA and all kernels pick it up from here.
"""

import functools
import math
from typing import Literal, NamedTuple, Protocol

import numpy as np

from jaxnorm._math.lanes import Value, functions_of

ActivationName = Literal["relu", "leaky_relu", "silu", "gelu", "gelu_exact"]


class Curve(Protocol):
    def __call__(self, z: Value, /) -> tuple[Value, Value]:
        """The value and the slope at z."""


class Activation(NamedTuple):
    curve: Curve
    costly: bool  # Whether a kernel should rather store the slope's product than compute it twice.


def _relu(z: Value) -> tuple[Value, Value]:
    xp = functions_of(z)
    return xp.where(z < 0, 0, z), xp.where(z > 0, xp.ones_like(z), 0)


def _leaky_relu(z: Value) -> tuple[Value, Value]:
    """The slope below 0 is 0.01, the default of JAX and of PyTorch."""
    xp = functions_of(z)
    slope = xp.where(z >= 0, xp.ones_like(z), 0.01)
    return z * slope, slope


def _gated(z: Value, gate: Value, gate_slope: Value | float) -> tuple[Value, Value]:
    """z · sigmoid(gate), and its slope."""
    xp = functions_of(z)
    negative = gate < 0
    decay = xp.exp(xp.where(negative, gate, -gate))  # It is at most 1, so no derivative overflows.
    larger = 1 / (1 + decay)
    sigmoid = xp.where(negative, decay * larger, larger)
    return z * sigmoid, sigmoid + decay * larger * larger * z * gate_slope


def silu(z: Value) -> tuple[Value, Value]:
    return _gated(z, z, 1)


def _unsaturated(z: Value) -> Value:
    """z, limited to where a GELU is not yet flat in float64, so that its powers cannot overflow."""
    xp = functions_of(z)
    return xp.where(z < -40, -40, xp.where(z > 40, 40, z))


def _gelu(z: Value) -> tuple[Value, Value]:
    """The tanh form, which is `jax.nn.gelu`'s default: (1 + tanh u) / 2 = sigmoid 2u."""
    linear, near = 2 * math.sqrt(2 / math.pi), _unsaturated(z)
    cubic = near * near * (0.044715 * linear)
    return _gated(z, near * (linear + cubic), linear + 3 * cubic)


@functools.cache
def _tail_series(degree: int) -> list[float]:
    """Φ(−a) · exp(a² / 2) as a polynomial in t = (4 − a) / (4 + a), with the highest power first.

    The kernels have no error function. In t, which runs from 1 at a = 0 towards −1, this ratio is smooth
    enough for interpolation. Beyond a = 30 the polynomial only multiplies an exponential that is almost 0.
    """

    def ratio(t: float) -> float:
        a = 4 * (1 - t) / (1 + t)
        return math.erfc(a / math.sqrt(2)) / 2 * math.exp(a * a / 2)

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), degree, domain=[-26 / 34, 1])
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def _gelu_exact(z: Value) -> tuple[Value, Value]:
    """z · Φ(z), with the normal distribution's Φ: PyTorch's default, and `jax.nn.gelu(approximate=False)`."""
    xp, near = functions_of(z), _unsaturated(z)
    distance = xp.where(z < 0, -near, near)
    t, bell = (4 - distance) / (4 + distance), xp.exp(near * near * -0.5)
    highest, *middle, constant = _tail_series(20 if z.dtype == np.float64 else 9)
    series = t * highest
    for coefficient in middle:
        series = (series + coefficient) * t
    tail = (series + constant) * bell
    below = xp.where(z < 0, tail, 1 - tail)
    return z * below, below + near * bell * (1 / math.sqrt(2 * math.pi))


ACTIVATIONS: dict[ActivationName, Activation] = {
    "relu": Activation(_relu, costly=False),
    "leaky_relu": Activation(_leaky_relu, costly=False),
    "silu": Activation(silu, costly=True),
    "gelu": Activation(_gelu, costly=True),
    "gelu_exact": Activation(_gelu_exact, costly=True),
}


def activate(z: Value, name: ActivationName | None) -> Value:
    return z if name is None else ACTIVATIONS[name].curve(z)[0]
