"""Scaling onto a range."""

from __future__ import annotations

from collections.abc import Hashable

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.affine import Affine, AffineOptions, checked_range
from jaxnorm.scalers._core.precise import Precise, Real, gap
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.rows import Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.summaries import Extremes


class MinMax(Affine[AffineOptions, Extremes], kinds=["minmax"]):
    has_range = True

    @classmethod
    def _fit(cls, sample: Sample, options: AffineOptions) -> Extremes:
        return sample.extremes()

    def _center_and_spread(self) -> tuple[Precise, Real]:
        return self.fitted.min, gap(self.fitted.max, self.fitted.min)


def minmax(
    x: Data,
    *,
    feature_range: tuple[float, float] = (0, 1),
    clip: bool = False,
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit the map of each feature's minimum and maximum onto `feature_range`; `clip` keeps new data inside it.

    >>> print(scalers.minmax([1, 2, 5])([1, 2, 9]))
    [0.   0.25 2.  ]
    """
    return MinMax.fit("minmax", x, AffineOptions(*checked_range("minmax", feature_range), bool(clip)), axis, axis_name)
