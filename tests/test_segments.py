"""Segment norm, against a norm of each segment by itself."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxnorm as jn
from tests.oracle import EPSILON, affine, assert_close, normal, plain, step, true_step


def one_by_one(x, scale=None, bias=None, *, ids, count, mask=True, center=True):
    rows = (ids[:, None] == segment for segment in range(count))
    y = sum(jnp.where(own, plain(x, axis=0, center=center, mask=own & mask, xp=jnp), 0) for own in rows)
    return affine(y, scale, bias)


def ours(ids, count, **options):
    return lambda x, *parameters: jn.segment_norm(x, ids, *parameters, num_segments=count, epsilon=EPSILON, **options)


def problem(rows, channels, count=6):
    """The ids are unsorted. Segment 2 is empty, segment 3 has one row, and some rows are padding."""
    ids = np.random.default_rng(0).choice([-1, 0, 1, 1, 4, 5, count, 1000], rows)
    ids[rows // 2] = 3
    dy, x = normal(2, rows, channels)
    return ids, (dy, x + ids[:, None].clip(0, 9).astype("float32"), *normal(2, channels, seed=1))


@pytest.mark.parametrize("shape", [(50, 3), (700, 70), (40, 1100), (50000, 40)], ids=str)
def test_values_and_gradients(implementation, shape):
    ids, arrays = problem(*shape)
    assert_close(step(ours(ids, 6), *arrays), true_step(partial(one_by_one, ids=ids, count=6), *arrays))


def test_padding_may_hold_anything(implementation):
    ids, (dy, x, scale, bias) = problem(300, 20)
    spoiled = np.where(((ids < 0) | (ids > 5))[:, None], np.nan, x)
    assert_close(step(ours(ids, 6), dy, spoiled, scale, bias), step(ours(ids, 6), dy, x, scale, bias), 0)


def test_the_shared_options(implementation):
    ids, arrays = problem(300, 20)
    mask, shortcut = normal(300, 20, seed=4) > -1, normal(300, 20, seed=5)

    def reference(x, scale, bias, shortcut):
        return jax.nn.silu(one_by_one(x, scale, bias, ids=ids, count=6, mask=mask, center=False) + shortcut)

    options = {"mask": mask, "center": False, "activation": "silu"}
    want = true_step(reference, *arrays, shortcut)
    assert_close(step(lambda *a: ours(ids, 6, shortcut=a[3], **options)(*a[:3]), *arrays, shortcut), want)
    found = jn.backward.segment_norm(
        *arrays[:2], ids, *arrays[2:], num_segments=6, epsilon=EPSILON, shortcut=shortcut, **options
    )
    assert_close((*found, found.shortcut), want[1:])


def test_long_segments_far_from_zero(implementation):
    x, ids = 1e6 + normal(600_000, 2), np.arange(600_000) % 2
    x[-1], x[::2, 1] = 1e6 + 3000, 1234567.9
    want = np.stack([plain(np.float64(x[i::2]), axis=0) for i in (0, 1)], 1).reshape(x.shape)
    y, dx = step(ours(ids, 2), np.full_like(x, 0.1), x)
    np.testing.assert_allclose(y, want, rtol=1e-5, atol=1e-5)
    assert abs(dx[1::2]).max() < 1e-5  # A shift of all outputs has no gradient.


def test_memory_does_not_grow_with_rows_times_segments(implementation):
    x, ids = jnp.ones((100_000, 16)), jnp.arange(100_000)
    compiled = jax.jit(lambda x, ids: step(ours(ids, 100_000), x, x)).lower(x, ids).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * x.nbytes


@pytest.mark.usefixtures("quick_compiles")
class TestTheRules:
    def test_transformations(self):
        ids, (dy, x, scale, bias) = problem(20, 2)

        def transformed(f):
            hessian = jax.hessian(lambda x, scale: jnp.sin(jax.checkpoint(f)(x, scale, bias)).sum(), (0, 1))
            each = jax.vmap(partial(step, f), (None, 0, None, None))(dy, jnp.stack([x, dy]), scale, bias)
            return hessian(x, scale), each, jax.jvp(f, (x, scale, bias), (dy, bias, scale))

        want = jax.jit(partial(transformed, partial(one_by_one, ids=ids, count=6)))()
        assert_close(jax.jit(partial(transformed, ours(ids, 6)))(), want, 1e-4)

    @pytest.mark.parametrize("mode", ["explicit", "automatic", "axis_name"])
    def test_segments_that_span_devices(self, mode):
        ids, arrays = problem(40, 4)
        kind = AxisType.Auto if mode == "automatic" else AxisType.Explicit
        mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(kind,))

        def forward(ids, *args):
            return ours(ids, 6, axis_name="data" if mode == "axis_name" else None)(*args)

        specs = P("data"), P("data"), P(), P()
        run = jax.shard_map(forward, mesh=mesh, in_specs=specs, out_specs=P("data")) if mode == "axis_name" else forward
        want = true_step(partial(one_by_one, ids=ids, count=6), *arrays)
        with jax.set_mesh(mesh):
            placed = jax.device_put((ids, *arrays), (P("data"), *specs))
            assert_close(jax.jit(lambda ids, *a: step(partial(run, ids), *a))(*placed), want)

    def test_export_for_any_number_of_rows(self):
        ids, (_, x, *_) = problem(700, 3)
        (rows,) = jax.export.symbolic_shape("rows")
        kinds = jax.ShapeDtypeStruct((rows, 3), "float32"), jax.ShapeDtypeStruct((rows,), "int32")
        exported = jax.export.export(jax.jit(lambda x, ids: ours(ids, 6)(x)))(*kinds)
        assert_close(exported.call(x, ids), one_by_one(x, ids=ids, count=6))

    def test_packed_sequences(self):
        x, ids = normal(2, 5, 3), np.array([[0, 0, 1, 1, -1], [0, 0, 0, 1, 1]])
        together = one_by_one(x.reshape(10, 3), ids=ids.ravel(), count=2).reshape(x.shape)
        apart = np.stack([one_by_one(x[i], ids=ids[i], count=2) for i in (0, 1)])
        assert_close((ours(ids, 2)(x), jax.vmap(lambda x, ids: ours(ids, 2)(x))(x, ids)), (together, apart))

    def test_data_as_people_hold_it(self):
        times, want = 1_700_000_000 + np.array([0, 50, 10, 70, 3]), np.array([-1, -1, 1, 1, 0])
        for ids in ([0, 1, 0, 1, 2**40], pd.array([0, 1, 0, 1, None], "Int64"), jnp.uint8([0, 1, 0, 1, 255])):
            assert_close(jn.segment_norm(times, ids, num_segments=2), want)
        for dtype in ("int8", "uint8", "uint16", "uint32", "uint64"):
            ids = np.array([0, 1, 0, 1, np.iinfo(dtype).max], dtype)
            assert_close(jn.segment_norm(times, ids, num_segments=2), want)
        assert jn.segment_norm(np.zeros((0, 3)), [], num_segments=2).shape == (0, 3)
        assert not jn.segment_norm(np.ones((2, 3)), [0, 0], num_segments=0).any()

    @pytest.mark.parametrize(
        ("ids", "count", "message"),
        [
            ([0.5, 1], 2, "segment_ids has dtype float32. Pass integers"),
            ([0, 1, 1], 2, r"segment_ids has shape \(3,\), but x has shape \(2, 3\)"),
            ([0, 1], None, "num_segments is None. Pass a static integer"),
        ],
    )
    def test_errors(self, ids, count, message):
        with pytest.raises(ValueError, match=f"segment_norm: {message}"):
            jn.segment_norm(np.ones((2, 3)), ids, num_segments=count)
