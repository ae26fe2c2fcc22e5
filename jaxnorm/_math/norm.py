"""The forward and backward pass of the one formula. They define the primitives, and give their higher derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.dtypes import narrow, widen
from jaxnorm._math.elementwise import Element, deviation_of, standardize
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
    return Saved(x, inputs.epsilon, inputs.scale, inputs.bias, inputs.mask, statistics, inputs.stretch)


def element_of(spec: Spec, saved: Saved) -> Element[Array]:
    assert saved.epsilon is not None
    mean, remainder, var, count = saved.statistics
    deviation = deviation_of(widen(saved.x), mean, remainder)
    rstd = reciprocal_std(var, saved.epsilon, count).astype(deviation.dtype)
    if saved.stretch is not None:
        rstd /= jnp.sqrt(saved.stretch).astype(rstd.dtype)
    return standardize(deviation, rstd, saved.scale, saved.bias, saved.mask, spec.activation)


def forward(spec: Spec, inputs: Inputs, measure: Measure = measure) -> Outputs:
    """y = activation(γ · (x − μ) / √(σ² + ε) + β), and the statistics."""
    summed = None if inputs.residual is None else add(inputs.x, inputs.residual)
    x = inputs.x if summed is None else summed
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


def input_gradient(spec: Spec, operands: BackwardInputs, element: Element[Array], sums: SetSums) -> Array:
    """∂ℓ/∂x, where the statistics are x's own."""
    g, count = element.dx_hat(element.dz(operands.dy.astype(element.x_hat.dtype))), _count(spec, operands.saved)
    dx = element.dx(g, None if sums.g is None else sums.g / count, sums.g_x_hat / count)
    if operands.d_summed is not None:
        dx += operands.d_summed.astype(dx.dtype)
    return narrow(dx, operands.saved.x.dtype)


def finish_backward(spec: Spec, operands: BackwardInputs, sums: SetSums, parameters: InputGradients) -> InputGradients:
    """The second half of the backward pass: it adds the gradient of x, and of given statistics, to `parameters`."""
    element = element_of(spec, operands.saved)
    if not spec.given:
        return parameters._replace(x=input_gradient(spec, operands, element, sums))
    rstd = element.rstd
    dx = element.dx_hat(element.dz(operands.dy.astype(rstd.dtype))) * rstd
    d_mean, d_stretch, stretch = None if sums.g is None else -sums.g * rstd, -0.5 * sums.g_x_hat, operands.saved.stretch
    found = parameters._replace(x=narrow(dx, operands.saved.x.dtype), mean=d_mean, var=d_stretch * rstd * rstd)
    return (
        found if stretch is None else found._replace(var=d_stretch * rstd * rstd * stretch, stretch=d_stretch / stretch)
    )


def backward(spec: Spec, operands: BackwardInputs, summer: Summer = sum_each) -> InputGradients:
    """The gradients of x, γ and β, from dy and the statistics of the forward pass."""
    return finish_backward(spec, operands, *gradient_sums(spec, operands, summer))


def through_statistics(spec: Spec, saved: Saved, d_mean: Array | None, d_var: Array | None) -> Array:
    """What the gradients of μ and σ² add to that of x: (∂ℓ/∂μ + 2 (x − μ) · ∂ℓ/∂σ²) / m."""
    x = widen(saved.x)
    dx = jnp.zeros_like(x) + (0 if d_mean is None else d_mean)
    if d_var is not None:
        dx += 2 * inside(deviation_of(x, saved.statistics.mean, saved.statistics.remainder), saved.mask) * d_var
    return inside(dx / _count(spec, saved), saved.mask).astype(saved.x.dtype)
