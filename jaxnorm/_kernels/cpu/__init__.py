"""CPU kernels: Numba code behind XLA's foreign function interface."""

import functools
import math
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
from jaxnorm._kernels.cpu.plan import Plan, Variant, plan
from jaxnorm._kernels.layout import Layout
from jaxnorm._moments import wide_dtype
from jaxnorm._window import Window

_PARAMETERS = ("scale", "bias")


def kernel(operation: str, spec: Spec | Window, types: Operands, results: Operands) -> tuple[Any, str]:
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
    if isinstance(spec, Window):
        return _local_kernel(operation, spec, types["x"], results)
    if spec.given and operation == "forward" and spec.implementation == "auto":
        raise NotImplementedError("with known statistics, XLA fuses the pass into its neighbours")
    layout = Layout.of(spec, types)
    return functools.partial(_run, operation, layout, results), f"the {layout.family} kernel"


def _call(variant: Variant, cuts: Plan, operands: Operands, outputs: Operands) -> Operands:
    buffers = tuple((name, value.dtype.name) for name, value in (operands | outputs).items())
    cuts = cuts._replace(huge=cuts.huge * (next(iter(outputs)) in ("y", "d_x")))
    numbers = np.array(cuts._replace(kernel=build.load(variant._replace(buffers=buffers))), np.int64)
    shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in outputs.values()]
    return dict(zip(outputs, jax.ffi.ffi_call(build.TARGET, shapes)(*operands.values(), plan=numbers), strict=True))


def _local_kernel(operation: str, spec: Window, x: Any, results: Operands) -> tuple[Any, str]:
    """A row is all of one sample from the channel axis on."""
    (axis,) = spec.axes
    row, real = math.prod(x.shape[axis:]), wide_dtype(x.dtype)
    if not x.size or row >= 2**24 or spec.below + spec.above >= 32:
        raise NotImplementedError("the kernel takes samples of 1 to 2²⁴ elements, and windows of up to 32")
    if not (spec.k >= 1e-12 and spec.beta <= 2):
        raise NotImplementedError("the kernel takes k ≥ 1e-12 and beta ≤ 2")
    layout = Layout("rows", (x.size // row, row), (), (), (0,), (), (1,), (), (1,))
    cuts = plan("forward", layout, x.dtype.itemsize, None)
    cuts = cuts._replace(scratch=2 * real.itemsize * cuts.tile * row, spacing=row // x.shape[axis])
    variant = Variant(operation, "rows", False, False, None, False, (), (spec.below, spec.above))
    constants = {name: np.array([getattr(spec, name)], real) for name in ("alpha", "beta", "k")}
    return lambda _, a: _call(variant, cuts, a | constants, results), "the local kernel"


def _run(operation: str, layout: Layout, results: Operands, spec: Spec, a: Operands) -> Operands:
    operands = {name: layout.table(a[name]) if name in _PARAMETERS else a[name] for name in sorted(a)}
    mask_shape, mask_by_lane = None, False
    if "mask" in a:
        operands["mask"] = layout.mask(a["mask"])
        mask_shape = operands["mask"].shape
        mask_by_lane = mask_shape[2 if layout.family in ("columns", "planes") else 3] > 1
    cuts = plan(operation, layout, (results["y"] if "y" in results else a["x"]).dtype.itemsize, mask_shape)
    real = wide_dtype(a["x"].dtype)
    outputs = dict(results)
    if operation == "backward":
        sums, length = (1, cuts.features) if layout.family in ("columns", "runs") else (cuts.chunks, cuts.padded)
        partial = jax.ShapeDtypeStruct((layout.size(layout.tables), cuts.per_table * sums, length), real)
        by_set = jax.ShapeDtypeStruct(collapsed(layout.shape, spec.axes), real)
        outputs = {"sum_g": by_set, "sum_g_x_hat": by_set} if spec.given else {"d_x": outputs["d_x"]}
        for name in filter(a.__contains__, _PARAMETERS):
            outputs |= {f"{name}_sums": partial, f"d_{name}": jax.ShapeDtypeStruct(operands[name].shape, real)}

    variant = Variant(operation, layout.family, spec.center, spec.given, spec.activation, mask_by_lane, ())
    out = _call(variant, cuts, operands, outputs)

    if operation == "backward":
        out |= {f"d_{name}": layout.parameter_gradient(out[f"d_{name}"], a[name]) for name in _PARAMETERS if name in a}
        if spec.given:
            out |= _formula.through_given(spec, a, out["sum_g"] if spec.center else None, out["sum_g_x_hat"])
    return out
