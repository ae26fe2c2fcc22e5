"""Standardization."""

from __future__ import annotations

from collections.abc import Hashable

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.affine import Affine, AffineOptions
from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, value
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.rows import Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.summaries import Moments


class ZScore(Affine[AffineOptions, Moments], kinds=["zscore"]):
    takes_weights = True

    @classmethod
    def _fit(cls, sample: Sample, options: AffineOptions) -> Moments:
        return sample.moments()

    def _center_and_spread(self) -> tuple[Precise, Real]:
        return self.fitted.mean, value(self.fitted.std) * SHRINK


def zscore(
    x: Data,
    *,
    axis: Axis | None = None,
    weights: Data | None = None,
    center: bool = True,
    scale: bool = True,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit y = (x − mean) / std, with the population's standard deviation.

    Args:
        x: A list, a NumPy or JAX array, a dictionary of columns, or a table of pandas, polars or Arrow.
            NaN is skipped. Dates count as seconds.
        axis: The axes that statistics are taken over. By default all but the last, which gives one
            scale for each column of a table or channel of an image. A 1-D x is a single column.
        weights: One for each row; or of x's rank, with size 1 on the features.
        center: Whether to subtract the mean.
        scale: Whether to divide.
        axis_name: A mapped axis over which the data is also spread.

    >>> scaler = scalers.zscore([[1.0, 10.0], [3.0, 30.0]])
    >>> print(scaler([[2.0, 40.0]]))
    [[0. 2.]]
    """
    return ZScore.fit("zscore", x, AffineOptions(center=bool(center), scale=bool(scale)), axis, axis_name, weights)
