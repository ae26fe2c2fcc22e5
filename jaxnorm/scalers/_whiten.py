"""Whitening: the linear map that gives the features the identity as their covariance."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.axes import Axes, Axis
from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._math import covariance as formulas
from jaxnorm._math.collectives import Devices
from jaxnorm._math.inverse_root import inverse_root, matmul, roots, spectrum
from jaxnorm._primitives.inverse_root import inverse_root as differentiable_inverse_root
from jaxnorm.scalers._affine import pieces_of
from jaxnorm.scalers._precise import SHRINK, exact, gap, split, stored_dtype, value
from jaxnorm.scalers._scaler import Scaler, result_dtype
from jaxnorm.scalers._summary import Sample, Summary, summarize
from jaxnorm.scalers._table import Data

_METHODS = ("zca", "pca", "cholesky")
_MOST_FEATURES = 16384


def _measure_on_host(sample: Sample) -> Summary:
    from jaxnorm.scalers import _host

    rows, _ = sample.rows()
    size = rows.shape[1]

    def products(part: slice, terms: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        deviations = _host.affine(rows[part], terms, np.empty(rows[part].shape))
        sums = np.ones(len(deviations)) @ deviations
        if not np.isfinite(sums).all():
            summarize(sample._replace(x=rows[part], table=sample.table._replace(features=(-1,))))  # refuses infinity
            deviations = deviations[~np.isnan(deviations).any(1)]
            sums = deviations.sum(0)
        return len(deviations), sums, deviations.T @ deviations

    parts = _host.chunks(rows, for_blas=True)
    with np.errstate(invalid="ignore"):
        # The mean of one chunk is near enough to sum around.
        complete = next((part for part in parts if not np.isnan(rows[part]).all(0).any()), parts[0])
        origin = _host.summarize(rows[complete], None)[1]
        terms, count, sums, squares = _host.affine_terms(origin, 1), 0, np.zeros(size), np.zeros((size, size))
        for part in parts:
            more = products(part, terms)
            count, sums, squares = count + more[0], sums + more[1], squares + more[2]
    shift = sums / max(count, 1)
    covariance = squares / max(count, 1) - np.outer(shift, shift)
    sample.check_extremes(np.zeros(size), np.diag(covariance))
    return {
        "count": split(count),
        "mean": split(origin + shift).reshape(3, *sample.table.shape),
        "covariance": split(covariance),
    }


@functools.partial(jax.jit, static_argnums=(3, 4))
def _covariance(x: Array, mean: Array, count: Array, axes: Axes, axis_name: Hashable) -> Array:
    mean = lax.expand_dims(mean, range(1, x.ndim + 2 - mean.ndim))
    deviations = jnp.where(jnp.isnan(x), 0, gap([jnp.nan_to_num(x, posinf=np.inf, neginf=-np.inf)], mean) / SHRINK)
    return formulas.covariance(deviations, axes, count, Devices(axis_name))


def _measure_on_device(sample: Sample) -> Summary:
    x = sample.on_device()
    x = jnp.where(jnp.isnan(x).any(sample.table.features, keepdims=True), jnp.nan, x)
    found = summarize(sample._replace(x=x))
    count = found["count"].max(tuple(range(1, found["count"].ndim)))
    covariance = _covariance(x, found["mean"], count[0], sample.axes, sample.axis_name)
    return {"count": count, "mean": found["mean"], "covariance": split(covariance)}


class Whiten(Scaler, kinds=[f"whiten_{method}" for method in _METHODS]):
    @classmethod
    def _measure(cls, kind: str, sample: Sample, settings: Any) -> Summary:
        if len(sample.table.features) != 1 or sample.table.shape[0] > _MOST_FEATURES:
            raise ValueError(
                f"whiten: x has shape {sample.x.shape} and axis leaves the features {sample.table.shape}. "
                f"Reshape x so that one axis holds them all, and at most {_MOST_FEATURES}."
            )
        # How much of a value, and of a variance, may be rounding noise.
        dtype, sums = sample.x.dtype, np.float64 if sample.on_host else wide_dtype(result_dtype(sample.x))
        rounding = [
            float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.floating) else 0,
            max(8 * np.finfo(sums).eps, 1e-13),
        ]
        return (_measure_on_host if sample.on_host else _measure_on_device)(sample) | {"rounding": split(rounding)}

    def solved(self) -> Self:
        """With the whitening matrix and its inverse, which act on rows from the right."""
        state = self._concrete().state
        found, (epsilon, ddof), xp = state["statistics"], state["settings"], state["settings"].__array_namespace__()
        count, covariance = value(found["count"]), value(found["covariance"])
        variance, identity = xp.diag(covariance), xp.eye(len(covariance), dtype=covariance.dtype)
        of_data, of_sums = value(found["rounding"])
        noise = (of_data * value(found["mean"]).ravel()) ** 2 + variance * (of_data**2 + of_sums)
        covariance = covariance * (count / xp.where(count > ddof, count - ddof, 1)) + epsilon * identity
        if self.kind == "whiten_pca":
            values, vectors, live = spectrum(covariance, noise)
            signs = xp.sign(xp.take_along_axis(vectors, abs(vectors).argmax(0)[None], 0))
            matrix = (vectors * signs / roots(values, live)[None])[:, ::-1]
        else:
            matrix = (inverse_root if xp is np else differentiable_inverse_root)(covariance, noise)
        if self.kind == "whiten_cholesky":  # Σ^(1/2) = Q R gives Σ = Rᵀ R, and Σ^(−1/2) Q = R⁻¹
            q, r = xp.linalg.qr(xp.linalg.inv(matrix))
            matrix = xp.triu(matmul(matrix, q * xp.sign(xp.diag(r))[None]))
        matrices = xp.where(count > 0, xp.stack([matrix, xp.linalg.inv(matrix)]), xp.nan)
        return dataclasses.replace(self, state=self.state | {"matrices": split(matrices).astype(stored_dtype())})

    def _with(self, more: Summary) -> Self:
        return super()._with(more).solved()

    def _mix(self, x: Any, which: int) -> Any:
        xp, axis = x.__array_namespace__(), self.table.features[0]
        return xp.moveaxis(matmul(xp.moveaxis(x, axis, -1), value(self.state["matrices"])[which]), -1, axis)

    def _forward(self, x: Any, dtype: np.dtype) -> Any:
        mean = self.state["statistics"]["mean"]
        if not isinstance(mean, np.ndarray):
            return self._mix(gap(pieces_of(x), mean) / SHRINK, 0).astype(dtype)
        from jaxnorm.scalers import _host

        working = np.float64 if x.itemsize == 8 else dtype
        terms, matrix = _host.affine_terms(exact(mean), 1), value(self.state["matrices"])[0].astype(working)

        def write(chunk: np.ndarray, out: np.ndarray) -> None:
            np.matmul(_host.affine(chunk, terms, np.empty(chunk.shape, working)), matrix, out=out)

        return _host.map_rows(write, x, self.table.reduced(x.ndim), dtype, for_blas=True)

    def _backward(self, y: Any) -> Any:
        mean = self.state["statistics"]["mean"]
        return (self._mix(y, 1) + mean[2] + mean[1]) + mean[0]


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

    A direction in which the data holds only rounding noise is treated as a constant feature, and is not
    amplified. A row with a NaN is skipped in fitting, and is all NaN when transformed.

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
    return Whiten.fit(f"whiten_{method}", x, axis, axis_name, (epsilon, ddof)).solved()
