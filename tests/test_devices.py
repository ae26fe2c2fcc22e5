"""Statistics across devices, and sharded jit, on four CPU devices."""

import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm as jn
import jaxnorm.nnx
from tests.oracle import FIVE, Norm, assert_close, in_float64, normal, step, true_step

pytestmark = [
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
    pytest.mark.usefixtures("quick_compiles"),
]
COUNTS = [(8, 5, 2, 1), (8, 8, 3, 0)]
MOVES = re.compile("all-gather|all-to-all|collective-permute")


def mesh_of(*kinds):
    return jax.make_mesh((4,) if len(kinds) == 1 else (2, 2), ("d", "m")[: len(kinds)], axis_types=kinds)


def valid(counts, axis):
    shape = [32 if i == axis else 1 for i in range(3)]
    return (np.arange(8) < np.array(counts)[:, None]).reshape(shape)


def problem(norm):
    """A norm whose sets span the axis of size 32, that axis, and arrays with a large mean."""
    axis = {"batch": 0, "layer": 2, "rms": 2}.get(norm.kind, 1)
    dy, x, scale, bias = norm.arrays([32 if i == axis else 6 for i in range(3)])
    return axis, (dy, x + 1e4, scale, bias)


def mapped(mode, norm, axis, **options):
    """`norm` over four shards of `axis`, as a function of whole arrays."""

    def local(x, scale, bias, mask):
        return norm(x, scale, bias, mask=mask, axis_name="d", **options)

    if mode.startswith("shard_map"):
        data, parameter = P(*[None] * axis, "d"), P("d") if axis == 2 else P()
        specs = {"in_specs": (data, parameter, parameter, data), "out_specs": data}
        return jax.shard_map(local, mesh=mesh_of(AxisType.Auto), check_vma=mode == "shard_map", **specs)

    def cut(a, axis):
        return jnp.stack(jnp.split(a, 4, axis))

    def whole(x, scale, bias, mask):
        scale, bias = (cut(p, 0) if axis == 2 else jnp.stack([p] * 4) for p in (scale, bias))
        y = getattr(jax, mode)(local, axis_name="d")(cut(x, axis), scale, bias, cut(mask, axis))
        return jnp.moveaxis(y, 0, axis).reshape(x.shape)

    return whole


@pytest.mark.parametrize("norm", FIVE, ids=str)
@pytest.mark.parametrize("mode", ["shard_map", "shard_map unchecked", "pmap", "vmap"])
def test_axis_name_merges_by_count(implementation, mode, norm):
    axis, arrays = problem(norm)
    forward = mapped(mode, norm, axis)

    def train(mask, *arrays):
        return step(lambda *a: forward(*a, mask), *arrays)

    for counts in COUNTS:
        mask = valid(counts, axis)
        dy, x, scale, bias = arrays
        given = dy, jnp.where(mask, x, jnp.nan), scale, bias
        got = (train if mode == "pmap" else jax.jit(train))(mask, *given)
        assert_close(got, true_step(partial(norm.reference, mask=mask), *given))


@pytest.mark.parametrize("mode", ["shard_map", "pmap", "vmap"])
def test_axis_index_groups(mode):
    axis, (dy, x, scale, bias) = problem(FIVE[2])
    mask, even = valid(COUNTS[0], axis), (np.arange(32) // 8 % 2 == 0)[:, None, None]
    forward = mapped(mode, FIVE[2], axis, axis_index_groups=[[0, 2], [3, 1]])

    def reference(*a):
        return jnp.where(even, FIVE[2].reference(*a, mask=mask & even), FIVE[2].reference(*a, mask=mask & ~even))

    assert_close(step(lambda *a: forward(*a, mask), dy, x, scale, bias), true_step(reference, dy, x, scale, bias))


def test_a_named_axis_inside_another_vmap():
    dy, x = jnp.asarray(normal(2, 3, 4, 5, 6))
    across = jax.vmap(jax.vmap(partial(FIVE[2], axis_name="d"), axis_name="d"))
    assert_close(step(across, dy, x), true_step(jax.vmap(FIVE[2].reference), dy, x))


def test_bad_index_groups():
    with pytest.raises(ValueError, match="exactly once"):
        jax.vmap(partial(jn.layer_norm, axis_name="d", axis_index_groups=[[0, 1], [1, 2]]), axis_name="d")(
            jnp.ones((4, 2))
        )


def test_merged_moments_are_replicated(implementation):
    x = np.full((4, 4), np.nan, "float32")
    x[0], x[1, 0] = [1, 2, 3, 4], 20

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=P("d"), out_specs=P())
    def merged(x):
        return jn.moments(x, axis=(0, 1), mask=~jnp.isnan(x), axis_name="d")

    assert_close(merged(x), jn.Moments(6.0, 50.0, 5.0), floor=1)


def test_one_collective_each_way_and_kernels_do_the_local_work():
    axis, (dy, x, scale, bias) = problem(FIVE[2])
    forward = mapped("shard_map", FIVE[2], axis)
    mask = valid(COUNTS[0], axis)
    train = partial(step, lambda x: forward(x, scale, bias, mask))
    assert jax.jit(train).lower(dy, x).as_text().count("stablehlo.all_reduce") == 2
    assert {c.operation for c in jn.explain(train, dy, x) if c.implementation == "cpu"} == {"forward", "backward"}


def test_second_derivative_across_devices():
    axis, (_, x, scale, bias) = problem(FIVE[2])
    mask, x = valid(COUNTS[1], axis), x - 1e4

    def penalty(f, x):
        return jax.grad(lambda x: (jax.grad(lambda x: jnp.sin(f(x, scale, bias, mask)).sum())(x) ** 2).sum())(x)

    got = jax.jit(partial(penalty, mapped("shard_map", FIVE[2], axis)))(x)
    assert_close(got, in_float64(partial(penalty, FIVE[2].reference), x))


def sharded_step(norm, mesh, spec, arrays, mask=None, context=contextlib.nullcontext):
    dy, x, scale, bias = arrays
    sharding = NamedSharding(mesh, spec)
    placed = *jax.device_put((dy, x), sharding), *jax.device_put((scale, bias), NamedSharding(mesh, P(*spec[2:])))
    train = jax.jit(partial(step, partial(norm, mask=mask)))
    with context(mesh):
        got, program, choices = train(*placed), train.lower(*placed).compile().as_text(), jn.explain(train, *placed)
    assert_close(got, true_step(partial(norm.reference, mask=mask), *arrays))
    assert all(a.sharding.is_equivalent_to(sharding, x.ndim) for a in got[:2])
    return program, choices


@pytest.mark.parametrize("norm", FIVE, ids=str)
@pytest.mark.parametrize("spec", [P("d"), P(None, None, "d")], ids=["batch", "channels"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_jit(kind, spec, norm):
    dy, x, scale, bias = norm.arrays((32, 12, 24))
    for mask in (None, *(valid(counts, 0) for counts in COUNTS)):
        context = jax.set_mesh if mask is None else contextlib.nullcontext
        program, choices = sharded_step(
            Norm(norm.kind, groups=4), mesh_of(kind), spec, (dy, x + 1e4, scale, bias), mask, context
        )
        assert not MOVES.search(program)
        kernels = {c.operation for c in choices if c.implementation == "cpu"}
        assert kernels == ({"forward", "backward"} if kind == AxisType.Explicit else set())


@pytest.mark.parametrize("groups", [1, 2, 3, 6])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_groups_that_straddle_devices(kind, groups):
    norm = Norm("group", groups=groups)
    program, _ = sharded_step(norm, mesh_of(kind), P(None, None, "d"), norm.arrays((4, 12, 24)))
    assert not MOVES.search(program)


@pytest.mark.parametrize(
    "kinds", [(AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto), (AxisType.Auto,) * 2], ids=str
)
@pytest.mark.parametrize("norm", [FIVE[0], FIVE[2]], ids=str)
def test_two_mesh_axes(kinds, norm):
    program, _ = sharded_step(norm, mesh_of(*kinds), P("d", "m"), norm.arrays((32, 12, 24)), context=jax.set_mesh)
    assert not MOVES.search(program)


@pytest.mark.parametrize("use", ["vmap", "jvp", "residual", "eager", "partly manual"])
def test_transformations_with_explicit_axes(use):
    norm = FIVE[2]
    dy, x, scale, bias = norm.arrays((8, 12, 24))
    mesh = mesh_of(AxisType.Explicit, AxisType.Explicit)

    def run(f, dy, x):
        if use == "vmap":
            return step(jax.vmap(f, (0, None, None)), dy, x, scale, bias)
        if use == "jvp":
            return jax.jvp(lambda x: f(x, scale, bias), (x,), (dy,))
        if use == "residual":
            unfused = lambda x, r: (FIVE[0].reference(x + r, scale), x + r)  # noqa: E731
            return step(partial(jn.add_layer_norm, scale=scale, epsilon=1e-5) if f is norm else unfused, (dy, x), x, dy)
        if use == "partly manual" and f is norm:
            f = jax.shard_map(
                partial(norm, axis_name="d"), in_specs=(P("d"), P(), P()), out_specs=P("d"), axis_names={"d"}
            )
        return step(f, dy, x, scale, bias)

    want = in_float64(partial(run, norm.reference), dy, x)
    with jax.set_mesh(mesh):
        placed = jax.device_put((dy, x), P("d", None, "m") if use == "residual" else P("d", "m"))
        assert_close((partial(run, norm) if use == "eager" else jax.jit(partial(run, norm)))(*placed), want)


@pytest.mark.parametrize("stored", [P(), P("d")], ids=["replicated", "sharded"])
@pytest.mark.parametrize("spec", [P("d"), P(None, None, "d")], ids=["batch", "channels"])
def test_running_statistics_keep_their_explicit_sharding(spec, stored):
    x = FIVE[2].arrays((8, 5, 8))[1]
    want = x.mean((0, 1))
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        layer, x = jaxnorm.nnx.BatchNorm(8, momentum=0.0, rngs=nnx.Rngs(0)), jax.device_put(x, spec)
        nnx.update(layer, jax.device_put(nnx.state(layer, nnx.BatchStat), stored))
        recalibrated = jaxnorm.nnx.recalibrate(layer, [x], progress=False)
        nnx.jit(lambda layer, x: layer(x))(layer, x)
        assert any(layer.mean[...].sharding.spec) == any(stored)
        assert_close((layer.mean[...], recalibrated.mean[...]), (want, want))


@pytest.mark.parametrize("spec", [None, P(None, "d")], ids=["one device", "automatic"])
def test_long_sums_of_a_flat_image_on_the_xla_path(spec):
    x = np.broadcast_to(np.float32([0.9, 0.2, 0.7, 0.1]), (1, 512, 512, 4))
    placed = x if spec is None else jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto), spec))
    with jn.use_implementation("xla"):
        assert_close(jax.jit(FIVE[3])(placed), FIVE[3].reference(np.float64(x), xp=np))
