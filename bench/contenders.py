"""Each case as a function of (x, γ, β), in jaxnorm and in Flax, and its memory floor."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnorm.linen


def arrays(case):
    dy, x, scale, bias = case.arrays()
    return jnp.asarray(dy, case.dtype), jnp.asarray(x, case.dtype), jnp.asarray(scale), jnp.asarray(bias)


def layer_options(case, ours):
    """The class name and constructor options, which linen and nnx share."""
    name = {"rms": "RMSNorm"}.get(case.norm, f"{case.norm.title()}Norm")
    options = {
        "batch": {"axis": case.axis, "use_running_average": case.inference},
        "group": {"num_groups": case.groups} | ({"feature_axis": case.axis} if ours else {}),
        "instance": {"feature_axes": case.axis},
    }.get(case.norm, {"reduction_axes": case.axis, "feature_axes": case.axis})
    return name, options | {"dtype": case.dtype} | ({"activation": case.activation} if ours else {})


def as_flax_needs(case, call, x):
    """Flax has no fused activation, and its GroupNorm only takes channels last."""
    moved = case.norm == "group" and case.first
    y = jnp.moveaxis(call(jnp.moveaxis(x, 1, -1)), -1, 1) if moved else call(x)
    if case.activation == "gelu_exact":
        return jax.nn.gelu(y, approximate=False)
    return getattr(jax.nn, case.activation)(y) if case.activation else y


def _reduce_window_form(x, axis):
    """Local response norm as JAX users write it; Flax has none."""
    window = [5 if i == axis % x.ndim else 1 for i in range(x.ndim)]
    return x / (2 + 1e-4 * lax.reduce_window(x * x, 0.0, lax.add, window, [1] * x.ndim, "SAME")) ** 0.75


def linen_forward(case, library, **more):
    if case.norm == "local":
        if library is flax.linen:
            return lambda x, *_: _reduce_window_form(x, case.axis)
        return lambda x, *_: jaxnorm.local_response_norm(x, feature_axis=case.axis)
    name, options = layer_options(case, library is jaxnorm.linen)
    layer = getattr(library, name)(**options, **more)
    running = {"mean": jnp.linspace(-1, 1, case.channels), "var": jnp.linspace(1, 2, case.channels)}

    def forward(x, scale, bias, mask=None):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": running}

        def call(x):
            return layer.apply(variables, x, mask=mask, mutable="batch_stats")[0]

        return as_flax_needs(case, call, x) if library is flax.linen else call(x)

    return forward


class Program(NamedTuple):
    """`forward(trained, fixed) -> (outputs, new state)`, and the shapes of its two arguments."""

    forward: Callable
    trained: dict
    fixed: dict

    def step(self, trained, fixed, dy):
        """Both passes. In a model other layers run between them, so a barrier keeps XLA from merging them."""
        y, pull_back, state = jax.vjp(lambda trained: self.forward(trained, fixed), trained, has_aux=True)
        y, dy = lax.optimization_barrier((y, dy))
        return y, state, pull_back(dy)

    def passes(self):
        """The function and the arguments of "forward" and of "step"."""
        dy, _ = jax.eval_shape(self.forward, self.trained, self.fixed)
        return {"forward": (self.forward, self.trained, self.fixed), "step": (self.step, self.trained, self.fixed, dy)}


def layer_program(case, library):
    """One linen layer, with all that the case asks for: a mask, a residual, and batch norm's running statistics."""
    ours = library is jaxnorm.linen
    x, by_channel = jax.ShapeDtypeStruct(case.shape, case.dtype), jax.ShapeDtypeStruct((case.channels,), "float32")
    if case.norm == "local":
        return Program(lambda trained, _: (linen_forward(case, library)(trained["x"]), None), {"x": x}, {})
    name, options = layer_options(case, ours)
    layer = getattr(library, name)(**options)

    def forward(trained, fixed):
        x, params, mask, state = trained["x"], trained["params"], fixed["mask"], {}
        if case.residual and ours:
            return {"layer": jaxnorm.add_layer_norm, "rms": jaxnorm.add_rms_norm}[case.norm](
                x, fixed["residual"], **params, activation=case.activation
            ), state
        x = x + fixed["residual"] if case.residual else x

        def call(x):
            whole_mask = mask is not None and case.norm == "group" and not ours  # Flax's needs x's shape.
            own_mask = jnp.broadcast_to(jnp.moveaxis(mask, case.axis, -1), x.shape) if whole_mask else mask
            variables = {"params": params, "batch_stats": fixed["running"]}
            y, updated = layer.apply(variables, x, mask=own_mask, mutable="batch_stats")
            state.update(updated if case.norm == "batch" and not case.inference else {})
            return y

        y = call(x) if ours else as_flax_needs(case, call, x)
        return (y, x) if case.residual else y, state

    fixed = {
        "running": {"mean": by_channel, "var": by_channel},
        "mask": jax.ShapeDtypeStruct(case.mask_shape, bool) if case.mask else None,
        "residual": x if case.residual else None,
    }
    params = dict.fromkeys(("scale",) if case.norm == "rms" else ("scale", "bias"), by_channel)
    return Program(forward, {"x": x, "params": params}, fixed)


def with_implementation(implementation, function):
    def call(*args):
        with jaxnorm.use_implementation(implementation):
            return function(*args)

    return call


def flat(array):
    """The same memory as one axis; on some shapes XLA's own loops are far from the floor."""
    return jax.device_put(np.asarray(array).ravel(), may_alias=True)


def floor_forward(x):
    return x + 1


def floor_step(dy, x):
    """The least traffic that a step can have: read x, write y; read x and dy, write dx."""
    y, x = lax.optimization_barrier((x + 1, x))
    return y, x + dy
