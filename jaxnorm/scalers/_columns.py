"""A scaler of its own for each column, or group of columns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias, cast

import jax.numpy as jnp
import numpy as np

from jaxnorm.scalers._core.chunks import CACHED, aligned, in_parallel, slices
from jaxnorm.scalers._core.composite import Composite, Fit, fitted_by
from jaxnorm.scalers._core.labels import names_from
from jaxnorm.scalers._core.precise import Real, namespace
from jaxnorm.scalers._core.reading import Data, Reading, as_frame, handed_on, read, result_dtype
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.table import Names, Table

Column: TypeAlias = str | int
Positions: TypeAlias = tuple[int, ...]


class Groups(NamedTuple):
    """Which columns go where. All numbers are positions in the fitted table."""

    scaled: tuple[Positions, ...]  # the columns of each step
    kept: Positions
    output: Positions


def _index(positions: Sequence[int]) -> slice | np.ndarray:
    """A slice where there is one, as it copies nothing."""
    run = range(positions[0], positions[-1] + 1) if positions else range(0)
    return slice(run.start, run.stop) if list(run) == list(positions) else np.array(positions)


def _side_by_side(parts: Sequence[Real], groups: Sequence[Positions], order: Sequence[int], dtype: np.dtype) -> Real:
    """The parts hold the columns of `groups`. The result has them in `order`."""
    place = {column: i for i, column in enumerate(order)}
    places = [[place[column] for column in group] for group in groups]
    if namespace(*parts) is not np:
        return jnp.concatenate(parts, -1, dtype)[..., np.argsort(np.concatenate(places))]
    out = aligned((*parts[0].shape[:-1], len(order)), dtype)
    rows, parts = out.reshape(-1, len(order)), [part.reshape(-1, part.shape[-1]) for part in parts]

    def write(chunk: slice) -> None:
        for part, own in zip(parts, places, strict=True):
            rows[chunk, _index(own)] = part[chunk]

    list(in_parallel(write, slices(rows, 4 * CACHED)))
    return out


class _Source:
    """Data from which columns are picked: by name if it and the fitted table have names, and else by position."""

    def __init__(self, x: Data | Reading, names: Names, width: int | None) -> None:
        self._frame = None if isinstance(x, Reading) else as_frame(x, "columns")
        self._mapping = {str(name): column for name, column in x.items()} if isinstance(x, Mapping) else None
        if self._frame is not None:
            self.own: Names = tuple(map(str, self._frame.columns))
        elif self._mapping is not None:
            self.own = tuple(self._mapping)
        else:
            self._reading = read(x, "columns")
            # The labels of a Series name the values of one row.
            self.own = self._reading.names or (None if isinstance(x, Reading) else names_from(x, "columns"))
            if self._reading.values.ndim < (2 if width is None else 1):
                raise ValueError(f"columns: x has shape {self._reading.values.shape}. Pass rows of columns.")
        self.width = self._reading.values.shape[-1] if self.own is None else len(self.own)
        self._names = names if self.own is not None else None
        if self._names is None and width not in (None, self.width):
            raise ValueError(f"columns: x has {self.width} columns, but {width} are expected. Pass the same columns.")

    def pick(self, positions: Sequence[int]) -> Data | Reading:
        if self._names is not None and self.own is not None:
            if missing := [self._names[i] for i in positions if self._names[i] not in self.own]:
                raise ValueError(f"columns: x lacks the columns {missing}. It has {list(self.own)}.")
            positions = [self.own.index(self._names[i]) for i in positions]
        if self._frame is not None:
            return self._frame[:, list(positions)].to_native()
        names = None if self.own is None else tuple(self.own[i] for i in positions)
        if self._mapping is not None:
            return {name: self._mapping[name] for name in names or ()}
        whole, index = self._reading, _index(positions)
        values, lower = whole.values[..., index], tuple(a[..., index] for a in whole.lower)
        return whole._replace(values=values, lower=lower, names=names)


class Columns(Composite, kinds=["columns"]):
    @functools.cached_property
    def groups(self) -> Groups:
        return Groups(*cast(tuple, self.layout))

    def _named(self, positions: Sequence[int]) -> Names:
        return None if self.table.names is None else tuple(self.table.names[i] for i in positions)

    def _outputs(self, names: Names) -> Names:
        return None if names is None else tuple(names[i] for i in self.groups.output)

    def _output_position(self, position: int) -> int:
        if position not in self.groups.output:
            raise ValueError(f"columns: {self.table.feature(np.arange(position + 1) == position)} was dropped.")
        return self.groups.output.index(position)

    def _picker(self, x: Data | Reading, inverse: bool) -> Callable[[Positions], Data | Reading]:
        """A function from positions in the fitted table to those columns of x, which for `inverse` is an output."""
        held = self.groups.output if inverse else range(self.table.columns)
        source = _Source(x, self._named(held), len(held))
        return lambda positions: source.pick([held.index(i) for i in positions])

    def _transform(self, x: Data | Reading, *, inverse: bool, final: bool) -> Reading:
        pick, (scaled, kept, output) = self._picker(x, inverse), self.groups
        parts = [
            step._transform(pick(group), inverse=inverse, final=final)
            for step, group in zip(self.steps, scaled, strict=True)
        ]
        rest = [read(pick(kept), "columns, which keeps the rest")] if kept else []
        source = functools.reduce(np.promote_types, (part.source for part in parts + rest))
        dtype = np.result_type(np.float32, *(part.values.dtype for part in parts + rest))
        if final and not inverse:
            dtype = np.promote_types(result_dtype(source), np.float32)
        elif namespace(*(part.values for part in parts + rest)) is not np:
            dtype = result_dtype(dtype)
        order, groups = sorted(output) if inverse else output, [*scaled, kept] if kept else scaled
        values = _side_by_side([part.values for part in parts + rest], groups, order, dtype)
        return Reading(values, source, self._named(order), computed=True)

    def _invert_column(self, y: Reading, position: int, final: bool) -> Reading:
        self._output_position(position)  # This refuses a column that was dropped.
        for step, group in zip(self.steps, self.groups.scaled, strict=True):
            if position in group:
                return step._invert_column(y, group.index(position), final)
        return y

    def _new_columns(self, table: Data, names: tuple[str, ...], inverse: bool) -> tuple[dict[str, Real], Names]:
        """The kept columns are left as they are, whatever they hold."""
        pick, held = self._picker(table, inverse), self.groups.output if inverse else range(self.table.columns)
        name_of = dict(zip(held, self._named(held) or names, strict=True))
        values: dict[str, Real] = {}
        for step, group in zip(self.steps, self.groups.scaled, strict=True):
            y = step._transform(pick(group), inverse=inverse, final=False)
            values.update(zip((name_of[i] for i in group), y.values.T, strict=True))
        pick(self.groups.kept)  # This checks that they are there.
        return values, tuple(name_of[i] for i in (sorted(held) if inverse else self.groups.output))

    def update(self, chunk: Data, *, weights: Data | None = None, axis_name: Hashable = None) -> Self:
        pick = self._picker(chunk, inverse=False)
        return self._with_steps(
            step.update(cast(Data, pick(group)), weights=weights, axis_name=axis_name) if step.learns else step
            for step, group in zip(self.steps, self.groups.scaled, strict=True)
        )

    def merge(self, other: Self) -> Self:
        self._check_alike(other)
        if None not in (self.table.names, other.table.names) and self.table.names != other.table.names:
            raise ValueError(f"columns: cannot merge fits on the columns {self.table.names} and {other.table.names}.")
        return super().merge(other)

    @classmethod
    def of(cls, table: Table, steps: Sequence[Scaler], groups: Groups) -> Self:
        scaled = [i for group in (*groups.scaled, groups.kept) for i in group]
        if twice := [i for i in scaled if scaled.count(i) > 1]:
            column = table.feature(np.arange(table.columns) == twice[0])
            raise ValueError(f"columns: {column} is named twice. To scale it in two steps, give it a chain.")
        for step, group in zip(steps, groups.scaled, strict=True):
            if step.table.shape not in ((), (len(group),)) or step._output_position(len(group) - 1) != len(group) - 1:
                raise ValueError(f"columns: {step!r} does not map each of its {len(group)} columns to one column.")
        return cls("columns", table, {"steps": list(steps)}, tuple(groups))


def columns(
    table: Data,
    fits: Mapping[Column | tuple[Column, ...], Fit | Scaler],
    *,
    rest: Literal["keep", "drop"] = "keep",
) -> Scaler:
    """Fit a scaler on each column, or each tuple of columns. The output has them in the table's own order.

    Later tables need only the columns that are used, in any order. Arrays need all, in the fitted order.

    Args:
        fits: For a column's name or position, a function such as `zscore`, or a scaler that is already fitted.
        rest: What happens to the other columns. Only `transform_table` can keep one that is not numeric.

    >>> table = {"age": [20, 40], "pay": [1, 5], "id": [7, 8]}
    >>> scaler = scalers.columns(table, {"age": scalers.zscore, "pay": scalers.minmax}, rest="drop")
    >>> print(scaler.output_names, scaler({"pay": 2, "age": 50}), scaler.inverse_column(0.5, "pay"))
    ('age', 'pay') [2.   0.25] 3.0
    """
    if rest not in ("keep", "drop"):
        raise ValueError(f"columns: rest={rest!r} is unknown. Pass 'keep' or 'drop'.")
    if not isinstance(fits, Mapping) or not fits or () in fits or not all(map(callable, fits.values())):
        raise TypeError("columns: pass the table, then a dictionary such as {'age': scalers.zscore}.")
    source = _Source(table, None, None)
    layout = Table((source.width,), (-1,), source.own)
    scaled = tuple(
        tuple(layout.position("columns", c) for c in (key if isinstance(key, tuple) else [key])) for key in fits
    )
    steps = []
    for fit, group in zip(fits.values(), scaled, strict=True):
        with handed_on(source.pick(group)) as part:
            steps.append(fit if isinstance(fit, Scaler) else fitted_by(fit, part, "columns"))
    used = {i for group in scaled for i in group}
    kept = tuple(i for i in range(source.width) if i not in used and rest == "keep")
    return Columns.of(layout, steps, Groups(scaled, kept, tuple(sorted(used.union(kept)))))
