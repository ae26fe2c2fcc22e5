"""One contract for all scalers, on the host and under jit, and their agreement with scikit-learn."""

import dataclasses
import pickle
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn import datasets, decomposition, pipeline, preprocessing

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
    "chain": (
        lambda x, **kw: scalers.chain(x, partial(scalers.log, form="signed", **kw), partial(scalers.zscore, **kw)),
        lambda x: standard(np.sign(x) * np.log1p(abs(x))),
    ),
}
X = normal(40, 3) @ np.float32([[1, 0.5, 0], [0, 2, 1], [0, 0, 3]]) + np.float32([1, -2, 0])
GAPS = np.where(normal(40, 3, seed=5) > 1.5, np.nan, X)
every = pytest.mark.parametrize("name", ALL)
both = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])


def assert_same(got, want, tolerance=1e-5):
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    assert_close(np.nan_to_num(got), np.nan_to_num(want), tolerance)


@every
@both
def test_values_inverse_and_gaps(name, wrap):
    fit, formula = ALL[name]
    scaler = wrap(fit)(GAPS)
    y = wrap(lambda s, x: s(x))(scaler, GAPS)
    assert isinstance(y, jax.Array)
    assert y.dtype == "float32"
    assert_same(y, formula(np.float64(GAPS)))
    if name in ("clip", "bounds"):
        with pytest.raises(ValueError, match="no inverse"):
            scaler.inverse(y)
    else:
        assert_close(wrap(lambda s, x: s.inverse(s(x)))(scaler, X), X)


@every
def test_vmap_and_grad_through_fitting(name, x64):
    fit, formula = ALL[name]
    x, weights, direction = np.float64([X, normal(40, 3, seed=1), normal(40, 3, seed=2)])
    batch = np.stack([x, 2 * weights])
    assert_close(jax.vmap(lambda s, x: s(x))(jax.vmap(fit)(batch), batch), np.stack(list(map(formula, batch))), 1e-10)
    slope = np.vdot(jax.jit(jax.grad(lambda x: jnp.vdot(fit(x)(x), weights)))(x), direction)
    assert_close(slope, np.vdot(formula(x + 1e-6 * direction) - formula(x - 1e-6 * direction), weights) / 2e-6, 1e-6)


@every
@both
def test_streaming(name, wrap):
    fit, formula = ALL[name]
    first = fit(GAPS[:7])
    if name in ("robust", "clip"):
        for more in (lambda: first.update(X), lambda: first.merge(first)):
            with pytest.raises(ValueError, match="quantiles cannot"):
                more()
        return
    scaler = wrap(lambda s, x: s.update(x[:0]).update(x[7:8]).merge(fit(x[8:])))(first, GAPS)
    assert_same(scaler(GAPS), formula(np.float64(GAPS)))


@every
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_fitting_across_devices(name):
    fit, formula = ALL[name]
    x = np.concatenate([GAPS[:30], np.full((10, 3), np.nan, "float32")])
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
        sharded = jax.device_put(x, NamedSharding(mesh, P("d")))
        assert_same(fit(sharded)(sharded), formula(np.float64(x)))
    scaler = jax.jit(jax.shard_map(partial(fit, axis_name="d"), mesh=mesh, in_specs=P("d"), out_specs=P()))(sharded)
    assert_same(scaler(x), formula(np.float64(x)))


@every
@both
def test_channels_on_any_axis(name, wrap):
    fit, formula = ALL[name]
    images = X.reshape(2, 4, 5, 3)
    want = formula(np.float64(X)).reshape(images.shape)
    assert_close(wrap(lambda x: fit(x)(x[0]))(images), want[0])
    assert_close(wrap(lambda x: fit(x, axis=(0, 2, 3))(x))(np.moveaxis(images, -1, 1)), np.moveaxis(want, -1, 1))


@every
def test_a_frozen_pytree_that_survives_saving(name, tmp_path):
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    scaler = ALL[name][0](table)
    assert "columns=['a', 'b', 'c']" in repr(scaler)
    with pytest.raises(dataclasses.FrozenInstanceError):
        scaler.kind = "other"
    scalers.save(scaler, tmp_path / "scaler")
    for restored in (scalers.load(tmp_path / "scaler"), pickle.loads(pickle.dumps(scaler)), jax.device_put(scaler)):
        assert jax.tree.structure(restored) == jax.tree.structure(scaler)
        np.testing.assert_array_equal(restored(table), scaler(table))
        if name not in ("robust", "clip"):
            np.testing.assert_array_equal(restored.update(X + 1)(X), scaler.update(X + 1)(X))


@every
def test_data_as_people_hold_it(name):
    fit, formula = ALL[name]
    whole = np.round(5 * X).astype(int)
    whole[:, 2] = whole[:, 2] > 0
    table = pd.DataFrame(whole).astype({0: "Int64", 1: "float32", 2: bool})
    for held in (
        whole,
        whole.tolist(),
        np.int8(whole),
        np.float16(whole),
        jnp.asarray(whole),
        np.asfortranarray(whole),
        table,
    ):
        assert_close(fit(held)(held), formula(np.float64(whole)), 1e-3 if np.asarray(held).dtype == "float16" else 1e-5)
    table.iloc[3, 0] = pd.NA
    assert_same(fit(table)(table), formula(table.to_numpy(float, na_value=np.nan)))


def test_a_single_column_and_a_single_row():
    for held in ([1, None, 3], pd.Series([1, None, 3], dtype="Int64"), [[1], [None], [3]]):
        scaler = scalers.zscore(held)
        assert_close((scaler([1, 5]), scaler([[1], [5]]), scaler(4)), (np.array([-1, 3]), np.array([[-1], [3]]), 2))
    assert_close(scalers.zscore(X)(X[0]), standard(X)[0])


@both
def test_weights_count_as_repeats(wrap):
    weights = np.arange(40) % 4
    want = scalers.zscore(np.repeat(GAPS, weights, 0))(X)
    assert_close(wrap(lambda x, w: scalers.zscore(x, weights=w))(GAPS, weights / 1000)(X), want)
    assert_close(scalers.zscore(GAPS[:9], weights=weights[:9]).update(GAPS[9:], weights=weights[9:])(X), want)


def test_large_inputs_are_read_in_chunks():
    x = normal(400_000, 3) + np.linspace(0, 5, 400_000, dtype="float32")[:, None]
    x[:200_000, 0] = np.nan
    for fit, formula in ALL.values():
        assert_same(fit(x)(x), formula(np.float64(x)))


PEERS = {
    "zscore": (scalers.zscore, preprocessing.StandardScaler),
    "uncentred": (partial(scalers.zscore, center=False), partial(preprocessing.StandardScaler, with_mean=False)),
    "minmax": (
        partial(scalers.minmax, feature_range=(-1, 3), clip=True),
        partial(preprocessing.MinMaxScaler, (-1, 3), clip=True),
    ),
    "maxabs": (scalers.maxabs, preprocessing.MaxAbsScaler),
    "robust": (scalers.robust, preprocessing.RobustScaler),
}
tables = pytest.mark.parametrize("table", ["breast_cancer", "wine", "digits"])


@tables
@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("gaps", [0, 0.05])
def test_same_as_scikit_learn(table, name, gaps):
    x = getattr(datasets, f"load_{table}")().data
    x[np.random.default_rng(0).random(x.shape) < gaps] = np.nan
    fit, peer = PEERS[name]
    peer, new = peer().fit(x), 1.1 * x
    fitted = [fit(x), scalers.from_sklearn(peer)]
    if name != "robust":
        fitted.append(fit(x[:1]).update(x[1:4]).update(x[4:100]).merge(fit(x[100:])))
        fitted.append(scalers.from_sklearn(PEERS[name][1]().fit(x[:50])).update(x[50:]))
    for scaler in fitted:
        np.testing.assert_allclose(scaler(new), peer.transform(new), atol=1e-5, rtol=2e-7)


@tables
def test_whitening_as_scikit_learn(table):
    x = getattr(datasets, f"load_{table}")().data
    rank = np.linalg.matrix_rank(x - x.mean(0))
    want = decomposition.PCA(rank, whiten=True, svd_solver="full").fit_transform(x)
    fit = partial(scalers.whiten, method="pca", ddof=1)
    for scaler in (fit(x), fit(x[:3]).update(x[3:100]).update(x[100:])):
        np.testing.assert_allclose(scaler(x)[:, :rank], want, atol=1e-5)


@both
def test_cholesky_and_pca(wrap):
    want = np.linalg.solve(np.linalg.cholesky(np.cov(X.T, bias=True)), (X - X.mean(0)).T).T
    assert_close(wrap(partial(scalers.whiten, method="cholesky"))(X)(X), want)
    assert_close(
        wrap(partial(scalers.whiten, method="pca", ddof=1))(X)(X), decomposition.PCA(whiten=True).fit_transform(X)
    )


def test_a_pipeline_with_column_names():
    table = pd.DataFrame(X, columns=["a", "b", "c"])
    peer = pipeline.make_pipeline(preprocessing.RobustScaler(unit_variance=True), preprocessing.MinMaxScaler()).fit(
        table
    )
    assert_close(scalers.from_sklearn(peer)(table), peer.transform(table))
    with pytest.raises(ValueError, match="another order"):
        scalers.from_sklearn(peer)(table[["b", "a", "c"]])


def test_a_stored_file_of_format_1_opens():
    """It holds every kind in a chain: clip, log, five affine scalers, then Cholesky whitening, which undoes those."""
    table = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [2.0, 1, 6, 3]})
    logs = np.log(table.to_numpy())
    want = np.linalg.solve(np.linalg.cholesky(np.cov(logs.T, bias=True)), (logs - logs.mean(0)).T).T
    assert_close(scalers.load(Path(__file__).with_name("scaler-format-1.npz"))(table), want)
