"""One rule: a mask picks the members of a set, and nothing outside it can do harm."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from tests.oracle import FIVE, TEN, assert_close, check_step, in_float64, normal, step

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHAPE = (4, 41, 38)


def random_mask(norm, shape):
    return np.moveaxis(normal(*shape, seed=7) > -0.5, -1, norm.axis)


@pytest.mark.parametrize("norm", TEN, ids=str)
def test_nan_and_infinity_outside_the_mask(implementation, norm):
    dy, x, scale, bias = norm.arrays(SHAPE)
    mask = random_mask(norm, SHAPE)
    junk = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 3], x.shape)
    x = jnp.where(mask, x, junk)
    y, dx, *_ = check_step(norm, (dy, x, scale, bias), mask=mask)
    assert np.isfinite(y).all()
    assert not dx[~np.isfinite(x)].any()


@pytest.mark.parametrize("norm", [*FIVE, TEN[7], TEN[5]], ids=str)
@pytest.mark.parametrize("shape", [(4, 41, 1), (4, 1, 1), (1, 1, 38)], ids=str)
def test_masks_that_broadcast(implementation, norm, shape):
    mask = random_mask(norm, shape)
    mask.flat[:2] = False, True
    check_step(norm, norm.arrays(SHAPE), mask=mask)


@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_an_empty_set_gives_the_bias(implementation, norm):
    dy, x, scale, bias = norm.arrays(SHAPE)
    y, dx, d_scale, _ = step(partial(norm, mask=np.zeros(SHAPE, bool)), dy, x.at[0].set(jnp.nan), scale, bias)
    np.testing.assert_array_equal(y, np.broadcast_to(bias * (norm.kind != "rms"), SHAPE))
    assert not dx.any()
    assert not d_scale.any()


def test_the_worked_example(implementation):
    masked = partial(jn.layer_norm, mask=[1, 1, 1, 0], epsilon=1e-5)
    _, dx = step(masked, jnp.array([1, -2, 0.5, 0]), jnp.array([1, 2, 4, jnp.nan]))
    np.testing.assert_allclose(dx, [0.974, -1.460, 0.487, 0], atol=1e-3)


def test_group_norm_with_a_mask_over_leading_axes(implementation):
    mask = np.array([[1, 1, 0], [0, 1, 0]], bool)[..., None, None]
    check_step(FIVE[3], FIVE[3].arrays((2, 3, 2, 4)), mask=mask)


def test_large_mean_after_a_long_masked_stretch(implementation):
    dy, x, scale, bias = FIVE[2].arrays((9000, 64))
    check_step(FIVE[2], (dy, x + 1e6, scale, bias), mask=(np.arange(9000) > 7000)[:, None])


def test_huge_padding_and_inference():
    x, mask = jnp.array([[1.0], [1.001], [3e38], [jnp.nan]]), np.array([[1], [1], [0], [0]])
    y, stats = jn.batch_norm(x, mask=mask)
    assert np.isfinite(y).all()
    assert stats.count == 2
    assert np.isfinite(jn.batch_norm(x, mask=mask, stats=stats)[0]).all()


@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_second_derivative_with_nan_outside_the_mask(norm):
    _, x, scale, bias = norm.arrays((2, 5, 8))
    mask = random_mask(norm, x.shape)

    def penalty(f, x):
        inner = jax.grad(lambda x: jnp.sin(f(x, scale, bias, mask=mask)).sum())
        return jax.grad(lambda x: (inner(x) ** 2).sum())(x)

    x = jnp.where(mask, x, jnp.nan)
    assert_close(jax.jit(partial(penalty, norm))(x), in_float64(partial(penalty, norm.reference), x), 1e-4)


@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_a_mask_of_lower_rank_is_refused(norm):
    with pytest.raises(ValueError, match=r"\(4,\).*\(4, 4\).*mask\[\.\.\., None\]"):
        norm(jnp.ones((4, 4)), mask=jnp.ones(4, bool))
