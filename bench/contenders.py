"""Each case as a whole program with its state."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxnorm.linen
from jaxnorm._commands.contenders import as_flax_needs, layer_options, linen_forward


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
