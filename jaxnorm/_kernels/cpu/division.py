"""What "auto" leaves to XLA, although a kernel could do it. The limits come from timing whole models.

A kernel is fastest alone, but XLA cannot fuse it with its neighbours. A ReLU after a kernel is a pass over
memory of its own, and after XLA's own arithmetic it is free.
"""

import numpy as np
from jax import Array

from jaxnorm._kernels.backend import Unsupported
from jaxnorm._kernels.layout import Layout
from jaxnorm._kernels.xla import cpu_table
from jaxnorm._kernels.xla.cpu import is_tiny
from jaxnorm._math.activations import ACTIVATIONS
from jaxnorm._math.operands import Inputs, Saved, Spec

_FEWEST_LANES = 8  # With fewer of a vector's 16 lanes in use, XLA's loops are faster.


def _is_batch_like(layout: Layout) -> bool:
    """Batch and instance norm with channels last, which an activation nearly always follows."""
    return layout.family == "columns" and layout.view.width == 1


def _is_plain(spec: Spec, operands: Inputs | Saved) -> bool:
    """Whether XLA's loops are as fast as a kernel's. They are not in half precision, with masks or exponentials."""
    costly = operands.gate is not None or (spec.activation is not None and ACTIVATIONS[spec.activation].costly)
    return operands.x.dtype == np.float32 and operands.mask is None and not (costly or spec.adds_residual)


def _is_fused(spec: Spec, operands: Inputs | Saved) -> bool:
    return spec.activation is not None or operands.shortcut is not None


def check_not_tiny(spec: Spec, x: Array) -> None:
    if spec.implementation == "auto" and is_tiny(x, spec.axes):
        raise Unsupported("x is tiny, and a call would keep XLA from compiling a loop around it as one piece")


def check_worth_a_kernel(spec: Spec, operands: Inputs | Saved, layout: Layout) -> None:
    """Raises `Unsupported` for a pass that XLA runs faster. A forward pass has `Inputs`, and a backward one `Saved`."""
    if spec.implementation != "auto":
        return
    _, _, groups, width, run = layout.view
    if isinstance(operands, Inputs):
        if cpu_table.applies(spec, operands):
            raise Unsupported("XLA can merge an MLP on so many rows into one loop, but not across a kernel")
        if spec.given:
            raise Unsupported("with known statistics, XLA fuses the pass into its neighbours")
    if (groups * width if run == 1 else run) < _FEWEST_LANES and operands.x.size >= 1 << 13:
        raise Unsupported("so few channels would leave most of a kernel's vectors empty")
    small_backward = isinstance(operands, Saved) and 1 << 14 < operands.x.size < 1 << 18
    if small_backward and _is_batch_like(layout) and _is_plain(spec, operands) and not _is_fused(spec, operands):
        raise Unsupported("at this size, XLA gains more by fusing the pass with the activation's")


def leaves_y_to_xla(spec: Spec, inputs: Inputs, layout: Layout) -> bool:
    """Whether the forward kernel should give only the statistics."""
    size = inputs.x.size
    if spec.implementation != "auto" or spec.dtype is None or size < 1 << 15 or not _is_plain(spec, inputs):
        return False
    # RMS norm on more than two axes is a transformer's, where the whole kernel does better.
    on_rows = layout.family == "rows" and layout.table_length == layout.view.run and (spec.center or inputs.x.ndim == 2)
    if not (on_rows or _is_batch_like(layout)):
        return False
    if size <= 1 << 17:  # Even with nothing to fuse, XLA writes y in place, on the core that has x in its cache.
        return True
    if _is_fused(spec, inputs):
        return False
    if _is_batch_like(layout):
        return size < 1 << 21 or not spec.for_backward
    # The narrow rows are those of an MLP. Wide ones are a transformer's, and go straight into a matrix product.
    return not spec.for_backward and (size <= 1 << 19 or layout.view.run <= 512)
