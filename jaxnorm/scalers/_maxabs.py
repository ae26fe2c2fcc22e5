"""Scaling by the largest magnitude, which keeps a sparse matrix sparse."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Self, cast

from jax import Array

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core import sparse
from jaxnorm.scalers._core.affine import Affine, AffineOptions
from jaxnorm.scalers._core.fitted import layout_for_fit
from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, namespace, value
from jaxnorm.scalers._core.reading import Data, is_sparse
from jaxnorm.scalers._core.rows import Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.sparse import Sparse
from jaxnorm.scalers._core.summaries import Union


class Peak(NamedTuple):
    count: Precise  # type: ignore[assignment]
    peak: Precise

    def merge(self, other: Peak) -> Peak:
        union = Union(self.count, other.count)
        return Peak(union.count, union.largest(self.peak, other.peak))


class MaxAbs(Affine[AffineOptions, Peak], kinds=["maxabs"]):
    @classmethod
    def _fit(cls, sample: Sample, options: AffineOptions) -> Peak:
        count, least, most = sample.extremes()
        return Peak(count, namespace(count).where(-least[0] > most[0], -least, most))

    def _center_and_spread(self) -> tuple[Precise, Real]:
        peak = self.fitted.peak
        return namespace(peak).zeros_like(peak), value(peak) * SHRINK

    def _rescale(self, x: Sparse, power: int) -> Array:
        self.table.check_shape(self.kind, x.shape)
        return cast(Array, sparse.rescale(x, self.table, (self._usable() or self).line.spread / SHRINK, power))

    def __call__(self, x: Data) -> Array:
        return self._rescale(cast(Sparse, x), -1) if is_sparse(x) else super().__call__(x)

    def inverse(self, y: Data) -> Real:
        return self._rescale(cast(Sparse, y), 1) if is_sparse(y) else super().inverse(y)

    def update(self, chunk: Data, *, weights: Data | None = None, axis_name: Hashable = None) -> Self:
        if not is_sparse(chunk) or weights is not None:  # The weights are refused there.
            return super().update(chunk, weights=weights, axis_name=axis_name)
        x = cast(Sparse, chunk)
        self.table.check_shape(self.kind, x.shape)
        more = Peak(*sparse.peaks(x, self.table, axis_name))
        return self.merge(self.of(self.kind, self.table._replace(names=None), AffineOptions(), more, x.dtype.itemsize))


def maxabs(x: Data, *, axis: Axis | None = None, axis_name: Hashable = None) -> Scaler:
    """Fit `y = x / max |x|`. It also takes SciPy's CSR and CSC and JAX's BCOO, and returns the same kind."""
    if not is_sparse(x):
        return MaxAbs.fit("maxabs", x, AffineOptions(), axis, axis_name)
    matrix = cast(Sparse, x)
    table = layout_for_fit("maxabs", matrix.shape, axis, axis_name, None)
    peak = Peak(*sparse.peaks(matrix, table, axis_name))
    return MaxAbs.of("maxabs", table, AffineOptions(), peak, matrix.dtype.itemsize)
