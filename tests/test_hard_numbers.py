"""Inputs on which the usual formulas go wrong, as one set in each norm and layout."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from tests.oracle import TEN, assert_close, normal, plain, step, true_step

pytestmark = pytest.mark.usefixtures("every_formulation")
CENTRED = [norm for norm in TEN if norm.kind != "rms"]
centred = pytest.mark.parametrize("norm", CENTRED, ids=str)
every = pytest.mark.parametrize("norm", TEN, ids=str)


def as_one_set(norm, values):
    """Normalize two copies of `values`, laid out as two sets of `norm`, and return the first."""
    along_channels = norm.kind in ("layer", "rms")
    x = jnp.stack([values, values], axis=int(along_channels == norm.first))[None]
    parameters = jnp.ones(x.shape[norm.axis]), jnp.zeros(x.shape[norm.axis])
    return jnp.take(norm(x, *parameters)[0], 0, axis=int(along_channels == norm.first))


def check(norm, values, tolerance=1e-5):
    values = jnp.asarray(values)
    assert_close(as_one_set(norm, values), plain(np.float64(values), axis=0, center=norm.kind != "rms"), tolerance)


@centred
def test_large_mean(norm):
    y = as_one_set(norm, 5000 + jnp.array([0.25, 0.5, 0.75, 1.5]))
    np.testing.assert_allclose(y, [-1.069, -0.535, 0, 1.604], atol=1e-3)
    for values in (normal(1000) + 1e6, normal(1000) + np.linspace(0, 1e4, 1000, dtype="float32")):
        check(norm, values, 2e-6)


@centred
@pytest.mark.parametrize("value", [1234567.9, 0.1, -3e30])
def test_constant_set(norm, value):
    for size in (4, 255, 1000):
        assert not as_one_set(norm, jnp.full(size, value)).any()


@every
def test_outlier_anywhere(norm):
    for position in (0, 500, -1):
        for offset in (0, 1e3):
            check(norm, jnp.asarray(normal(1000) + offset).at[position].set(1e4))


@centred
def test_periodic_data(norm):
    for period in (2, 8, 37, 64):
        check(norm, normal(1000) + 1e4 * np.float32(np.arange(1000) % period == 0))


@every
def test_gradient_at_large_scale(norm):
    dy, x = normal(2, 1000)
    for size, offset in ((1e13, 0), (1e15, 0), (1, 1e6)):
        values = x * np.float32(size) + np.float32(offset)
        want = true_step(partial(plain, axis=0, center=norm.kind != "rms", xp=jnp), dy, values)
        assert_close(step(partial(as_one_set, norm), dy, values), want)


@every
def test_overflowing_variance_is_never_finite_and_wrong(norm):
    y = as_one_set(norm, jnp.array([-3e20, 1e20, 2e20, 0]))
    assert np.isnan(y).all() or np.allclose(y, [-1.604, 0.535, 1.069, 0], atol=1e-3)


@pytest.mark.parametrize("norm", [TEN[0], TEN[2], TEN[7]], ids=str)
def test_long_set(norm):
    check(norm, 3 + normal(2**24 + 2**20), 2e-6)


@pytest.mark.parametrize("norm", [TEN[0], TEN[2]], ids=str)
def test_half_precision(norm):
    y = as_one_set(norm, jnp.array([-400, 100, 300], "float16"))
    assert y.dtype == "float16"
    np.testing.assert_allclose(y, [-1.359, 0.340, 1.019], atol=1e-3)


@centred
def test_integers(norm):
    np.testing.assert_allclose(as_one_set(norm, jnp.array([10, 100, 250], "uint8")), [-1.111, -0.202, 1.313], atol=1e-3)


@every
def test_a_nan_stays_in_its_own_set(norm):
    _, x, scale, bias = norm.arrays((3, 41, 38))
    x = x.at[1, 2, 3].set(jnp.nan)
    np.testing.assert_array_equal(np.isnan(norm(x, scale, bias)), np.isnan(norm.reference(np.asarray(x), xp=np)))
