"""One contract for all scalers, on the host and under jit."""

import dataclasses
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxnorm import scalers
from tests.oracle import assert_close, normal
from tests.scalers.cases import ALL, GAPS, X, assert_same, both, every, over, standard

pytestmark = pytest.mark.usefixtures("quick_compiles")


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
        x = np.clip(X, np.nanmin(GAPS, 0), np.nanmax(GAPS, 0))
        assert_close(wrap(lambda s, x: s.inverse(s(x)))(scaler, x), x)


@over(slow=("clip", "normal"))
def test_vmap_and_grad_through_fitting(name, x64):
    fit, formula = ALL[name]
    x, weights, direction = np.float64([X, normal(40, 3, seed=1), normal(40, 3, seed=2)])
    batch = np.stack([x, 2 * weights])
    assert_close(jax.vmap(lambda s, x: s(x))(jax.vmap(fit)(batch), batch), np.stack(list(map(formula, batch))), 1e-10)
    slope = np.vdot(jax.jit(jax.grad(lambda x: jnp.vdot(fit(x)(x), weights)))(x), direction)
    assert_close(slope, np.vdot(formula(x + 1e-6 * direction) - formula(x - 1e-6 * direction), weights) / 2e-6, 1e-6)


@over(slow=("clip", "normal"))
@both
def test_streaming(name, wrap):
    fit, formula = ALL[name]
    first = fit(GAPS[:7])
    scaler = wrap(lambda s, x: s.update(x[:0]).update(x[7:8]).merge(fit(x[8:])))(first, GAPS)
    assert_same(scaler(GAPS), formula(np.float64(GAPS)))


@over(slow=("clip", "normal"))
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_fitting_across_devices(name):
    fit, formula = ALL[name]
    x = np.concatenate([GAPS[:30], np.full((10, 3), np.nan, "float32")])
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
        sharded = jax.device_put(x, NamedSharding(mesh, P("d")))
        assert_same(fit(sharded)(sharded), formula(np.float64(x)))
        assert "all-gather" not in jax.jit(fit).lower(sharded).compile().as_text()
    scaler = jax.jit(jax.shard_map(partial(fit, axis_name="d"), mesh=mesh, in_specs=P("d"), out_specs=P()))(sharded)
    assert_same(scaler(x), formula(np.float64(x)))


@over(without=("running", "columns"), slow=("clip", "normal", "power"))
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
    assert name == "running" or "'b'" in repr(scaler)
    with pytest.raises(dataclasses.FrozenInstanceError):
        scaler.kind = "other"
    scalers.save(scaler, tmp_path / "scaler")
    for restored in (scalers.load(tmp_path / "scaler"), pickle.loads(pickle.dumps(scaler)), jax.device_put(scaler)):
        assert jax.tree.structure(restored) == jax.tree.structure(scaler)
        np.testing.assert_array_equal(restored(table), scaler(table))
        np.testing.assert_array_equal(restored.update(X + 1)(X), scaler.update(X + 1)(X))


@over(without=("quantile", "normal"))  # Rounding decides which values tie in their definition.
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


@over(slow=["power"])
def test_large_inputs_are_read_in_chunks(name):
    x = normal(400_000, 3) + np.linspace(0, 5, 400_000, dtype="float32")[:, None]
    x[:200_000, 0] = np.nan
    fit, formula = ALL[name]
    assert_same(fit(x)(x), formula(np.float64(x)))
    if name in ("zscore", "whiten", "robust"):
        assert_same(jax.jit(fit)(x)(x), formula(np.float64(x)), 5e-5 if name == "whiten" else 1e-5)


@over(slow=("clip", "normal", "power", "meannorm", "chain", "columns"))
def test_a_gap_does_not_reach_the_gradients(name):
    fit, _ = ALL[name]
    x, weights = np.vstack([X, np.full((1, 3), np.nan, "float32")]), normal(41, 3, seed=1)

    def gradient(x):
        def loss(x):
            y = fit(x)(x)
            return jnp.vdot(jnp.where(jnp.isnan(x), 0, y * y), weights[: len(x)])

        return jax.jit(jax.grad(loss))(x)

    got = gradient(x)
    assert np.isfinite(got).all()
    assert not got[-1].any()
    if name not in ("quantile", "normal"):  # Their knots are as many as the rows.
        assert_close(got[:-1], gradient(X), 1e-4)


NEW_SCALER = """
from jaxnorm.scalers._core.affine import Affine, AffineOptions
from jaxnorm.scalers._core.precise import SHRINK, value
from jaxnorm.scalers._core.summaries import Moments


class Pareto(Affine[AffineOptions, Moments], kinds=["pareto"]):
    @classmethod
    def _fit(cls, sample, options):
        return sample.moments()

    def _center_and_spread(self):
        return self.fitted.mean, value(self.fitted.std) ** 0.5 * SHRINK


def pareto(x):
    return Pareto.fit("pareto", x, AffineOptions(), None, None)
"""


@both
def test_a_new_scaler_takes_one_file(wrap, tmp_path):
    exec(NEW_SCALER, file := {})
    scalers.save(wrap(lambda x: file["pareto"](x[:9]).update(x[9:]))(X), tmp_path / "scaler")
    assert_close(scalers.load(tmp_path / "scaler")(X), (X - X.mean(0)) / X.std(0) ** 0.5)
