"""Scaling by the median and a range of quantiles, which outliers do not move."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.affine import Affine, AffineOptions
from jaxnorm.scalers._core.precise import Precise, Real, gap
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.rows import Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.sketch import PositionsOf, Sketch, Sketched, at_fractions, checked_fractions, measure


@dataclasses.dataclass(frozen=True)
class RobustOptions(AffineOptions):
    low: float = 0.25
    high: float = 0.75

    @property
    def positions(self) -> PositionsOf:
        return at_fractions(0.5, self.low, self.high)


class Quartiles(NamedTuple):
    count: Precise  # type: ignore[assignment]
    median: Precise
    low: Precise
    high: Precise
    sketch: Precise | None = None
    sketch_weights: Real | None = None

    @classmethod
    def of(cls, sketch: Sketch, found: Precise) -> Quartiles:
        return cls(sketch.members, found[:, 0], found[:, 1], found[:, 2], sketch.values, sketch.weights)


class Robust(Affine[RobustOptions, Quartiles], Sketched[RobustOptions, Quartiles], kinds=["robust"]):
    @classmethod
    def _fit(cls, sample: Sample, options: RobustOptions) -> Quartiles:
        sketch, (found,) = measure(sample, options.positions)
        return Quartiles.of(sketch, found)

    def _from_sketch(self, sketch: Sketch, added_rows: Real | int) -> Quartiles:
        return Quartiles.of(sketch, sketch.quantiles(self.options.positions))

    def _center_and_spread(self) -> tuple[Precise, Real]:
        return self.fitted.median, gap(self.fitted.high, self.fitted.low)


def robust(
    x: Data,
    *,
    quantile_range: tuple[float, float] = (25, 75),
    center: bool = True,
    scale: bool = True,
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit y = (x − median) / (the distance between the two percentiles of `quantile_range`).

    >>> print(scalers.robust([1, 2, 3, 4, 1000])([3, 5]))
    [0. 1.]
    """
    low, high = checked_fractions("robust", quantile_range)
    options = RobustOptions(center=bool(center), scale=bool(scale), low=low, high=high)
    return Robust.fit("robust", x, options, axis, axis_name)
