"""The quantile transform: each value becomes its rank among the fitted data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Literal, NamedTuple

import numpy as np

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.fitted import Options
from jaxnorm.scalers._core.lookup import along_first, search, take
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import SHRINK, Parts, Precise, Real, gap, namespace, split, value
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
    """These are slow to import, and only the normal output needs them."""
    import jax.scipy.special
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

    def _comparable(self, x: Batch) -> tuple[Callable[[Parts], Real], Real]:
        """A function of x's parts, and the knots, which round alike. So a value that tied in the fit still ties."""
        knots, reading = self.fitted.quantiles, x.reading
        if isinstance(knots, np.ndarray):
            narrowest = min(reading.source.itemsize, self._array("data_bytes"))
            if reading.source.kind == "f" and narrowest <= 4 and not reading.computed:
                return lambda parts: parts[0].astype(np.float32) * np.float64(SHRINK), knots[0] * np.float64(SHRINK)
        elif (reading.lower or reading.source.kind in "iu") and not reading.computed:
            return lambda parts: gap(parts, knots[:, 0]), gap(knots, knots[:, :1])
        elif reading.values.dtype != np.float64:
            return lambda parts: parts[0] * SHRINK, self._knots.astype(np.float32) * SHRINK
        return lambda parts: parts[0] * SHRINK, self._knots * SHRINK

    def _forward(self, x: Batch) -> Reading:
        (comparable, knots), last, unseen = self._comparable(x), self._last, self._unseen()
        xp = namespace(knots)

        def middle_of_run(index: Real, knot: Real) -> Real:
            """The place of a value that equals a knot, and maybe those before it too."""
            first = search(knots, knot, inclusive=False)
            return xp.where(first == 0, 0, xp.where(index == len(knots) - 1, last, (first + index) / 2)).astype(
                knots.dtype
            )

        # For a large batch it costs less to find that place once for each knot.
        is_large = isinstance(x.reading.values.size, int) and x.reading.values.size > knots.size
        middles = middle_of_run(along_first(np.arange(len(knots)), knots[0]), knots) if is_large else None

        def scale(parts: Parts) -> Parts:
            values = comparable(parts)
            slack = xp.abs(values) * 5e-7 if x.reading.computed and values.dtype == np.float32 else None
            upto = search(knots, values if slack is None else values + slack, inclusive=True)
            index = xp.maximum(upto - 1, 0)
            start = take(knots, index)
            excess, width = xp.where(upto < len(knots), values - start, 0), take(knots, index + 1) - start
            between = excess > (0 if slack is None else slack)
            place = xp.where(between, index, middle_of_run(index, start) if middles is None else take(middles, index))
            beyond = xp.where(between | (place > 0), excess, 0) / xp.where(width > 0, width, 1)
            if self.kind == "quantile_uniform":
                return ((place + beyond) / last + unseen,)
            # Counting from the nearer end keeps the digits of the upper tail.
            lower, upper = (place + beyond) / last, ((last - place) - beyond) / last
            depth = _special(xp).ndtri(xp.maximum(xp.where(lower < upper, lower, upper), _TAIL))
            return (xp.where(lower < upper, depth, -depth) + unseen,)

        return x.map(scale)

    def _backward(self, y: Batch) -> Reading:
        knots, last, unseen = self._knots, self._last, self._unseen()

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
