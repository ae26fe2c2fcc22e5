"""The layers against Flax's own, in both APIs."""

import inspect
from functools import partial

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import FIVE, affine, assert_close, normal, plain

pytestmark = pytest.mark.usefixtures("quick_compiles")

RANDOM = {"scale_init": nnx.initializers.normal(1), "bias_init": nnx.initializers.normal(1)}
PLAIN = {
    "LayerNorm": RANDOM,
    "RMSNorm": {"scale_init": RANDOM["scale_init"]},
    "InstanceNorm": RANDOM,
    "GroupNorm": RANDOM | {"num_groups": 2},
    "BatchNorm": RANDOM | {"use_running_average": False},
}
CASES = [(name, 8, {}) for name in PLAIN] + [
    ("LayerNorm", 48, {"reduction_axes": (1, 2, 3), "feature_axes": [2, 3]}),
    ("LayerNorm", 5, {"reduction_axes": 1, "feature_axes": 1, "use_bias": False, "use_fast_variance": False}),
    ("LayerNorm", 8, {"reduction_axes": 2, "use_scale": False, "epsilon": 0.1}),
    ("RMSNorm", 8, {"use_scale": False}),
    ("InstanceNorm", 40, {"feature_axes": (1, 3)}),
    ("GroupNorm", 8, {"num_groups": None, "group_size": 2}),
    ("BatchNorm", 5, {"axis": 1, "momentum": 0.5}),
    ("BatchNorm", 8, {"use_running_average": True}),
]
X = jnp.asarray(normal(4, 5, 6, 8) + 1)
apis = pytest.mark.parametrize("api", ["nnx", "linen"])


class Layer:
    """One interface over both APIs, for our layers and Flax's."""

    def __init__(self, api, name, features=8, *, library=jaxnorm, x=X, **options):
        cls, options = getattr(getattr(library, api), name), PLAIN[name] | options
        self.api = api
        if api == "nnx":
            self.module = cls(features, rngs=nnx.Rngs(0), **options)
        else:
            self.module = cls(**options)
            self.variables = self.module.init(jax.random.key(0), x)

    def __call__(self, x, **options):
        if self.api == "nnx":
            return self.module(x, **options)
        y, updates = self.module.apply(self.variables, x, mutable="batch_stats", **options)
        self.variables = self.variables | updates
        return y

    @property
    def state(self):
        return nnx.state(self.module) if self.api == "nnx" else self.variables

    @state.setter
    def state(self, state):
        if self.api == "nnx":
            nnx.update(self.module, state)
        else:
            self.variables = state

    @property
    def running(self):
        stats = nnx.to_pure_dict(self.state) if self.api == "nnx" else self.variables["batch_stats"]
        return np.array([stats["mean"], stats["var"]])

    def gradients(self, x):
        if self.api == "nnx":
            return nnx.grad(lambda module, x: jnp.sin(module(x)).sum(), argnums=(0, 1))(self.module, x)

        def loss(params, x):
            return jnp.sin(self.module.apply(self.variables | {"params": params}, x, mutable="batch_stats")[0]).sum()

        return jax.grad(loss, (0, 1))(self.variables.get("params", {}), x)


@apis
@pytest.mark.parametrize(
    ("name", "features", "options"), CASES, ids=lambda v: ",".join(v) if isinstance(v, dict) else None
)
def test_same_as_flax(api, name, features, options):
    ours, theirs = (Layer(api, name, features, library=library, **options) for library in (jaxnorm, flax))
    assert isinstance(ours.module, type(theirs.module))
    assert jax.tree.structure(ours.state) == jax.tree.structure(theirs.state)
    assert_close((ours(X), ours.gradients(X), ours.state), (theirs(X), theirs.gradients(X), theirs.state), 2e-5)


@apis
@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm"])
@pytest.mark.filterwarnings("ignore:scatter inputs", "ignore:Casting complex")  # nnx's running mean is real
def test_dtypes_follow_flax(api, name):
    for given, options in [
        ("bfloat16", {}),
        ("bfloat16", {"param_dtype": jnp.bfloat16}),
        ("float32", {"dtype": jnp.bfloat16}),
        ("int32", {}),
        ("complex64", {}),
    ]:
        x = (X + 1j * X[::-1] if given == "complex64" else 3 * X).astype(given)
        ours, theirs = (Layer(api, name, library=library, x=x, **options)(x) for library in (jaxnorm, flax))
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(np.complex64(ours), np.complex64(theirs), atol=0.1 if ours.itemsize == 2 else 1e-5)


def test_positional_fields_and_signatures_are_flaxs():
    assert jaxnorm.linen.GroupNorm(4, None, 0.1).epsilon == 0.1
    for name in PLAIN:
        ours, theirs = (
            inspect.signature(getattr(library.nnx, name).__call__).parameters for library in (jaxnorm, flax)
        )
        shared, added = list(ours.values())[: len(theirs)], list(ours.values())[len(theirs) :]
        assert [(p.name, p.kind) for p in shared] == [(p.name, p.kind) for p in theirs.values()]
        assert all(p.kind == p.KEYWORD_ONLY for p in added)


def test_nnx_metadata_modes_and_custom_promotion():
    layer = Layer("nnx", "BatchNorm", scale_metadata={"tag": "gain"}).module
    assert layer.scale.tag == "gain"
    assert_close(nnx.view(layer, use_running_average=True)(X), affine(X, layer.scale[...], layer.bias[...]))
    layer.eval()
    layer(X)
    assert not layer.mean[...].any()
    negating = Layer("nnx", "RMSNorm", promote_dtype=lambda args, dtype: (-args[0], *args[1:]))
    assert_close(negating(X), -Layer("nnx", "RMSNorm")(X))


@apis
@pytest.mark.parametrize(("source", "target"), [(flax, jaxnorm), (jaxnorm, flax)], ids=["from Flax", "to Flax"])
def test_checkpoints_on_disk(api, source, target, tmp_path):
    saved = {name: Layer(api, name, library=source) for name in PLAIN}
    fresh = {name: Layer(api, name, library=target, scale_init=nnx.initializers.zeros) for name in PLAIN}
    saved["BatchNorm"](X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", {name: layer.state for name, layer in saved.items()})
        checkpointer.wait_until_finished()
        states = checkpointer.restore(tmp_path / "model", {name: layer.state for name, layer in fresh.items()})
    for name, layer in fresh.items():
        layer.state = states[name]
        assert_close((layer(X), layer.state), (saved[name](X), saved[name].state))


def test_optax_trains_the_parameters_and_not_the_statistics():
    layer = jaxnorm.nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))
    optimizer, target = nnx.Optimizer(layer, optax.sgd(2.0), wrt=nnx.Param), 3 * jn.batch_norm(X)[0] - 1

    @nnx.jit
    def train(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: jnp.mean((layer(X) - target) ** 2))(layer))

    for _ in range(30):
        train(layer, optimizer)
    assert_close(
        (layer.scale[...], layer.bias[...], layer.mean[...]), (np.full(8, 3), np.full(8, -1), X.mean((0, 1, 2)))
    )


@apis
def test_extra_options(api):
    first = jnp.moveaxis(X, -1, 1)
    y = Layer(api, "GroupNorm", feature_axis=1, activation="silu", x=first)(first)
    assert_close(jnp.moveaxis(y, 1, -1), jax.nn.silu(Layer(api, "GroupNorm", library=flax)(X)))
    for name in PLAIN:
        assert_close(Layer(api, name, activation="relu")(X), jax.nn.relu(Layer(api, name)(X)))
    for name in ("LayerNorm", "RMSNorm"):
        shifted = {"scale_init": lambda *a: 1 + RANDOM["scale_init"](*a)}
        assert_close(Layer(api, name, zero_centered=True)(X), Layer(api, name, **shifted)(X))


def test_a_zero_centred_scale_starts_at_zero():
    assert not jaxnorm.nnx.RMSNorm(8, zero_centered=True, rngs=nnx.Rngs(0)).scale[...].any()
    assert not jaxnorm.linen.LayerNorm(zero_centered=True).init(jax.random.key(0), X)["params"]["scale"].any()


@apis
@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_masks_and_axis_names_reach_the_function(api, norm):
    name = {"rms": "RMSNorm"}.get(norm.kind, f"{norm.kind.title()}Norm")
    neutral = {key: nnx.initializers.constant(key == "scale_init") for key in RANDOM if key in PLAIN[name]}
    layer, mask = Layer(api, name, axis_name="i", epsilon=1e-5, **neutral), X > 0

    def call(x, mask):
        if api == "nnx":
            return nnx.merge(*nnx.split(layer.module), copy=True)(x, mask=mask)
        return layer.module.apply(layer.variables, x, mask=mask, mutable="batch_stats")[0]

    arrays = jnp.stack([X, 2 * X]), jnp.stack([mask, ~mask])
    want = jax.vmap(lambda x, mask: norm(x, mask=mask, axis_name="i"), axis_name="i")(*arrays)
    assert_close(jax.vmap(call, axis_name="i")(*arrays), want)


ONE = {"scale_init": nnx.initializers.ones, "bias_init": nnx.initializers.zeros}


@apis
def test_statistics_are_not_rounded_before_normalizing(api, implementation):
    x = jnp.array([[100.0], [101.0]])
    layer = Layer(api, "BatchNorm", 1, x=x, dtype=jnp.bfloat16, use_running_average=True, **ONE)
    values = {"mean": 100.24, "var": 0.25, "scale": 1.0, "bias": 0.0}
    layer.state = jax.tree.map_with_path(
        lambda path, _: jnp.array([next(v for k, v in values.items() if k in str(path))]), layer.state
    )
    np.testing.assert_allclose(np.float32(layer(x)), [[-0.48], [1.52]], atol=5e-3)


@apis
def test_groups_over_some_axes(api, implementation):
    x = normal(2, 3, 4)
    y = Layer(api, "GroupNorm", 4, x=x, reduction_axes=(-1,), epsilon=1e-5, **ONE)(x)
    assert_close(y, plain(np.float64(x).reshape(2, 3, 2, 2), axis=-1).reshape(x.shape))


@apis
def test_bad_batches_leave_the_running_statistics(api):
    layer = Layer(api, "BatchNorm", 2, x=jnp.ones((2, 2)), momentum=0.5)
    layer(jnp.zeros((0, 2)))
    layer(jnp.ones((3, 2)), mask=jnp.zeros((3, 1), bool))
    layer(jnp.array([[1, 3e20], [jnp.nan, -3e20]]))
    np.testing.assert_array_equal(layer.running, [[0, 0], [1, 1]])
    layer(jnp.array([[1, 2], [jnp.inf, 6]]))
    np.testing.assert_array_equal(layer.running, [[0, 2], [1, 2.5]])


@apis
def test_the_running_average_does_not_stall_in_half_precision(api):
    x, options = jnp.array([[7], [13]], "bfloat16"), {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    layer = Layer(api, "BatchNorm", 1, x=x, **options | ({"force_float32_reductions": False} if api == "linen" else {}))
    layer.state = jax.tree.map(lambda a: a.astype("bfloat16"), layer.state)
    for _ in range(1500):
        layer(x)
    np.testing.assert_allclose(layer.running, [[10], [9]], rtol=1e-4)


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm"])
def test_under_nnx_transformations(name):
    def run(library):
        stack = nnx.vmap(lambda key: getattr(library.nnx, name)(8, rngs=nnx.Rngs(key), **PLAIN[name]))(
            jax.random.split(jax.random.key(0), 3)
        )
        scan = nnx.scan(nnx.remat(lambda x, layer: x + layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        gradients = nnx.grad(lambda stack: jnp.sin(scan(X, stack)).sum())(stack)
        return gradients, nnx.vmap(lambda layer: layer(X))(stack), nnx.state(stack)

    assert_close(run(jaxnorm), run(flax), 1e-4)


@pytest.mark.parametrize("name", ["LayerNorm", "BatchNorm"])
def test_under_linen_transformations(name):
    linen, lifted = flax.linen, {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}

    def run(library):
        cls = getattr(library.linen, name)

        class Block(linen.Module):
            @linen.compact
            def __call__(self, x, _):
                return x + linen.remat(cls)(**PLAIN[name])(x), linen.vmap(cls, **lifted)(**PLAIN[name])(x)

        model = linen.scan(Block, length=3, **lifted)()
        variables = model.init(jax.random.key(0), X, None)
        apply = partial(model.apply, mutable="batch_stats")
        return apply(variables, X, None), jax.grad(lambda x: jnp.sin(apply(variables, x, None)[0][0]).sum())(X)

    assert_close(run(jaxnorm), run(flax), 1e-4)
