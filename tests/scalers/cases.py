"""Every scaler beside its definition in float64, and the data that the tests share."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

from jaxnorm import scalers
from tests.oracle import assert_close, normal


def percentile(x, q):
    return np.nanpercentile(x, q, axis=0)


def zca(x):
    complete = x[~np.isnan(x).any(1)]
    values, vectors = np.linalg.eigh(np.cov(complete.T, bias=True))
    return (x - complete.mean(0)) @ (vectors / np.sqrt(values)) @ vectors.T


def standard(x):
    return (x - np.nanmean(x, 0)) / np.nanstd(x, 0)


def ranks(x):
    """Interpolation between quantiles, from both sides, so that ties get the middle of their ranks."""
    levels = np.linspace(0, 1, min(len(x), 1000))
    knots = percentile(x, 100 * levels).T
    sides = [
        (np.interp(a, k, levels) - np.interp(-a, -k[::-1], -levels[::-1])) / 2 for a, k in zip(x.T, knots, strict=True)
    ]
    return np.stack(sides, 1)


def most_normal(x, transform=stats.yeojohnson, likelihood=stats.yeojohnson_llf):
    def column(values):
        def slope(power):
            seen = values[~np.isnan(values)]
            return 8 * (likelihood(power + 1e-3, seen) - likelihood(power - 1e-3, seen)) - (
                likelihood(power + 2e-3, seen) - likelihood(power - 2e-3, seen)
            )

        return transform(values, optimize.brentq(slope, -5, 5, xtol=1e-14))

    return standard(np.stack(list(map(column, x.T)), 1))


def by_columns(x, **options):
    return scalers.columns(x, {(2, 0): partial(scalers.zscore, **options), 1: partial(scalers.maxabs, **options)})


def of_finite_rows(x):
    complete = x[~np.isnan(x).any(1)]
    return (x - complete.mean(0)) / complete.std(0)


ALL = {
    "zscore": (scalers.zscore, standard),
    "minmax": (scalers.minmax, lambda x: (x - percentile(x, 0)) / (percentile(x, 100) - percentile(x, 0))),
    "meannorm": (scalers.meannorm, lambda x: (x - np.nanmean(x, 0)) / (percentile(x, 100) - percentile(x, 0))),
    "maxabs": (scalers.maxabs, lambda x: x / percentile(abs(x), 100)),
    "robust": (
        partial(scalers.robust, quantile_range=(10, 70)),
        lambda x: (x - percentile(x, 50)) / (percentile(x, 70) - percentile(x, 10)),
    ),
    "log": (partial(scalers.log, form="signed"), lambda x: np.sign(x) * np.log1p(abs(x))),
    "clip": (partial(scalers.clip, quantile_range=(5, 80)), lambda x: np.clip(x, percentile(x, 5), percentile(x, 80))),
    "bounds": (partial(scalers.clip, bounds=([0, 1, -1], 2)), lambda x: np.clip(x, [0, 1, -1], 2)),
    "whiten": (scalers.whiten, zca),
    "quantile": (scalers.quantile, ranks),
    "normal": (partial(scalers.quantile, output="normal"), lambda x: special.ndtri(ranks(x).clip(1e-7, 1 - 1e-7))),
    "power": (scalers.power, most_normal),
    "running": (lambda x, **kw: scalers.running(np.zeros(3)).update(x, **kw), of_finite_rows),
    "columns": (by_columns, lambda x: np.where([True, False, True], standard(x), x / percentile(abs(x), 100))),
    "chain": (
        lambda x, **kw: scalers.chain(x, partial(scalers.log, form="signed", **kw), partial(scalers.zscore, **kw)),
        lambda x: standard(np.sign(x) * np.log1p(abs(x))),
    ),
}
X = normal(40, 3) @ np.float32([[1, 0.5, 0], [0, 2, 1], [0, 0, 3]]) + np.float32([1, -2, 0])
GAPS = np.where(normal(40, 3, seed=5) > 1.5, np.nan, X)


def over(*, slow=(), without=()):
    """A test for each scaler. Those in `slow` take long to compile, and share their code with another."""
    names = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in ALL if name not in without]
    return pytest.mark.parametrize("name", names)


every = over()
both = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])


def assert_same(got, want, tolerance=1e-5):
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert_close(np.nan_to_num(got), np.nan_to_num(want), tolerance)
