"""The layout of the data that a scaler was fitted on, and the check that later data has the same features."""

import functools
import math
import zlib
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxnorm._arrays.axes import Axes, Axis, Shape, collapsed, others
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.errors import called_as
from jaxnorm.scalers._core.precise import Real, stored_dtype

Names: TypeAlias = tuple[str, ...] | None


def fingerprints(names: Names, count: int = 0) -> np.ndarray:
    """A number for each name, or `count` zeros. Unlike the names, these are saved in a checkpoint."""
    if names is None:
        return np.zeros(count, np.float32)
    return np.array([zlib.crc32(name.encode()) % 2**23 + 1 for name in names], np.float32)


class Table(NamedTuple):
    """Later data may have more or fewer leading axes."""

    shape: Shape  # from the first feature axis on, with size 1 on the reduced axes
    features: Axes  # counted from the end
    names: Names = None
    single_column: bool = False
    exceeds: tuple[str, ...] = ()  # "int32" and "float32", if the fitted data did not fit them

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
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        """How many names a table of this layout can have. It is at least 1, as Orbax saves no empty array."""
        return self.shape[0] if self.features == (-1,) else 1

    def reduced(self, rank: int) -> Axes:
        return tuple([i for i in range(rank) if i - rank not in self.features])

    def rows(self, shape: Shape) -> int:
        """The number of values that each feature has in data of this shape."""
        return math.prod([shape[i] for i in self.reduced(len(shape))])

    def feature(self, flags: Real) -> str:
        """The first flagged feature, in words."""
        index = int(np.flatnonzero(flags)[0])
        return f"column {self.names[index]!r}" if self.names else f"feature {index}"

    def position(self, caller: str, column: str | int) -> int:
        """Where a column stands. A number is a position, unless it is also a name."""
        if self.names is not None and str(column) in self.names:
            return self.names.index(str(column))
        if isinstance(column, int | np.integer) and -self.columns <= column < self.columns:
            return int(column) % self.columns
        known = list(self.names) if self.names else f"a position below {self.columns}, as the data had no names"
        raise ValueError(f"{caller}: there is no column {column!r}. Choose from {known}.")

    def check_shape(self, caller: str, shape: Shape) -> None:
        if self.single_column:
            fits = len(shape) < 2 or shape[-1] == 1
        else:
            fits = len(shape) >= len(self.shape) and all(shape[i] == self.shape[i] for i in self.features)
        if not fits:
            sizes = " and ".join(f"{self.shape[i]} features on axis {i}" for i in self.features) or "a single column"
            raise ValueError(
                f"{caller}: x has shape {shape}, but the scaler was fitted on {sizes}. Pass the same features."
            )

    def check_names(self, caller: str, fitted: np.ndarray, given: np.ndarray, names: Names) -> None:
        """Compare two tables' fingerprints, where both have names."""
        if fitted.shape != given.shape or not (fitted > 0).any() or not given.any() or (fitted == given).all():
            return
        known = self.names is not None and (fingerprints(self.names) == fitted).all()
        problem = "are in another order than" if sorted(fitted) == sorted(given) else "have other names than"
        fix = f"Select them as x[{list(self.names or ())}]." if known else "Pass the fitted columns, in their order."
        raise ValueError(f"{caller}: the columns {list(names or ())} {problem} at fitting. {fix}")

    def check_finite(self, caller: str, values: np.ndarray) -> None:
        """Refuse features that cannot be stored. `values` has rows of one number for each."""
        largest = np.finfo(stored_dtype()).max
        if abs(values).max() <= largest:
            return
        peak = abs(values).max(0)
        if np.isinf(peak).any():
            raise ValueError(
                f"{caller}: {self.feature(np.isinf(peak))} holds infinity. Replace it, for example by NaN."
            )
        raise ValueError(f"{caller}: {self.feature(~(peak <= largest))} is beyond float32. Turn on JAX's x64.")
