"""Read from JAX's lowering context where a pass is being compiled."""

import math
from typing import Any

from jax.interpreters import mlir

from jaxnorm._kernels.backend import Site

# Each of these gets a lowering rule of its own, since one program can be lowered for several platforms.
PLATFORMS = ("cpu", "cuda")


def site_of(ctx: mlir.LoweringRuleContext, platform: str | None) -> Site:
    """`platform` is one of `PLATFORMS`, or None for any other."""
    module = ctx.module_context
    context: Any = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        devices = math.prod(size for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    else:
        devices = context.num_devices
    platform = platform or next(name for name in ctx.platforms or module.platforms if name not in PLATFORMS)
    return Site(platform, module.lowering_parameters.for_export, devices)
