"""Scalers on inputs where the usual code goes wrong, and their errors."""

import subprocess
import sys
import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse
from sklearn import datasets, preprocessing

import jaxnorm as jn
from jaxnorm import scalers
from tests.oracle import assert_close, normal
from tests.scalers.cases import ALL, X, assert_same, both

CENTRED = [scalers.zscore, scalers.minmax, scalers.meannorm, scalers.robust, scalers.whiten]
centred = pytest.mark.parametrize("fit", CENTRED)
Z = np.array([-1.2247449, 0, 1.2247449])


def column(values, dtype="float32"):
    return np.array(values, dtype)[:, None]


@centred
@both
def test_constant_column(fit, wrap):
    assert_close(wrap(fit)(column([0.1] * 255))(column([0.2])), column([0.1]))


@centred
def test_a_column_that_is_constant_but_for_rounding(fit):
    assert abs(fit(column([0.1 + 0.2, 0.3] * 4, "float64"))([[0.3]])) < 1e-9


@both
@pytest.mark.parametrize(
    ("unit", "dtype"), [(1e-7, "float32"), (1e-30, "float32"), (2e4, "float16"), (1e38, "float32")]
)
@pytest.mark.parametrize("fit", [*CENTRED[:4], scalers.maxabs])
def test_tiny_and_overflowing_ranges(fit, wrap, unit, dtype):
    x = column([-3, -1, 0, 3], "float64")
    scaled = (x * unit).astype(dtype)
    y, back = wrap(lambda x: ((s := fit(x))(x), s.inverse(s(x))))(scaled)
    assert y.dtype == dtype
    assert_close((y, back), (fit(x)(x), scaled), 2e-3 if dtype == "float16" else 1e-5)


STAMPS = [
    1798848000000 + np.array([0, 500, 1000]),
    1798848000 + np.array([0.0, 30, 60]),
    np.uint64(2**63) + np.uint64([0, 500, 1000]),
    [1798848000, 1798848030, 1798848060],
    pd.Series(pd.date_range("2027-01-02", periods=3, freq="30s", tz="UTC")),
]


@pytest.mark.parametrize("x", STAMPS, ids=["milliseconds", "seconds", "beyond float64", "list", "dates"])
def test_64_bit_host_data(x):
    if np.asarray(x).dtype == "uint64" and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("NumPy has no float wider than float64 here")
    for scaler in (scalers.zscore(x), scalers.zscore(x[:1]).update(x[1:]), jax.device_put(scalers.zscore(x))):
        assert_close(scaler(x), Z)
        assert_close(jax.jit(lambda s: s(x))(scaler), Z)
    assert_close((scalers.minmax(x)(x), scalers.robust(x)(x)), (np.array([0, 0.5, 1]), np.array([-1, 0, 1])))


def test_timestamps_come_back_and_pass_through_a_chain():
    x = STAMPS[0]
    scaler = scalers.zscore(x)
    np.testing.assert_allclose(scaler.inverse(scaler(x)), x, atol=1e-3, rtol=0)
    assert_close(scalers.chain(x, partial(scalers.clip, bounds=(0, None)), scalers.zscore)(x), Z)


def test_a_file_from_x64_keeps_its_precision_without_it(tmp_path):
    with jax.enable_x64():
        scalers.save(scalers.zscore(STAMPS[0]), tmp_path / "scaler")
    assert_close(jax.device_put(scalers.load(tmp_path / "scaler"))(STAMPS[0]), Z)


def test_a_scaler_that_jit_closes_over_keeps_its_precision():
    x = column(1e6 + normal(100))
    scaler = scalers.zscore(x)
    assert_close(jax.jit(lambda x: scaler(x))(x), scaler(x))
    assert_close(jax.jit(lambda x: scalers.zscore(x[:30]).update(x[30:])(x))(x), scaler(x))
    seconds = jnp.array(STAMPS[3], "int32")
    assert_close(scalers.zscore(seconds)(seconds), Z)


@both
def test_an_all_nan_chunk(wrap):
    def stream(fit):
        return wrap(lambda a, b: fit(a).update(b).update(a))(column([np.nan] * 2), column([1, 3])).statistics

    found = stream(scalers.zscore) | stream(scalers.minmax)
    assert {name: a.item() for name, a in found.items()} == {"count": 2, "mean": 2, "std": 1, "min": 1, "max": 3}
    assert np.isnan(wrap(scalers.zscore)(column([np.nan]))([[1.0]]))


@both
@pytest.mark.parametrize("fit", [*CENTRED[:4], scalers.maxabs, scalers.clip])
def test_a_feature_that_was_never_seen_gives_nan(wrap, fit):
    assert np.isnan(wrap(fit)(np.float32([[np.nan, 1], [np.nan, 2]]))([[1.0, 5.0]])).tolist() == [[True, False]]


@both
def test_a_long_stream_keeps_moving(wrap):
    scaler = scalers.zscore([0.0, 2.0])
    for _ in range(31):
        scaler = scaler.merge(scaler)
    update = wrap(lambda s, x: s.update(x))
    for _ in range(50):
        scaler = update(scaler, np.float32([5]))
    assert scaler.statistics["count"] == 2**32 + 50
    np.testing.assert_allclose(scaler.statistics["mean"] - 1, 200 / 2**32, rtol=1e-4)
    np.testing.assert_allclose(scaler.statistics["std"] ** 2 - 1, 750 / 2**32, rtol=1e-4)


@both
@pytest.mark.parametrize("method", ["zca", "pca", "cholesky"])
def test_whitening_with_a_large_mean_or_a_dependent_column(wrap, method):
    whitened = wrap(lambda x: scalers.whiten(x, method=method)(x))
    x = normal(200, 3)
    assert_close(np.cov(whitened(1e4 + x).T, bias=True), np.eye(3))
    for offset in (0, 1e4):
        two = x[:, :2] + np.float32(offset)
        y = whitened(np.column_stack([two, two.sum(1)]))
        np.testing.assert_allclose(np.linalg.eigvalsh(np.cov(y.T, bias=True)), [0, 1, 1], atol=1e-4)


@pytest.mark.parametrize("method", ["zca", "cholesky"])
def test_whitening_gradient_at_equal_eigenvalues(x64, method):
    x, (weights, direction) = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]]), np.float64(normal(2, 4, 2))

    def loss(x):
        return jnp.vdot(scalers.whiten(x, method=method)(x), weights)

    assert_close(
        np.vdot(jax.grad(loss)(x), direction), (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6, 1e-6
    )


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_unit_norm(order):
    x = normal(5, 7)
    for size in (1, 1e20, 1e-14, 1e38):
        assert_close(jn.unit_norm(x * np.float32(size), ord=order), x / np.linalg.norm(x, order, -1, keepdims=True))
    forward = partial(jn.unit_norm, axis=0, ord=order)
    for backward in (partial(jn.backward.unit_norm, axis=0, ord=order), lambda dy, x: jax.vjp(forward, x)[1](dy)):
        assert jn.check_gradients(forward, backward, x)["x"] < 1e-5
    assert_close(jax.vmap(forward)(x), jn.unit_norm(x, ord=order))
    assert_close(
        jax.hessian(lambda x: forward(x)[0])(x[0]), jax.hessian(lambda x: x[0] / jnp.linalg.norm(x, order))(x[0])
    )
    y, slope = jax.jvp(forward, (jnp.zeros(2, "float16"),), (jnp.ones(2, "float16"),))
    assert (y.tolist(), y.dtype, np.isfinite(slope).all()) == ([0, 0], "float16", True)


@pytest.mark.parametrize("make", [sparse.csr_matrix, sparse.csc_array, BCOO.fromdense])
def test_sparse_maxabs(make):
    dense = np.where(normal(30, 6, seed=1) > 0.5, normal(30, 6), 0) * np.float32([1, 2, 0, 4, 5, 6])
    x = make(dense)
    scaler = scalers.maxabs(make(dense[:9])).update(make(dense[9:]))
    y = jax.jit(lambda x: scalers.maxabs(x)(x))(x) if isinstance(x, BCOO) else scaler(x)
    assert (type(y), len(y.data)) == (type(x), len(x.data))
    assert_close((y.todense(), scaler.inverse(y).todense()), (preprocessing.maxabs_scale(dense), dense))


def test_memory_is_the_result_and_little_more():
    x = normal(500_000, 16)
    for fit in (*CENTRED, scalers.maxabs, scalers.quantile, scalers.power):
        fit(x[:9])(x[:9])
        tracemalloc.start()
        fit(x)(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.5 * x.nbytes


DAYS = 1700000000000 + 86400000 * np.arange(100)


@pytest.mark.parametrize(
    "x", [DAYS, 1.7e9 + 30 * np.arange(100.0), 3 * 10**7 * np.arange(100)], ids=["wraps", "rounds", "some wrap"]
)
@pytest.mark.parametrize("name", ["zscore", "minmax", "robust", "whiten", "quantile", "power", "chain"])
def test_64_bit_data_that_jit_narrows_is_refused(name, x):
    x = x[:, None]
    scaler = scalers.chain(x, scalers.clip, scalers.zscore) if name == "chain" else ALL[name][0](x)
    for call in (jax.jit(scaler), partial(jax.jit(lambda s, x: s(x)), scaler), lambda x: scaler(jnp.asarray(x))):
        with pytest.raises(ValueError, match="cannot hold the 64-bit data"):
            call(x)


def test_64_bit_data_that_survives_jit_is_taken():
    for x in (np.float64(DAYS), DAYS // 1000, np.full(100, 2027.0)):
        assert_close(jax.jit(lambda s, x: s(x))(scalers.zscore(x), x), scalers.zscore(x)(x), 1e-4)


def test_a_restored_scaler_that_cannot_raise_gives_nan():
    restored = jax.tree.unflatten(jax.tree.structure(scalers.zscore([0.0])), jax.tree.leaves(scalers.zscore(DAYS)))
    assert np.isnan(jax.jit(lambda s, x: s(x))(restored, DAYS)).all()


@pytest.mark.parametrize("name", ["zscore", "minmax", "robust", "whiten", "quantile"])
def test_large_integers_under_jit(name):
    fit, _ = ALL[name]
    x = np.round(100 * X)
    assert_close(jax.jit(lambda x: fit(x)(x))(np.int32(x) + 1798848000), fit(x)(x))


@both
@pytest.mark.parametrize("method", ["zca", "pca", "cholesky"])
def test_whitening_columns_of_any_scale(wrap, method):
    mixed = normal(500, 3) @ np.float32([[1, 0.5, 0.2], [0, 1, 0.7], [0, 0, 1]])
    tables = [mixed * np.float32(scales) for scales in ([10, 3e4, 1], [1e-4, 1e8, 1], [1e7, 1e-5, 1e-3])]
    fit = wrap(partial(scalers.whiten, method=method))
    for x, tolerance in (*((x, 2e-5) for x in tables), (np.float32(datasets.load_breast_cancer().data), 5e-3)):
        scaler = fit(x)
        y = np.float64(scaler(x))
        np.testing.assert_allclose(np.cov(y.T, bias=True), np.eye(x.shape[1]), atol=tolerance)
        np.testing.assert_allclose(y, scalers.whiten(np.float64(x), method=method)(x), atol=10 * tolerance)
        np.testing.assert_allclose((np.asarray(scaler.inverse(y)) - x) / x.std(0), 0, atol=1e-4)


def test_whitening_a_date_beside_a_rate():
    table = pd.DataFrame({"day": pd.date_range("2020", periods=40, freq="30D"), "rate": 1e-3 * np.float64(X[:, 0])})
    for method in ("zca", "pca", "cholesky"):
        assert_close(np.cov(scalers.whiten(table, method=method)(table).T, bias=True), np.eye(2))


@both
def test_a_skipped_row_has_no_effect_on_whitening(wrap):
    assert_close(wrap(scalers.whiten)(np.vstack([np.float32([[1e12, np.nan, 0]]), X]))(X), scalers.whiten(X)(X))


def test_the_gradient_beside_a_gap():
    def loss(x):
        return jnp.vdot(jnp.where(jnp.isnan(x), 0, scalers.zscore(x)(x)), jnp.array([1, 0, -2, 0.5]))

    assert_close(jax.grad(loss)(jnp.array([1, np.nan, 4, 6])), np.array([0.346, 0, -0.864, 0.519]), 1e-3)


@both
def test_the_inverse_of_half_precision_is_not_half(wrap):
    scaler = scalers.zscore(np.float32([1e5, 3e5]))
    assert wrap(lambda y: scaler.inverse(y))(np.float16([0.5, -1])).tolist() == [250000, 100000]


def test_a_wider_chunk_widens_the_inverse():
    x = STAMPS[1]
    first = scalers.zscore(np.float32(x[:1]))
    for scaler in (first.update(x[1:]), first.merge(scalers.zscore(x[1:]))):
        np.testing.assert_allclose(scaler.inverse(scaler(x)), x, atol=1e-3, rtol=0)


@both
@pytest.mark.parametrize("form", ["plain", "log1p"])
def test_a_logarithm_hands_on_all_its_digits(wrap, form):
    x = 1e4 + X
    logs = np.log(np.float64(x) + (form == "log1p"))
    fit = partial(scalers.chain, x, partial(scalers.log, form=form), scalers.zscore)
    fitted_there = wrap(lambda x: scalers.chain(x, *fit.args[1:]))(x)
    for scaler in (fit(), fitted_there):
        assert_close((scaler(x), wrap(lambda x, s=scaler: s(x))(x)), ((logs - logs.mean(0)) / logs.std(0),) * 2)


@both
@pytest.mark.parametrize("method", ["yeo-johnson", "box-cox"])
def test_power_far_from_zero_and_on_awkward_columns(wrap, method):
    z = normal(300)
    x = np.float32([1e4 + z, np.exp(8 * z), 1e-6 * np.exp(z), 1 + (z > 2), np.full(300, 7.5), 2000 - np.exp(z)]).T
    scaler = wrap(partial(scalers.power, method=method))(x)
    y = wrap(lambda x: scaler(x))(x)
    np.testing.assert_allclose([y.mean(0), y.std(0)], [[0] * 6, [1, 1, 1, 1, 0, 1]], atol=2e-5)
    assert_close(y, scalers.power(np.float64(x), method=method)(x), 1e-4)
    floor = np.median(x, 0) * (method == "yeo-johnson")  # It works on 1 + x, so tiny values have few digits.
    assert (abs(np.asarray(scaler.inverse(y)) - x) <= 2e-4 * (x + floor)).all()


@both
def test_ties_survive_rounding(wrap):
    x = np.repeat([0.0, 0.1, 0.3, 0.7], [1, 5, 2, 1])
    want = np.repeat([0, 3 / 8, 6.5 / 8, 1], [1, 5, 2, 1])
    for scaler in (scalers.quantile(x), scalers.quantile(np.float32(x))):
        for data in (x, np.float32(x)):
            assert_close(wrap(lambda x, s=scaler: s(x))(data), want)
    assert_close(wrap(lambda x: scaler(x))(np.tile(x, 200)), np.tile(want, 200))
    chained = scalers.chain(np.float32(x), scalers.zscore, scalers.quantile)
    assert_close(wrap(lambda x: chained(x))(np.float32(x)), want)


def test_unlike_scalers_that_merge_under_jit_give_nan():
    merged = jax.jit(lambda a, b: a.merge(b)(X))
    narrow, wide = scalers.clip(X, bounds=(0, 3)), scalers.clip(X, bounds=(0, 100))
    assert np.isnan(merged(narrow, wide)).all()
    assert np.isnan(merged(scalers.minmax(X), scalers.minmax(X, clip=True))).all()
    assert_same(merged(narrow, narrow), X.clip(0, 3))


IN_A_FORK = """
import multiprocessing, jax, numpy as np
from jaxnorm import scalers
x = np.random.default_rng(0).normal(size=(200_000, 4)).astype("float32")
fitted = [jax.device_put(fit(x)) for fit in (scalers.zscore, scalers.whiten, scalers.quantile)]

def work(rows):
    return [abs(np.asarray(a)).sum() for s in fitted for a in (s(x[:rows].squeeze()), s.inverse(s(x[:rows])))]

want = [work(1), work(len(x))]
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert np.allclose(pool.map_async(work, [1, len(x)]).get(60), want, rtol=1e-4)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker():
    subprocess.run([sys.executable, "-c", IN_A_FORK], check=True)


def test_a_traced_fit_on_bad_values_spoils_only_that_feature():
    x = np.float32([[1, 1], [2, 2], [3, 3], [4, 4], [5, 5]])
    for fit, bad in [(scalers.log, -1), *((fit, np.inf) for fit in (*CENTRED[:4], scalers.maxabs))]:
        y = jax.jit(fit)(np.vstack([x, np.float32([1, bad])]))(x)
        assert np.isnan(y).tolist() == [[False, True]] * 5


SPARSE = sparse.eye(3).tocsr()
TABLE = pd.DataFrame({"age": [30, 40], "pay": [1.0, 2.0]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scalers.zscore(TABLE.assign(city=["Oslo", "Lima"])), "column 'city'.*not numeric"),
        *(
            (partial(fit, TABLE.assign(pay=[1, np.inf])), "column 'pay' holds infinity")
            for fit in (*CENTRED, scalers.maxabs, scalers.quantile, scalers.power)
        ),
        (lambda: scalers.zscore(TABLE).update([[1, -np.inf]]), "'pay' holds infinity"),
        (lambda: scalers.zscore([1e300]), "beyond float32"),
        (lambda: scalers.minmax(TABLE[:0]), "no rows"),
        (lambda: scalers.zscore([]), "no rows"),
        (lambda: scalers.zscore(TABLE)([[1, 2, 3]]), r"\(1, 3\).*2 features"),
        (lambda: scalers.zscore(TABLE)([[1]]), "2 features"),
        (lambda: scalers.zscore([1, 2])(TABLE), "single column"),
        (lambda: scalers.zscore(TABLE)(TABLE[["pay", "age"]]), r"another order.*x\[\['age', 'pay'\]\]"),
        (lambda: scalers.zscore(TABLE).update(TABLE.rename(columns={"pay": "tax"})), "other names"),
        (lambda: scalers.zscore(TABLE).merge(scalers.zscore(TABLE[["pay", "age"]])), "another order"),
        (lambda: scalers.zscore(TABLE).merge(scalers.minmax(TABLE)), "cannot merge"),
        (lambda: scalers.minmax(TABLE).merge(scalers.minmax(TABLE, clip=True)), "different options"),
        (lambda: scalers.log(TABLE - 1), "column 'pay' goes down to 0.*log1p"),
        (lambda: scalers.log([1], form="log1p").update([-1]), "above -1"),
        (lambda: scalers.zscore(TABLE, weights=[1, -1]), "negative"),
        (lambda: scalers.zscore(TABLE, weights=[1, 1, 1]), "one weight a row"),
        (lambda: scalers.minmax(TABLE, feature_range=(1, 0)), "smaller first"),
        (lambda: scalers.robust(TABLE, quantile_range=(75, 25)), "rising"),
        (lambda: scalers.clip(TABLE, bounds=(2, 1)), "low ≤ high"),
        (lambda: scalers.whiten(np.ones((2, 20000))), "at most 16384"),
        (lambda: scalers.zscore(sparse.eye(3).tocsr()), "only maxabs"),
        (lambda: scalers.chain(TABLE, scalers.zscore, scalers.minmax).update(TABLE), "would change zscore"),
        (lambda: scalers.from_sklearn(preprocessing.StandardScaler()), "not fitted"),
        (lambda: scalers.from_sklearn(preprocessing.Normalizer()), "not supported"),
        (lambda: scalers.from_sklearn(preprocessing.FunctionTransformer()), "not supported"),
        (lambda: scalers.whiten(TABLE.assign(pay=np.nan)), "column 'pay' has no values"),
        (lambda: scalers.whiten([[1, None], [None, 2]]), "every row has a gap"),
        (lambda: scalers.clip(TABLE, bounds=(0, 3)).merge(scalers.clip(TABLE, bounds=(0, 100))), "different options"),
        (lambda: scalers.maxabs(SPARSE).update(SPARSE, weights=[1, 2, 3]), "only zscore takes weights"),
        (lambda: scalers.maxabs(SPARSE).update(SPARSE, wieghts=1), "wieghts"),
        (lambda: scalers.chain(TABLE, scalers.log, scalers.zscore).update(TABLE, wieghts=1), "wieghts"),
        (lambda: scalers.robust(TABLE).compact().update(TABLE), "holds no sketch"),
        (lambda: scalers.power(TABLE - 1, method="box-cox"), "column 'pay' goes down to 0.*yeo-johnson"),
        (lambda: scalers.power(TABLE, method="box-cox").update([[1, -1]]), "column 'pay' goes down to -1"),
        (lambda: scalers.power(TABLE, method="log"), "unknown"),
        (lambda: scalers.quantile(TABLE, output="gauss"), "unknown"),
        (lambda: scalers.from_statistics(mean=0), "Pass mean and std, or low and high"),
        (lambda: scalers.from_statistics(mean=0, std=1, clip=True), "go with low and high"),
        (lambda: scalers.from_statistics(mean=[0, 0], std=[1, -1]), "feature 1 needs finite statistics with std ≥ 0"),
        (lambda: scalers.from_statistics(low=[0, 0], high=[1, 1, 1]), r"low has shape \(2,\) and high has shape"),
        (lambda: scalers.from_statistics(low=0, high=1).update([1]), "takes no more"),
        (lambda: scalers.to_sklearn(scalers.zscore, centre=False), "centre"),
    ],
)
def test_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
