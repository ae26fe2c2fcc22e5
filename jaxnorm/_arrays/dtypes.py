"""The dtypes that results and arithmetic have."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def floating(x: Array) -> Array:
    """x, with integers and booleans as float32."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def wide_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype that arithmetic runs in: at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(jnp.float32, *(d for d in dtypes if jnp.dtype(d).itemsize > 2))


def real_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype of a variance or a count of values of `dtype`, which may be complex."""
    return jnp.finfo(wide_dtype(dtype)).dtype


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """x in `dtype`. An 8-bit float saturates: its range is small, and beyond it most kinds have only NaN."""
    if jnp.dtype(dtype).itemsize == 1:
        largest = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -largest, largest)
    return x.astype(dtype)


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype))
