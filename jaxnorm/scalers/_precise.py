"""Numbers held as the sum of three floats, stacked on the first axis.

With x64 off, a fitted scaler must survive as float32 arrays. Three of them hold any timestamp exactly,
and a count or a mean that keeps moving after billions of rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._math.sums import rounded

Precise = Any

# Differences are returned times this power of two, so that none overflows and its reciprocal is normal.
SHRINK = 1 / 16


def stored_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


def on_host(tree: Any) -> bool:
    """Whether no leaf is traced, so that NumPy can compute with them in float64."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def split(value: Any) -> Precise:
    """A host number of any precision, or a JAX array."""
    if isinstance(value, jax.Array):
        return jnp.stack([value, jnp.zeros_like(value), jnp.zeros_like(value)])
    rest = np.asarray(value, np.longdouble)
    pieces = np.empty((3, *rest.shape), stored_dtype())
    pieces[0] = rest
    pieces[1] = rest = np.subtract(rest, pieces[0], out=np.zeros_like(rest), where=np.isfinite(pieces[0]))
    pieces[2] = rest - pieces[1]
    return pieces


def exact(a: Precise) -> Any:
    """On the host, in the widest float that NumPy has."""
    return np.add.reduce(a, 0, np.longdouble)


def value(a: Precise) -> Any:
    """In the working precision: float64 for NumPy."""
    return np.add.reduce(a, 0, np.float64) if isinstance(a, np.ndarray) else a[0] + a[1]


def gap(a: Precise, b: Precise) -> Any:
    """(a − b) · SHRINK, with no cancellation. `a` may hold fewer than three pieces."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return ((exact(a) - exact(b)) * SHRINK).astype(np.float64)
    b = lax.optimization_barrier(b * SHRINK)  # XLA would add up the pieces of a constant first
    return sum((a[i] * SHRINK if i < len(a) else 0) - b[i] for i in range(3))


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def nudge(a: Precise, step: Any) -> Precise:
    """a + step."""
    if isinstance(a, np.ndarray) and not isinstance(step, jax.Array):
        return split(exact(a) + step)
    a, step = lax.optimization_barrier((a, rounded(step)))
    first, carry = _two_sum(a[0], step)
    second, carry = _two_sum(a[1], carry)
    return jnp.stack([*_two_sum(first, second), a[2] + carry])
