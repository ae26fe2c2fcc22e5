"""Notice data that has lost its digits on the way into JAX.

With x64 off, `jit` wraps 64-bit integers and rounds 64-bit floats before a scaler sees them. Nothing can
restore those, but a scaler knows whether its own data would have survived.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, namespace

_TOLERATED = 0.01  # This share of the spread may be lost to rounding.
_NEEDED_SPREAD = 2.0**-24 * SHRINK / _TOLERATED  # So float32 needs this spread for each unit of a value's size.
_DTYPES = ("int32", "float32")


class Extent(NamedTuple):
    center: Precise
    spread: Real  # times SHRINK, and 0 for a constant feature


def _narrow_kind(source: np.dtype) -> str | None:
    """What JAX may have narrowed to `source`."""
    if jax.config.jax_enable_x64 or source.itemsize > 4 or source.kind == "b":
        return None
    return "int32" if source.kind in "iu" else "float32"


def loses(extent: Extent, source: np.dtype) -> Real | bool:
    """For each feature, whether data of this dtype cannot be what the scaler was fitted on."""
    size, kind = abs(extent.center[0]), _narrow_kind(source)
    if kind != "float32":
        return kind == "int32" and size > (2.0**32 if source.kind == "u" else 2.0**31)
    # A constant feature has the divisor 1, and its one value may well be exact.
    rounding = size * _NEEDED_SPREAD
    return namespace(size).where(extent.spread > 0, rounding > extent.spread, abs(extent.center[1]) > _TOLERATED)


def exceeded_by(extent: Extent) -> tuple[str, ...]:
    if abs(extent.center[0]).max() * _NEEDED_SPREAD < min(extent.spread.min(), 1):
        return ()  # This quick test settles most tables.
    return tuple(name for name in _DTYPES if np.any(loses(extent, np.dtype(name))))


def exceeded_by_integers(x: Real) -> tuple[str, ...]:
    if not (isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.itemsize == 8 and x.size):
        return ()
    limits = np.iinfo(np.uint32 if x.dtype.kind == "u" else np.int32)
    return ("int32",) if x.min() < limits.min or x.max() > limits.max else ()


def joined(first: Sequence[str], second: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in _DTYPES if name in first or name in second)


def check(caller: str, exceeds: Sequence[str], source: np.dtype) -> None:
    if exceeds and _narrow_kind(source) in exceeds:
        raise ValueError(
            f"{caller}: x has dtype {source}, which cannot hold the 64-bit data that the scaler was fitted on. "
            "JAX narrows such data as it enters a jitted function or becomes a JAX array. Scale the NumPy array "
            "or the table before that, or turn on JAX's x64."
        )
