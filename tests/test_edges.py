"""Inputs at the edge of what the norms take give the right value or a clear error."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import ACTIVATIONS, FIVE, Norm, assert_close, check_step, normal, plain, step

X = jnp.asarray(normal(10, 5))
STAMPS = 1700000000 + np.array([0, 10, 20, 30])
EVEN = (np.arange(4) - 1.5) / np.sqrt(1.25)


def through_both_apis(name, x, *args, mask=None, **options):
    training = {"use_running_average": False} if "Batch" in name else {}
    yield getattr(jaxnorm.nnx, name)(x.shape[-1], *args, rngs=nnx.Rngs(0), **options)(x, mask=mask)
    layer = getattr(jaxnorm.linen, name)(*args, **training, **options)
    yield layer.init_with_output(jax.random.key(0), x, mask=mask)[0]


def test_merging_keeps_what_rounding_leaves():
    low, high = (jn.moments(jnp.full(100, value), axis=0) for value in (100.0, 101.0))

    def merge_one(i, seen):
        return seen.merge(jax.tree.map(partial(jnp.where, i < 300_000), low, high))

    merged = jax.lax.fori_loop(1, 600_000, merge_one, low)
    assert_close((merged.mean, merged.var, merged.count), (100.5, 0.25, 6e7), 1e-6)


@pytest.mark.parametrize(
    "x",
    [STAMPS, jnp.int32(STAMPS), np.float64(STAMPS), STAMPS + 17 * 10**17, np.uint64(STAMPS), STAMPS.tolist()],
    ids=["int64", "int32", "float64", "nanoseconds", "uint64", "list"],
)
def test_integers_and_wide_host_data_are_not_rounded_first(implementation, x):
    row = (x if isinstance(x, jax.Array) else np.asarray(x))[None]
    found = [
        jn.layer_norm(x),
        jn.batch_norm(row.T)[0],
        jn.group_norm(row, num_groups=1),
        jn.instance_norm(row[..., None]),
        jn.decorrelated_batch_norm(row.T)[0],
        *through_both_apis("LayerNorm", row),
        *through_both_apis("BatchNorm", row.T),
    ]
    assert_close([y.ravel() for y in found], [EVEN] * len(found))
    assert_close(jn.moments(x, axis=0).var, 125.0)


def test_returned_statistics_keep_a_large_mean():
    assert_close(jn.batch_norm(STAMPS[:, None], stats=jn.batch_norm(STAMPS[:, None])[1])[0].ravel(), EVEN)


@pytest.mark.parametrize("mask", [np.where(X > 0, 0, -1e9), np.full(X.shape, 0.5)], ids=["additive", "fractional"])
def test_a_floating_mask_is_refused(mask):
    calls = [partial(jn.moments, X, axis=0), partial(jn.layer_norm, X), partial(jn.batch_norm, X)]
    for call in [*calls, lambda mask: list(through_both_apis("LayerNorm", X, mask=mask))]:
        with pytest.raises(ValueError, match="mask has dtype float"):
            call(mask=mask)


def test_a_mask_of_lower_rank_broadcasts_unless_it_is_ambiguous(implementation):
    mask = np.array([True, True, False, True, False])
    for y in (jn.layer_norm(X, mask=mask, epsilon=1e-6), *through_both_apis("LayerNorm", X, mask=mask)):
        assert_close(y, plain(np.float64(X), axis=-1, mask=mask, epsilon=1e-6))
    with pytest.raises(ValueError, match="mask"):
        jn.layer_norm(X[:5], mask=mask)


@pytest.mark.parametrize("activation", ["gelu", pytest.param("gelu_exact", marks=pytest.mark.slow)])
@pytest.mark.parametrize("norm", FIVE[:3], ids=str)
def test_huge_padding_reaches_no_gradient(implementation, norm, activation):
    dy, x, scale, bias = norm.arrays((4, 6, 8))
    mask = np.arange(48).reshape(1, 6, 8) % 7 > 1
    forward = partial(norm, mask=mask, activation=activation)
    padded = step(forward, dy * mask, jnp.where(mask, x, np.finfo("float32").min), scale, bias)
    assert np.isfinite(padded[0]).all()
    assert_close(padded[1:], step(forward, dy * mask, x, scale, bias)[1:])


@pytest.mark.parametrize("shape", [(1, 512, 512, 4), (2, 300_007, 4)])
def test_long_sums_of_a_flat_image(every_formulation, shape):
    x = jnp.broadcast_to(jnp.array([0.9, 0.2, 0.7, 0.1]), shape)
    assert_close(Norm("group")(x), Norm("group").reference(np.float64(x), xp=np))


def test_a_small_gradient_of_large_values_across_devices(implementation):
    def across(x):
        return jax.vmap(lambda x: jn.batch_norm(x, axis_name="i")[0], axis_name="i")(x.reshape(2, 5, 5)).reshape(10, 5)

    arrays = X[::-1] * 1e-9, X * 1e15
    assert_close(step(across, *arrays), step(Norm("batch"), *arrays), floor=0)


def test_whitening_keeps_a_small_channel():
    x = normal(500, 3) * np.float32([[300, 1, 0.1]])
    for y in (jn.decorrelated_batch_norm(x)[0], *through_both_apis("DecorrelatedBatchNorm", x)):
        assert_close(np.cov(y.T, bias=True), np.eye(3), 2e-3)


def test_whitening_refuses_to_learn_from_too_few_rows():
    layer = jaxnorm.nnx.DecorrelatedBatchNorm(64, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="32 rows is too small"):
        layer(normal(32, 64))
    layer(normal(200, 64), mask=np.arange(200)[:, None] < 32)
    np.testing.assert_array_equal(layer.matrix[0], np.eye(64))


def test_a_result_too_large_for_float8_saturates():
    y = jn.layer_norm(jnp.array([-1.0, 1.0]), jnp.full(2, 1000.0), dtype=jnp.float8_e4m3fn)
    np.testing.assert_array_equal(y.astype(float), [-448, 448])


def test_no_option_is_dropped():
    with pytest.raises((TypeError, ValueError), match="renorm"):
        list(through_both_apis("BatchNorm", X, renorm=(2, 1)))
    for y in through_both_apis("LayerNorm", X, zero_centered=True, scale_init=nn.initializers.ones):
        assert_close(y, 2 * jn.layer_norm(X, epsilon=1e-6))


@pytest.mark.parametrize("activation", ["gelu_exact", "leaky_relu"])
def test_activations_hold_far_from_zero(implementation, activation):
    dy, x, scale, bias = Norm("layer").arrays((9, 130))
    check_step(Norm("layer"), (dy, x, 4 * scale, bias), activation=activation)
    z = jnp.array([-1e30, -50, -9, 0, 9, 50, 1e30])
    assert_close(jn.layer_norm(jnp.ones(7), None, z, activation=activation), ACTIVATIONS[activation](z))


def test_ghost_batches_and_renormalization_as_functions(implementation):
    halves = jnp.concatenate([jn.batch_norm(half)[0] for half in (X[:5], X[5:])])
    assert_close(jn.batch_norm(X, ghost_batch_size=5)[0], halves)
    running = jn.Moments(jnp.full(5, 0.2), jnp.full(5, 1.5))
    assert_close(jn.batch_norm(X, renorm=True, running=running)[0], jn.batch_norm(X, stats=running)[0])
    assert_close(jn.batch_norm(X, renorm=True, running=running, r_max=1, d_max=0)[0], jn.batch_norm(X)[0])
