"""convert, fold, freeze and recalibrate."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm.nnx import convert, fold, freeze, recalibrate
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = jnp.asarray(2 * normal(12, 6, 4) + 1)
libraries = pytest.mark.parametrize("library", [nnx, jaxnorm.nnx], ids=["flax", "jaxnorm"])


class Net(nnx.Module):
    """A layer, a batch norm with a tiny variance in one channel, and a wiring between them."""

    def __init__(self, wiring, library=nnx, layer=None, **options):
        rngs = nnx.Rngs(0)
        self.norm = library.BatchNorm(
            4, scale_init=nnx.initializers.normal(1), bias_init=nnx.initializers.ones, rngs=rngs, **options
        )
        self.layer = layer or nnx.Linear(4, 4, bias_init=nnx.initializers.ones, rngs=rngs)
        self.other = nnx.Linear(4, 4, rngs=rngs)
        self.norm.mean[...], self.norm.var[...] = jnp.arange(4.0), jnp.array([1e-7, 1, 2, 3])
        self.wiring = wiring

    def __call__(self, x):
        return self.wiring(self, x)


def simple(m, x):
    return m.norm(m.layer(x))


def snapshot(model):
    return nnx.graphdef(model), [
        np.asarray(a).tobytes() for a in jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))
    ]


def check_fold(model, folds):
    model.eval()
    before, folded = snapshot(model), fold(model, X)
    assert snapshot(model) == before
    assert isinstance(folded.norm, jaxnorm.nnx.Folded) == folds
    got, want = nnx.jit(lambda model: model(X))(folded), model(X)
    assert got.dtype == want.dtype
    assert_close(got, want)


@libraries
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_fold_convolutions(library, groups):
    check_fold(
        Net(simple, library, nnx.Conv(4, 4, 3, feature_group_count=groups, use_bias=False, rngs=nnx.Rngs(1))), True
    )


def sows(m, x):
    m.sow(nnx.Intermediate, "hidden", y := m.layer(x))
    return m.norm(y)


WIRINGS = {
    "simple": (simple, True),
    "after another layer": (lambda m, x: m.norm(m.layer(m.other(x)), True) + x, True),
    "inside remat": (lambda m, x: nnx.remat(simple)(m, x), True),
    "inside jit": (lambda m, x: nnx.jit(simple)(m, x), True),
    "an activation between": (lambda m, x: m.norm(nnx.relu(m.layer(x))), False),
    "a second reader": (lambda m, x: m.norm(y := m.layer(x)) + y, False),
    "sown": (sows, False),
    "a shared layer": (lambda m, x: simple(m, x) + m.layer(2 * x), False),
    "a shared norm": (lambda m, x: simple(m, x) + m.norm(m.other(x)), False),
    "a kernel read elsewhere": (lambda m, x: simple(m, x) @ m.layer.kernel[...].T, False),
    "a scale read elsewhere": (lambda m, x: simple(m, x) * m.norm.scale[None, None], False),
    "norm first": (lambda m, x: m.layer(m.norm(x)), False),
}


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.parametrize("name", WIRINGS)
def test_fold_follows_the_data(name):
    check_fold(Net(WIRINGS[name][0]), WIRINGS[name][1])


def test_fold_with_tied_weights_another_axis_and_an_activation():
    tied = Net(lambda m, x: m.other(simple(m, x)))
    tied.other.kernel = tied.layer.kernel
    check_fold(tied, False)
    check_fold(Net(lambda m, x: simple(m, x[:, :4]), axis=1), False)
    check_fold(Net(simple, jaxnorm.nnx, activation="gelu"), True)
    check_fold(freeze(Net(simple)), True)


@libraries
def test_errors_leave_the_model_unharmed(library):
    model = Net(simple, library)
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"/norm is in training mode.*eval\(\)"):
        fold(model, X)
    with pytest.raises(ValueError, match="batches is empty"):
        recalibrate(model, iter([]))
    with pytest.raises(TypeError, match=r"\[x\]"):
        recalibrate(model, X)
    assert snapshot(model) == before


class Doubled(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_convert():
    rngs = nnx.Rngs(0)
    shared = nnx.LayerNorm(4, epsilon=0.1, scale_metadata={"tag": "kept"}, rngs=rngs)
    others = nnx.RMSNorm(4, rngs=rngs), nnx.GroupNorm(4, 2, rngs=rngs), nnx.InstanceNorm(4, rngs=rngs)
    model = nnx.Sequential(shared, Doubled(4, momentum=0.5, rngs=rngs), *others, nnx.BatchNorm(4, rngs=rngs), shared)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[-1])
    nnx.update(model, jax.device_put(nnx.state(model), sharding))
    before, ours = snapshot(model), convert(model)
    y = nnx.jit(lambda model: model(X))(ours)
    assert snapshot(model) == before
    assert all(isinstance(layer, jaxnorm.nnx._norms.Norm) for layer in ours.layers)
    assert ours.layers[0] is ours.layers[-1]
    assert (ours.layers[0].scale.tag, ours.layers[0].scale[...].sharding) == ("kept", sharding)
    assert_close((y, nnx.state(ours)), (model(X), nnx.state(model)), floor=1)


@libraries
def test_freeze_outlasts_train(library):
    model = Net(simple, library)
    frozen = freeze(model)
    frozen.train()
    before, y = snapshot(frozen), nnx.jit(lambda model: model(X))(frozen)
    assert snapshot(frozen) == before
    assert nnx.grad(lambda model: model(X).sum())(frozen)["norm"]["scale"][...].any()
    assert not np.allclose(nnx.clone(model)(X), y)
    model.eval()
    assert_close(y, model(X))


BATCHES = [X[:7], X[7:8] + 5, X[8:] * jnp.nan, X[8:]]
SEEN = jnp.concatenate([*BATCHES[:2], BATCHES[3]])


@pytest.mark.parametrize(("library", "options"), [(nnx, {}), (jaxnorm.nnx, {"ghost_batch_size": 1, "renorm": True})])
def test_recalibrate(library, options, capsys):
    model = Net(lambda m, x: m.norm(m.layer(m.dropout(x))), library, **options)
    model.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    before, new = snapshot(model), recalibrate(model, iter(BATCHES))
    assert snapshot(model) == before
    assert nnx.graphdef(new) == before[0]
    assert_close(
        (new.norm.mean[...], new.norm.var[...]), (model.layer(SEEN).mean((0, 1)), model.layer(SEEN).var((0, 1)))
    )
    assert "recalibrate" in capsys.readouterr().err


@pytest.mark.parametrize("library", [nn, jaxnorm.linen], ids=["flax", "jaxnorm"])
def test_linen_recalibrate_and_fold(library):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            x = library.BatchNorm(not train, name="first", scale_init=nn.initializers.normal(1))(
                nn.Dense(3, name="dense")(x)
            )
            return x, library.BatchNorm(not train, name="second")(x)

    variables = Model().init(jax.random.key(0), X)
    new = jaxnorm.linen.recalibrate(Model(), variables, BATCHES, progress=False, train=False)
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    dense, stats = new["params"]["dense"], new["batch_stats"]
    hidden = SEEN @ dense["kernel"]
    assert_close(stats["first"], {"mean": hidden.mean((0, 1)), "var": hidden.var((0, 1))})
    assert_close(stats["second"]["var"], new["params"]["first"]["scale"] ** 2, 1e-4)
    kernel, bias = jaxnorm.linen.fold(
        dense["kernel"], dense["bias"], new["params"]["first"], stats["first"], epsilon=1e-5
    )
    assert_close(X @ kernel + bias[None, None], Model().apply(new, X)[0])
