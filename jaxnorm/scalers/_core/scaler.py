"""What a user can do with any scaler."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import ClassVar, Self, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax import Array

from jaxnorm.scalers._core.dispatch import deliver
from jaxnorm.scalers._core.precise import Real
from jaxnorm.scalers._core.reading import Data, Reading, as_frame, numbers, result_dtype
from jaxnorm.scalers._core.table import Names, Table

Native = TypeVar("Native")
State: TypeAlias = dict[str, "Real | dict[str, Real] | list[Scaler]"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Scaler:
    """A fitted scaler: a frozen pytree. Call it to transform data.

    Attributes:
        kind: The name of the function that fitted it, or of that function's method.
        state: Its arrays: the statistics, each the sum of three floats on its first axis, and the settings.
    """

    kind: str
    table: Table
    state: State
    layout: Hashable = ()  # Tuples of numbers and text, for what `table` does not say about the data.

    kinds: ClassVar[dict[str, type[Scaler]]] = {}
    learns: ClassVar[bool] = True  # One that does not stays as it is while the other steps of a composite learn.

    def __init_subclass__(cls, kinds: Sequence[str] = ()) -> None:
        super().__init_subclass__()
        Scaler.kinds.update(dict.fromkeys(kinds, cls))
        jax.tree_util.register_dataclass(cls, ["state"], ["kind", "table", "layout"])

    def _transform(self, x: Data | Reading, *, inverse: bool, final: bool) -> Reading:
        """A result that is not `final` keeps all its digits, for another scaler or a table."""
        raise NotImplementedError

    def _invert_column(self, y: Reading, position: int, final: bool) -> Reading:
        """y holds values of the input column at `position`, on a last axis of size 1."""
        raise NotImplementedError

    def _output_position(self, position: int) -> int:
        return position

    def _outputs(self, names: Names) -> Names:
        """The names of the output's columns, for an input with these."""
        return names

    def __call__(self, x: Data) -> Array:
        """The scaled data, in x's floating dtype or float32. NaN stays NaN."""
        y = self._transform(x, inverse=False, final=True)
        return cast(Array, deliver(y.values.astype(result_dtype(y.source), copy=False)))

    def inverse(self, y: Data) -> Real:
        """The data that gives y, in at least float32.

        Outside `jit`, a scaler that was fitted on 64-bit host data returns a float64 NumPy array, which can hold it.
        """
        return deliver(self._transform(y, inverse=True, final=True).values)

    def inverse_column(self, y: Data, column: str | int) -> Real:
        """As `inverse`, for values of any shape that all belong to one column, such as predictions of a target."""
        if self.table.features != (-1,):
            raise ValueError(f"{self.kind}: its features are not the columns of a table. Call inverse.")
        values, position = numbers(y, f"{self.kind}: y"), self.table.position(self.kind, column)
        return deliver(self._invert_column(Reading(values[..., None], values.dtype), position, True).values[..., 0])

    @property
    def output_names(self) -> Names:
        """The names of the output's columns, or None if the fitted data had none."""
        return self._outputs(self.table.names)

    def _new_columns(self, table: Data, names: tuple[str, ...], inverse: bool) -> tuple[dict[str, Real], Names]:
        """The columns that change, and the order of all that remain."""
        y = self._transform(table, inverse=inverse, final=False)
        return dict(zip(y.names or names, y.values.T, strict=True)), y.names or names

    def _as_table(self, table: Native, inverse: bool) -> Native:
        from jaxnorm.scalers._core import frames

        frame = as_frame(table, self.kind)
        if frame is None:
            raise TypeError(f"{self.kind}: a {type(table).__name__} is no table. Pass one of pandas, polars or Arrow.")
        values, order = self._new_columns(cast(Data, table), frames.names_of(frame), inverse)
        return frames.with_values(frame, {name: np.array(a) for name, a in values.items()}, order or ()).to_native()

    def transform_table(self, table: Native) -> Native:
        """The scaled data as a table of the same library, with its names and index. Scaled columns are float64."""
        return self._as_table(table, inverse=False)

    def inverse_table(self, table: Native) -> Native:
        """Undo `transform_table`. Dates come back as seconds."""
        return self._as_table(table, inverse=True)

    def update(self, chunk: Data, *, weights: Data | None = None, axis_name: Hashable = None) -> Self:
        """The scaler that a fit on the earlier data and `chunk` together gives."""
        raise NotImplementedError

    def merge(self, other: Self) -> Self:
        """The scaler that a fit on both scalers' data together gives."""
        raise NotImplementedError

    def _check_alike(self, other: object) -> None:
        def form(scaler: Scaler) -> object:
            return scaler.kind, scaler.table.shape, scaler.table.features, scaler.layout

        if not isinstance(other, Scaler) or form(self) != form(other):
            raise ValueError(f"{self.kind}: cannot merge {self!r} with {other!r}. Fit both the same way.")

    @property
    def statistics(self) -> dict[str, Real]:
        """What was measured of each feature, such as "mean" and "std". Outside `jit` they are float64."""
        raise NotImplementedError

    def compact(self) -> Self:
        """The same map without the sketch that quantile-based scalers need for `update` and `merge`."""
        raise NotImplementedError

    def blank(self) -> Self:
        """A scaler of this form with no values, to restore a checkpoint into. Until then it cannot be used."""
        return jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), self)

    def __reduce__(self) -> tuple[object, ...]:
        from jaxnorm.scalers._core.storage import form_of, from_arrays, to_arrays

        return from_arrays, (form_of(self), to_arrays(self))
