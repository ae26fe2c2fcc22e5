"""The tools on linen modules that cannot be edited, and the filters and modes that both APIs share."""

import pickle
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = jnp.asarray(normal(6, 5, 8) + 1)
KEY = jax.random.key(0)


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.BatchNorm(use_running_average=not self.train, momentum=0.5)(nn.Conv(8, (3,), use_bias=False)(x))
        return nn.LayerNorm()(nn.relu(x)), None


JitBlock = nn.jit(Block)


class Net(nn.Module):
    how: str = "plain"

    @nn.compact
    def __call__(self, x, train=False, features=False):
        if self.how == "scan":
            stacked = nn.scan(
                Block, variable_axes={"params": 0, "batch_stats": 0}, split_rngs={"params": True}, length=2
            )
            x, _ = stacked(train, name="first")(x)
        else:
            for name in ("first", "second"):
                x, _ = {"plain": Block, "remat": nn.remat(Block), "jit": JitBlock}[self.how](train, name=name)(x)
        x = nn.Dense(4, name="head")(x)
        return x if features else nn.BatchNorm(name="last")(x, use_running_average=not train)

    def twice(self, x):
        return 2 * self(x)


def random_variables(module):
    shapes = jax.eval_shape(module.init, KEY, X)
    random = np.random.default_rng(0)
    variables = jax.tree.map(lambda a: np.float32(random.normal(size=a.shape)), shapes)
    return variables | {"batch_stats": jax.tree.map(lambda a: abs(a) + 0.5, variables["batch_stats"])}


def train(module, variables):
    return jax.jit(partial(module.apply, train=True, mutable=["batch_stats"]))(variables, X)


hows = pytest.mark.parametrize("how", ["plain", "scan", "remat", "jit"])


@hows
def test_convert(how):
    module, reports = Net(how), []
    variables, ours = random_variables(module), jaxnorm.linen.convert(module, report=reports.append)

    def gradients(module):
        return jax.jit(jax.grad(lambda v: ((out := train(module, v))[0][0].sum(), out), has_aux=True))(variables)

    (got, got_outputs), (want, outputs) = gradients(ours), gradients(module)
    assert_close(got_outputs, outputs, 1e-4)
    assert_close(got["params"]["first"], want["params"]["first"], 1e-4)
    assert "/last" in reports[0].changed and "/first/LayerNorm_0" in reports[0].changed
    assert jn.explain(ours.apply, variables, X)
    assert not jn.explain(module.apply, variables, X)


def test_a_converted_module_is_a_module():
    module = Net()
    ours, variables = jaxnorm.linen.convert(module), random_variables(module)
    np.testing.assert_equal(*(jax.device_get(jax.jit(m.init)(KEY, X)) for m in (ours, module)))
    outer = {collection: {"layers_0": tree} for collection, tree in variables.items()}
    calls = [
        partial(ours.apply, variables, method=Net.twice),
        partial(pickle.loads(pickle.dumps(ours)).apply, variables, method="twice"),
        lambda x: ours.bind(variables).twice(x),
        lambda x: 2 * nn.Sequential([ours]).apply(outer, x),
    ]
    assert all(jn.explain(call, X) for call in calls)
    assert (isinstance(ours, Net), ours.how, type(ours).__name__) == (True, "plain", "Net")
    captured = (jax.eval_shape(partial(m.apply, capture_intermediates=True), variables, X) for m in (ours, module))
    assert next(captured) == next(captured)


def test_inside_a_compact_method():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):  # The batch norm belongs to this module, and not to the one that is frozen.
            return jaxnorm.linen.freeze(nn.Sequential([nn.BatchNorm(use_running_average=False)]))(x)

    assert_close(Outer().apply(Outer().init(KEY, X), X), X)


@hows
def test_freeze_with_a_filter(how):
    module = Net(how)
    variables = random_variables(module)
    old = traverse_util.flatten_dict(variables["batch_stats"])
    y, state = train(jaxnorm.linen.freeze(module), variables)
    assert_close((y, state["batch_stats"]), (module.apply(variables, X), variables["batch_stats"]), 1e-4)
    _, state = train(jaxnorm.linen.convert(jaxnorm.linen.freeze(module, "first")), variables)
    new = traverse_util.flatten_dict(state["batch_stats"])
    assert {key: (a == old[key]).all() for key, a in new.items()} == {key: key[0] == "first" for key in old}


def test_a_filter_that_cannot_see_through_jit_is_refused():
    frozen = jaxnorm.linen.freeze(Net("jit"), "second")
    with pytest.raises(ValueError, match="outermost module"):
        frozen.bind(random_variables(Net()), mutable=True)(X, train=True)


@pytest.mark.parametrize(
    ("filter", "picked"),
    [
        ("0", [1, 1, 0]),
        ("/layers/0", [1, 0, 0]),
        ("1/layers/[01]", [0, 1, 1]),
        (["/layers/0", lambda path, layer: layer.momentum == 0.5], [1, 0, 1]),
        (nnx.PathContains(1), [0, 1, 1]),
    ],
)
def test_filters(filter, picked):
    norm = partial(nnx.BatchNorm, 8, rngs=nnx.Rngs(0))
    model = jaxnorm.nnx.freeze(nnx.Sequential(norm(), nnx.Sequential(norm(), norm(momentum=0.5))), filter)
    model(X)
    assert [int((a.var[...] == 1).all()) for a in (model.layers[0], *model.layers[1].layers)] == picked
    with pytest.raises(ValueError, match="picks none of /layers/0"):
        jaxnorm.nnx.freeze(model, "backbone")


def test_recalibrate_leaves_frozen_layers():
    variables, module = random_variables(Net()), jaxnorm.linen.convert(jaxnorm.linen.freeze(Net(), "first"))
    new = jaxnorm.linen.recalibrate(module, variables, [X], progress=False)["batch_stats"]
    np.testing.assert_equal(jax.device_get(new["first"]), variables["batch_stats"]["first"])
    assert_close(module.apply(variables | {"batch_stats": new}, X), train(module, variables)[0], 1e-4)


@hows
def test_fold(how):
    module, reports = Net(how), []
    variables = random_variables(module)
    folded, new = jaxnorm.linen.fold(module, variables, X[:1], train=False, report=reports.append)
    assert (list(new), reports[0].left_alone) == (["params"], {})
    assert_close(jax.jit(folded.apply)(new, X), jax.jit(module.apply)(variables, X), 1e-4)
    assert jax.tree.map(np.shape, jax.eval_shape(folded.init, KEY, X)) == jax.tree.map(np.shape, new)
    for call, message in (
        (lambda: folded.apply(new, X, train=True, mutable=True), "training mode"),
        (lambda: folded.apply(new, X, features=True) + 1, "without the norm"),
        (lambda: folded.apply(variables, X), "are not folded"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(call)


class Awkward(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm, dense = partial(nn.BatchNorm, use_running_average=True), partial(nn.Dense, 8)
        skip = dense()(x)
        x = norm(name="read_twice")(skip) + skip
        x = norm(name="weight_norm")(nn.WeightNorm(dense())(x))
        x = norm(name="other_axis", axis=1)(dense()(x))
        tied = dense()
        x = norm(name="tied")(tied(x)) @ tied.variables["params"]["kernel"].T
        x = norm(name="own_product")(dense(dot_general=lambda *a, **k: abs(jax.lax.dot_general(*a, **k)))(x))
        return jaxnorm.linen.BatchNorm(True, activation="relu", name="fine")(dense()(x))


def test_fold_leaves_what_it_would_change():
    module, reports = Awkward(), []
    variables = random_variables(module)
    folded, new = jaxnorm.linen.fold(module, variables, X, report=reports.append)
    assert (reports[0].changed, len(reports[0].left_alone)) == (["/fine"], 5)
    assert_close(folded.apply(new, X), module.apply(variables, X), 1e-4)
    with pytest.raises(ValueError, match="training mode"):
        jaxnorm.linen.fold(Net(), random_variables(Net()), X, train=True)


def test_batch_statistics_without_an_update():
    variables = random_variables(Net())
    assert_close(jaxnorm.linen.use_batch_statistics(Net()).apply(variables, X), train(Net(), variables)[0], 1e-4)
    want, own = jn.batch_norm(X)[0], jaxnorm.linen.BatchNorm(use_running_average=False)
    assert_close(own.apply(own.init(KEY, X), X, update_stats=False), want)

    adapting = jaxnorm.nnx.use_batch_statistics(nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    adapting.eval()
    for layer, options in ((adapting, {}), (jaxnorm.nnx.BatchNorm(8, rngs=nnx.Rngs(0)), {"update_stats": False})):
        assert_close(layer(X, **options), want)
        assert not layer.mean[...].any()
