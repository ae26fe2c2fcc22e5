"""Whitening: the linear map that gives the features the identity as their covariance."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from jaxnorm._arrays.axes import Axis
from jaxnorm._math.inverse_root import decompose
from jaxnorm._primitives.inverse_root import differentiable_decomposition
from jaxnorm.scalers._core.fitted import Fitted, Options
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import SHRINK, Precise, Real, choose, namespace, nan_where, split, value
from jaxnorm.scalers._core.reading import Data, Reading
from jaxnorm.scalers._core.rows import Batch, Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.summaries import Covariance

_METHODS = ("zca", "pca", "cholesky")
_MOST_FEATURES = 16384


@dataclasses.dataclass(frozen=True)
class WhitenOptions(Options):
    epsilon: float
    ddof: float


class Whitening(NamedTuple):
    count: Precise  # type: ignore[assignment]
    mean: Precise
    covariance: Precise
    rounding: Precise  # as `Sample.rounding`
    matrices: Precise  # the whitening matrix and its inverse, which act on rows from the right


def _whitening_matrix(kind: str, covariance: Real, noise: Real, std: Real) -> Real:
    xp = namespace(covariance)
    matrix: Real
    vectors: Real
    if isinstance(covariance, np.ndarray):
        matrix, vectors, _, _ = decompose(covariance, np.asarray(noise))
    else:
        matrix, vectors = differentiable_decomposition(covariance, xp.asarray(noise), kind == "whiten_pca")
    if kind == "whiten_pca":  # Each component's largest entry is positive, as in scikit-learn.
        return matrix @ (vectors * xp.sign(vectors[xp.abs(vectors).argmax(0), xp.arange(len(vectors))]))
    if kind == "whiten_cholesky":  # With W⁻¹ = Q R, the matrix W Q = R⁻¹ is triangular and still whitens.
        q, r = xp.linalg.qr(xp.linalg.inv(matrix * std[:, None]))
        return xp.triu(matrix @ (q * xp.sign(xp.diag(r))))
    return matrix


def _solved(kind: str, found: Covariance, rounding: Precise, options: WhitenOptions) -> Whitening:
    xp, count, covariance = namespace(*found), value(found.count), value(found.covariance)
    of_values, of_sums = value(rounding)
    noise = (of_values * value(found.mean).ravel()) ** 2 + covariance.diagonal() * (of_values**2 + of_sums)
    covariance = covariance * (count / choose(count > options.ddof, count - options.ddof, 1))
    covariance = covariance + options.epsilon * xp.eye(len(covariance), dtype=covariance.dtype)
    # Inverting in units of each feature's deviation keeps the digits of the small ones.
    std = xp.sqrt(xp.where(covariance.diagonal() > noise, covariance.diagonal(), 1))
    matrix = _whitening_matrix(kind, covariance, noise, std)
    matrices = xp.array([matrix, xp.linalg.inv(matrix * std[:, None]) * std]) + nan_where(~(count > 0))
    return Whitening(*found, rounding, split(matrices))


class Whiten(Fitted[WhitenOptions, Whitening], kinds=[f"whiten_{method}" for method in _METHODS]):
    aside = ("matrices",)
    mixes_features = True

    @classmethod
    def _fit(cls, sample: Sample, options: WhitenOptions) -> Whitening:
        if len(sample.table.features) != 1 or sample.table.size > _MOST_FEATURES:
            raise ValueError(
                f"whiten: axis leaves the features {sample.table.shape}. "
                f"Reshape x so that one axis holds them all, and at most {_MOST_FEATURES}."
            )
        return _solved(sample.kind, sample.covariance(), split(np.array(sample.rounding)), options)

    def _joined(self, more: Covariance, rounding: Precise) -> Whitening:
        own = self.fitted
        rounding = namespace(own.rounding, rounding).where(rounding[0] > own.rounding[0], rounding, own.rounding)
        return _solved(self.kind, Covariance(*own[:3]).merge(more), rounding, self.options)

    def _updated(self, sample: Sample) -> Whitening:
        return self._joined(sample.covariance(), split(np.array(sample.rounding)))

    def _merged(self, other: Whitening) -> Whitening:
        return self._joined(Covariance(*other[:3]), other.rounding)

    def _spoiled(self) -> Real:
        return np.isnan(self.fitted.mean[0])

    def _check_fit(self, sample: Reading) -> None:
        if self.fitted.count[0] == 0:
            x = np.asarray(sample.values)
            empty = np.isnan(x).all(self.table.reduced(x.ndim))
            cause = f"{self.table.feature(empty)} has no values" if empty.any() else "every row has a gap"
            raise ValueError(f"whiten: {cause}, and rows with a gap are skipped. Drop or fill such columns.")

    def _extent(self) -> Extent:
        return Extent(
            self.fitted.mean, (self.fitted.covariance[0].diagonal() ** 0.5).reshape(self.table.shape) * SHRINK
        )

    def _forward(self, x: Batch) -> Reading:
        matrix = value(self.fitted.matrices[:, 0])
        terms = self.fitted.covariance[0].diagonal() @ (matrix * matrix)  # The sum itself has variance 1.
        return x.mix(self.fitted.mean, matrix, inverse=False, cancels=terms.max() > 25)

    def _backward(self, y: Batch) -> Reading:
        return y.mix(self.fitted.mean, value(self.fitted.matrices[:, 1]), inverse=True)


def whiten(
    x: Data,
    *,
    method: Literal["zca", "pca", "cholesky"] = "zca",
    epsilon: float = 0.0,
    ddof: int = 0,
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit y = (x − mean) · W, where Wᵀ (Σ + ε I) W = I.

    The columns may have any scales. A direction in which the data holds only rounding noise is treated as a constant
    feature, and is not amplified. A row with a NaN is skipped in fitting, and is all NaN when transformed.

    Args:
        method: "zca" stays closest to x; "pca" gives the principal components, largest first;
            "cholesky" makes each feature depend only on those before it.
        epsilon: Added to each variance.
        ddof: 0 whitens the population's covariance; 1 the sample's, as scikit-learn's PCA does.

    >>> x = np.array([[1.0, 2.0], [2.0, 1.0], [3.0, 6.0], [4.0, 3.0]])
    >>> print(abs(np.cov(scalers.whiten(x)(x).T, bias=True)).round(4))
    [[1. 0.]
     [0. 1.]]
    """
    if method not in _METHODS or not epsilon >= 0:
        raise ValueError(f"whiten: method={method!r} and epsilon={epsilon}. Pass one of {_METHODS}, and 0 or more.")
    return Whiten.fit(f"whiten_{method}", x, WhitenOptions(float(epsilon), float(ddof)), axis, axis_name)
