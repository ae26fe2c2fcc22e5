"""What happens to one element, forward and backward. XLA and all kernels run these lines."""

import math
from typing import Generic, NamedTuple

import numpy as np

from jaxnorm._math.activations import ACTIVATIONS, ActivationName, activate, silu
from jaxnorm._math.lanes import Value, functions_of


def is_live(deviation: Value, mask: Value) -> Value:
    """The mask rule. A position outside the mask is normalized too, unless it holds what would do harm.

    That is NaN, infinity, or a deviation whose square overflows. No smaller one can overflow when divided by σ.
    """
    distance = deviation.__abs__()  # The type checker loses the value's type through `abs`.
    return mask | (distance < math.sqrt(np.finfo(deviation.dtype).max))


def harmless(value: Value, mask: Value | None) -> Value:
    """`value`, with 0 where it is not live."""
    return value if mask is None else functions_of(value).where(is_live(value, mask), value, 0)


def gated(value: Value, gate: Value | None) -> Value:
    """value · silu(gate)."""
    return value if gate is None else value * silu(gate)[0]


def gate_slopes(value: Value, gate: Value) -> tuple[Value, Value]:
    """The derivatives of `gated` with respect to the value and to the gate."""
    opening, slope = silu(gate)
    return opening, value * slope


def affine(x_hat: Value, scale: Value | None, bias: Value | None) -> Value:
    """γ · x̂ + β."""
    z = x_hat if scale is None else x_hat * scale
    return z if bias is None else z + bias


class Element(NamedTuple, Generic[Value]):
    """A standardized element, with what applies to it. None stands for an absent operand."""

    x_hat: Value
    rstd: Value  # 1 / √(σ² + ε)
    scale: Value | None
    bias: Value | None
    mask: Value | None
    live: Value | None
    activation: ActivationName | None
    shortcut: Value | None = None
    gate: Value | None = None  # A gate before the norm is already part of x̂, and is not here.

    def z(self) -> Value:
        """z = γ · x̂ + β + shortcut."""
        z = affine(self.x_hat, self.scale, self.bias)
        return z if self.shortcut is None else z + self.shortcut

    def output(self) -> Value:
        """y = activation(z) · silu(gate)."""
        return gated(activate(self.z(), self.activation), self.gate)

    def dz(self, dy: Value) -> Value:
        """∂ℓ/∂z. It is the shortcut's gradient, and its sums are ∂ℓ/∂β and, weighted by x̂, ∂ℓ/∂γ."""
        dy = gated(dy, self.gate)
        if self.activation is None:
            return dy
        _, slope = ACTIVATIONS[self.activation].curve(self.z())
        return dy * slope

    def d_gate(self, dy: Value) -> Value:
        """∂ℓ/∂gate = dy · activation(z) · silu′(gate)."""
        assert self.gate is not None
        _, slope = gate_slopes(activate(self.z(), self.activation), self.gate)
        return dy * slope

    def if_live(self, value: Value) -> Value:
        return value if self.live is None else functions_of(value).where(self.live, value, 0)

    def dx_hat(self, dz: Value) -> Value:
        """g = ∂ℓ/∂x̂ = γ · ∂ℓ/∂z."""
        return self.if_live(dz if self.scale is None else dz * self.scale)

    def dx(self, g: Value, mean_g: Value | None, mean_g_x_hat: Value) -> Value:
        """∂ℓ/∂x = (g − mean(g) − x̂ · mean(g · x̂)) / σ.

        The two means are the paths through μ and σ², which only the members of the set take.
        """
        through = self.x_hat * mean_g_x_hat
        if mean_g is not None:
            through = through + mean_g
        if self.mask is not None:
            through = functions_of(g).where(self.mask, through, 0)
        return (g - through) * self.rstd


def standardize(
    deviation: Value,
    rstd: Value,
    scale: Value | None,
    bias: Value | None,
    mask: Value | None,
    activation: ActivationName | None,
) -> Element[Value]:
    """x̂ = (x − μ) / σ, from the deviation x − μ. An element that is not live counts as x̂ = 0."""
    live = None
    if mask is not None:
        live = is_live(deviation, mask)
        deviation = functions_of(deviation).where(live, deviation, 0)
    return Element(deviation * rstd, rstd, scale, bias, mask, live, activation)


def deviation_of(x: Value, mean: Value | None, remainder: Value | None) -> Value:
    """x − μ, where μ is held as two floats. Subtracting them one after the other loses none of its digits."""
    return x if mean is None or remainder is None else (x - mean) - remainder
