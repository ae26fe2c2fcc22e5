"""The tools for whole models keep the function or refuse, on wrappers, subclasses, sharing and branches."""

import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm.nnx import convert, fold, freeze
from tests.models.test_surgery import Doubled, Net, X, simple, snapshot
from tests.oracle import assert_close, normal

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.filterwarnings("ignore:.* changed nothing")]

recalibrate = partial(jaxnorm.nnx.recalibrate, progress=False)
linen_recalibrate = partial(jaxnorm.linen.recalibrate, progress=False)
COLUMN = jnp.array([[1.0], [3.0], [5.0], [7.0]])


def reported(tool, *args, **kwargs):
    reports = []
    return tool(*args, report=reports.append, **kwargs), *reports


def linear(**options):
    return nnx.Linear(4, 4, rngs=nnx.Rngs(1), **options)


class Standardized(nnx.Module):
    """A wrapper of the user's own, which computes with other weights than those that its layer holds."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        graph, state = nnx.split(self.inner)
        return nnx.merge(graph, jax.tree.map(jnp.tanh, state))(x)


LAYERS = {
    "plain": linear,
    "weight norm": lambda: nnx.WeightNorm(linear(), rngs=nnx.Rngs(2)),
    "spectral norm": lambda: nnx.SpectralNorm(linear(), rngs=nnx.Rngs(2)),
    "own wrapper": lambda: Standardized(linear()),
    "dot_general": lambda: linear(dot_general=lambda x, w, *a, **k: jax.lax.dot_general(x, jnp.sign(w), *a, **k)),
    "convolution": lambda: nnx.Conv(
        4, 4, 1, conv_general_dilated=lambda x, w, *a, **k: x @ jnp.sign(w[0]), rngs=nnx.Rngs(1)
    ),
}


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "plain"])
def test_fold_leaves_a_layer_that_is_not_linear_in_its_weights(name):
    model = Net(simple, layer=LAYERS[name]())
    model.eval()
    folded, report = reported(fold, model, 0 * X)
    assert (report.changed, list(report.left_alone)) == ([], ["/norm"])
    assert_close(folded(X), model(X))


def test_fold_leaves_a_norm_that_is_mapped_over_the_features():
    model = Net(lambda m, x: jax.vmap(m.norm, in_axes=1)(m.layer(x)))
    model.eval()
    assert_close(fold(model, X[0, :4])(X[0, :4]), model(X[0, :4]))


OTHER_PATHS = {
    "features": lambda m, x: jnp.asarray(m.layer(x)),
    "features in a sum": lambda m, x: x + m.layer(x),
    "features from jit": lambda m, x: nnx.jit(lambda m: m.layer(x))(m),
    "kernel": lambda m, x: x @ m.layer.kernel[...].T,
    "training": lambda m, x: m.norm(m.layer(x), False),
    "train()": lambda m, x: m.train() or m(x),
    "another input": lambda m, x: m.norm(m.other(x)),
}


@pytest.mark.parametrize("name", OTHER_PATHS)
def test_after_fold_another_path_raises(name):
    model = Net(simple)
    model.eval()
    with pytest.raises(TypeError, match=r"(?i)folded"):
        OTHER_PATHS[name](fold(model, X), X)


def test_a_folded_model_is_viewed_stored_and_pickled():
    model = Net(simple, use_running_average=True)
    folded, report = reported(fold, model, X)
    assert str(report) == "fold changed /norm."
    assert set(nnx.state(folded)["layer"]) == {"kernel", "bias"}
    assert folded.layer.folded_kernel.shape == (4, 4)
    assert_close(nnx.view(folded, use_running_average=True)(X), model(X))
    assert_close(nnx.merge(*nnx.split(folded))(X), model(X))
    assert pickle.loads(pickle.dumps(type(folded.layer))) is type(folded.layer)


@pytest.mark.parametrize(
    ("dtype", "x", "want"),
    [("float16", [255] * 4, [0] * 4), ("bfloat16", [99, 100, 102, 103], [-1.265, -0.632, 0.632, 1.265])],
)
def test_fold_in_half_precision(dtype, x, want):
    x, rngs = jnp.array(x, dtype)[:, None], nnx.Rngs(0)
    layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, param_dtype=dtype, rngs=rngs)
    model = recalibrate(nnx.Sequential(layer, jaxnorm.nnx.BatchNorm(1, use_running_average=True, rngs=rngs)), [x])
    assert_close(fold(model, x)(x)[:, 0], np.array(want), 1e-2, floor=1)
    stats = {"mean": model.layers[1].mean[...], "var": model.layers[1].var[...]}
    kernel, bias = jaxnorm.linen.fold(layer.kernel[...], None, {}, stats, epsilon=1e-5)
    assert_close((x @ kernel + bias[None])[:, 0], np.array(want), 1e-2, floor=1)


class ByName(nnx.BatchNorm):
    def __call__(self, x, use_running_average=None):
        return nnx.BatchNorm.__call__(self, x, use_running_average)


class WithActivation(nnx.BatchNorm):
    activation = "silu"

    def __call__(self, x):
        return getattr(nnx, self.activation)(super().__call__(x))


class Stubborn(nnx.BatchNorm):
    def __call__(self, x):
        return nnx.BatchNorm.__call__(self, x, False)


def test_converted_and_frozen_subclasses_load_in_another_process():
    layer = Doubled(4, rngs=nnx.Rngs(0))
    classes = [type(convert(layer)), type(freeze(layer)), type(freeze(convert(layer)))]
    code = "import pickle, sys; assert [c.__name__ for c in pickle.load(sys.stdin.buffer)] == ['Doubled'] * 3"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(classes), cwd=Path(__file__).parents[2], check=True)


def test_a_subclass_that_gets_around_freeze_raises_and_keeps_its_statistics():
    frozen = freeze(Stubborn(4, rngs=nnx.Rngs(0)))
    before = snapshot(frozen)
    with pytest.raises(ValueError, match="although it is frozen"):
        frozen(X)
    assert snapshot(frozen) == before


def test_convert_leaves_what_would_change(caplog):
    rngs = nnx.Rngs(0)
    group = nnx.GroupNorm(4, 2, reduction_axes=(3,), rngs=rngs)
    _, report = reported(convert, nnx.Sequential(group, WithActivation(4, rngs=rngs), nnx.RMSNorm(4, rngs=rngs)))
    assert (report.changed, list(report.left_alone)) == (["/layers/2"], ["/layers/0", "/layers/1"])
    assert type(convert(group)) is nnx.GroupNorm
    assert "reduction_axes" in caplog.text


def test_convert_compares_each_kind_of_layer(monkeypatch):
    monkeypatch.setattr(nnx.LayerNorm, "__call__", lambda self, x: x)
    assert "something else" in reported(convert, nnx.LayerNorm(4, rngs=nnx.Rngs(0)))[1].left_alone["/"]


def test_convert_takes_stacked_abstract_and_channels_first_layers():
    def make(rngs):
        return nnx.Sequential(
            nnx.BatchNorm(4, axis=1, axis_name="batch", dtype="bfloat16", rngs=rngs),
            nnx.LayerNorm(12, reduction_axes=(1, 2), feature_axes=(1, 2), rngs=rngs),
            nnx.InstanceNorm(4, feature_axes=1, use_bias=False, rngs=rngs),
        )

    stacked = nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    for model in (stacked, nnx.eval_shape(lambda: make(nnx.Rngs(0)))):
        assert reported(convert, model)[1].left_alone == {}
    assert isinstance(nnx.jit(lambda: convert(make(nnx.Rngs(0))))().layers[0], jaxnorm.nnx.BatchNorm)


class BatchNorm(nn.BatchNorm):
    """A linen subclass that has Flax's name, and an attribute with the name of one of our options."""

    activation: str = "unknown"

    @nn.compact
    def __call__(self, x):
        return super().__call__(2 * x, use_running_average=True)


@pytest.mark.parametrize(
    ("layer", "mean", "var"),
    [
        (partial(nn.BatchNorm, False, axis_name="batch"), 4, 5),
        (partial(jaxnorm.linen.BatchNorm, False, unbiased=True), 4, 20 / 3),
        (BatchNorm, 8, 20),
    ],
    ids=["axis_name", "unbiased", "subclass"],
)
def test_linen_recalibrate_repairs(layer, mean, var):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=True):
            if self.is_initializing():
                nn.BatchNorm(True, name="unreached")(x)
            return layer(name="norm")(nn.Dropout(0.5)(x, deterministic=not train))

    variables = Model().init(jax.random.key(0), COLUMN, train=False)
    variables["batch_stats"]["norm"] = {"mean": jnp.array([jnp.nan]), "var": jnp.array([jnp.inf])}
    new, report = reported(linen_recalibrate, Model(), variables, [COLUMN[:1], COLUMN[1:]])
    assert_close(new["batch_stats"]["norm"], {"mean": mean * np.ones(1), "var": var * np.ones(1)})
    assert (report.changed, list(report.left_alone)) == (["/norm"], ["/unreached"])
    with pytest.raises(TypeError, match=r"x for x, _ in loader"):
        linen_recalibrate(Model(), variables, [(COLUMN, jnp.arange(4))])


def test_nnx_recalibrate_measures_the_right_thing_or_says_so():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.dropout, self.rngs = nnx.Dropout(0.5, rngs=rngs), nnx.Rngs(noise=0)
            self.norm = jaxnorm.nnx.BatchNorm(1, unbiased=True, axis_name="batch", rngs=rngs)
            self.white, self.unreached = jaxnorm.nnx.DecorrelatedBatchNorm(1, rngs=rngs), nnx.BatchNorm(1, rngs=rngs)

        def __call__(self, x, train=True):
            y = self.white(self.norm(self.dropout(x, deterministic=not train), not train))
            return y + jax.random.normal(self.rngs.noise())

    new, report = reported(recalibrate, Model(nnx.Rngs(0)), [COLUMN])
    assert_close((new.norm.mean[0], new.norm.var[0]), (4, 20 / 3))
    assert set(report.left_alone) == {"/white", "/unreached", "/rngs/noise/count"}
    with pytest.raises(TypeError, match=r"x for x, _ in loader"):
        recalibrate(new, [[COLUMN, jnp.arange(4)]])


def test_recalibrate_keeps_its_precision_over_many_batches():
    data = normal(200, 50, 1) + 1e6
    new = recalibrate(nnx.BatchNorm(1, rngs=nnx.Rngs(0)), list(data))
    assert new.mean[0] == np.float32(np.float64(data).mean())
    assert_close(new.var[0], np.float64(data).var())


NORMS = [nnx.BatchNorm, jaxnorm.nnx.BatchNorm, Doubled, ByName, WithActivation]
LINKS = {
    "straight": lambda layer, norm, x: norm(layer(x)),
    "residual": lambda layer, norm, x: norm(layer(x)) + x,
    "branch": lambda layer, norm, x: norm(y := layer(x)) + y,
    "layer used twice": lambda layer, norm, x: norm(layer(x)) * layer(x + 1),
    "activation between": lambda layer, norm, x: norm(nnx.relu(layer(x))),
    "remat": nnx.remat(lambda layer, norm, x: norm(layer(x))),
}


class Generated(nnx.Module):
    def __init__(self, blocks, tied):
        self.layers = nnx.List([LAYERS[layer]() for layer, _, _ in blocks])
        self.norms = nnx.List([norm(4, momentum=0.0, rngs=nnx.Rngs(0)) for _, norm, _ in blocks])
        self.links = tuple(link for _, _, link in blocks)
        for i, norm in enumerate(self.norms):
            norm.mean[...], norm.var[...] = jnp.asarray(normal(4, seed=i)), jnp.asarray(normal(4, seed=i + 9)) ** 2 + 1
        if tied:
            self.layers[-1] = self.layers[0]

    def __call__(self, x, features=False):
        if features:
            return jnp.asarray(self.layers[0](x))
        for layer, norm, link in zip(self.layers, self.norms, self.links, strict=True):
            x = LINKS[link](layer, norm, x)
        return x


layer_names = st.sampled_from(["plain"] * 5 + [name for name in LAYERS if name != "spectral norm"])
block = st.tuples(layer_names, st.sampled_from(NORMS[:2] + NORMS), st.sampled_from(["straight", *LINKS]))
models = st.builds(Generated, st.lists(block, min_size=1, max_size=3), st.sampled_from([False, False, True]))


def statistics(model):
    return [(norm.mean[...], norm.var[...]) for norm in model.norms]


@settings(max_examples=20)
@given(models)
def test_fold_keeps_the_function_or_refuses(model):
    model.eval()
    folded, report = reported(fold, model, X)
    assert len(report.changed) + len(report.left_alone) == len(model.norms)
    other = X[::-1] * 3 - 1
    assert_close(nnx.clone(folded)(other), nnx.clone(model)(other), 1e-4)
    if "/norms/0" in report.changed:
        with pytest.raises(TypeError, match="folded"):
            folded(other, features=True)
    else:
        assert_close(folded(other, features=True), model(other, features=True))


@settings(max_examples=12)
@given(models)
def test_convert_freeze_and_recalibrate_keep_the_function(model):
    trained, ours, frozen = nnx.clone(model), convert(model), freeze(model)
    assert_close((ours(X), statistics(ours)), (trained(X), statistics(trained)), 1e-3, floor=1)
    # With a momentum of 0, one step of training stores what recalibration on that batch must find.
    assert_close(statistics(recalibrate(model, [X])), statistics(trained), 1e-3, floor=1)
    frozen.train()
    model.eval()
    assert_close((frozen(X), statistics(frozen)), (model(X), statistics(model)), 1e-4)
