"""Read data as people hold it, and check that it has the features that a scaler was fitted on."""

import functools
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnorm._arrays.axes import Axes, Axis, Shape, collapsed, others
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import as_array, check_numeric, host_array

Data = Any  # An array, a list, a table or a sparse matrix, which the reader tells apart by their attributes.
Names = tuple[str, ...] | None


def is_sparse(x: Data) -> bool:
    return type(x).__module__.startswith(("scipy.sparse", "jax.experimental.sparse"))


def _seconds(array: np.ndarray) -> np.ndarray:
    """Dates and durations as seconds, whatever their unit, with NaT as NaN."""
    return (array - np.datetime64(0, "s") if array.dtype.kind == "M" else array) / np.timedelta64(1, "s")


def _column(column: Data, name: str) -> np.ndarray:
    if getattr(getattr(column, "dtype", None), "tz", None) is not None:
        column = column.astype("datetime64[ns, UTC]").to_numpy("datetime64[ns]")
    array = np.asarray(column)
    return _seconds(array) if array.dtype.kind in "mM" else host_array(column, name)


def read(x: Data, caller: str) -> tuple[Any, Names]:
    """x as a JAX array or, at its full precision, a NumPy array; and its column names."""
    if type(x) is np.ndarray and x.dtype.kind == "f":
        return x, None
    if is_sparse(x):
        raise TypeError(f"{caller}: x is sparse, which only maxabs keeps. Use it, or densify with .todense().")
    names = None
    if hasattr(x, "columns"):
        names = tuple(map(str, x.columns))
        if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in x.dtypes):
            columns = x.items() if hasattr(x, "items") else ((name, x[name]) for name in names)
            x = np.array([_column(column, f"{caller}: column {name!r}") for name, column in columns]).T
    if not isinstance(x, jax.Array):
        try:
            x = _column(x, f"{caller}: x")
        except jax.errors.TracerArrayConversionError:
            x = as_array(x, f"{caller}: x")
    check_numeric(x.dtype, f"{caller}: x")
    if x.dtype.kind == "c":
        raise TypeError(f"{caller}: x is complex. Scale its real and imaginary parts as two features.")
    return x, names


def fingerprints(names: Names, count: int) -> np.ndarray:
    """A number for each name, or 0. Unlike the names, these are saved in a checkpoint."""
    if names is None:
        return np.zeros(count, np.float32)
    return np.array([zlib.crc32(name.encode()) % 2**23 + 1 for name in names], np.float32)


class Table(NamedTuple):
    """The layout of the fitted data. Later data may have more or fewer leading axes."""

    shape: Shape  # from the first feature axis on, with size 1 on the reduced axes
    features: Axes  # counted from the end
    names: Names = None
    single_column: bool = False

    @classmethod
    @functools.lru_cache(256)
    def of(cls, caller: str, shape: Shape, axis: Axis | None, names: Names) -> "Table":
        rank = len(shape)
        with called_as(caller):
            axes = Checks(shape).axes(range(max(rank - 1, 1)) if axis is None else axis)
        kept = others(rank, axes)
        trailing = collapsed(shape, axes)[min(kept, default=rank) :]
        if 0 in trailing:
            raise ValueError(f"{caller}: x has shape {shape}, with no features to scale. Pass at least one.")
        return cls(trailing, tuple(i - rank for i in kept), names if kept == (1,) else None, rank == 1 and not kept)

    @property
    def columns(self) -> int:
        """How many names a table of this layout can have; at least 1, as Orbax saves no empty array."""
        return self.shape[0] if self.features == (-1,) else 1

    def reduced(self, rank: int) -> Axes:
        return tuple([i for i in range(rank) if i - rank not in self.features])

    def feature(self, flags: np.ndarray) -> str:
        """The first flagged feature, in words."""
        index = int(np.flatnonzero(flags)[0])
        return f"column {self.names[index]!r}" if self.names else f"feature {index}"

    def check_shape(self, caller: str, shape: Shape) -> None:
        if self.single_column:
            fits, sizes = len(shape) < 2 or shape[-1] == 1, "a single column"
        else:
            fits = len(shape) >= len(self.shape) and all(shape[i] == self.shape[i] for i in self.features)
            sizes = " and ".join(f"{self.shape[i]} features on axis {i}" for i in self.features)
        if not fits:
            raise ValueError(
                f"{caller}: x has shape {shape}, but the scaler was fitted on {sizes}. Pass the same features."
            )

    def check_names(self, caller: str, fitted: Any, given: np.ndarray, names: Names) -> None:
        """Compare two tables' fingerprints, where both have names."""
        fitted = np.asarray(fitted)
        if fitted.shape != given.shape or not (fitted > 0).any() or not given.any() or (fitted == given).all():
            return
        known = self.names is not None and (fingerprints(self.names, 0) == fitted).all()
        problem = "are in another order than" if sorted(fitted) == sorted(given) else "have other names than"
        fix = f"Select them as x[{list(self.names or ())}]." if known else "Pass the fitted columns, in their order."
        raise ValueError(f"{caller}: the columns {list(names or ())} {problem} at fitting. {fix}")
