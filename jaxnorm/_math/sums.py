"""Sums and means over sets."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import Axes, is_static, others, size_of
from jaxnorm._arrays.dtypes import real_dtype

# Sums several terms of one shape over the same axes, which it keeps. Each compiler has a way that suits it best.
Summer = Callable[[Sequence[Array], Axes], list[Array]]


def sum_over(x: Array, axes: Axes) -> Array:
    """The sum over `axes`, keeping them."""
    # XLA is far faster at summing columns and then their groups than at doing both at once.
    last_kept = max(others(x.ndim, axes), default=-1)
    outer, inner = tuple(i for i in axes if i < last_kept), tuple(i for i in axes if i > last_kept)
    short = is_static(x.shape, inner) and size_of(x.shape, inner) < 64
    for step in (outer, inner) if short else (inner, outer):
        x = x.sum(step, keepdims=True) if step else x
    return x


def sum_each(terms: Sequence[Array], axes: Axes) -> list[Array]:
    return [sum_over(term, axes) for term in terms]


def unbroadcast(gradient: Array, like: Array) -> Array:
    """The gradient of `like`, from the gradient of its broadcast."""
    return sum_over(gradient, tuple(i for i, size in enumerate(like.shape) if size == 1 and gradient.shape[i] != 1))


def members(x: Array, axes: Axes, mask: Array | None) -> Array:
    """The size of each set, as a real array that broadcasts against the statistics."""
    dtype = real_dtype(x.dtype)
    sizes = [jnp.asarray(x.shape[i]).astype(dtype) for i in axes if mask is None or mask.shape[i] == 1]
    count = jnp.ones((1,) * x.ndim, dtype) if mask is None else sum_over(mask.astype(dtype), axes)
    return math.prod(sizes, start=count)


def inside(x: Array, mask: Array | None) -> Array:
    """x, with 0 outside the mask."""
    return x if mask is None else jnp.where(mask, x, 0)


def masks_whole_sets(mask: Array | None, axes: Axes) -> bool:
    """Whether each set is either whole or empty, as under a padding mask in layer norm."""
    return mask is not None and all(mask.shape[i] == 1 for i in axes)


def means(terms: Sequence[Array], axes: Axes, mask: Array | None, summer: Summer = sum_each) -> list[Array]:
    """The mean of each term over each set, and 0 for an empty set.

    The terms must already be 0 outside the mask. A mask of floats holds weights.
    """
    count = members(terms[0], axes, mask)
    weighted = terms if mask is None or mask.dtype == bool else [term * mask for term in terms]
    return [value / jnp.where(count > 0, count, 1).astype(value.dtype) for value in summer(weighted, axes)]


def nan_if_infinite(x: Array) -> Array:
    """A literal NaN here would be a false alarm under `jax.debug_nans`."""
    return jnp.where(abs(x) < jnp.inf, x, x - x)


def rounded(x: Array) -> Array:
    """x, which XLA can no longer merge into a fused multiply-add.

    XLA repeats cheap work in each loop that needs it, merging in some and not in others. A mean that
    is rounded in two ways no longer fits its remainder. `optimization_barrier` does not stop this on CPU.
    """
    return nan_if_infinite(x)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b, and what rounding left of it."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@jax.custom_jvp
def only_derivative(x: Array) -> Array:
    """0, with the derivatives of x. XLA drops the work behind x unless it is differentiated."""
    return jnp.zeros_like(x)


only_derivative.defjvps(lambda tangent, *_: tangent)
