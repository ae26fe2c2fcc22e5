"""Activations, residuals and per-sample parameters in the same pass."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from tests.oracle import EPSILON, FIVE, TEN, assert_close, check_step, normal, plain, step, true_step

pytestmark = pytest.mark.usefixtures("implementation")


@pytest.mark.parametrize(
    ("norm", "activation"),
    [(FIVE[3], name) for name in ("relu", "silu", "gelu")]
    + [(FIVE[2], "relu"), (FIVE[4], "gelu"), (FIVE[0], "gelu"), (FIVE[1], "relu"), (TEN[8], "silu"), (TEN[5], "silu")],
    ids=str,
)
def test_activation(norm, activation):
    dy, x, scale, bias = norm.arrays((3, 41, 38))
    for gain in (1, 100):  # the second reaches both flat tails
        check_step(norm, (dy, x, gain * scale, bias), 1e-5 * gain**0.5, activation=activation)


def test_activation_in_float64(x64):
    check_step(FIVE[3], FIVE[3].arrays((3, 41, 38), "float64"), 1e-10, activation="gelu")


@pytest.mark.parametrize(("center", "dtype"), [(True, "float32"), (False, "float32"), (False, "bfloat16")])
def test_residual(center, dtype):
    x, residual, dy, d_total = jnp.asarray(normal(4, 5, 70, 100), dtype)
    parameters = normal(1 + center, 100, seed=1)
    fused = partial(jn.add_layer_norm if center else jn.add_rms_norm, epsilon=EPSILON)
    (y, total), dx, d_residual, *rest = step(fused, (dy, d_total), x, residual, *parameters)

    np.testing.assert_array_equal(total, x + residual)
    np.testing.assert_array_equal(dx, d_residual)
    want = true_step(lambda x, *p: (plain(x, *p, axis=-1, center=center, xp=jnp), x), (dy, d_total), total, *parameters)
    assert_close(((y, total), dx, *rest), want, 1e-5 if dtype == "float32" else 4e-3)


def test_residual_with_one_result_unused():
    x, residual, dy = normal(3, 6, 100)
    scale, bias = normal(2, 100, seed=1)
    only = lambda i: step(lambda *a: jn.add_layer_norm(*a)[i], dy, x, residual, scale, bias)  # noqa: E731
    assert_close(only(0), step(lambda x, r, *p: jn.layer_norm(x + r, *p), dy, x, residual, scale, bias))
    np.testing.assert_array_equal(only(1)[2], dy)


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("shape", [(3, 1, 38), (3, 41, 38)])
def test_per_sample_parameters(axis, shape):
    arrays = *normal(2, 3, 41, 38), *normal(2, *shape if axis == -1 else (3, 1, 38), seed=1)
    got = step(partial(jn.normalize, axis=axis, epsilon=EPSILON), *arrays)
    assert_close(got, true_step(partial(plain, axis=axis, xp=jnp), *arrays))


def test_group_norm_with_per_sample_parameters():
    arrays = *normal(2, 3, 41, 38), *normal(2, 3, 1, 38, seed=1)
    check_step(FIVE[3], arrays, activation="silu")


def test_second_derivative_through_activation_and_residual():
    x, residual, scale = normal(3, 20), normal(3, 20, seed=1), normal(20, seed=2)

    def loss(fused, x):
        y, total = fused(x)
        return jnp.sum(jnp.sin(y) * total)

    ours = partial(loss, lambda x: jn.add_layer_norm(x, residual, scale, scale, activation="gelu", epsilon=EPSILON))
    true = partial(loss, lambda x: (jax.nn.gelu(plain(x + residual, scale, scale, axis=-1, xp=jnp)), x + residual))
    assert_close(jax.jit(jax.hessian(ours))(x), jax.jit(jax.hessian(true))(x))
