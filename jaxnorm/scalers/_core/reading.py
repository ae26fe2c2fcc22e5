"""Read data as people hold it: arrays, lists, dictionaries of columns and tables, with dates and gaps."""

import contextlib
import contextvars
import datetime
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays import inputs
from jaxnorm._arrays.inputs import check_numeric
from jaxnorm.scalers._core.precise import Real, namespace
from jaxnorm.scalers._core.table import Names

if TYPE_CHECKING:
    from jaxnorm.scalers._core.frames import Frame

# Tables of pandas, polars and Arrow all have `__array__`.
Data: TypeAlias = inputs.Data | Mapping[str, inputs.Data]

BUILT_IN = (np.ndarray, np.generic, Array, list, tuple, Mapping, int, float, type(None))
_EPOCH = np.datetime64(0, "s")


class Reading(NamedTuple):
    """Numbers at their full precision: as NumPy holds them, or as JAX does."""

    values: Real
    source: np.dtype  # the dtype that the user passed, before any scaler
    names: Names = None
    lower: tuple[Array, ...] = ()  # what an earlier scaler's rounding left of `values`
    computed: bool = False  # whether that scaler's arithmetic may have moved the last digit


_handed: contextvars.ContextVar[Reading | None] = contextvars.ContextVar("handed", default=None)


@contextlib.contextmanager
def handed_on(x: Data | Reading) -> Iterator[Data]:
    """x as plain data, for a function of the user's. If that fits a scaler on it, `read` finds the rest again."""
    token = _handed.set(x if isinstance(x, Reading) else None)
    try:
        yield x.values if isinstance(x, Reading) else x
    finally:
        _handed.reset(token)


def is_sparse(x: object) -> bool:
    return type(x).__module__.startswith(("scipy.sparse", "jax.experimental.sparse"))


def as_frame(x: object, caller: str) -> "Frame | None":
    if isinstance(x, BUILT_IN):
        return None
    from jaxnorm.scalers._core import frames

    return frames.frame_of(x, caller)


def result_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.kind in "iub" else jax.dtypes.canonicalize_dtype(dtype)


def _seconds(times: np.ndarray) -> np.ndarray:
    """Dates and durations of any unit, with NaT as NaN."""
    return np.asarray((times - _EPOCH if times.dtype.kind == "M" else times) / np.timedelta64(1, "s"))


def _number(item: object) -> float:
    if item is None or type(item).__name__ in ("NAType", "NaTType"):
        return np.nan
    if isinstance(item, datetime.datetime) and item.tzinfo is not None:
        return item.timestamp()
    if isinstance(item, datetime.date | np.datetime64):
        return float(_seconds(np.array(item, "datetime64[us]")))
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return float(_seconds(np.array(item, "timedelta64[us]")))
    if isinstance(item, str | bytes):
        raise TypeError("Text is no number, even if it looks like one.")
    return float(item)  # type: ignore[arg-type]


def _on_host(array: np.ndarray) -> np.ndarray:
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.nan, _on_host(array.data))
    if array.dtype.kind in "mM":
        return _seconds(array)
    if array.dtype == object:
        with contextlib.suppress(TypeError, ValueError):  # What stays an object is refused by the caller.
            return np.fromiter(map(_number, array.flat), np.float64, array.size).reshape(array.shape)
    if array.dtype == np.longdouble:
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def numbers(x: object, name: str) -> Real:
    """An array or a single column. Gaps become NaN, and dates seconds."""
    if not isinstance(x, BUILT_IN):
        from jaxnorm.scalers._core import frames

        x = x.__jax_array__() if hasattr(x, "__jax_array__") else frames.column_values(x)
    if not isinstance(x, Array):
        try:
            x = _on_host(x if isinstance(x, np.ma.MaskedArray) else np.asarray(x))
        except jax.errors.TracerArrayConversionError:  # A list can hold traced values.
            x = jnp.asarray(x)
    check_numeric(x.dtype, name)
    if x.dtype.kind == "c":
        raise TypeError(f"{name} is complex. Scale its real and imaginary parts as two features.")
    return x


def _stack(columns: Mapping[str, object], caller: str) -> Real:
    arrays = [numbers(column, f"{caller}: column {name!r}") for name, column in columns.items()]
    if len({a.shape for a in arrays}) != 1:
        shapes = {name: a.shape for name, a in zip(columns, arrays, strict=True)}
        raise ValueError(f"{caller}: the columns have the shapes {shapes}. Pass at least one, and all of one shape.")
    xp = namespace(*arrays)
    return xp.moveaxis(xp.stack(arrays), 0, -1)


def read(x: Data | Reading, caller: str) -> Reading:
    if isinstance(x, Reading):
        return x
    if (handed := _handed.get()) is not None and handed.values is x:
        return handed
    if type(x) is np.ndarray and x.dtype in (np.float32, np.float64):
        return Reading(x, x.dtype)
    if is_sparse(x):
        raise TypeError(f"{caller}: x is sparse, which only maxabs keeps. Use it, or densify with .todense().")
    names = None
    if isinstance(x, Mapping):
        values, names = _stack(x, caller), tuple(map(str, x))
    elif (frame := as_frame(x, caller)) is not None:
        from jaxnorm.scalers._core import frames

        names, plain = frames.names_of(frame), frames.plain_values(frame)
        if plain is None or plain.dtype == object:
            values = _stack(dict(zip(names, frame.iter_columns(), strict=True)), caller)
        else:
            values = plain
    else:
        values = numbers(x, f"{caller}: x")
    return Reading(values, values.dtype, names)
