"""`convert` takes over norms that people wrote themselves, in both APIs, and refuses what only looks like one."""

import pickle
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

C = 24
X = jnp.asarray(normal(4, 20, 3, C) + 0.5)


@pytest.fixture(autouse=True)
def _as_people_write_it():
    with jax.numpy_rank_promotion("allow"):
        yield


def rms(x, epsilon=1e-5, axis=-1):
    return x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + epsilon)


def standard(x, epsilon=1e-5, axis=-1):
    return rms(x - x.mean(axis, keepdims=True), epsilon, axis)


def grouped(x, groups):
    batch, height, width, _ = x.shape
    return standard(x.reshape(batch, height, width, groups, -1), 1e-6, (1, 2, 4)).reshape(x.shape)


def fast(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) * lax.rsqrt(jnp.maximum(0, (x * x).mean(-1, keepdims=True) - mean * mean) + 1e-12)


class InNnx(nnx.Module):
    def __init__(self, formula, shapes):
        self.formula, self.names = formula, tuple(shapes)
        for i, (name, shape) in enumerate(shapes.items()):
            setattr(self, name, nnx.Param(jnp.asarray(normal(*shape, seed=i))))

    def __call__(self, x):
        return self.formula(x, *(getattr(self, name)[...] for name in self.names))


class InLinen(nn.Module):
    formula: object
    shapes: object

    @nn.compact
    def __call__(self, x):
        return self.formula(
            x, *(self.param(name, nn.initializers.normal(1), shape) for name, shape in self.shapes.items())
        )


def both_ways(api, formula, shapes, x=X):
    """The layer's parameters, and the original and the converted layer as functions of those and x."""
    if api == "nnx":
        layer = InNnx(formula, shapes)
        graphs = (nnx.graphdef(model) for model in (layer, jaxnorm.nnx.convert(layer, classes=[InNnx])))
        return nnx.state(layer), *(lambda state, x, graph=graph: nnx.merge(graph, state)(x) for graph in graphs)
    module = nn.Sequential([InLinen(formula, shapes)])
    return module.init(jax.random.key(0), x), module.apply, jaxnorm.linen.convert(module, classes=[InLinen]).apply


ONE, TWO = {"weight": (C,)}, {"a_shift": (1, 1, C), "g": (1, 1, C)}
FORMS = {
    "rms": (lambda x, w: w * rms(x), ONE),
    "one plus": (lambda x, w: rms(x, 3e-7) * (1 + w), {"w": (C,)}),
    "layer": (lambda x, b, g: fast(x) * g + b, TWO),
    "group": (lambda x, b, g: grouped(x, 4) * g + b, TWO),
    "no parameters": (lambda x: rms(x, 1e-6), {}),
    "for each head": (lambda x, w: rms(x) * w, {"scale": (3, C)}),
    "instance": (lambda x, w: standard(x, 1e-3, (1, 2)) * w, ONE),
    "grouped rms": (lambda x, w: rms(x.reshape(*x.shape[:-1], -1, 8)).reshape(x.shape) * w, ONE),
    "rounds to half": (lambda x, w: rms(x).astype("bfloat16") * w.astype("bfloat16"), ONE),
}


@pytest.mark.parametrize("api", ["nnx", pytest.param("linen", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMS)
def test_the_usual_forms(api, name):
    variables, theirs, ours = both_ways(api, *FORMS[name])

    def step(function, x):
        y, pull_back = jax.vjp(function, variables, x)
        return y, pull_back(X[::-1].astype(y.dtype))

    assert jn.explain(ours, variables, X)
    got, want = (jax.jit(partial(step, function)) for function in (ours, theirs))
    for x in (X, 1e-3 * X):
        assert got(x)[0].dtype == want(x)[0].dtype
        assert_close(got(x), want(x), 3e-2 if "half" in name else 2e-5)


NEAR_MISSES = {
    "ε outside the root": (
        lambda x, w: w * x / (jnp.sqrt(jnp.mean(x * x, -1, keepdims=True)) + 1e-6),
        "outside the root",
    ),
    "ε as a floor": (
        lambda x, w: w * x * lax.rsqrt(jnp.maximum(jnp.mean(x * x, -1, keepdims=True), 1e-6)),
        "ε to matter",
    ),
    "unbiased": (
        lambda x, w: w * (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + 1e-5),
        "unbiased",
    ),
    "clipped output": (lambda x, w: jnp.clip(w * rms(x), -1e4, 1e4), "clip"),
    "clipped before γ": (lambda x, w: w * jnp.clip(rms(x), -4.5, 4.5), "clip"),
    "stopped gradient": (
        lambda x, w: w * x * lax.stop_gradient(lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)),
        "gradients",
    ),
    "a sum for the mean": (lambda x, w: w * x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-5), "ordinary inputs"),
    "an activation": (lambda x, w: jnp.tanh(w * rms(x)), "differs from ours"),
    "the mean stays": (lambda x, w: w * x * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5), "differs from ours"),
    "no norm": (lambda x, w: w * x, "does not normalize"),
    "two results": (lambda x, w: (w * rms(x), None), "one array"),
}


@pytest.mark.parametrize("api", [pytest.param("nnx", marks=pytest.mark.slow), "linen"])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_refused(api, name):
    formula, reason = NEAR_MISSES[name]
    with pytest.raises(ValueError, match=f"convert: In.* at /.*{reason}"):
        variables, _, ours = both_ways(api, formula, ONE)
        assert api == "linen"
        ours(variables, X)


def test_a_trial_on_a_cut_input_does_not_stand_for_groups_on_the_cut_axis():
    def formula(x):
        return standard(x.reshape(2, 16, -1, 5), axis=(2, 3)).reshape(x.shape)

    x = jnp.asarray(normal(2, 64, 5))
    variables, theirs, ours = both_ways("linen", formula, {}, x)
    assert_close(ours(variables, x), theirs(variables, x))


class RMSNorm(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        self.epsilon, self.dtype, self.rngs = 1e-5, dtype, nnx.Rngs(0)
        self.w = nnx.Param(jnp.asarray(normal(C)), note="kept")

    def __call__(self, x, mask=None):
        y = (rms(x.astype("float32"), self.epsilon) * self.w[...]).astype(self.dtype)
        return y if mask is None else y * mask


class Net(nnx.Module):
    def __init__(self):
        self.linear, self.norm = nnx.Linear(C, C, rngs=nnx.Rngs(0)), RMSNorm()

    def __call__(self, x):
        return self.norm(self.linear(x))


def test_state_optimizer_and_pickles_carry_over():
    theirs = Net()
    ours = jaxnorm.nnx.convert(theirs, classes=[RMSNorm])
    assert (type(theirs.norm), isinstance(ours.norm, RMSNorm)) == (RMSNorm, True)
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    optimizer = nnx.Optimizer(theirs, optax.adam(0.1), wrt=nnx.Param)
    for model, own in ((ours, nnx.clone(optimizer)), (theirs, optimizer)):
        own.update(model, nnx.jit(nnx.grad(lambda model: (model(X) * X).sum()))(model))
    assert_close(nnx.state(ours, nnx.Param), nnx.state(theirs, nnx.Param))
    assert jn.explain(pickle.loads(pickle.dumps(ours.norm)), X)


def test_other_calls_and_changed_attributes_stay_right():
    theirs = RMSNorm(jnp.bfloat16)
    ours = jaxnorm.nnx.convert(theirs, classes=[RMSNorm])
    np.testing.assert_array_equal(ours(X, X > 0), theirs(X, X > 0))
    for layer in (ours, theirs):
        layer.epsilon, layer.dtype = 0.5, jnp.float32
    assert_close(ours(X, mask=None), theirs(X))


def test_stacked_layers_and_a_sharding_constraint():
    mesh = jax.make_mesh((jax.device_count(),), ("d",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        layers = nnx.vmap(lambda _: InNnx(lambda x, w: lax.with_sharding_constraint(w * rms(x), jax.P("d")), ONE))(
            jnp.zeros(2)
        )
        run = jax.jit(nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry))
        ours = jaxnorm.nnx.convert(layers, classes=[InNnx])
        assert_close(run(X, ours), run(X, layers))
        assert jn.explain(run, X, ours)
        assert "sharding_constraint" in str(jax.make_jaxpr(run)(X, ours))


def test_a_layer_with_side_effects_is_refused():
    class Counts(RMSNorm):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "input", x)
            return super().__call__(x)

    class Sows(InLinen):
        def __call__(self, x):
            self.sow("intermediates", "input", x)
            return super().__call__(x)

    with pytest.raises(ValueError, match="changes its own state"):
        jaxnorm.nnx.convert(Counts(), classes=[Counts])
    with pytest.raises(ValueError, match="collection 'intermediates'"):
        jaxnorm.linen.convert(Sows(*FORMS["rms"]), classes=[Sows]).init(jax.random.key(0), X)


def test_a_convert_that_changes_nothing_warns_and_names_the_candidates():
    with pytest.warns(UserWarning, match=r"(?s)changed nothing.*classes=\[RMSNorm\]"):
        jaxnorm.nnx.convert(Net())
    with pytest.warns(UserWarning, match=r"(?s)changed nothing.*classes=\[InLinen\]"):
        jaxnorm.linen.convert(nn.Sequential([nn.Dense(C), InLinen(*FORMS["rms"])])).init(jax.random.key(0), X)
    with pytest.raises(TypeError, match="Pass subclasses of"):
        jaxnorm.nnx.convert(Net(), classes=[InLinen])


def test_diagnose_sees_a_class_once_it_is_taken_over():
    with pytest.raises(ValueError, match="those at /norm, first name their classes"):
        jaxnorm.nnx.diagnose(Net(), [X])
    module = nn.Sequential([InLinen(*FORMS["rms"])])
    in_linen = jaxnorm.linen.diagnose(jaxnorm.linen.convert(module, [InLinen]), module.init(jax.random.key(0), X), [X])
    for found in (jaxnorm.nnx.diagnose(jaxnorm.nnx.convert(Net(), [RMSNorm]), [X]), in_linen):
        assert ([finding.set_size for finding in found], found.not_examined) == ([C], ())
