"""Tables and columns of pandas, polars and Arrow, through Narwhals. Arrays never import this module."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import narwhals.stable.v2 as nw
import numpy as np

Frame: TypeAlias = nw.DataFrame
Native = TypeVar("Native")


def frame_of(x: object, caller: str) -> Frame | None:
    wrapped = nw.from_native(x, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{caller}: x is a lazy table, which holds no data yet. Call its collect first.")
    return wrapped if isinstance(wrapped, nw.DataFrame) else None


def names_of(frame: Frame) -> tuple[str, ...]:
    return tuple(map(str, frame.columns))


def plain_values(frame: Frame) -> np.ndarray | None:
    """All columns at once, which is fastest, if they hold only floats and integers."""
    plain = all(dtype.is_float() or dtype.is_integer() for dtype in frame.schema.dtypes())
    return frame.to_numpy() if plain and frame.columns else None


def column_values(column: object) -> object:
    """A library's column as a NumPy array, with dates in UTC. Anything else comes back as it is."""
    series = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return column
    # NumPy would hold these as Python objects.
    return (series.cast(nw.Float64) if series.dtype in (nw.Boolean, nw.Decimal) else series).to_numpy()


def index_of(x: object) -> Sequence[object] | None:
    """The labels of the rows, which only pandas and its like have."""
    wrapped = nw.from_native(x, allow_series=True, pass_through=True)
    return nw.maybe_get_index(wrapped) if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def select(frame: Frame, names: Sequence[str]) -> Frame:
    own = names_of(frame)
    return frame[:, [own.index(name) for name in names]]


def with_values(frame: Frame, values: Mapping[str, np.ndarray], order: Sequence[str]) -> Frame:
    """The columns in `order`, of which some get new values. NaN becomes the library's own kind of gap."""
    labels = dict(zip(names_of(frame), frame.columns, strict=True))
    backend = frame.implementation
    new = [nw.new_series(labels[name], column, backend=backend).fill_nan(None) for name, column in values.items()]
    return select(frame.with_columns(new), order)
