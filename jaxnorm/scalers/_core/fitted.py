"""A scaler that is defined by its options and its statistics.

A subclass names the records of both, and writes `_fit`, `_forward` and `_backward` in terms of `rows`.
Its code then runs in NumPy's float64 for host data, and under `jit` for all other.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import typing
from collections.abc import Hashable, Sequence
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import jax
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axis, Shape
from jaxnorm._arrays.compiled import hashable
from jaxnorm.scalers._core import jitted, narrowing
from jaxnorm.scalers._core.dispatch import devices_under, fits_on_host, for_device
from jaxnorm.scalers._core.host import HostBatch, HostSample
from jaxnorm.scalers._core.labels import in_fitted_order, labels_of, read_weights
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import Real, is_concrete, namespace, nan_where, stored_dtype, value
from jaxnorm.scalers._core.reading import Data, Reading, read, result_dtype
from jaxnorm.scalers._core.rows import Batch, Sample
from jaxnorm.scalers._core.scaler import Scaler, State
from jaxnorm.scalers._core.table import Names, Table, fingerprints


@dataclasses.dataclass(frozen=True)
class Options:
    """Options are numbers. They are stored as one array, in the order of the fields, so checkpoints restore them."""


O = TypeVar("O", bound=Options)  # noqa: E741
S = TypeVar("S", bound=NamedTuple)

SKETCH = ("sketch", "sketch_weights")


def layout_for_fit(caller: str, shape: Shape, axis: Axis | None, axis_name: Hashable, names: Names) -> Table:
    table = Table.of(caller, shape, hashable(axis), names)
    if axis_name is None and table.rows(shape) == 0:
        raise ValueError(f"{caller}: x has shape {shape}, with no rows to fit on. Pass at least one.")
    return table


class Fitted(Scaler, Generic[O, S]):
    _records: ClassVar[tuple[type, ...]]

    aside: ClassVar[tuple[str, ...]] = ()  # The fields of the statistics that `statistics` does not show.
    takes_weights: ClassVar[bool] = False
    mixes_features: ClassVar[bool] = False

    def __init_subclass__(cls, kinds: Sequence[str] = ()) -> None:
        super().__init_subclass__(kinds)
        if kinds:
            cls._records = typing.get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]

    # What a subclass writes

    @classmethod
    def _fit(cls, sample: Sample, options: O) -> S:
        raise NotImplementedError

    def _forward(self, x: Batch) -> Reading:
        raise NotImplementedError

    def _backward(self, y: Batch) -> Reading:
        raise NotImplementedError

    def _merged(self, other: S) -> S:
        return self.fitted.merge(other)  # type: ignore[attr-defined]

    def _updated(self, sample: Sample) -> S:
        return self._merged(self._fit(sample, self.options))

    def _check_fit(self, sample: Reading) -> None:
        """Raise for statistics that show bad data. This runs only outside `jit`, after `sample` was taken in."""

    def _spoiled(self) -> Real:
        """The features in which a device found infinity."""
        return np.isnan(self.fitted.count[0])  # type: ignore[index]

    def _unseen(self) -> Real:
        """NaN for each feature that has had no values, or bad ones, and 0 for the others."""
        return nan_where(~(self.fitted.count[0] > 0))  # type: ignore[index]

    def _check_mergeable(self) -> None:
        """Raise if more data cannot be taken in."""

    def _settings(self) -> Real:
        """What two scalers must share to be merged."""
        return self._array("settings")

    def _extent(self) -> Extent | None:
        """Where the data lies, if the result depends on digits that 32 bits may not hold."""
        return None

    # The state

    @classmethod
    def _packed(cls, entries: State) -> State:
        """A scaler may hold its entries in another form. `_entries` undoes that."""
        return entries

    @functools.cached_property
    def _entries(self) -> State:
        return self.state

    def _array(self, name: str) -> Real:
        return cast(Real, self._entries[name])

    @property
    def _shown(self) -> dict[str, Real]:
        return cast(dict[str, Real], self._entries["statistics"])

    @functools.cached_property
    def options(self) -> O:
        record, settings = self._records[0], self._array("settings")
        numbers = settings.tolist() if isinstance(settings, np.ndarray) else settings
        return record(*numbers[: len(record.__match_args__)])  # type: ignore[attr-defined]

    @functools.cached_property
    def fitted(self) -> S:
        aside = {name: self.state[name] for name in self.aside if name in self.state}
        return self._records[1](**self._shown, **aside)

    @classmethod
    def _stored(cls, statistics: S) -> State:
        arrays = {name: a for name, a in zip(statistics._fields, statistics, strict=True) if a is not None}
        aside = {name: arrays.pop(name) for name in cls.aside if name in arrays}
        return {"statistics": arrays, **aside}

    @classmethod
    def of(cls, kind: str, table: Table, options: O, statistics: S, data_bytes: int, layout: Hashable = ()) -> Self:
        state = cls._stored(statistics) | {
            "settings": np.array([*vars(options).values()] or [0], stored_dtype()),  # Orbax saves no empty array.
            "columns": fingerprints(table.names, table.columns),
            "data_bytes": np.array(data_bytes, np.float32),
        }
        return cls(kind, table, cls._packed(state), layout)

    def _with(self, statistics: S, data_bytes: Real | int) -> Self:
        widest = namespace(self._array("data_bytes"), data_bytes).maximum(self._array("data_bytes"), data_bytes)
        state = self._entries | self._stored(statistics) | {"data_bytes": widest[...].astype(np.float32)}
        return type(self)(self.kind, self.table, self._packed(state), self.layout)

    @functools.cached_property
    def _is_numpy(self) -> bool:
        leaves = jax.tree.leaves(self.state)
        if narrowest := {leaf.dtype.name for leaf in leaves if leaf.dtype.char not in "fd"}:
            raise TypeError(
                f"{self.kind}: its statistics were cast to {min(narrowest)}, which cannot hold them. "
                "Cast only the model's parameters, and restore or refit the scaler."
            )
        return {type(leaf) for leaf in leaves} == {np.ndarray}

    @functools.cached_property
    def _numpy_copy(self) -> Self | None:
        return jax.tree.map(np.asarray, self) if is_concrete(self.state) else None

    @property
    def _on_host(self) -> Self | None:
        """The scaler with NumPy arrays, or None if it is traced."""
        return self if self._is_numpy else self._numpy_copy

    @property
    def statistics(self) -> dict[str, Real]:
        return {name: value(a) for name, a in (self._on_host or self)._shown.items()}

    def compact(self) -> Self:
        return dataclasses.replace(self, state={name: a for name, a in self.state.items() if name not in SKETCH})

    def __repr__(self) -> str:
        parts = [f"columns={list(self.table.names)}" if self.table.names else f"features={self.table.shape}"]
        if all(isinstance(a, np.ndarray | Array) and is_concrete(a) for a in jax.tree.leaves(self.state)):
            with np.printoptions(precision=4, threshold=6, edgeitems=2, linewidth=200):
                for name, a in jax.tree.map(np.asarray, self)._shown.items():
                    if a.shape[1:] in ((), self.table.shape) and name != "rounding":
                        parts.append(f"{name}={np.array2string(np.squeeze(value(a)), separator=', ')}")
        return f"{self.kind}({', '.join(parts)})"

    # Reading and checking data

    def _usable(self) -> Self | None:
        """As `_on_host`, but a blank scaler is refused."""
        own = self._on_host
        if own is not None and math.isnan(own._array("data_bytes")):
            raise ValueError(
                f"{self.kind}: this scaler is blank, or was merged under jit from two with different options. "
                "Restore it from a checkpoint that holds it."
            )
        return own

    def _read(self, x: Data | Reading) -> tuple[Reading, tuple[int, ...]]:
        """Checked data, and the shape that it came in."""
        own = self._usable()
        marks = fingerprints(self.table.names) if own is None else cast(np.ndarray, own._array("columns"))
        if self.table.columns > 1 and not isinstance(x, np.ndarray | Reading) and labels_of(x, self.kind) is not None:
            x = in_fitted_order(x, marks, self.table, self.kind)
        reading = read(x, self.kind)
        shape = reading.values.shape
        if len(shape) < 2 and self.table.shape == (1,):
            reading = _reshaped(reading, (-1, 1))
        self.table.check_shape(self.kind, reading.values.shape)
        if reading.names is not None:
            self.table.check_names(self.kind, marks, fingerprints(reading.names), reading.names)
        return reading, shape

    @functools.cached_property
    def _exceeds(self) -> tuple[str, ...]:
        """The 32-bit dtypes that cannot hold the fitted data."""
        own = self._on_host
        extent = own._extent() if own is not None and float(own._array("data_bytes")) > 4 else None
        return narrowing.joined(self.table.exceeds, () if extent is None else narrowing.exceeded_by(extent))

    def marked(self, more: Sequence[str] = ()) -> Self:
        """With `_exceeds` in its static part, so that a call can raise even where the scaler is traced."""
        exceeds = narrowing.joined(self._exceeds, more)
        return (
            self
            if exceeds == self.table.exceeds
            else dataclasses.replace(self, table=self.table._replace(exceeds=exceeds))
        )

    def _checked(self, reading: Reading) -> Self:
        """A scaler that has just taken in `reading`."""
        own = self._on_host
        if own is None:
            return self
        if own is not self:
            self.table.check_finite(self.kind, np.where(own._spoiled(), np.inf, 0).reshape(1, -1))
        own._check_fit(reading)
        return self.marked(narrowing.exceeded_by_integers(reading.values))

    # Fitting

    @classmethod
    def fit(
        cls, kind: str, x: Data, options: O, axis: Axis | None, axis_name: Hashable, weights: Data | None = None
    ) -> Self:
        reading = read(x, kind)
        shape = reading.values.shape
        table = layout_for_fit(kind, shape, axis, axis_name, reading.names)
        weights = read_weights(weights, x, shape, table, kind)
        if fits_on_host(reading.values, weights, axis_name):
            with np.errstate(all="ignore"):
                statistics = cls._fit(HostSample(kind, table, reading, weights), options)
        else:
            origin, arrays = for_device(reading)
            site = jitted.Site(kind, table, origin, axis_name, devices_under(reading.values))
            statistics = jitted.fit(cls, site, options, arrays, weights)
        return cls.of(kind, table, options, statistics, reading.source.itemsize)._checked(reading)

    def update(self, chunk: Data, *, weights: Data | None = None, axis_name: Hashable = None) -> Self:
        self._check_mergeable()
        if weights is not None and not self.takes_weights:
            raise ValueError(f"{self.kind}: only zscore takes weights.")
        (reading, _), own = self._read(chunk), self._on_host
        weights = read_weights(weights, chunk, reading.values.shape, self.table, self.kind)
        if own is not None and fits_on_host(reading.values, weights, axis_name):
            with np.errstate(all="ignore"):
                statistics = own._updated(HostSample(self.kind, self.table, reading, weights))
            return own._with(statistics, reading.source.itemsize)._checked(reading)
        narrowing.check(self.kind, self._exceeds, reading.source)
        origin, arrays = for_device(reading)
        site = jitted.Site(self.kind, self.table, origin, axis_name, devices_under(reading.values))
        return jitted.update(site, self, arrays, weights)._checked(reading)

    def merge(self, other: Self) -> Self:
        self._check_alike(other)
        self._check_mergeable()
        other._check_mergeable()
        first, second = self._usable(), other._usable()
        if first is None or second is None:
            names = other.table.names
            self.table.check_names(self.kind, fingerprints(self.table.names), fingerprints(names), names)
            return jitted.merge(self, other)
        marks = (np.asarray(scaler._array("columns")) for scaler in (first, second))
        self.table.check_names(self.kind, *marks, other.table.names)  # type: ignore[call-arg, arg-type]
        if not np.array_equal(first._settings(), second._settings()):
            raise ValueError(f"{self.kind}: cannot merge scalers with different options. Fit both the same way.")
        with np.errstate(all="ignore"):
            return first._with(first._merged(second.fitted), second._array("data_bytes")).marked(other.table.exceeds)

    # Transforming

    def _transform(self, x: Data | Reading, *, inverse: bool, final: bool) -> Reading:
        (reading, shape), own = self._read(x), self._on_host
        wide = inverse and own is not None and own._array("data_bytes") > stored_dtype().itemsize
        if own is not None and (isinstance(reading.values, np.ndarray) or (wide and is_concrete(reading.values))):
            dtype = np.promote_types(result_dtype(reading.source), np.float32 if final and not wide else np.float64)
            batch = HostBatch(self.table, reading, dtype, final)
            y = own._backward(batch) if inverse else own._forward(batch)
        else:
            if not inverse:
                narrowing.check(self.kind, self._exceeds, reading.source)
            origin, arrays = for_device(reading)
            (values, *lower), computed = jitted.transform(origin, inverse, final, self, arrays)
            y = Reading(values, reading.source, reading.names, tuple(lower), computed is not None)
        return y if y.values.shape == shape else _reshaped(y, shape)

    def _invert_column(self, y: Reading, position: int, final: bool) -> Reading:
        if self.mixes_features and self.table.columns > 1:
            raise ValueError(f"{self.kind}: it mixes the columns, so none can be restored alone. Call inverse.")
        every = namespace(y.values).broadcast_to(y.values, (*y.values.shape[:-1], self.table.columns))
        x = self._transform(Reading(every, y.source), inverse=True, final=final)
        return Reading(x.values[..., position : position + 1], y.source)


def _reshaped(reading: Reading, shape: tuple[int, ...]) -> Reading:
    return reading._replace(values=reading.values.reshape(shape), lower=tuple(a.reshape(shape) for a in reading.lower))
