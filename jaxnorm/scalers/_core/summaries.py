"""What is measured of each feature, and how the measurements of two sets give those of their union."""

from __future__ import annotations

from typing import NamedTuple

from jaxnorm._math.merging import recentred
from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, gap, namespace, nudge, root, value


class Union:
    """Two sets, of which the larger moves towards the smaller by a step. Precise numbers never round that away."""

    def __init__(self, first_count: Precise, second_count: Precise) -> None:
        self.xp = namespace(first_count, second_count)
        self._swap = value(second_count) > value(first_count)
        larger, smaller = self.ordered(first_count, second_count)
        self._added = value(smaller)
        self.count = nudge(larger, self._added)
        self.share = self._added / self.xp.where(self._added > 0, value(self.count), 1)  # of the smaller set

    def ordered(self, first: Precise, second: Precise) -> tuple[Precise, Precise]:
        """A statistic of the larger set, and of the smaller."""
        return self.xp.where(self._swap, second, first), self.xp.where(self._swap, first, second)

    def mean(self, first: Precise, second: Precise) -> tuple[Precise, Real]:
        """The mean of the union, and the `gap` between the two means."""
        own, other = self.ordered(first, second)
        apart = gap(other, own)
        return nudge(own, self.share * apart / SHRINK), apart

    def largest(self, first: Precise, second: Precise) -> Precise:
        """The larger of two extremes. That of an empty set does not count."""
        own, other = self.ordered(first, second)
        return self.xp.where((self._added != 0) & ~(gap(other, own) <= 0), other, own)

    def smallest(self, first: Precise, second: Precise) -> Precise:
        return -self.largest(-first, -second)


class Extremes(NamedTuple):
    count: Precise  # type: ignore[assignment]
    min: Precise
    max: Precise

    def merge(self, other: Extremes) -> Extremes:
        union = Union(self.count, other.count)
        return Extremes(union.count, union.smallest(self.min, other.min), union.largest(self.max, other.max))


class Moments(NamedTuple):
    count: Precise  # type: ignore[assignment]
    mean: Precise
    std: Precise

    def merge(self, other: Moments) -> Moments:
        union = Union(self.count, other.count)
        xp, (mean, apart), (std, other_std) = (
            union.xp,
            union.mean(self.mean, other.mean),
            union.ordered(self.std, other.std),
        )
        # In units of the largest of the three, no square overflows or underflows.
        own, added = value(std) * SHRINK, value(other_std) * SHRINK
        unit = xp.maximum(xp.maximum(own, added), abs(apart))
        unit = xp.where(unit > 0, unit, 1)
        own, added, apart = own / unit, added / unit, apart / unit
        growth = union.share * recentred(1 - union.share, 0 * apart, added * added - own * own, apart)[1]
        both = own + root(own * own + growth)
        return Moments(union.count, mean, nudge(std, growth / xp.where(both > 0, both, 1) * unit / SHRINK))


class Covariance(NamedTuple):
    count: Precise  # type: ignore[assignment]
    mean: Precise
    covariance: Precise

    def merge(self, other: Covariance) -> Covariance:
        union = Union(self.count, other.count)
        (mean, apart), (own, added) = (
            union.mean(self.mean, other.mean),
            union.ordered(self.covariance, other.covariance),
        )
        between = union.xp.outer(apart, apart) / SHRINK**2 * (1 - union.share)
        return Covariance(union.count, mean, nudge(own, union.share * (gap(added, own) / SHRINK + between)))
