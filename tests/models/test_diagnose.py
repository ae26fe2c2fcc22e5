"""`diagnose` finds what is wrong with a model's norms, and nothing in a healthy one."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import jaxnorm.linen
import jaxnorm.nnx
from tests.models.test_linen_tools import Net, random_variables
from tests.oracle import assert_close, normal


def trained_cnn(momentum, x, labels):
    rngs = nnx.Rngs(0)
    norm, conv = partial(nnx.BatchNorm, momentum=momentum, rngs=rngs), partial(nnx.Conv, kernel_size=(3, 3), rngs=rngs)
    layers = conv(1, 16), norm(16), nnx.relu, conv(16, 32, strides=2), norm(32), nnx.relu
    model = nnx.Sequential(*layers, lambda x: x.reshape(len(x), -1), nnx.Linear(512, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    def step(state, rows):
        model, optimizer = state
        loss = lambda model: optax.softmax_cross_entropy_with_integer_labels(model(x[rows]), labels[rows]).mean()  # noqa: E731
        optimizer.update(model, nnx.grad(loss)(model))
        return state

    nnx.scan(step, out_axes=nnx.Carry)((model, optimizer), np.random.default_rng(0).integers(1400, size=(150, 64)))
    model.eval()
    return model


@pytest.mark.parametrize("momentum", [0.9, 0.9995])
def test_a_cnn_with_too_high_a_momentum(momentum):
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, labels = jax.device_put((np.float32(digits.images[order, ..., None]), digits.target[order]))
    model, batches = trained_cnn(momentum, x, labels), np.split(x[:512], 8)

    def accuracy(model):
        return (model(x[1400:]).argmax(1) == labels[1400:]).mean()

    before = jax.device_get(nnx.state(model))
    found = jaxnorm.nnx.diagnose(model, batches)
    assert_close(nnx.state(model), before, 0)
    if momentum == 0.9:
        assert (found.alarms, accuracy(model) > 0.98) == ((), True)
        return
    assert {finding.path for finding in found.alarms} == {"/layers/1", "/layers/4"}
    assert "recalibrate" in found[0].advice and "momentum 0.9995" in found[0].advice
    repaired = jaxnorm.nnx.recalibrate(model, batches, progress=False)
    assert accuracy(repaired) > max(accuracy(model) + 0.03, 0.98)
    assert not jaxnorm.nnx.diagnose(repaired, batches).alarms


def test_the_numbers_are_those_of_the_two_modes():
    x = normal(4, 300, 3) * np.float32([1, 2, 0]) + np.float32([10, 0, 5])
    layer = jaxnorm.nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    layer.mean[...], layer.var[...], layer.scale[...] = np.float32([[11, 0, 5], [4, 16, 1], [1, 2, 0]])
    (found,) = jaxnorm.nnx.diagnose(layer, list(x))
    apart = np.array([layer(batch, True) - layer(batch, update_stats=False) for batch in x])
    rows = np.float64(x[..., :2]).reshape(-1, 2)
    shift, ratio = (np.array([11, 0]) - rows.mean(0)) / rows.std(0), np.array([2, 4]) / rows.std(0)
    want = np.sqrt((apart**2).mean((0, 1)).sum() / 5), np.sqrt(shift**2 @ [0.2, 0.8]), np.prod(ratio ** [0.2, 0.8])
    assert_close((found.output_change, found.mean_shift, found.std_ratio), want, 1e-4)
    assert_close(found.offset, (x[..., 0].mean(1) / x[..., 0].std(1)).max(), 1e-4)
    assert (found.dead_channels, found.set_size, found.implementation) == (
        1,
        300,
        jax.default_backend().replace("gpu", "xla"),
    )


def batch_norm(mean=0.01):
    layer = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    layer.mean[...] += mean
    return layer


Z, RNGS = normal(16, 32, 8), nnx.Rngs(0)


@pytest.mark.parametrize(
    ("layer", "batches", "advice"),
    [
        (batch_norm(), Z, None),
        (batch_norm(), Z[:1, :16], None),
        (batch_norm(0), 3 * Z, "never updated"),
        (batch_norm(np.nan), Z, "statistics are NaN"),
        (batch_norm(), np.where(Z > 3, np.nan, Z), "input holds NaN"),
        (batch_norm(), Z[:, :3], "differ too much"),
        (jaxnorm.nnx.freeze(batch_norm(5)), Z, None),
        (nnx.LayerNorm(8, rngs=RNGS), Z + 2000, "variance cancels"),
        (jaxnorm.nnx.LayerNorm(8, rngs=RNGS), Z + 2000, None),
        (nnx.RMSNorm(8, rngs=RNGS), Z * (np.arange(8) < 2), "channels are constant"),
        (nnx.GroupNorm(8, 4, rngs=RNGS), Z, "sets are so small"),
        (jaxnorm.nnx.InstanceNorm(8, rngs=RNGS), (Z + 50)[None].astype(jax.numpy.bfloat16), "rounds the signal"),
    ],
)
def test_each_fault(layer, batches, advice):
    (found,) = jaxnorm.nnx.diagnose(layer, list(batches))
    assert found.advice is None if advice is None else advice in found.advice


@pytest.mark.parametrize("how", ["scan", "jit"])
def test_in_linen_and_how_it_shows(how):
    import matplotlib.pyplot as plt

    module, batches = Net(how), list(normal(3, 20, 5, 8))
    healthy = jaxnorm.linen.recalibrate(module, random_variables(module), batches, progress=False)
    stats = healthy["batch_stats"]["first" if how == "scan" else "second"]["BatchNorm_0"]
    stats["var"] = stats["var"].at[1].mul(9) if how == "scan" else 9 * stats["var"]
    found = jaxnorm.linen.diagnose(module, healthy, batches)
    path = "/first/BatchNorm_0[1]" if how == "scan" else "/second/BatchNorm_0"
    assert ([finding.path for finding in found.alarms], found[0].path) == ([path], path)
    assert {finding.implementation for finding in found} == {"Flax"}
    assert found[0].std_ratio == pytest.approx(3, rel=1e-3)
    assert str(found).splitlines()[1].startswith(f"! {path}") and path in found._repr_html_()
    assert len(found.plot(plt.Figure().subplots()).patches) == len(found)


def test_a_model_without_norms():
    with pytest.raises(ValueError, match="reached no norm"):
        jaxnorm.linen.diagnose(nn.Dropout(0.5), {}, [Z])
