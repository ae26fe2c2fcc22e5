"""Agreement with scikit-learn, and the way from it and into it."""

from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import compose, datasets, decomposition, linear_model, model_selection, pipeline, preprocessing
from sklearn.utils.estimator_checks import check_estimator

from jaxnorm import scalers
from tests.oracle import assert_close
from tests.scalers.cases import X, assert_same, both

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
    fitted.append(fit(x[:1]).update(x[1:4]).update(x[4:100]).merge(fit(x[100:])))
    if name != "robust":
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


def load(table):
    return getattr(datasets, f"load_{table}")().data


@tables
@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)], ids=["host", "jit"])
def test_power_as_scikit_learn(table, wrap):
    x = load(table)
    for method, x in (("yeo-johnson", x), ("yeo-johnson", x - np.median(x, 0)), ("box-cox", x + 1)):  # noqa: B020
        x = x[:, x.std(0) > 0].astype("float32").astype(float)
        want = preprocessing.PowerTransformer(method).fit_transform(x)
        np.testing.assert_allclose(
            wrap(lambda x, m=method: scalers.power(x, method=m)(x))(x), want, atol=2e-5, rtol=2e-5
        )


@tables
def test_quantile_as_scikit_learn(table):
    """Its versions differ from each other by half a rank, and its rounding can break a run of ties."""
    x = load(table)
    want = preprocessing.QuantileTransformer(n_quantiles=min(len(x), 1000)).fit_transform(x)
    np.testing.assert_allclose(scalers.quantile(x)(x), want, atol=1.01 / min(len(x) - 1, 999))


@tables
@both
@pytest.mark.parametrize(
    "peer",
    [
        preprocessing.QuantileTransformer(n_quantiles=100),
        preprocessing.QuantileTransformer(n_quantiles=170, output_distribution="normal"),
        preprocessing.PowerTransformer(),
        preprocessing.PowerTransformer(standardize=False),
        preprocessing.PowerTransformer("box-cox"),
    ],
    ids=str,
)
def test_curved_scalers_from_scikit_learn(table, wrap, peer):
    x = load(table)[:, 10:13].astype("float32").astype(float)
    x = (x + 1 if "box" in str(peer) else x - x[0]).astype("float32").astype(float)
    ours, new = scalers.from_sklearn(peer.fit(x)), np.vstack([x, 1.0625 * x]).astype("float32").astype(float)
    assert_same(wrap(lambda s, x: s(x))(ours, new), want := peer.transform(new), 1e-4)
    assert_close(wrap(lambda s, y: s.inverse(y))(ours, want[: len(x)]), peer.inverse_transform(want[: len(x)]), 1e-4)


@pytest.mark.parametrize(
    "peer", [preprocessing.MinMaxScaler(), preprocessing.MaxAbsScaler(), preprocessing.RobustScaler()]
)
def test_a_feature_that_scikit_learn_holds_to_be_constant(peer):
    for x in (np.float32([[1], [1 + 2**-23]]), np.float32([[0], [1e-7]]), np.array([[0], [1e-16]])):
        assert_close(scalers.from_sklearn(peer.fit(x))([[1.01]]), peer.transform(np.array([[1.01]])))


def test_a_column_transformer():
    table = datasets.load_wine(as_frame=True).data.iloc[:, :6]
    steps = [
        ("a", preprocessing.StandardScaler(), ["ash", "alcohol"]),
        ("b", "drop", [3]),
        ("c", pipeline.make_pipeline(preprocessing.PowerTransformer(), preprocessing.MinMaxScaler()), slice(5, 6)),
    ]
    for remainder in ("passthrough", "drop", preprocessing.RobustScaler()):
        peer = compose.ColumnTransformer(steps, remainder=remainder, verbose_feature_names_out=False)
        whole = pipeline.make_pipeline(peer, preprocessing.MaxAbsScaler()).fit(table)
        ours = scalers.from_sklearn(whole)
        assert ours.output_names == tuple(peer.get_feature_names_out())
        assert_close(y := ours(table), whole.transform(table))
        assert_close(jax.jit(lambda s, x: s(x))(ours, table.to_numpy()), y)
        assert_close(ours.inverse_column(y[:, 0], "ash"), table["ash"].to_numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fit",
    [
        *(scalers.zscore, scalers.minmax, scalers.meannorm, scalers.maxabs, scalers.robust),
        *(scalers.whiten, scalers.quantile, scalers.power, partial(scalers.log, form="signed"), scalers.clip),
    ],
    ids=lambda fit: getattr(fit, "__name__", "log"),
)
def test_the_estimator_checks(fit):
    check_estimator(scalers.to_sklearn(fit))


def test_in_a_grid_search():
    table, target = datasets.load_wine(return_X_y=True, as_frame=True)

    def search(scaler):
        model = pipeline.Pipeline([("scale", scaler), ("fit", linear_model.RidgeClassifier())])
        grid = {"scale__feature_range": [(0, 0.125), (-1, 1)]}
        return model_selection.GridSearchCV(model.set_output(transform="pandas"), grid, cv=3).fit(table, target)

    ours, theirs = search(scalers.to_sklearn(scalers.minmax)), search(preprocessing.MinMaxScaler())
    assert_close(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], 1e-12)
    pd.testing.assert_frame_equal(*(s.best_estimator_[0].transform(table) for s in (ours, theirs)), rtol=1e-12)
    assert_close(
        scalers.from_sklearn(ours.best_estimator_[:1])(table), theirs.best_estimator_[0].transform(table).to_numpy()
    )


def test_columns_in_a_pipeline():
    table = pd.DataFrame(X, columns=["a", "b", "c"]).assign(city="Oslo")
    step = scalers.to_sklearn(scalers.columns, fits={"c": scalers.zscore}, rest="drop").set_output(transform="pandas")
    assert step.fit_transform(table).std(ddof=0).to_dict() == pytest.approx({"c": 1})
