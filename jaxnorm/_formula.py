"""The forward and backward pass in plain `jax.numpy`: the definition of the primitives, and the XLA path.

Operands travel by name, all at x's rank, and an absent one is left out:
x, residual, scale, bias, mask, epsilon and the fields of `Statistics` go in; y and total
(x + residual) come out; d_<name> is a gradient.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._axes import Axes, Operands
from jaxnorm._elements import Element
from jaxnorm._moments import Statistics, members, statistics, total, widen


class Spec(NamedTuple):
    """The static part of a normalization."""

    axes: Axes
    center: bool = True
    activation: str | None = None
    dtype: Any = None  # of y; None asks for the statistics alone
    given: bool = False  # the statistics are operands, not results
    implementation: str = "auto"


def present(**operands: Any) -> Operands:
    return {name: value for name, value in operands.items() if value is not None}


def reciprocal_std(var: Array, epsilon: Any, count: Array | None = None) -> Array:
    """1 / √(σ² + ε): 0 for an empty set, and NaN, not a plausible 0, where σ² overflowed."""
    var = jnp.where(var < jnp.inf, var, jnp.nan) + epsilon
    if count is None:
        return 1 / jnp.sqrt(var)  # the derivative of lax.rsqrt underflows at large scale
    return jnp.where(count > 0, 1 / jnp.sqrt(jnp.where(count > 0, var, 1)), 0)


def _element(spec: Spec, a: Operands) -> Element:
    rstd = reciprocal_std(a["var"], a["epsilon"], a.get("count"))
    x = widen(a["x"])
    mean, low = a.get("mean"), a.get("low")
    return Element.of(x, mean, low, rstd.astype(x.dtype), a.get("scale"), a.get("bias"), a.get("mask"), spec.activation)


def add(x: Array, residual: Array) -> Array:
    """The sum as it is stored. XLA would normalize it unrounded, which the backward pass cannot redo."""
    if x.dtype.itemsize > 2:
        return x + residual
    kind = jnp.finfo(x.dtype)
    return lax.reduce_precision(x + residual, 8, kind.nmant)


def forward(spec: Spec, a: Operands) -> Operands:
    """y = activation(γ · (x − μ) / √(σ² + ε) + β), and the statistics."""
    out = {}
    if "residual" in a:
        out["total"] = add(a["x"], a["residual"])
        a = {**a, "x": out["total"]}
    if not spec.given:
        out |= present(**statistics(a["x"], spec.axes, a.get("mask"), spec.center)._asdict())
    if spec.dtype is not None:
        out["y"] = _element(spec, a | out).output().astype(spec.dtype)
    return out


def unbroadcast(gradient: Array, like: Array) -> Array:
    """The gradient of `like`, from the gradient of its broadcast."""
    axes = tuple(i for i, size in enumerate(like.shape) if size == 1 and gradient.shape[i] != 1)
    return total(gradient, axes)


def _count(spec: Spec, a: Operands) -> Array:
    return jnp.maximum(a["count"] if "count" in a else members(a["x"], spec.axes, None), 1)


def through_given(spec: Spec, a: Operands, sum_g: Array | None, sum_g_x_hat: Array) -> Operands:
    """The gradients of x, μ and σ² where the statistics are operands, from Σ g and Σ g · x̂."""
    element = _element(spec, a)
    rstd = element.rstd
    dx = element.dx_hat(element.dz(a["d_y"].astype(rstd.dtype))) * rstd
    d_mean = None if sum_g is None else -sum_g * rstd
    return present(d_x=dx.astype(a["x"].dtype), d_mean=d_mean, d_var=-0.5 * sum_g_x_hat * rstd * rstd)


def backward(spec: Spec, a: Operands) -> Operands:
    """The gradients of x, γ and β, from d_y and the statistics of the forward pass."""
    element = _element(spec, a)
    dz = element.dz(a["d_y"].astype(element.x_hat.dtype))
    g = element.dx_hat(dz)
    # Sums over the axes that share γ and β serve both their gradients and the set's, which saves two passes.
    shared = tuple(i for i in spec.axes if all(a[name].shape[i] == 1 for name in ("scale", "bias") if name in a))
    sum_dz, sum_dz_x_hat = total(dz, shared), total(dz * element.x_hat, shared)
    rest, scale = tuple(i for i in spec.axes if i not in shared), a.get("scale", 1)
    sum_g = total(total(element.if_live(dz), shared) * scale, rest) if spec.center else None
    sum_g_x_hat = total(sum_dz_x_hat * scale, rest)
    if spec.given:
        out = through_given(spec, a, sum_g, sum_g_x_hat)
    else:
        count = _count(spec, a)
        dx = element.dx(g, None if sum_g is None else sum_g / count, sum_g_x_hat / count)
        if "d_total" in a:
            dx += a["d_total"].astype(dx.dtype)
        out = {"d_x": dx.astype(a["x"].dtype)}
    if "scale" in a:
        out["d_scale"] = unbroadcast(sum_dz_x_hat, a["scale"])
    if "bias" in a:
        out["d_bias"] = unbroadcast(sum_dz, a["bias"])
    return out


def through_statistics(spec: Spec, a: Operands) -> Array:
    """What d_mean and d_var add to the gradient of x: (∂ℓ/∂μ + 2 (x − μ) · ∂ℓ/∂σ²) / m."""
    x = widen(a["x"])
    deviation = (x - a["mean"]) - a["low"] if spec.center else x
    member = a.get("mask", True)
    dx = jnp.zeros_like(x) + a.get("d_mean", 0)
    if "d_var" in a:
        dx += 2 * jnp.where(member, deviation, 0) * a["d_var"]
    return jnp.where(member, dx / _count(spec, a), 0).astype(a["x"].dtype)


def statistics_of(operands: Operands) -> Statistics:
    return Statistics(*map(operands.get, Statistics._fields))
