"""Clipping, to fixed bounds or to quantiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import numpy as np

from jaxnorm._arrays.axes import Axis, broadcasts
from jaxnorm.scalers._core.fitted import Fitted, Options, layout_for_fit
from jaxnorm.scalers._core.labels import in_fitted_order, names_from
from jaxnorm.scalers._core.precise import Parts, Precise, Real, gap, namespace, split, value
from jaxnorm.scalers._core.reading import Data, Reading, read
from jaxnorm.scalers._core.rows import Batch, Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.sketch import Sketch, Sketched, at_fractions, checked_fractions, measure
from jaxnorm.scalers._core.table import Table, fingerprints


def _clipped(x: Batch, low: Precise, high: Precise, unseen: Real | float = 0) -> Reading:
    def clip(parts: Parts) -> Parts:
        xp = namespace(*parts)
        below, above = gap(parts, low) < 0, gap(parts, high) > 0
        bounds = zip(*(((value(a),) if xp is np else a) for a in (low, high)), strict=True)
        return tuple(
            xp.where(below, a, xp.where(above, b, part)) + unseen for part, (a, b) in zip(parts, bounds, strict=False)
        )

    return x.map(clip)._replace(computed=x.reading.computed)


def _no_inverse() -> NoReturn:
    raise ValueError("clip has no inverse: all values beyond a bound become that bound.")


class Bounds(NamedTuple):
    bounds: Precise  # The lower and the upper lie on the axis after the pieces.


class ClipToBounds(Fitted[Options, Bounds], kinds=["clip"]):
    aside = ("bounds",)

    def _settings(self) -> Real:
        return self.fitted.bounds

    def _updated(self, sample: Sample) -> Bounds:
        return self.fitted

    def _merged(self, other: Bounds) -> Bounds:
        return self.fitted

    def _spoiled(self) -> Real:
        return np.zeros(1, bool)

    def _forward(self, x: Batch) -> Reading:
        return _clipped(x, self.fitted.bounds[:, 0], self.fitted.bounds[:, 1])

    def _backward(self, y: Batch) -> Reading:
        _no_inverse()


@dataclasses.dataclass(frozen=True)
class Fractions(Options):
    low: float
    high: float


class Quantiles(NamedTuple):
    count: Precise  # type: ignore[assignment]
    low: Precise
    high: Precise
    sketch: Precise | None = None
    sketch_weights: Real | None = None

    @classmethod
    def of(cls, sketch: Sketch, found: Precise) -> Quantiles:
        return cls(sketch.members, found[:, 0], found[:, 1], sketch.values, sketch.weights)


class ClipToQuantiles(Sketched[Fractions, Quantiles], kinds=["clip_quantiles"]):
    @classmethod
    def _fit(cls, sample: Sample, options: Fractions) -> Quantiles:
        sketch, (found,) = measure(sample, at_fractions(options.low, options.high))
        return Quantiles.of(sketch, found)

    def _from_sketch(self, sketch: Sketch, added_rows: Real | int) -> Quantiles:
        return Quantiles.of(sketch, sketch.quantiles(at_fractions(self.options.low, self.options.high)))

    def _forward(self, x: Batch) -> Reading:
        return _clipped(x, self.fitted.low, self.fitted.high, self._unseen())

    def _backward(self, y: Batch) -> Reading:
        _no_inverse()


def _bounds(bounds: tuple[Data | None, Data | None], table: Table) -> Bounds:
    if len(bounds) != 2:
        raise ValueError(f"clip: bounds has {len(bounds)} entries. Pass (low, high).")
    if table.names is None and len({names_from(bound, "clip") for bound in bounds} - {None}) > 1:
        raise ValueError("clip: the two bounds have their labels in different orders, and x has no names to go by.")
    compact, marks = tuple(table.shape[i] for i in table.features), fingerprints(table.names)
    low, high = (
        np.asarray(open_end if bound is None else in_fitted_order(bound, marks, table, "clip: a bound"))
        for bound, open_end in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    if not all(broadcasts(bound.shape, compact) for bound in (low, high)) or not np.all(low <= high):
        raise ValueError(
            f"clip: bounds is {bounds}. Pass (low, high), each a number or of shape {compact}, with low ≤ high."
        )
    return Bounds(np.stack([split(np.broadcast_to(a, compact).reshape(table.shape)) for a in (low, high)], 1))


def clip(
    x: Data,
    *,
    bounds: tuple[Data | None, Data | None] | None = None,
    quantile_range: tuple[float, float] | None = None,
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Clip to fixed `bounds`, or to each feature's percentiles in `quantile_range`: by default (1, 99).

    A bound is a number, one number a feature, or None. A Series or a dictionary is matched by its labels.

    >>> print(scalers.clip([0.0, 5.0], bounds=(None, 2))([-9.0, 9.0]))
    [-9.  2.]
    """
    if bounds is None:
        fractions = Fractions(*checked_fractions("clip", (1, 99) if quantile_range is None else quantile_range))
        return ClipToQuantiles.fit("clip_quantiles", x, fractions, axis, axis_name)
    if quantile_range is not None:
        raise ValueError("clip: both bounds and quantile_range are given. Pass one of them.")
    reading = read(x, "clip")
    table = layout_for_fit("clip", reading.values.shape, axis, axis_name, reading.names)
    return ClipToBounds.of("clip", table, Options(), _bounds(bounds, table), reading.source.itemsize)._checked(reading)
