"""GPU kernels in Pallas Mosaic GPU, for Hopper and later."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxnorm._formula import Operands, Spec
from jaxnorm._kernels.layout import Layout

_PARAMETERS, _STATISTICS = ("scale", "bias"), ("mean", "low", "var")


def kernel(operation: str, spec: Spec, types: Operands, results: Operands) -> tuple[Any, str]:
    """The kernel for a pass, and its description. Raises NotImplementedError with the reason for none."""
    if spec.implementation == "auto":
        # A kind of shape joins "auto" only for a card on which it was checked, and measured faster.
        raise NotImplementedError("the GPU kernels have not been checked on hardware")
    if operation not in ("forward", "backward"):
        raise NotImplementedError("local response norm has no GPU kernel")
    if jax.__version_info__ < (0, 12, 1):
        raise NotImplementedError("the GPU kernels need JAX 0.12.1")
    from jaxnorm._kernels.gpu import rows, slabs  # Pallas is slow to import

    if "mask" in types or spec.given or spec.dtype is None:
        raise NotImplementedError("the GPU kernels take no mask, and only statistics of their own")
    if not {types["x"].dtype.name, spec.dtype.name} <= {"float32", "bfloat16", "float16"}:
        raise NotImplementedError("the GPU kernels take float32, bfloat16 and float16")
    layout = Layout.of(spec, types)
    samples, height, groups, width, run = layout.view
    if layout.family == "rows" and layout.size(layout.features) == run:
        x = jax.ShapeDtypeStruct((samples, groups, run), types["x"].dtype)
        run_pass = functools.partial(rows.at_any_height, getattr(rows, operation))
    elif layout.family == "columns" and spec.center and not {"residual", "d_total"} & {*types}:
        if height > slabs.MOST_ROWS:
            raise NotImplementedError(f"a set spans more than {slabs.MOST_ROWS} rows")
        x = jax.ShapeDtypeStruct((samples, height, groups * width), types["x"].dtype)
        run_pass = functools.partial(getattr(slabs, operation), tile=slabs.tile_for(x, width), width=width)
    else:
        raise NotImplementedError("the GPU kernels take channels last")
    if x.size >= 2**31 or samples > 65535:
        raise NotImplementedError("the GPU kernels take under 2³¹ elements, and at most 65,535 samples or tables of γ")
    name = "rows" if layout.family == "rows" else "slabs"
    return functools.partial(_run, run_pass, layout, x.shape, results), f"the {name} kernel"


def _run(run_pass: Any, layout: Layout, shape: tuple[int, ...], results: Operands, spec: Spec, a: Operands) -> Operands:
    def view(name: str, value: jax.Array) -> jax.Array:
        if name in _PARAMETERS:
            return layout.table(value)
        return jnp.reshape(value, 1 if name == "epsilon" else (shape[0], -1) if name in _STATISTICS else shape)

    out = run_pass(spec, {name: view(name, value) for name, value in a.items()})
    return {
        name: layout.parameter_gradient(out[name], a[name[2:]])
        if name[2:] in _PARAMETERS
        else out[name].reshape(kind.shape)
        for name, kind in results.items()
    }
