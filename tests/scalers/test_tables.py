"""Tables of pandas, polars and Arrow, their labels, and `columns` and `from_statistics`."""

import datetime
import decimal
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxnorm import scalers
from tests.oracle import assert_close
from tests.scalers.cases import assert_same, both

pytestmark = pytest.mark.usefixtures("quick_compiles")

WANT = np.array([-1, np.nan, 1])
DAYS = [datetime.date(2027, 1, 1), None, datetime.date(2027, 1, 3)]
TIMES = [day and datetime.datetime(2027, 1, day.day, tzinfo=datetime.UTC) for day in DAYS]
COLUMNS = {
    "integers": pa.array([1, None, 3]),
    "booleans": pa.array([False, None, True]),
    "decimals": pa.array([decimal.Decimal("1.5"), None, decimal.Decimal("2.5")]),
    "dates": pa.array(DAYS),
    "times": pa.array(TIMES, pa.timestamp("ms", "Asia/Tokyo")),
    "durations": pa.array([datetime.timedelta(1), None, datetime.timedelta(3)]),
}
LIBRARIES = {
    "arrow": lambda table: table,
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(),
    "pandas with arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas with its own gaps": lambda table: table.to_pandas().convert_dtypes(),
}
libraries = pytest.mark.parametrize("library", LIBRARIES)


@libraries
def test_every_kind_of_column_in_every_library(library):
    table, fitted = LIBRARIES[library](pa.table(COLUMNS)), scalers.zscore(pa.table(COLUMNS))
    for scaler in (scalers.zscore(table), fitted):
        assert_same(scaler(table), np.tile(WANT, (len(COLUMNS), 1)).T)
    for name in COLUMNS:
        assert_same(scalers.zscore(COLUMNS[name])(table[name]), WANT)


@pytest.mark.parametrize(
    "x",
    [
        *(DAYS, TIMES, COLUMNS["decimals"].to_pylist(), np.array([1, pd.NA, 3], object), [TIMES[0], pd.NaT, TIMES[2]]),
        *(np.array([1, np.nan, 3], ">f8"), np.array([1, np.nan, 3], ">f4"), np.array([1, np.nan, 3], np.longdouble)),
        np.ma.array(np.array([1, 50, 3], "datetime64[D]"), mask=[0, 1, 0]),
        np.ma.array(np.array([1, 50, 3], ">i4"), mask=[0, 1, 0]),
        [np.datetime64(10**9, "ns"), None, np.datetime64(3, "s")],
    ],
    ids=lambda x: type(x[0]).__name__,
)
def test_columns_outside_a_table(x):
    assert_same(scalers.zscore(x)(x), WANT)


TABLE = pd.DataFrame({"a": [1, 3], "b": [10, 30]}, index=["x", "y"])


def test_labels_are_followed():
    scaler = scalers.zscore(TABLE)
    for row in (pd.Series({"b": 10, "a": 1}), {"b": 10, "a": 1}, pd.Series([1, 10]), TABLE.iloc[0]):
        assert_close(scaler(row), np.array([-1, -1]))
    assert_close(jax.jit(lambda s, x: s(x))(scalers.zscore(TABLE[["b", "a"]]), {"a": 1, "b": 30}), np.array([1, -1]))
    assert_close(scaler.inverse(pd.Series({"b": 1, "a": -1})), np.array([1, 30]))
    assert scaler.update(pd.Series({"b": 20, "a": 2})).statistics["mean"].tolist() == [2, 20]

    clip = partial(scalers.clip, bounds=(None, pd.Series({"b": 20, "a": 2})))
    for fit in (clip, lambda x: scalers.chain(x, partial(scalers.clip, bounds=(0, None)), clip)):
        assert fit(TABLE)(TABLE).tolist() == [[1, 10], [2, 20]]
    assert scalers.zscore(TABLE, weights=pd.Series({"y": 3, "z": 9, "x": 1})).statistics["mean"].tolist() == [2.5, 25]


@both
def test_from_statistics(wrap):
    mean, std, images = np.float32([0.4, 0.5, 0.6]), np.float32([0.2, 0.1, 0]), np.linspace(0, 1, 60).reshape(4, 5, 3)
    want = (images - mean) / np.float32([0.2, 0.1, 1])
    build = wrap(lambda mean, std: scalers.from_statistics(mean=mean, std=std))
    assert_close(build(mean, std)(images), want)
    first = build(mean[:, None, None], std[:, None, None])
    assert_close((first(images.T), first.inverse(want.T)), (want.T, images.T))
    assert_close(build(0.5, 2)(images), (images - 0.5) / 2)

    bounded = scalers.from_statistics(
        low={"b": 0, "a": 1}, high=pd.Series({"a": 2, "b": 40}), feature_range=(-1, 1), clip=True
    )
    assert bounded(TABLE[["b", "a"]]).tolist() == [[-0.5, -1], [0.5, 1]]


PEOPLE = pa.table(
    {"id": [2**40 + 1, 5, 7], "age": [20, None, 40], "city": ["Oslo", "Lima", None], "pay": [1.0, 10, 100]}
)
FITS = {"pay": partial(scalers.log), "age": scalers.zscore}


@libraries
def test_a_table_goes_there_and_back(library):
    table = LIBRARIES[library](PEOPLE)
    scaler = scalers.columns(table, FITS)
    scaled = scaler.transform_table(table)
    assert type(scaled) is type(table)
    assert pa.table(scaled).to_pydict() == PEOPLE.to_pydict() | {
        "age": [-1, None, 1],
        "pay": pytest.approx(np.log([1, 10, 100])),
    }
    assert pa.table(scaler.inverse_table(scaled)).to_pydict() == PEOPLE.to_pydict() | {
        "pay": pytest.approx([1, 10, 100])
    }

    dropping = scalers.columns(table, FITS, rest="drop")
    y = dropping(LIBRARIES[library](PEOPLE.select(["pay", "age"])))
    assert dropping.output_names == tuple(pa.table(dropping.transform_table(table)).column_names) == ("age", "pay")
    assert_same(y, np.stack([WANT, np.log([1, 10, 100])], 1))
    assert_same(dropping.inverse(y), np.array([[20, 1], [np.nan, 10], [40, 100]]))
    assert_close(jax.jit(lambda s, y: s.inverse_column(y, "pay"))(dropping, y[:, 1:]), np.array([[1], [10], [100]]))


def test_a_pandas_table_keeps_its_index_and_labels():
    table = TABLE.set_axis([7, 0], axis=1)
    want = pd.DataFrame({7: [-1.0, 1], 0: [-1.0, 1]}, index=["x", "y"])
    pd.testing.assert_frame_equal(scalers.zscore(table).transform_table(table), want)
    pd.testing.assert_frame_equal(
        scalers.columns(table, {0: scalers.zscore}, rest="drop").transform_table(table), want[[0]]
    )


def test_a_step_with_given_statistics_is_kept_in_a_merge():
    table = pd.DataFrame({"a": [1.0, 2, 3, 6], "target": [0, 5, 10, 20]})

    def fit(rows, high=10):
        return scalers.columns(rows, {"a": scalers.zscore, "target": scalers.from_statistics(low=0, high=high)})

    assert_close(fit(table[:3]).merge(fit(table[3:]))(table), fit(table)(table))
    with pytest.raises(ValueError, match="from_statistics"):
        fit(table).merge(fit(table, high=20))


def test_groups_fitted_scalers_and_single_rows():
    table = pd.DataFrame({"a": [1.0, 2, 3, 4], "target": [0, 5, 10, 20], "b": [2.0, 1, 6, 3], "kept": [9, 8, 7, 6]})
    fits = {("b", "a"): scalers.whiten, "target": scalers.from_statistics(low=0, high=10)}
    scaler = scalers.columns(table[:3], fits).update(table[3:])
    y = scaler(table)
    assert_close(y[:, [2, 0]], scalers.whiten(table[["b", "a"]])(table[["b", "a"]]))
    assert_close(y[:, [1, 3]], table[["target", "kept"]].to_numpy() / [[10, 1]])
    assert_close(
        (scaler(table.iloc[1, ::-1]), scaler(table.to_numpy()[1]), scaler.inverse(y)), (y[1], y[1], table.to_numpy())
    )
    assert_close(scalers.chain(table + 1, scalers.log, scalers.minmax).inverse_column([0, 1], "b"), np.array([2, 7]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scalers.zscore(TABLE)(pd.Series({"a": 1, "c": 2})), r"labels \['a', 'c'\] are not the columns"),
        (lambda: scalers.zscore(TABLE, weights=pd.Series({"x": 1, "z": 2})), "lacks some of x's row labels"),
        (lambda: scalers.zscore(pl.from_arrow(PEOPLE).lazy()), "collect"),
        (lambda: scalers.zscore(PEOPLE), "column 'city'.*not numeric"),
        (lambda: scalers.zscore({"a": [1], "b": [1, 2]}), "the columns have the shapes"),
        (lambda: scalers.columns(PEOPLE, FITS)(PEOPLE), "keeps the rest: column 'city'"),
        (lambda: scalers.columns(PEOPLE, {"wage": scalers.log}), "no column 'wage'"),
        (lambda: scalers.columns(TABLE, {"a": scalers.log, ("a", "b"): scalers.zscore}), "'a' is named twice"),
        (lambda: scalers.columns(TABLE, {"a": scalers.log})(TABLE[["a"]]), r"lacks the columns \['b'\]"),
        (lambda: scalers.columns(TABLE, {"a": scalers.log})([[1, 2, 3]]), "3 columns, but 2"),
        (lambda: scalers.columns(TABLE, {"a": scalers.log}, rest="drop").inverse_column(1, "b"), "'b' was dropped"),
        (lambda: scalers.columns(TABLE, {"a": "zscore"}), "a dictionary such as"),
        (lambda: scalers.whiten(TABLE).inverse_column([1], "a"), "mixes the columns"),
        (lambda: scalers.zscore(TABLE).transform_table(TABLE.to_numpy()), "is no table"),
    ],
)
def test_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
