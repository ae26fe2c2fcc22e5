"""Each case as a function of (x, γ, β), in jaxnorm and in Flax, and its memory floor."""

import flax.linen
import jax
import jax.numpy as jnp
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
    return getattr(jax.nn, case.activation)(y) if case.activation else y


def linen_forward(case, library, **more):
    name, options = layer_options(case, library is jaxnorm.linen)
    layer = getattr(library, name)(**options, **more)
    running = {"mean": jnp.linspace(-1, 1, case.channels), "var": jnp.linspace(1, 2, case.channels)}

    def forward(x, scale, bias, mask=None):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": running}

        def call(x):
            return layer.apply(variables, x, mask=mask, mutable="batch_stats")[0]

        return as_flax_needs(case, call, x) if library is flax.linen else call(x)

    return forward


def floor_forward(x, *_):
    return x.ravel() + 1


def floor_step(dy, x, *_):
    """The least traffic that a step can have: read x, write y; read x and dy, write dx."""
    y, x = lax.optimization_barrier((x.ravel() + 1, x.ravel()))
    return y, x + dy.ravel()
