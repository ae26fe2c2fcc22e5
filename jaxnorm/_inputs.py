"""Turn what users pass into arrays, and compile each public function as one program."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")

# Arrays of any library, nested lists and pandas tables.
Data = Any

_ARRAY_KEYWORDS = frozenset({"x", "kernel", "dy", "residual", "scale", "bias", "mask"})


def host_array(value: Data, name: str) -> np.ndarray:
    """A numeric NumPy array at the data's own precision, with gaps as NaN."""
    array = np.asarray(value)
    if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
        with contextlib.suppress(TypeError, ValueError):  # what stays an object is refused below
            array = value.to_numpy(dtype=float, na_value=np.nan) if hasattr(value, "to_numpy") else array.astype(float)
    check_numeric(array.dtype, name)
    return np.where(value.mask, np.nan, array) if isinstance(value, np.ma.MaskedArray) else array


def check_numeric(dtype: Any, name: str) -> None:
    kind = getattr(dtype, "kind", "V")  # which bfloat16 has too
    if kind not in "fiubc" and not (kind == "V" and jnp.issubdtype(dtype, jnp.number)):
        raise TypeError(
            f"{name} has dtype {dtype}, which is not numeric. "
            "Convert it to numbers first, for example with .astype('float32')."
        )


def as_array(value: Data, name: str) -> Any:
    """`value` in a form that `jit` takes without changing its meaning."""
    if value is None:
        return None
    if isinstance(value, jax.Array):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    try:
        array = host_array(value, name)
    except jax.errors.TracerArrayConversionError:  # a list of traced values
        return jnp.asarray(value)
    if array.dtype.kind in "iu" and array.itemsize == 8 and not jax.config.jax_enable_x64:
        return array.astype(np.float32)  # JAX would wrap them to 32 bits
    return array


def hashable(value: Any) -> Any:
    """An option as a key of `jit`'s cache."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(hashable, value)) if isinstance(value, list | tuple | range | set) else value


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Jit `function`, whose positional arguments are arrays and whose options are static.

    An eager call then costs one dispatch, and its checks run once for each shape.
    """
    code = function.__code__
    positional = code.co_varnames[: code.co_argcount]

    def run(options: tuple[tuple[str, Any], ...], arrays: dict[str, Any]) -> R:
        return function(**arrays, **dict(options))  # type: ignore[call-arg]

    run.__name__ = function.__name__
    jitted = jax.jit(run, static_argnums=0)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            return function(*args, **kwargs)  # raises Python's own TypeError
        arrays, options = {}, []
        for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
            if name in _ARRAY_KEYWORDS:
                arrays[name] = as_array(value, f"{function.__name__}: {name}")
            elif name in ("stats", "running") or isinstance(value, jax.core.Tracer):
                arrays[name] = value
            else:
                options.append((name, hashable(value.tolist() if isinstance(value, jax.Array) else value)))
        return jitted(tuple(options), arrays)

    return call
