"""Mean normalization."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.affine import Affine, AffineOptions
from jaxnorm.scalers._core.precise import Precise, Real, gap
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.rows import Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.summaries import Union


class MeanAndRange(NamedTuple):
    count: Precise  # type: ignore[assignment]
    mean: Precise
    min: Precise
    max: Precise

    def merge(self, other: MeanAndRange) -> MeanAndRange:
        union = Union(self.count, other.count)
        mean, _ = union.mean(self.mean, other.mean)
        return MeanAndRange(union.count, mean, union.smallest(self.min, other.min), union.largest(self.max, other.max))


class MeanNorm(Affine[AffineOptions, MeanAndRange], kinds=["meannorm"]):
    @classmethod
    def _fit(cls, sample: Sample, options: AffineOptions) -> MeanAndRange:
        extremes = sample.extremes()
        return MeanAndRange(extremes.count, sample.moments().mean, extremes.min, extremes.max)

    def _center_and_spread(self) -> tuple[Precise, Real]:
        return self.fitted.mean, gap(self.fitted.max, self.fitted.min)


def meannorm(x: Data, *, axis: Axis | None = None, axis_name: Hashable = None) -> Scaler:
    """Fit y = (x − mean) / (max − min)."""
    return MeanNorm.fit("meannorm", x, AffineOptions(), axis, axis_name)
