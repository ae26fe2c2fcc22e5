"""The forward and backward pass of the one formula. They define the primitives, and give their higher derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.dtypes import narrow, wide_dtype, widen
from jaxnorm._math.elementwise import Element, deviation_of, gate_slopes, gated, harmless, standardize
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec, Statistics
from jaxnorm._math.statistics import measure, reciprocal_std
from jaxnorm._math.sums import Summer, inside, members, sum_each, sum_over, unbroadcast

# Takes x, the axes, the mask and `center` to the statistics.
Measure = Callable[[Array, Axes, Array | None, bool], Statistics]


def add(x: Array, residual: Array) -> Array:
    """The sum as it is stored. XLA would normalize it unrounded, which the backward pass cannot redo."""
    if x.dtype.itemsize > 2:
        return x + residual
    return lax.reduce_precision(x + residual, 8, jnp.finfo(x.dtype).nmant)


def save(inputs: Inputs, outputs: Outputs) -> Saved:
    statistics = inputs.statistics or outputs.statistics
    assert statistics is not None
    x = inputs.x if outputs.summed is None else outputs.summed
    parameters = inputs.epsilon, inputs.scale, inputs.bias
    return Saved(x, *parameters, inputs.mask, statistics, inputs.stretch, inputs.shortcut, inputs.gate)


def source_of(spec: Spec, x: Array, gate: Array | None) -> Array:
    """What is normalized: x, or x after a gate that comes first."""
    return gated(widen(x), gate.astype(wide_dtype(x.dtype))) if spec.gate_first and gate is not None else x


def back_to_input(spec: Spec, saved: Saved, d_source: Array, d_summed: Array | None = None) -> InputGradients:
    """The gradients of x and of a gate that comes first, from that of `source_of` them."""
    dx, d_gate = d_source, None
    if spec.gate_first and saved.gate is not None:
        by_x, by_gate = gate_slopes(harmless(widen(saved.x), saved.mask), saved.gate.astype(dx.dtype))
        dx, d_gate = d_source * by_x, narrow(d_source * by_gate, saved.gate.dtype)
    if d_summed is not None:
        dx += d_summed.astype(dx.dtype)
    return InputGradients(narrow(dx, saved.x.dtype), gate=d_gate)


def plus(a: InputGradients, b: InputGradients) -> InputGradients:
    return InputGradients._make(q if p is None else p if q is None else p + q for p, q in zip(a, b, strict=True))


def joined(element: Element[Array], spec: Spec, operands: Inputs | Saved) -> Element[Array]:
    """The element with what joins it after the norm: the shortcut, and a gate that does not come first."""
    after = operands.shortcut, None if spec.gate_first else operands.gate
    shortcut, gate = jax.tree.map(lambda a: a.astype(element.x_hat.dtype), after)
    return element._replace(shortcut=shortcut, gate=gate)


def element_of(spec: Spec, saved: Saved) -> Element[Array]:
    assert saved.epsilon is not None
    mean, remainder, var, count = saved.statistics
    deviation = deviation_of(widen(source_of(spec, saved.x, saved.gate)), mean, remainder)
    rstd = reciprocal_std(var, saved.epsilon, count).astype(deviation.dtype)
    if saved.stretch is not None:
        rstd /= jnp.sqrt(saved.stretch).astype(rstd.dtype)
    return joined(standardize(deviation, rstd, saved.scale, saved.bias, saved.mask, spec.activation), spec, saved)


def forward(spec: Spec, inputs: Inputs, measure: Measure = measure) -> Outputs:
    """y = activation(γ · (x − μ) / √(σ² + ε) + β + shortcut) · silu(gate), and the statistics."""
    summed = None if inputs.residual is None else add(inputs.x, inputs.residual)
    x = source_of(spec, inputs.x if summed is None else summed, inputs.gate)
    outputs = Outputs(None, summed, None if spec.given else measure(x, spec.axes, inputs.mask, spec.center))
    if spec.dtype is None:
        return outputs
    saved = save(inputs, outputs)
    if saved.mask is not None and not spec.given:
        # A member that is not finite spoils its set's statistics anyway, so y does not depend on who the members are.
        saved = saved._replace(mask=jnp.zeros((1,) * x.ndim, bool))
    return outputs._replace(y=narrow(element_of(spec, saved).output(), spec.dtype))


class SetSums(NamedTuple):
    """Σ g and Σ g · x̂ over each set, where g = ∂ℓ/∂x̂. A set that is not centred needs only the second."""

    g: Array | None
    g_x_hat: Array


def shared_axes(spec: Spec, saved: Saved) -> Axes:
    """The axes of a set along which neither γ nor β varies."""
    return tuple(i for i in spec.axes if all(p is None or p.shape[i] == 1 for p in (saved.scale, saved.bias)))


def gradient_sums(spec: Spec, operands: BackwardInputs, summer: Summer) -> tuple[SetSums, InputGradients]:
    """The first half of the backward pass: the sums over each set, and the gradients of γ and β."""
    scale, bias = operands.saved.scale, operands.saved.bias
    element = element_of(spec, operands.saved)
    dz = element.dz(operands.dy.astype(element.x_hat.dtype))
    # Sums over the axes that share γ and β serve both their gradients and the set's, which saves two passes.
    shared = shared_axes(spec, operands.saved)
    rest = tuple(i for i in spec.axes if i not in shared)
    weighted, live = summer([dz * element.x_hat, element.if_live(dz)], shared)
    (plain,) = [live] if element.live is None else summer([dz], shared)
    gain = 1 if scale is None else scale
    sums = SetSums(sum_over(live * gain, rest) if spec.center else None, sum_over(weighted * gain, rest))
    d_scale = None if scale is None else unbroadcast(weighted, scale)
    return sums, InputGradients(None, d_scale, None if bias is None else unbroadcast(plain, bias))


def _count(spec: Spec, saved: Saved) -> Array:
    count = saved.statistics.count
    return jnp.maximum(members(saved.x, spec.axes, saved.mask) if count is None else count, 1)


def input_gradients(spec: Spec, operands: BackwardInputs, element: Element[Array], sums: SetSums) -> InputGradients:
    """The gradients of x, the shortcut and the gate."""
    saved, dy = operands.saved, operands.dy.astype(element.x_hat.dtype)
    dz, count = element.dz(dy), _count(spec, saved)
    if spec.given:
        d_source = element.dx_hat(dz) * element.rstd
    else:
        d_source = element.dx(element.dx_hat(dz), None if sums.g is None else sums.g / count, sums.g_x_hat / count)
    found = back_to_input(spec, saved, d_source, operands.d_summed)
    if saved.shortcut is not None:
        found = found._replace(shortcut=narrow(dz, saved.shortcut.dtype))
    if saved.gate is not None and not spec.gate_first:
        found = found._replace(gate=narrow(element.d_gate(dy), saved.gate.dtype))
    return found


def finish_backward(spec: Spec, operands: BackwardInputs, sums: SetSums, parameters: InputGradients) -> InputGradients:
    """The second half of the backward pass: it adds all other gradients to those of the `parameters`."""
    element = element_of(spec, operands.saved)
    found = plus(parameters, input_gradients(spec, operands, element, sums))
    if not spec.given:
        return found
    rstd, d_stretch, stretch = element.rstd, -0.5 * sums.g_x_hat, operands.saved.stretch
    found = found._replace(mean=None if sums.g is None else -sums.g * rstd, var=d_stretch * rstd * rstd)
    return (
        found if stretch is None else found._replace(var=d_stretch * rstd * rstd * stretch, stretch=d_stretch / stretch)
    )


def backward(spec: Spec, operands: BackwardInputs, summer: Summer = sum_each) -> InputGradients:
    """The gradients of x, γ and β, from dy and the statistics of the forward pass."""
    return finish_backward(spec, operands, *gradient_sums(spec, operands, summer))


def through_statistics(spec: Spec, saved: Saved, d_mean: Array | None, d_var: Array | None) -> InputGradients:
    """What the gradients of μ and σ² add to that of x: (∂ℓ/∂μ + 2 (x − μ) · ∂ℓ/∂σ²) / m."""
    x = widen(source_of(spec, saved.x, saved.gate))
    dx = jnp.zeros_like(x) + (0 if d_mean is None else d_mean)
    if d_var is not None:
        dx += 2 * inside(deviation_of(x, saved.statistics.mean, saved.statistics.remainder), saved.mask) * d_var
    return back_to_input(spec, saved, inside(dx / _count(spec, saved), saved.mask))
