"""Turn data as people hold it into arrays."""

import contextlib
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._arrays.errors import bad_type
from jaxnorm._arrays.pieces import Pieces, needs_pieces, split_on_host


class SupportsNumPy(Protocol):
    """What NumPy can read, such as a pandas table or another library's tensor."""

    def __array__(self) -> np.ndarray: ...


class SupportsJax(Protocol):
    """What JAX can read, such as an `nnx.Variable`."""

    def __jax_array__(self) -> Array: ...


# An array of any library, a number, a nested list or a table.
Data: TypeAlias = ArrayLike | Sequence[object] | SupportsNumPy | SupportsJax


def check_numeric(dtype: np.dtype, name: str) -> None:
    kind = getattr(dtype, "kind", "V")  # A random key's dtype has no kind, and bfloat16 has "V".
    if kind not in "fiubc" and not (kind == "V" and jnp.issubdtype(dtype, jnp.number)):
        raise bad_type(
            f"{name} has dtype {dtype}, which is not numeric. "
            "Convert it to numbers first, for example with .astype('float32')."
        )


def host_array(value: Data, name: str) -> np.ndarray:
    """A numeric NumPy array at the data's own precision, with gaps as NaN."""
    array = np.asarray(value)
    if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
        with contextlib.suppress(TypeError, ValueError):  # What stays an object is refused below.
            array = value.to_numpy(dtype=float, na_value=np.nan) if hasattr(value, "to_numpy") else array.astype(float)
    check_numeric(array.dtype, name)
    return np.where(value.mask, np.nan, array) if isinstance(value, np.ma.MaskedArray) else array


def _read(value: Data, name: str) -> Array | np.ndarray:
    if isinstance(value, Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    try:
        return host_array(value, name)
    except jax.errors.TracerArrayConversionError:  # A list can hold traced values.
        return jnp.asarray(value)


def as_array(value: Data, name: str) -> Array | np.ndarray:
    """`value` in a form that `jit` takes without changing its meaning."""
    array = _read(value, name)
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize == 8:
        fits = jax.config.jax_enable_x64 or np.array_equal(array, array.astype(np.int32))
        return array if fits else array.astype(np.float32)  # JAX would wrap them to 32 bits.
    return array


def as_ids(value: Data, name: str) -> Array | np.ndarray:
    """Whole numbers as int32, with −1 for a gap or a number that does not fit."""
    array = _read(value, name)
    if isinstance(array, Array) or array.dtype.kind not in "iuf":
        return array
    if array.dtype.kind == "f" and not np.array_equal(array, array.round(), equal_nan=True):
        return array
    fits = (array >= 0) & (array < np.float64(2**31))
    return np.where(fits, array, np.int32(-1)).astype(np.int32)  # A plain −1 would not fit unsigned ids.


def as_input(value: Data, name: str) -> Array | np.ndarray | Pieces:
    """As `as_array`, but in pieces where JAX would round digits away."""
    array = _read(value, name)
    return split_on_host(array) if isinstance(array, np.ndarray) and needs_pieces(array.dtype) else array
