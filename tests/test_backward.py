"""The readable formulas, and the checker that holds them against `jax.grad`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from jaxnorm import backward
from tests.oracle import affine, assert_close, normal, step

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_papers_six_equations_one_at_a_time(x64):
    (dy, x), (scale, bias) = jnp.float64(normal(2, 7, 3)), jnp.float64(normal(2, 3, seed=1))
    mean, var = x.mean(0, keepdims=True), x.var(0, keepdims=True)
    x_hat = (x - mean) / jnp.sqrt(var + 1e-5)

    def from_x_hat(x_hat, scale=scale, bias=bias):
        return jnp.sum(dy * affine(x_hat, scale, bias))

    def from_var(var, mean=mean, x=x):
        return from_x_hat((x - mean) / jnp.sqrt(var + 1e-5))

    def from_mean(mean, x=x):
        return from_var(jnp.mean((x - mean) ** 2, 0, keepdims=True), mean, x)

    g = backward.d_x_hat(dy, scale)
    d_var = backward.d_var(g, x, mean, var)
    d_mean = backward.d_mean(g, d_var, x, mean, var)
    dx = backward.d_x(g, d_var, d_mean, x, mean, var)
    assert_close(
        (g, backward.d_scale(dy, x_hat), backward.d_bias(dy)),
        jax.grad(from_x_hat, (0, 1, 2))(x_hat, scale, bias),
        1e-10,
    )
    assert_close((d_var, d_mean), (jax.grad(from_var)(var), jax.grad(from_mean)(mean)), 1e-10)
    assert_close(dx, jax.grad(lambda x: from_mean(x.mean(0, keepdims=True), x))(x), 1e-10)
    assert_close(dx, backward.normalize(dy, x, scale, axis=0, epsilon=1e-5).x, 1e-10)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"activation": "gelu", "mask": normal(5, 6, 1) > -1}])
def test_the_general_formula(x64, options):
    options = options | {"axis": (0, 2)}
    args = map(np.float64, (normal(5, 6, 7), normal(6, 1, seed=1), normal(7, seed=2)))
    errors = jn.check_gradients(partial(jn.normalize, **options), partial(backward.normalize, **options), *args)
    assert list(errors) == ["x", "scale", "bias"]
    assert max(errors.values()) < 1e-10


def test_inference(x64):
    x, (scale, bias, mean) = np.float64(normal(5, 6, 7)), np.float64(normal(3, 6, seed=1))
    options = {"stats": jn.Moments(mean, mean**2), "feature_axis": 1}
    errors = jn.check_gradients(
        lambda *a: jn.batch_norm(*a, **options)[0], partial(backward.batch_norm_inference, **options), x, scale, bias
    )
    assert max(errors.values()) < 1e-10


def test_a_wrong_formula_is_caught_in_its_own_argument():
    def forgets_the_mean(dy, x, scale):
        return backward.normalize(dy, x, scale, axis=-1, center=False).x, backward.normalize(
            dy, x, scale, axis=-1
        ).scale

    errors = jn.check_gradients(jn.layer_norm, forgets_the_mean, normal(4, 8), normal(8, seed=1))
    assert errors["x"] > 0.01
    assert errors["scale"] < 1e-6
    assert jn.check_gradients(jnp.sin, lambda dy, x: dy * jnp.nan, [1.0]) == {"x": np.inf}
    with pytest.raises(ValueError, match=r"shape \(\) for x"):
        jn.check_gradients(jnp.sin, lambda dy, x: dy.sum(), [1.0, 2.0])


def test_training_runs_the_hand_derived_formula_and_the_reference_does_not(monkeypatch):
    monkeypatch.setattr("jaxnorm._math.elementwise.Element.dx", lambda self, g, *_: g * self.rstd)
    forward = partial(jn.layer_norm, epsilon=0.00123)  # an ε of its own keeps the broken trace out of other tests
    with jn.use_implementation("xla"):
        errors = jn.check_gradients(forward, lambda dy, x: step(forward, dy, x)[1], normal(3, 11))
    assert errors["x"] > 0.01
