"""Quantiles: exact for data that comes in one piece, and from a sketch of fixed size for streams.

A sketch holds some of each feature's values, and how many values each stands for. Those are shared out over
the slots by rank, more finely towards both ends, as in Dunning's t-digest. A value that is stored is never
split up again, so the errors of many merges hardly add up. With no more values than slots, it holds them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from jaxnorm.scalers._core.fitted import SKETCH, Fitted, Options
from jaxnorm.scalers._core.lookup import along_first, collapsed_if_equal, search, take_precise
from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, gap, namespace, nudge, stored_dtype, value
from jaxnorm.scalers._core.rows import Ranks, Sample
from jaxnorm.scalers._core.summaries import Union

_MOST_SLOTS, _FEWEST_SLOTS = 2048, 64
_BUDGET = 1 << 22  # The slots of all features together, so that very wide data gets fewer for each.


class Positions(NamedTuple):
    """Places in sorted data: `beyond` of the way from the value of this rank to the next."""

    rank: Real
    beyond: Real


# Takes each feature's count to positions, which lie along a new first axis.
PositionsOf: TypeAlias = Callable[[Real], Positions]


def at_fractions(*fractions: Real | float) -> PositionsOf:
    """Quantiles that interpolate linearly, as NumPy's do."""

    def positions(count: Real) -> Positions:
        xp = namespace(count, *fractions)
        place = along_first(xp.asarray(fractions, count.dtype), count) * xp.maximum(count - 1, 0)
        return Positions(xp.floor(place), place - xp.floor(place))

    return positions


def checked_fractions(caller: str, quantile_range: tuple[float, float]) -> tuple[float, float]:
    if len(quantile_range) != 2 or not 0 <= quantile_range[0] < quantile_range[1] <= 100:
        raise ValueError(
            f"{caller}: quantile_range is {quantile_range}. Pass two rising percentages, such as (25, 75)."
        )
    return float(quantile_range[0]) / 100, float(quantile_range[1]) / 100


def _neighbours(positions_of: PositionsOf, count: Real) -> Real:
    rank = positions_of(count).rank
    return namespace(rank).concatenate([rank, rank + 1])


def _interpolated(neighbours: Precise, positions: Positions) -> Precise:
    below, above = neighbours[:, : len(positions.rank)], neighbours[:, len(positions.rank) :]
    return nudge(below, gap(above, below) * positions.beyond / SHRINK)


@functools.cache
def _shares(slots: int) -> np.ndarray:
    return np.sin(np.arange(1, slots + 1) / slots * np.pi / 2) ** 2


def _ends(slots: int, count: Real, used: int | None = None) -> Real:
    """How many values lie in each slot and those before it. With `used`, that many slots hold all values."""
    xp = namespace(count)
    one_each = xp.minimum(along_first(xp.arange(1, (used or slots) + 1, dtype=count.dtype), count), count)
    if used:
        return one_each
    return xp.where(
        count <= slots, one_each, xp.round(along_first(xp.asarray(_shares(slots), count.dtype), count) * count)
    )


def _weights(ends: Real) -> Real:
    return namespace(ends).concatenate([ends[:1], ends[1:] - ends[:-1]])


def _middles(ends: Real, weights: Real) -> Real:
    """The rank of the value that stands for each slot. The smallest and the largest value are kept."""
    xp = namespace(ends)
    middle = xp.where(ends == ends[-1], ends - 1, xp.floor(ends - weights / 2))
    return xp.where(ends == weights, 0, middle)


class Sketch(NamedTuple):
    members: Precise
    values: Precise  # in rising order along the axis after the pieces, apart from those of weight 0
    weights: Real

    def _values_at(self, ranks: Real) -> Precise:
        xp = namespace(self.weights)
        ends = xp.cumsum(self.weights, 0, np.float64 if xp is np else None)
        # In float32, a sum of many weights minus 1 can be that sum again.
        middles = xp.clip(ranks + 0.5, 0.5, xp.maximum(ends[-1], 0.5))
        return take_precise(self.values, xp.minimum(search(ends, middles, inclusive=False), len(ends) - 1))

    def quantiles(self, positions_of: PositionsOf) -> Precise:
        count = value(self.members)
        return _interpolated(self._values_at(_neighbours(positions_of, count)), positions_of(count))

    def merge(self, other: Sketch) -> Sketch:
        xp, slots = namespace(self.weights, other.weights), len(self.weights)
        values, weights = xp.concatenate([self.values, other.values], 1), xp.concatenate([self.weights, other.weights])
        order = np.argsort(value(values), 0, "stable") if xp is np else xp.lexsort(values[::-1], 0)
        weights = xp.take_along_axis(weights, order, 0).astype(np.float64 if xp is np else weights.dtype)
        both = Sketch(Union(self.members, other.members).count, take_precise(values, order), weights)

        # Each value goes whole into the slot that holds its middle.
        ends = xp.cumsum(weights, 0)
        slot = xp.minimum(search(_ends(slots, ends[-1]), ends - weights / 2, inclusive=True), slots - 1)
        features = weights[0].size
        flat = (slot * features + xp.arange(features).reshape(weights.shape[1:])).ravel()
        size = {"minlength" if xp is np else "length": slots * features}
        merged = xp.bincount(flat, weights.ravel(), **size).reshape(self.weights.shape)
        return Sketch(
            both.members, both._values_at(_middles(xp.cumsum(merged, 0), merged)), merged.astype(stored_dtype())
        )


def measure(sample: Sample, *wanted: PositionsOf) -> tuple[Sketch, list[Precise]]:
    """A sample's sketch, and its exact quantiles at each of `wanted`."""
    slots = min(max(_BUDGET // sample.table.size, _FEWEST_SLOTS), _MOST_SLOTS)
    used = max(sample.rows, 1) if sample.rows <= slots else None

    def middles(count: Real) -> Real:
        ends = _ends(slots, count, used)
        return ends - 1 if used else _middles(ends, _weights(ends))

    ranks: list[Ranks] = [middles, *(functools.partial(_neighbours, positions_of) for positions_of in wanted)]
    members, (values, *neighbours) = sample.order_statistics(*ranks)
    xp, count = namespace(members), collapsed_if_equal(value(members))
    weights = xp.broadcast_to(_weights(_ends(slots, count, used)).astype(stored_dtype()), values.shape[1:])
    empty = xp.zeros((3, slots - len(weights), *members.shape[1:]), weights.dtype)
    sketch = Sketch(
        members, xp.concatenate([values, empty], 1) if used else values, xp.concatenate([weights, empty[0]])
    )
    return sketch, [_interpolated(a, of(count)) for a, of in zip(neighbours, wanted, strict=True)]


class HasSketch(Protocol):
    @property
    def count(self) -> Precise: ...

    @property
    def sketch(self) -> Precise | None: ...

    @property
    def sketch_weights(self) -> Real | None: ...


def sketch_of(statistics: HasSketch) -> Sketch:
    assert statistics.sketch is not None and statistics.sketch_weights is not None
    return Sketch(statistics.count, statistics.sketch, statistics.sketch_weights)


O = TypeVar("O", bound=Options)  # noqa: E741
S = TypeVar("S", bound=NamedTuple)


class Sketched(Fitted[O, S]):
    """A scaler whose statistics have the fields of `HasSketch`, and can be found again from those."""

    aside = SKETCH

    def _from_sketch(self, sketch: Sketch, added_rows: Real | int) -> S:
        raise NotImplementedError

    def _rows_of(self, statistics: S) -> Real | int:
        """The rows that were seen, with those that had gaps, for a scaler that counts them."""
        return 0

    def _check_mergeable(self) -> None:
        if "sketch" not in self.state:
            raise ValueError(
                f"{self.kind}: its quantiles cannot be updated or merged, as it holds no sketch of its data. "
                "Layers, compact(), from_sklearn and files from jaxnorm 0.1 have none. Fit it again."
            )

    def _merged(self, other: S) -> S:
        return self._from_sketch(sketch_of(self.fitted).merge(sketch_of(other)), self._rows_of(other))  # type: ignore[arg-type]

    def _updated(self, sample: Sample) -> S:
        return self._from_sketch(sketch_of(self.fitted).merge(measure(sample)[0]), sample.rows)  # type: ignore[arg-type]
