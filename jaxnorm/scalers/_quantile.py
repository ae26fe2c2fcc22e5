"""The quantile transform: each value becomes its rank among the fitted data."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from types import ModuleType
from typing import Literal, NamedTuple

import jax.scipy.special
import numpy as np

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.fitted import Options
from jaxnorm.scalers._core.lookup import along_first, search, take
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import SHRINK, Parts, Precise, Real, gap, namespace, nan_where, split, value
from jaxnorm.scalers._core.reading import Data, Reading
from jaxnorm.scalers._core.rows import Batch, Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.sketch import Positions, PositionsOf, Sketch, Sketched, measure

_KNOTS = 1000
_TAIL = 1e-7  # The normal output is held at this probability, about ±5.2, so that it stays finite.


class Knots(NamedTuple):
    count: Precise  # type: ignore[assignment]
    rows: Precise  # With fewer rows than knots, only that many knots are in use, and the others repeat the last.
    quantiles: Precise  # at even steps of probability, along the axis after the pieces
    sketch: Precise | None = None
    sketch_weights: Real | None = None


def _steps(rows: Real | int, knots: int) -> Real:
    return namespace(rows).clip(rows, 2, knots) - 1


def _evenly(rows: Real | int, knots: int) -> PositionsOf:
    def positions(count: Real) -> Positions:
        # Whole numbers keep a knot exactly on a value where it should be, so that ties stay ties.
        xp, steps = namespace(count, rows), _steps(rows, knots)
        number = xp.minimum(along_first(xp.arange(knots, dtype=count.dtype), count), steps)
        last = xp.maximum(count - 1, 0)
        stride = xp.floor(last / steps)
        rest = number * (last - stride * steps)
        extra = xp.floor((rest + 0.5) / steps)
        return Positions(number * stride + extra, (rest - extra * steps) / steps)

    return positions


def _special(xp: ModuleType) -> ModuleType:
    import scipy.special

    return scipy.special if xp is np else jax.scipy.special


class Quantile(Sketched[Options, Knots], kinds=["quantile_uniform", "quantile_normal"]):
    @classmethod
    def _fit(cls, sample: Sample, options: Options) -> Knots:
        sketch, (found,) = measure(sample, _evenly(sample.rows, _KNOTS))
        return Knots(sketch.members, split(float(sample.rows)), found, sketch.values, sketch.weights)

    def _rows_of(self, statistics: Knots) -> Real:
        return value(statistics.rows)

    def _from_sketch(self, sketch: Sketch, added_rows: Real | int) -> Knots:
        rows = value(self.fitted.rows) + added_rows
        found = sketch.quantiles(_evenly(rows, self.fitted.quantiles.shape[1]))
        return Knots(sketch.members, split(rows), found, sketch.values, sketch.weights)

    def _extent(self) -> Extent:
        knots = self.fitted.quantiles
        return Extent(knots[:, 0], gap(knots[:, -1], knots[:, 0]))

    @functools.cached_property
    def _last(self) -> Real:
        """The index of the last knot in use."""
        return _steps(value(self.fitted.rows), self.fitted.quantiles.shape[1])

    @functools.cached_property
    def _knots(self) -> Real:
        return value(self.fitted.quantiles)

    @functools.cached_property
    def _unseen(self) -> Real:
        return nan_where(~(self.fitted.count[0] > 0))

    def _comparable(self, parts: Parts, reading: Reading) -> tuple[Real, Real]:
        """x and the knots, rounded alike, so that a value that tied in the fit still ties."""
        knots, xp = self.fitted.quantiles, namespace(*parts)
        if len(parts) > 1 and not reading.computed:
            return gap(parts, knots[:, 0]), gap(knots, knots[:, :1])
        if xp is not np or reading.computed:
            return parts[0] * SHRINK, self._knots.astype(parts[0].dtype) * SHRINK
        if reading.source.kind == "f" and min(reading.source.itemsize, self._array("data_bytes")) <= 4:
            return parts[0].astype(np.float32) * np.float64(SHRINK), knots[0] * np.float64(SHRINK)
        return parts[0] * SHRINK, self._knots * SHRINK

    def _forward(self, x: Batch) -> Reading:
        last, unseen = self._last, self._unseen

        def scale(parts: Parts) -> Parts:
            xp, (values, knots) = namespace(*parts), self._comparable(parts, x.reading)
            slack = xp.abs(values) * 5e-7 if x.reading.computed and values.dtype == np.float32 else 0
            # Between two knots the place is interpolated. On a run of equal ones it is the run's middle.
            upto = search(knots, values + slack, inclusive=True)
            index = xp.maximum(upto - 1, 0)
            start = take(knots, index)
            if values.size <= knots.size:
                below = search(knots, values - slack, inclusive=False)
            else:  # It costs less to look up where each knot's run begins.
                first = take(search(knots, knots, inclusive=False), index)
                below = xp.where(start < values - slack, upto, first)
            width = take(knots, xp.minimum(upto, len(knots) - 1)) - start
            beyond = xp.where(width > 0, values - start, 0) / xp.where(width > 0, width, 1)
            place = xp.where(upto > below, (below + index).astype(values.dtype) / 2, index.astype(values.dtype))
            inner = (below > 0) & (upto < len(knots))
            place, beyond = xp.where(inner, place, xp.where(below > 0, last, 0)), xp.where(inner, beyond, 0)
            if self.kind == "quantile_uniform":
                return ((place + beyond) / last + unseen,)
            # Counting from the nearer end keeps the digits of the upper tail.
            lower, upper = (place + beyond) / last, ((last - place) - beyond) / last
            depth = _special(xp).ndtri(xp.maximum(xp.where(lower < upper, lower, upper), _TAIL))
            return (xp.where(lower < upper, depth, -depth) + unseen,)

        return x.map(scale)

    def _backward(self, y: Batch) -> Reading:
        knots, last, unseen = self._knots, self._last, self._unseen

        def restore(parts: Parts) -> Parts:
            xp, y = namespace(*parts), parts[0]
            if self.kind == "quantile_uniform":
                upper = y > 0.5
                tail = xp.where(upper, 1 - y, y)
            else:
                upper = y > 0
                tail = _special(xp).ndtr(xp.where(upper, -y, y))
            depth = xp.where(tail > 1.01 * _TAIL, tail, 0) * last
            whole, direction = xp.floor(depth), xp.where(upper, -1, 1)
            index = xp.where(upper, last - whole, whole).astype(np.int32)
            start, end = take(knots, index), take(knots, index + direction)
            return (start + (end * SHRINK - start * SHRINK) * (depth - whole) / SHRINK + unseen,)

        return y.map(restore)


def quantile(
    x: Data, *, output: Literal["uniform", "normal"] = "uniform", axis: Axis | None = None, axis_name: Hashable = None
) -> Scaler:
    """Fit the map of each feature's distribution onto the uniform one from 0 to 1, or onto the standard normal.

    It interpolates linearly between 1,000 quantiles, or between all values if there are fewer rows. Equal values
    get the middle of their ranks. The smallest and largest, and all beyond, get 0 and 1, or about ±5.2.

    >>> print(scalers.quantile([1, 2, 4, 8, 1000])([2, 3, 8]))
    [0.25  0.375 0.75 ]
    """
    if output not in ("uniform", "normal"):
        raise ValueError(f"quantile: output={output!r} is unknown. Pass 'uniform' or 'normal'.")
    return Quantile.fit(f"quantile_{output}", x, Options(), axis, axis_name)
