"""What happens to one element, forward and backward.

XLA and the kernels all run these lines. Their arguments are JAX arrays or a kernel's vectors,
so they use only operators and the functions of the argument's own array namespace.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Value = Any


def _relu(z: Value) -> tuple[Value, Value]:
    xp = z.__array_namespace__()
    return xp.where(z < 0, 0, z), xp.where(z > 0, xp.ones_like(z), 0)


def _gated(z: Value, gate: Value, gate_slope: Value) -> tuple[Value, Value]:
    """z · sigmoid(gate), and its slope."""
    xp = z.__array_namespace__()
    negative = gate < 0
    decay = xp.exp(xp.where(negative, gate, -gate))  # at most 1, so no derivative overflows
    larger = 1 / (1 + decay)
    sigmoid = xp.where(negative, decay * larger, larger)
    return z * sigmoid, sigmoid + decay * larger * larger * z * gate_slope


def _silu(z: Value) -> tuple[Value, Value]:
    return _gated(z, z, 1)


def _gelu(z: Value) -> tuple[Value, Value]:
    """The tanh form, which is `jax.nn.gelu`'s default: (1 + tanh u) / 2 = sigmoid 2u."""
    linear = 2 * math.sqrt(2 / math.pi)
    cubic = z * z * (0.044715 * linear)
    return _gated(z, z * (linear + cubic), linear + 3 * cubic)


# Each gives the activation's value and slope.
ACTIVATIONS: dict[str, Callable[[Value], tuple[Value, Value]]] = {
    "relu": _relu,
    "silu": _silu,
    "gelu": _gelu,
}


class Element(NamedTuple):
    """A standardized element with what applies to it; None stands for an absent operand."""

    x_hat: Value
    rstd: Value
    scale: Value
    bias: Value
    mask: Value
    live: Value
    activation: str | None

    @classmethod
    def of(
        cls,
        x: Value,
        mean: Value,
        low: Value,
        rstd: Value,
        scale: Value,
        bias: Value,
        mask: Value,
        activation: str | None,
    ) -> "Element":
        """x̂ = (x − μ) / σ. A value outside the mask that would not be finite counts as x̂ = 0."""
        xp = x.__array_namespace__()
        deviation = x if mean is None else (x - mean) - low
        live = None
        if mask is not None:
            live = mask | xp.isfinite(deviation * rstd)
            deviation = xp.where(live, deviation, 0)
        return cls(deviation * rstd, rstd, scale, bias, mask, live, activation)

    def _affine(self) -> Value:
        z = self.x_hat if self.scale is None else self.x_hat * self.scale
        return z if self.bias is None else z + self.bias

    def output(self) -> Value:
        """y = activation(z), with z = γ · x̂ + β."""
        z = self._affine()
        return z if self.activation is None else ACTIVATIONS[self.activation](z)[0]

    def dz(self, dy: Value) -> Value:
        """∂ℓ/∂z, whose sums are ∂ℓ/∂β and, weighted by x̂, ∂ℓ/∂γ."""
        return dy if self.activation is None else dy * ACTIVATIONS[self.activation](self._affine())[1]

    def if_live(self, value: Value) -> Value:
        return value if self.live is None else value.__array_namespace__().where(self.live, value, 0)

    def dx_hat(self, dz: Value) -> Value:
        """g = ∂ℓ/∂x̂ = γ · ∂ℓ/∂z."""
        return self.if_live(dz if self.scale is None else dz * self.scale)

    def dx(self, g: Value, mean_g: Value, mean_g_x_hat: Value) -> Value:
        """∂ℓ/∂x = (g − mean(g) − x̂ · mean(g · x̂)) / σ.

        The two means are the paths through μ and σ², which only the members of the set take.
        """
        through = self.x_hat * mean_g_x_hat
        if mean_g is not None:
            through = through + mean_g
        if self.mask is not None:
            through = through.__array_namespace__().where(self.mask, through, 0)
        return (g - through) * self.rstd
