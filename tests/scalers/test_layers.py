"""A scaler inside a model."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from flax import nnx

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm import scalers
from tests.oracle import assert_close, normal
from tests.scalers.cases import ALL, every

pytestmark = pytest.mark.usefixtures("quick_compiles")

TABLE = pd.DataFrame(3 * normal(20, 3) + 50, columns=["a", "b", "c"])
X, DUMMY = TABLE.to_numpy(), np.ones((1, 3))


def fit(x):
    return scalers.chain(x, scalers.log, partial(scalers.minmax, feature_range=(-1, 1)))


def model_with(scaler):
    return nnx.Sequential(jaxnorm.nnx.Scale(scaler), nnx.Linear(3, 1, rngs=nnx.Rngs(0)))


def through_disk(folder, state, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", template)


def test_training_leaves_it_alone_and_a_refit_takes_effect():
    model, scaled = model_with(fit(X)), nnx.jit(lambda model, x: model.layers[0](x))
    optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: model(X).sum())(model))
    assert_close(scaled(model, X), fit(X)(X))
    for new in (fit(2 * X), scalers.whiten(X)):
        model.layers[0].refit(new)
        assert_close(scaled(model, X), new(X))


def test_nnx_checkpoint(tmp_path):
    saved, fresh = model_with(fit(TABLE)), model_with(scalers.chain(DUMMY, scalers.log, scalers.minmax).blank())
    nnx.update(fresh, nnx.state(saved, nnx.Param))
    with pytest.raises(ValueError, match="blank"):
        fresh(X)
    assert np.isnan(nnx.jit(lambda model: model(X))(fresh)).all()

    nnx.update(fresh, through_disk(tmp_path, nnx.state(saved), nnx.state(fresh)))
    np.testing.assert_array_equal(fresh(TABLE), saved(TABLE))
    np.testing.assert_array_equal(fresh.layers[0].scaler.update(X + 9)(X), fit(X).update(X + 9)(X))
    with pytest.raises(ValueError, match="another order"):
        fresh(TABLE[["c", "b", "a"]])


@pytest.mark.parametrize("fit", [scalers.zscore, scalers.whiten, partial(scalers.clip, bounds=(0, 50))])
def test_a_bare_scaler_through_orbax(fit, tmp_path):
    np.testing.assert_array_equal(through_disk(tmp_path, fit(X), fit(DUMMY).blank())(X), fit(X)(X))


def test_linen(tmp_path):
    def model(scaler):
        return nn.Sequential([jaxnorm.linen.Scale(scaler), nn.Dense(1)])

    variables = model(fit(X)).init(jax.random.key(0), X)
    assert list(variables["params"]) == ["layers_1"]
    other = model(fit(DUMMY).blank())
    restored = through_disk(tmp_path, variables, jax.eval_shape(other.init, jax.random.key(0), X))
    apply = jax.jit(other.apply)
    assert_close(apply(restored, X), model(fit(X)).apply(variables, X))
    refitted = restored | {"scalers": {"layers_0": jaxnorm.linen.Scale.variables_of(fit(2 * X))}}
    assert_close(apply(refitted, 2 * X), apply(restored, X))
    with pytest.raises(ValueError, match="hold no scaler"):
        other.apply({"params": variables["params"]}, X, mutable=True)


def test_a_cast_to_half_precision_is_refused():
    model = model_with(scalers.zscore(X))
    nnx.update(model, jax.tree.map(lambda a: a.astype("bfloat16"), nnx.state(model)))
    for call in (model, partial(nnx.jit(lambda model, x: model(x)), model)):
        with pytest.raises(TypeError, match="cast to bfloat16"):
            call(X)


def test_64_bit_data_is_refused_under_jit():
    days = 1700000000000 + 86400000 * np.arange(100)
    scaler, layer = scalers.zscore(days), jaxnorm.linen.Scale(scalers.zscore(days))
    with pytest.raises(ValueError, match="cannot hold the 64-bit data"):
        nnx.jit(lambda layer, x: layer(x))(jaxnorm.nnx.Scale(scaler), days)
    with pytest.raises(ValueError, match="cannot hold the 64-bit data"):
        jax.jit(layer.apply)(layer.init(jax.random.key(0), days), days)


def test_running_statistics_learn_in_both_apis_and_reach_a_checkpoint(tmp_path):
    empty, batches = scalers.running({"x": np.zeros(3)}, clip=5), {"x": np.float32(X).reshape(4, 5, 3)}
    want = scalers.zscore(X)(X)

    layer = jaxnorm.nnx.Scale(empty)
    nnx.scan(lambda layer, batch: (layer.update(batch), layer)[1], out_axes=nnx.Carry)(layer, batches)
    fresh = jaxnorm.nnx.Scale(empty.blank())
    nnx.update(fresh, through_disk(tmp_path, nnx.state(layer), nnx.state(fresh)))
    assert_close(fresh({"x": X})["x"], want)

    module = jaxnorm.linen.Scale(empty)
    variables = module.init(jax.random.key(0), batches, update=True)
    variables, _ = jax.lax.scan(
        lambda v, b: module.apply(v, b, update=True, mutable=["scalers"])[::-1], variables, batches
    )
    assert_close(module.apply(variables, {"x": X})["x"], want)


@every
def test_every_scaler_works_in_a_layer(name):
    scaler, x = ALL[name][0](X), np.float32(X)
    assert_close(nnx.jit(lambda layer: layer(jax.numpy.asarray(x)))(jaxnorm.nnx.Scale(scaler)), scaler(x), 1e-4)
