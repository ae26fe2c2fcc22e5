"""A scaler from statistics that were published, or computed elsewhere."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxnorm.scalers._core.affine import Affine, AffineOptions, checked_range
from jaxnorm.scalers._core.labels import in_fitted_order, names_from
from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, gap, is_concrete, namespace, nan_where, split, value
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.table import Table, fingerprints


class Given(NamedTuple):
    """Either the first two, or the last two."""

    mean: Precise | None = None
    std: Precise | None = None
    low: Precise | None = None
    high: Precise | None = None


class FromStatistics(Affine[AffineOptions, Given], kinds=["from_statistics"]):
    learns = False
    has_range = True

    def _center_and_spread(self) -> tuple[Precise, Real]:
        mean, std, low, high = self.fitted
        if mean is not None and std is not None:
            return mean, value(std) * SHRINK
        assert low is not None and high is not None
        return low, gap(high, low)

    def _unseen(self) -> Real:
        """Traced statistics cannot be refused."""
        return nan_where(~(self._center_and_spread()[1] >= 0))

    def _check_mergeable(self) -> None:
        raise ValueError(
            "from_statistics: it does not know how many rows its statistics stand for, so it takes no more."
        )


def _aligned(given: dict[str, Data]) -> tuple[Table, list[Real]]:
    """The two arrays in one shape and one order of labels."""
    names = next(filter(None, (names_from(a, "from_statistics") for a in given.values())), None)
    named = Table((), (), names)
    arrays = [in_fitted_order(a, fingerprints(names), named, f"from_statistics: {name}") for name, a in given.items()]
    try:
        shape = np.broadcast_shapes(*(a.shape for a in arrays))
    except ValueError:
        shapes = " and ".join(f"{name} has shape {a.shape}" for name, a in zip(given, arrays, strict=True))
        raise ValueError(f"from_statistics: {shapes}. Pass one value for each feature, or one for all.") from None
    # An axis of size 1 broadcasts, as in NumPy. A single label still names a column.
    shared = tuple(i + 1 for i, size in enumerate(shape) if size == 1 and names is None)
    table = Table.of("from_statistics", (1, *shape), (0, *shared), names)._replace(single_column=False)
    return table, [namespace(a).broadcast_to(a, shape).reshape(table.shape) for a in arrays]


def from_statistics(
    *,
    mean: Data | None = None,
    std: Data | None = None,
    low: Data | None = None,
    high: Data | None = None,
    feature_range: tuple[float, float] | None = None,
    clip: bool = False,
) -> Scaler:
    """y = (x − mean) / std; or the map of `low` and `high` onto `feature_range`, which is (0, 1) by default.

    Each statistic broadcasts against the data as in NumPy, so channels-first images take the shape (3, 1, 1).
    A Series or a dictionary names the columns. A feature with no spread gets the divisor 1.

    Args:
        clip: With bounds, whether to keep y inside `feature_range`.

    >>> scaler = scalers.from_statistics(low=[0, -10], high=[4, 10], feature_range=(-1, 1))
    >>> print(scaler([1, 5]), scaler.inverse([1, 0]))
    [-0.5  0.5] [4. 0.]
    """
    arguments = {"mean": mean, "std": std, "low": low, "high": high}
    given = {name: a for name, a in arguments.items() if a is not None}
    if list(given) not in (["mean", "std"], ["low", "high"]):
        raise TypeError(f"from_statistics: it was given {list(given)}. Pass mean and std, or low and high.")
    if mean is not None and (feature_range is not None or clip):
        raise TypeError("from_statistics: feature_range and clip go with low and high, not with mean and std.")
    options = AffineOptions(*checked_range("from_statistics", (0, 1) if feature_range is None else feature_range), clip)
    table, arrays = _aligned(given)
    data_bytes = 4
    if is_concrete(arrays):
        first, second = arrays = [np.asarray(a) for a in arrays]
        spread = second if mean is not None else second.astype(np.float64) - first
        bad = ~(np.isfinite(first) & np.isfinite(second) & (spread >= 0))
        if bad.any():
            rule = "std ≥ 0" if mean is not None else "low ≤ high"
            raise ValueError(f"from_statistics: {table.feature(bad)} needs finite statistics with {rule}.")
        # Only statistics that float32 would blur make `inverse` return float64.
        data_bytes = 8 if first.itemsize == 8 and ((np.abs(first) > 1000 * spread) & (spread > 0)).any() else 4
    statistics = Given(**{name: split(a) for name, a in zip(given, arrays, strict=True)})
    return FromStatistics.of("from_statistics", table, options, statistics, data_bytes).marked()
