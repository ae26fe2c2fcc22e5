"""A shortcut or a gate in the norm's own pass, through the functions and through the layers."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import ACTIVATIONS, EPSILON, Norm, assert_close, normal, plain, step, true_step

LAYER, RMS, BATCH, GROUP = map(Norm, ("layer", "rms", "batch", "group"))
SHAPE = (4, 41, 38)


def fused(norm, form, **options):
    """The norm as a function of x, γ, β and one more array, which is the `form`."""
    name, first = form.removesuffix("_first"), {"gate_first": True} if form == "gate_first" else {}
    return lambda x, scale, bias, other: norm(x, scale, bias, **{name: other}, **first, **options)


def by_hand(reference, form, activation=None, **options):
    def forward(x, scale, bias, other):
        z = reference(x * jax.nn.silu(other) if form == "gate_first" else x, scale, bias, **options)
        z = z + other if form == "shortcut" else z
        y = ACTIVATIONS[activation](z) if activation else z
        return y * jax.nn.silu(other) if form == "gate" else y

    return forward


def arrays_for(norm, dtype="float32", shape=SHAPE):
    return *norm.arrays(shape, dtype), norm.arrays(shape, dtype, seed=7)[1]


@pytest.mark.parametrize(
    ("norm", "form", "activation", "dtype"),
    [
        (BATCH, "shortcut", "relu", "float32"),
        (Norm("group", first=True), "shortcut", "silu", "bfloat16"),
        (LAYER, "shortcut", None, "float32"),
        (RMS, "gate", None, "float32"),
        (RMS, "gate_first", None, "float32"),
        (RMS, "gate_first", None, "bfloat16"),
        (GROUP, "gate", "gelu", "bfloat16"),
    ],
    ids=str,
)
def test_values_and_gradients(every_formulation, norm, form, activation, dtype):
    arrays = arrays_for(norm, dtype)
    got = jax.jit(partial(step, fused(norm, form, activation=activation)))(*arrays)
    assert [a.dtype for a in got] == [a.dtype for a in arrays]
    assert_close(
        got, true_step(by_hand(norm.reference, form, activation), *arrays), 1e-5 if dtype == "float32" else 4e-3
    )


def grouped_rms(x, scale, bias):
    y = plain(x.reshape(*x.shape[:-1], 2, -1), axis=-1, center=False, xp=jnp).reshape(x.shape)
    return y * scale[None, None] + bias[None, None]


@pytest.mark.parametrize("form", ["gate", "gate_first"])
def test_mamba_2(implementation, form):
    options, arrays = {"num_groups": 2, "axis": -1, "center": False, "epsilon": EPSILON}, arrays_for(RMS)
    want = true_step(by_hand(grouped_rms, form), *arrays)
    assert_close(step(fused(jn.group_norm, form, **options), *arrays), want)
    found = jn.backward.group_norm(*arrays[:4], gate=arrays[4], gate_first=form == "gate_first", **options)
    assert_close((*found, found.gate), want[1:])


def test_a_residual_a_shortcut_and_a_gate_at_once(implementation):
    dy, x, scale, bias = LAYER.arrays(SHAPE)
    others = normal(3, *SHAPE, seed=3)

    def ours(x, scale, bias, r, s, g):
        return jn.add_rms_norm(x, r, scale, bias, shortcut=s, gate=g, activation="relu", epsilon=EPSILON)

    def reference(x, scale, bias, r, s, g):
        return jax.nn.relu(plain(x + r, scale, bias, axis=-1, center=False, xp=jnp) + s) * jax.nn.silu(g), x + r

    arrays = (dy, dy[::-1]), x, scale, bias, *others
    assert_close(step(ours, *arrays), true_step(reference, *arrays))


@pytest.mark.parametrize("form", ["shortcut", "gate_first"])
def test_padding_may_hold_anything_but_a_member_may_not(implementation, form):
    dy, x, scale, bias, other = arrays_for(GROUP)
    mask = (np.arange(41) < np.array([41, 20, 3, 0])[:, None])[..., None]
    forward, dy = fused(GROUP, form, mask=mask, activation="silu"), dy * mask
    want = true_step(by_hand(GROUP.reference, form, "silu", mask=mask), dy, x, scale, bias, other)
    y, *gradients = step(forward, dy, jnp.where(mask, x, np.nan), scale, bias, jnp.where(mask, other, np.inf))
    assert_close((y * mask, *gradients), (want[0] * mask, *want[1:]))
    assert np.isnan(forward(x, scale, bias, other.at[0, 0, 0].set(np.nan))[0, 0, 0])


@pytest.mark.usefixtures("quick_compiles")
class TestTheRules:
    @pytest.mark.parametrize("form", ["shortcut", "gate", "gate_first"])
    def test_transformations(self, form):
        _, x, scale, bias, other = arrays_for(LAYER, shape=(2, 3, 5))
        ours, reference = fused(LAYER, form, activation="silu"), by_hand(LAYER.reference, form, "silu")

        def transformed(f):
            hessian = jax.hessian(lambda x, other: jnp.sin(jax.checkpoint(f)(x, scale, bias, other)).sum(), (0, 1))
            each = jax.vmap(partial(step, f), (None, None, None, None, 0))(x, x, scale, bias, jnp.stack([other, x]))
            return hessian(x, other), each, jax.jvp(f, (x, scale, bias, other), (other, bias, scale, x))

        with jn.use_implementation("xla"):
            assert_close(jax.jit(partial(transformed, ours))(), jax.jit(partial(transformed, reference))(), 2e-5)

    @pytest.mark.parametrize("form", ["shortcut", "gate", "gate_first"])
    def test_the_backward_formulas(self, form):
        arrays = arrays_for(LAYER, shape=(3, 4, 5))
        options = {"axis": (0, 2), "activation": "gelu", "epsilon": EPSILON}
        found = fused(partial(jn.backward.normalize, arrays[0]), form, **options)(*arrays[1:])
        want = true_step(by_hand(partial(plain, xp=jnp), form, "gelu", axis=(0, 2)), *arrays)
        assert_close((*found, found.shortcut if form == "shortcut" else found.gate), want[1:])

    @pytest.mark.parametrize("form", ["shortcut", "gate", "gate_first"])
    @pytest.mark.parametrize("mode", ["explicit", "axis_name"])
    def test_sets_that_span_devices(self, form, mode):
        arrays, options = arrays_for(LAYER, shape=(8, 3, 5)), {"axis": (0, 1), "activation": "silu", "epsilon": EPSILON}
        mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Explicit,))
        specs, forward = (P("data"), P(), P(), P("data")), fused(jn.normalize, form, **options)
        if mode == "axis_name":
            each = fused(jn.normalize, form, axis_name="data", **options)
            forward = jax.shard_map(each, mesh=mesh, in_specs=specs, out_specs=P("data"))
        want = true_step(by_hand(partial(plain, xp=jnp), form, "silu", axis=(0, 1)), *arrays)
        with jax.set_mesh(mesh):
            assert_close(jax.jit(partial(step, forward))(*jax.device_put(arrays, (P("data"), *specs))), want)

    def test_batch_norm_in_its_other_modes(self):
        arrays, stats = arrays_for(BATCH, shape=(8, 3, 4)), jn.Moments(normal(4), 1 + normal(4) ** 2)
        for norm in (
            partial(BATCH, stats=stats),
            partial(BATCH, ghost_batch_size=2, renorm=True, running=stats),
            lambda *a, **options: jn.decorrelated_batch_norm(*a, **options)[0],
        ):
            want = step(by_hand(norm, "shortcut", "relu"), *arrays)
            assert_close(step(fused(norm, "shortcut", activation="relu"), *arrays), want)

    def test_dtypes_and_errors(self):
        x = jnp.ones((2, 4), "bfloat16")
        assert jn.layer_norm(x, shortcut=np.ones((2, 4), "float32")).dtype == "float32"
        assert_close(jn.rms_norm([1, 7], gate=[0, 50], shortcut=[1, 2]), np.array([0, 170]))
        with pytest.raises(ValueError, match=r"rms_norm: gate has shape \(4,\), but x has shape \(2, 4\)"):
            jn.rms_norm(x, gate=x[0])
        with pytest.raises(ValueError, match=r"batch_norm: shortcut has shape \(1, 4\)"):
            jn.batch_norm(x, shortcut=x[:1], ghost_batch_size=1)


def layer_in(api, name, x, **options):
    """The layer as a function, with γ = 2 and β = 1."""
    options |= {"scale_init": nn.initializers.constant(2), "bias_init": nn.initializers.ones}
    if api == "nnx":
        return getattr(jaxnorm.nnx, name)(x.shape[-1], rngs=nnx.Rngs(0), **options)
    layer = getattr(jaxnorm.linen, name)(**options)
    variables = layer.init(jax.random.key(0), x)
    return lambda *args, **kwargs: layer.apply(variables, *args, mutable="batch_stats", **kwargs)[0]


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_the_layers_offer_what_the_functions_do(api):
    x, other = normal(2, 3, 5, 4)
    parameters = np.full(4, 2.0), np.ones(4)
    batch = {"use_running_average": False, "activation": "relu"}
    for name, options, call, want in (
        ("LayerNorm", {}, "residual", jn.add_layer_norm(x, other, *parameters)),
        ("RMSNorm", {"use_bias": True}, "residual", jn.add_rms_norm(x, other, *parameters)),
        ("RMSNorm", {"gate_first": True}, "gate", jn.rms_norm(x * jax.nn.silu(other), parameters[0])),
        ("InstanceNorm", {}, "gate", jn.instance_norm(x, *parameters) * jax.nn.silu(other)),
        (
            "GroupNorm",
            {"num_groups": 2, "center": False, "reduction_axes": (-1,)},
            "shortcut",
            jn.group_norm(x, *parameters, num_groups=2, axis=-1, center=False) + other,
        ),
        ("BatchNorm", batch, "shortcut", jax.nn.relu(jn.batch_norm(x, *parameters)[0] + other)),
        (
            "DecorrelatedBatchNorm",
            batch,
            "shortcut",
            jax.nn.relu(jn.decorrelated_batch_norm(x, *parameters)[0] + other),
        ),
    ):
        assert_close(layer_in(api, name, x, **options)(x, **{call: other.tolist()}), want)
