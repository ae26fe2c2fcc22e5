"""The scalers of the form y = (x − center) / spread, which differ only in those two."""

from collections.abc import Hashable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.dtypes import widen
from jaxnorm.scalers import _sparse
from jaxnorm.scalers._precise import SHRINK, Precise, exact, gap, split, value
from jaxnorm.scalers._scaler import Scaler
from jaxnorm.scalers._summary import Sample, Summary, quantiles, summarize
from jaxnorm.scalers._table import Data, is_sparse

# The statistic that is the center, and the one or two whose distance is the spread.
_FORMS = {
    "zscore": ("mean", "std", None),
    "minmax": ("min", "max", "min"),
    "meannorm": ("mean", "max", "min"),
    "maxabs": (None, "peak", None),
    "robust": ("median", "high", "low"),
}


def settings(least: float = 0, most: float = 1, clip: bool = False, center: bool = True, scale: bool = True) -> Any:
    """The options are arrays, so that a checkpoint restores them too."""
    return least, most, clip, center, scale


class Affine(Scaler, kinds=tuple(_FORMS)):
    @classmethod
    def _measure(cls, kind: str, sample: Sample, settings: Any) -> Summary:
        if kind == "robust":
            return quantiles(sample, median=0.5, low=settings[5], high=settings[6])
        found = summarize(sample)
        if kind == "maxabs":
            xp = found["min"].__array_namespace__()
            found["peak"] = xp.where(-found["min"][0] > found["max"][0], -found["min"], found["max"])
        return {name: found[name] for name in ("count", *_FORMS[kind]) if name}

    def _terms(self) -> tuple[Precise, Any]:
        """The center, and the spread times SHRINK."""
        found, (_, _, _, centered, scaled, *_) = self.state["statistics"], self.state["settings"]
        center, upper, lower = map(found.get, _FORMS[self.kind])
        xp: Any = np if isinstance(upper, np.ndarray) else jnp
        spread = value(upper) * SHRINK if lower is None else gap(upper, lower)
        center = upper * 0 if center is None else center
        # A feature is constant, and gets the divisor 1, if it varies by no more than float64's rounding.
        # The cap spares integers, which are exact at any size.
        constant = spread <= xp.minimum(abs(center[0]) * (1e-15 * SHRINK), 1e-6 * SHRINK)
        spread = xp.where(constant | (scaled == 0), SHRINK, spread)
        return center * centered, xp.where(found["count"][0] > 0, spread, xp.nan)

    def _forward(self, x: Any, dtype: np.dtype) -> Any:
        (center, spread), (least, most, clip, *_) = self._terms(), self.state["settings"]
        if isinstance(center, np.ndarray):
            from jaxnorm.scalers import _host

            terms = _host.affine_terms(exact(center), (float(most) - float(least)) * SHRINK / spread)
            limits = (least, most) if clip else ()
            return _host.map_rows(
                lambda chunk, out: _host.affine(chunk, terms, out, least, *limits), x, self.table.reduced(x.ndim), dtype
            )
        y = gap(pieces_of(x), center) / spread * (most - least) + least
        return jnp.where(clip != 0, jnp.clip(y, least, most), y).astype(dtype)

    def _backward(self, y: Any) -> Any:
        (center, spread), (least, most, *_) = self._terms(), self.state["settings"]
        steps = (y - least) / (most - least) * spread
        return ((steps + center[2] * SHRINK + center[1] * SHRINK) + center[0] * SHRINK) / SHRINK

    def __call__(self, x: Data) -> Any:
        return self._rescale_sparse(x, -1) if self.kind == "maxabs" and is_sparse(x) else super().__call__(x)

    def inverse(self, y: Data) -> Any:
        return self._rescale_sparse(y, 1) if self.kind == "maxabs" and is_sparse(y) else super().inverse(y)

    def update(self, chunk: Data, **options: Any) -> Self:
        if self.kind == "maxabs" and is_sparse(chunk):
            self._check(chunk.shape, None)
            return self._with(_sparse.summarize(chunk, self.table, options.get("axis_name")))
        return super().update(chunk, **options)

    def _rescale_sparse(self, x: Data, power: int) -> Any:
        self._check(x.shape, None)
        return _sparse.rescale(x, self.table, self._concrete()._terms()[1] / SHRINK, power)


def pieces_of(x: Any) -> Any:
    """Data as the pieces of a precise number: one for floats, and more for integers and 64-bit host data."""
    if isinstance(x, np.ndarray):
        return jnp.asarray(split(x))
    if x.dtype.kind in "iu" and x.dtype.itemsize >= 4:
        low = x & 2047
        return [widen(x - low), widen(low)]
    return [widen(x)]


def zscore(
    x: Data,
    *,
    axis: Axis | None = None,
    weights: Data = None,
    center: bool = True,
    scale: bool = True,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit y = (x − mean) / std, with the population's standard deviation.

    Args:
        x: A list, a NumPy or JAX array, or a pandas table. NaN is skipped. Dates count as seconds.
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
    return Affine.fit("zscore", x, axis, axis_name, settings(center=center, scale=scale), weights)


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
    if len(feature_range) != 2 or not -np.inf < feature_range[0] < feature_range[1] < np.inf:
        raise ValueError(f"minmax: feature_range is {feature_range}. Pass two finite numbers, the smaller first.")
    return Affine.fit("minmax", x, axis, axis_name, settings(*feature_range, clip))


def meannorm(x: Data, *, axis: Axis | None = None, axis_name: Hashable = None) -> Scaler:
    """Fit y = (x − mean) / (max − min)."""
    return Affine.fit("meannorm", x, axis, axis_name, settings())


def maxabs(x: Data, *, axis: Axis | None = None, axis_name: Hashable = None) -> Scaler:
    """Fit y = x / max |x|. It also takes SciPy's CSR and CSC and JAX's BCOO, and returns the same kind."""
    if not is_sparse(x):
        return Affine.fit("maxabs", x, axis, axis_name, settings())
    table = _sparse.table_of(x, axis)
    return Affine.of("maxabs", table, _sparse.summarize(x, table, axis_name), settings(), x.dtype)


def fractions(caller: str, quantile_range: tuple[float, float]) -> tuple[float, float]:
    if len(quantile_range) != 2 or not 0 <= quantile_range[0] < quantile_range[1] <= 100:
        raise ValueError(
            f"{caller}: quantile_range is {quantile_range}. Pass two rising percentages, such as (25, 75)."
        )
    return quantile_range[0] / 100, quantile_range[1] / 100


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
    options = (*settings(center=center, scale=scale), *fractions("robust", quantile_range))
    return Affine.fit("robust", x, axis, axis_name, options)
