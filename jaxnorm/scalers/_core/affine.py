"""Scalers of the form y = (x − center) / spread, which differ only in those two."""

import dataclasses
import functools
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from jaxnorm.scalers._core.fitted import Fitted, Options
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import SHRINK, Parts, Precise, Real, choose, plus
from jaxnorm.scalers._core.reading import Reading
from jaxnorm.scalers._core.rows import Batch, Line


@dataclasses.dataclass(frozen=True)
class AffineOptions(Options):
    least: float = 0  # the y of the center
    most: float = 1  # the y of the center plus the spread
    clip: bool = False  # whether y is held between those two
    center: bool = True
    scale: bool = True


O = TypeVar("O", bound=AffineOptions)  # noqa: E741
S = TypeVar("S", bound=NamedTuple)


def checked_range(caller: str, feature_range: tuple[float, float]) -> tuple[float, float]:
    if len(feature_range) != 2 or not -np.inf < feature_range[0] < feature_range[1] < np.inf:
        raise ValueError(f"{caller}: feature_range is {feature_range}. Pass two finite numbers, the smaller first.")
    return float(feature_range[0]), float(feature_range[1])


class Affine(Fitted[O, S]):
    has_range: ClassVar[bool] = False  # whether its function offers the options `least`, `most` and `clip`

    def _center_and_spread(self) -> tuple[Precise, Real]:
        """The spread is times SHRINK, as `gap` gives it."""
        raise NotImplementedError

    @functools.cached_property
    def _measured(self) -> Extent:
        (center, spread), options = self._center_and_spread(), self.options
        # A feature is constant if it varies by no more than float64's rounding.
        # The cap spares integers, which are exact at any size.
        varies = (spread > abs(center[0]) * (1e-15 * SHRINK)) | (spread > 1e-6 * SHRINK)
        return Extent(center * options.center, spread * varies * options.scale)

    def _extent(self) -> Extent:
        return self._measured

    @functools.cached_property
    def line(self) -> Line:
        (center, spread), options = self._measured, self.options
        spread = spread + (spread == 0) * SHRINK + self._unseen()  # A constant feature gets the divisor 1.
        if not self.has_range:
            return Line(center, spread)
        lowest, highest = choose(options.clip, options.least, -np.inf), choose(options.clip, options.most, np.inf)
        return Line(center, spread, options.most - options.least, options.least, lowest, highest)

    def _forward(self, x: Batch) -> Reading:
        return x.affine(self.line)

    def _backward(self, y: Batch) -> Reading:
        line = self.line

        def restore(y: Parts) -> Parts:
            return (plus((y[0] - line.shift) / line.width * line.spread, line.center),)

        return y.map(restore)
