"""Numbers held as the sum of three floats, stacked on the first axis.

With x64 off, a fitted scaler must survive as float32 arrays. Three of them hold any timestamp exactly,
and a count or a mean that keeps moving after billions of rows. NumPy computes with them in float64.
"""

from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.pieces import LOW_BITS
from jaxnorm._math.sums import rounded, two_sum
from jaxnorm.scalers._core.chunks import inner_loops

Real: TypeAlias = np.ndarray | Array
Precise: TypeAlias = Real

# Data as a sum of floats. On the host it is one float64. On a device, an integer or a logarithm takes more than one.
Parts: TypeAlias = tuple[Real, ...]

# Differences are returned times this power of two, so that none overflows and its reciprocal is normal.
SHRINK = 1 / 16


def stored_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


_OF_NUMPY = (np.ndarray, np.generic, int, float)


def namespace(*values: object) -> ModuleType:
    """NumPy, unless a value belongs to JAX."""
    for a in values:
        if not isinstance(a, _OF_NUMPY):
            return jnp
    return np


def is_concrete(tree: object) -> bool:
    """Whether no leaf is traced, so that NumPy can read them."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def split(number: Real | float, remainder: Real | float = 0) -> Precise:
    """`number + remainder`, where the second is small or holds digits that the first has no room for."""
    if namespace(number, remainder) is jnp:
        pieces = jnp.broadcast_arrays(number, remainder, 0)
        return jnp.stack([piece.astype(stored_dtype()) for piece in pieces])
    number = np.asarray(number)
    if number.dtype.kind in "iu" and number.itemsize == 8:
        low = number & LOW_BITS
        number, remainder = number - low, low + remainder
    both = np.empty((2, *(number.shape or np.shape(remainder))))
    both[0], both[1] = number, remainder
    stack = np.empty((3, *both.shape[1:]), stored_dtype())
    inner_loops().split(both.reshape(2, -1), stack.reshape(3, -1))
    return stack


def value(a: Precise) -> Real:
    """In the working precision."""
    return np.add.reduce(a, 0, np.float64) if isinstance(a, np.ndarray) else a[0] + a[1]


def gap(a: Precise | Parts, b: Precise) -> Real:
    """(a − b) · SHRINK, with no cancellation."""
    if isinstance(b, np.ndarray) and namespace(a[0]) is np:
        if len(a) == 1:
            return (a[0] - value(b)) * SHRINK
        return sum(np.subtract(a[i], b[i], dtype=np.float64) for i in range(3)) * SHRINK  # type: ignore[return-value]
    b = lax.optimization_barrier(b * SHRINK)  # XLA would add up the pieces of a constant first.
    first, second, third = ((a[i] * SHRINK if i < len(a) else 0) - b[i] for i in range(3))
    return first + second + third


def nudge(a: Precise, step: Real | float) -> Precise:
    """a + step."""
    if namespace(a, step) is np:
        return split(a[0], value(a[1:]) + step)
    a, step = lax.optimization_barrier((a, rounded(jnp.asarray(step, a.dtype))))
    first, carry = two_sum(a[0], step)  # type: ignore[arg-type]
    second, carry = two_sum(a[1], carry)
    return jnp.stack(jnp.broadcast_arrays(*two_sum(first, second), a[2] + carry))


def plus(step: Real, a: Precise) -> Real:
    """step · 16 + a as one float, which undoes `gap`."""
    if namespace(step, a) is np:
        return step / SHRINK + value(a)
    a = lax.optimization_barrier(a * SHRINK)
    return (((step + a[2]) + a[1]) + a[0]) / SHRINK


def choose(flag: Real | float, if_set: Real | float, otherwise: Real | float) -> Real | float:
    """For options, which are Python numbers on the host and traced under `jit`."""
    return jnp.where(flag, if_set, otherwise) if isinstance(flag, Array) else if_set if flag else otherwise


def nan_where(flag: Real) -> Real:
    """NaN or 0, to add to a result. A literal NaN would be a false alarm under `jax.debug_nans`."""
    return np.where(flag, np.nan, 0) if namespace(flag) is np else jnp.sqrt(jnp.where(flag, -1.0, 0.0))


def root(var: Real) -> Real:
    """A square root whose gradient is finite at 0."""
    xp = namespace(var)
    return xp.where(var > 0, xp.sqrt(xp.where(var > 0, var, 1)), var * 0)
