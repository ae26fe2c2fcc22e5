"""Each arrangement of the XLA path, on the shapes and values that pick its branches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from tests.conftest import running_as
from tests.oracle import EPSILON, FIVE, TEN, assert_close, check_step, normal, plain, step, true_step

LAYER, RMS, BATCH, GROUP, INSTANCE = FIVE


@pytest.fixture(autouse=True, params=["xla", "xla for cuda", pytest.param("xla for tpu", marks=pytest.mark.slow)])
def arrangement(request):
    with running_as(request.param):
        yield


def masks(shape):
    """None, one with empty rows, and one for each element."""
    return {"plain": None, "padded": normal(*shape[:-1], 1, seed=5) > -0.5, "holes": normal(*shape, seed=6) > -0.5}


@pytest.mark.parametrize("norm", [LAYER, RMS], ids=str)
@pytest.mark.parametrize("mask", ["plain", "padded", "holes"])
@pytest.mark.parametrize(("shape", "activation"), [((4, 128, 200), None), ((3, 37, 200), "silu")], ids=str)
def test_rows(norm, mask, shape, activation):
    dy, x, scale, bias = norm.arrays(shape)
    mask = masks(shape)[mask]
    x = x + 1e5 * (np.arange(shape[1]) % 2)[None, :, None].astype("float32")
    x = x if mask is None else jnp.where(mask | (dy > 0), x, jnp.nan)
    check_step(norm, (dy, x, scale, bias), mask=mask, activation=activation)


@pytest.mark.parametrize("norm", [BATCH, GROUP, INSTANCE], ids=str)
@pytest.mark.parametrize("mask", ["plain", "padded", "holes"])
def test_columns_in_blocks(norm, mask):
    dy, x, scale, bias = norm.arrays((2, 24, 32, 12))
    check_step(norm, (dy, x + 1e5, scale, bias), mask=masks(x.shape)[mask], activation="silu")


def test_several_last_axes_and_a_residual():
    dy, d_total, x, residual = normal(4, 128, 6, 20)
    scale, bias = normal(2, 6, 20, seed=1)
    fused = partial(jn.add_layer_norm, axis=(1, 2), epsilon=EPSILON)
    got = jax.jit(partial(step, fused))((dy, d_total), x, residual, scale, bias)
    want = true_step(
        lambda x, r, *p: (plain(x + r, *p, axis=(1, 2), xp=jnp), x + r), (dy, d_total), x, residual, scale, bias
    )
    assert_close(got, want)


@pytest.mark.parametrize("size", [3, 49, 128, 777, 5000])
@pytest.mark.parametrize("axis", [0, 1])
def test_each_of_many_sets_is_accurate_whatever_its_sample_holds(size, axis):
    """Sparse sets are the worst for a sampled pivot. Among this many, some samples are unlucky."""
    random = np.random.default_rng(0)
    sets = 2_000_000 // size
    x = (random.random((sets, size)) < np.geomspace(1 / size, 0.5, sets)[:, None]) * 100 + random.normal(
        size=(sets, size)
    )
    x = np.float32(x + np.geomspace(1e-2, 1e6, sets)[random.permutation(sets), None])
    want = plain(np.float64(x), axis=1)
    got = np.moveaxis(jn.normalize(np.moveaxis(x, 1, axis), axis=axis, epsilon=EPSILON), axis, 1)
    assert (abs(got - want).max(1) / np.maximum(abs(want).max(1), 1)).max() < 1e-5


@pytest.mark.parametrize("members", [1, 2, 40])
def test_a_few_members_among_far_padding(members):
    mask = np.zeros((3, 5000, 1), bool)
    for sample in range(2):
        mask[sample, np.random.default_rng(sample).choice(5000, members, replace=False)] = True
    x = jnp.where(mask, 1e6 + normal(3, 5000, 4), 0)
    got = jn.instance_norm(x, mask=mask, epsilon=EPSILON)
    assert_close(got * mask, plain(np.float64(x), axis=1, mask=mask) * mask, floor=1)


@pytest.mark.parametrize("norm", [TEN[0], TEN[2], TEN[7]], ids=str)
def test_an_input_that_is_a_constant_of_the_program(norm):
    dy, x, scale, bias = norm.arrays((4, 32, 40))
    x = np.asarray(x + 1e6)
    got = jax.jit(lambda dy, *p: step(partial(norm, x), dy, *p))(dy, scale, bias)
    want = true_step(norm.reference, dy, x, scale, bias)
    assert_close(got, (want[0], *want[2:]))


def test_a_row_does_not_depend_on_its_neighbours():
    x = jnp.asarray(normal(40, 300))
    np.testing.assert_array_equal(jn.layer_norm(x.at[1].add(1e4))[0], jn.layer_norm(x)[0])
