"""CPU kernels: Numba code behind XLA's foreign function interface."""

import functools
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm import _formula
from jaxnorm._axes import collapsed
from jaxnorm._formula import Operands, Spec
from jaxnorm._kernels.cpu import abi, build
from jaxnorm._kernels.cpu.plan import Variant, plan
from jaxnorm._kernels.layout import Layout
from jaxnorm._moments import wide_dtype

_PARAMETERS = ("scale", "bias")


def kernel(operation: str, spec: Spec, types: Operands, results: Operands) -> tuple[Any, str]:
    """The kernel for a pass, and its description. Raises NotImplementedError with the reason for none."""
    if os.name != "posix" or sys.maxsize < 2**32:
        raise NotImplementedError("the CPU kernels need 64-bit Linux or macOS")
    if abi.installed_version() not in abi.TESTED_VERSIONS:
        raise NotImplementedError(f"this jaxlib's FFI version, {abi.installed_version()}, has not been tested")
    dtypes = {jnp.dtype(dtype).name for dtype in (types["x"].dtype, spec.dtype) if dtype is not None}
    if not (dtypes <= {"float32", "bfloat16", "float16"} or dtypes == {"float64"}):
        raise NotImplementedError(f"no kernel takes {' with '.join(sorted(dtypes))}")
    if reason := build.obstacle(dtypes):
        raise NotImplementedError(reason)
    if spec.given and operation == "forward" and spec.implementation == "auto":
        raise NotImplementedError("with known statistics, XLA fuses the pass into its neighbours")
    layout = Layout.of(spec, types)
    return functools.partial(_run, operation, layout, results), f"the {layout.family} kernel"


def _run(operation: str, layout: Layout, results: Operands, spec: Spec, a: Operands) -> Operands:
    operands = {name: layout.table(a[name]) if name in _PARAMETERS else a[name] for name in sorted(a)}
    mask_shape, mask_by_lane = None, False
    if "mask" in a:
        operands["mask"] = layout.mask(a["mask"])
        mask_shape = operands["mask"].shape
        mask_by_lane = mask_shape[2 if layout.family in ("columns", "planes") else 3] > 1
    cuts = plan(operation, layout, results.get("y", a["x"]).dtype.itemsize, mask_shape)
    real = wide_dtype(a["x"].dtype)
    outputs = {name: jax.ShapeDtypeStruct(kind.shape, kind.dtype) for name, kind in results.items()}
    if operation == "backward":
        sums, length = (1, cuts.features) if layout.family in ("columns", "runs") else (cuts.chunks, cuts.padded)
        partial = jax.ShapeDtypeStruct((layout.size(layout.tables), cuts.per_table * sums, length), real)
        by_set = jax.ShapeDtypeStruct(collapsed(layout.shape, spec.axes), real)
        outputs = {"sum_g": by_set, "sum_g_x_hat": by_set} if spec.given else {"d_x": outputs["d_x"]}
        for name in filter(a.__contains__, _PARAMETERS):
            outputs |= {f"{name}_sums": partial, f"d_{name}": jax.ShapeDtypeStruct(operands[name].shape, real)}

    buffers = tuple((name, value.dtype.name) for name, value in (operands | outputs).items())
    variant = Variant(operation, layout.family, spec.center, spec.given, spec.activation, mask_by_lane, buffers)
    numbers = np.array(cuts._replace(kernel=build.load(variant)), np.int64)
    values = jax.ffi.ffi_call(build.TARGET, list(outputs.values()))(*operands.values(), plan=numbers)
    out = dict(zip(outputs, values, strict=True))

    if operation == "backward":
        out |= {f"d_{name}": layout.parameter_gradient(out[f"d_{name}"], a[name]) for name in _PARAMETERS if name in a}
        if spec.given:
            out |= _formula.through_given(spec, a, out["sum_g"] if spec.center else None, out["sum_g_x_hat"])
    return out
