"""`check_gradients` finds wrong gradients wherever they hide, and passes right ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from jaxnorm._commands import self_check
from jaxnorm._commands.contenders import Case
from tests.oracle import normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(6, 5)


def tanh_with_vjp(slope):
    function = jax.custom_vjp(lambda x: jnp.tanh(x))
    function.defvjp(lambda x: (jnp.tanh(x), x), lambda x, dy: (slope(x) * dy,))
    return function


def tanh_with_jvp(slope):
    function = jax.custom_jvp(lambda x: jnp.tanh(x))
    function.defjvps(lambda dx, y, x: slope(x) * dx)
    return function


def true_slope(x):
    return 1 - jnp.tanh(x) ** 2


@pytest.mark.parametrize("make", [tanh_with_vjp, tanh_with_jvp])
@pytest.mark.parametrize("slope", [lambda x: 123, lambda x: 1.02 * true_slope(x)], ids=["far", "near"])
def test_a_rule_cannot_check_itself(make, slope):
    for backward in (None, lambda dy, x: slope(x) * dy):
        errors = jn.check_gradients(make(slope), backward, X)
        assert errors["x"] > 0.015
        assert "wrong derivative rule" in str(errors)
    assert jn.check_gradients(make(slope), lambda dy, x: true_slope(x) * dy, X).pairs["x"].odd_one_out == "jax.grad"
    assert jn.check_gradients(make(true_slope), None, X)["x"] < 1e-6


def test_one_wrong_entry_among_many():
    errors = jn.check_gradients(np.sin, lambda dy, x: dy * np.cos(x) + 9 * (np.arange(x.size) == 77), normal(5000))
    assert max(errors.values()) > 0.5


def test_a_true_gradient_of_zero():
    def forward(x, bias):
        return jn.normalize(x + bias[None], axis=0)

    def right(dy, x, bias):
        dx = jn.backward.normalize(dy, x + bias[None], axis=0)[0]
        return dx, dx.sum(0)

    assert max(jn.check_gradients(forward, right, X, X[0]).values()) < 1e-5
    assert jn.check_gradients(partial(forward, X), None, X[0])["bias"] < 1e-5
    assert jn.check_gradients(forward, lambda dy, *a: (right(dy, *a)[0], dy.sum(0)), X, X[0])["bias"] > 0.1


def test_pytrees_and_a_numpy_forward():
    def forward(params, x, mask):
        x *= 2
        return np.tanh(x @ params["w"] + params["more"][0]) * mask

    def backward(dy, params, x, mask):
        dz = dy * mask * (1 - np.tanh(2 * x @ params["w"] + params["more"][0]) ** 2)
        return {"w": 2 * x.T @ dz, "more": (dz.mean(0),)}, 2 * dz @ params["w"].T, None

    params = {"w": np.float64(normal(5, 3)) / 4, "more": (np.ones(3),)}
    errors = jn.check_gradients(forward, backward, params, np.float64(X), normal(6, 3) > 0)
    assert list(errors) == ["params['more'][0]", "params['w']", "x"]
    assert errors["params['more'][0]"] > 0.5
    assert max(errors["params['w']"], errors["x"]) < 1e-6


@pytest.mark.parametrize(
    ("forward", "x"),
    [
        (jax.nn.relu, np.round(X)),
        (jnp.abs, normal(3000)),
        (jn.layer_norm, X + 1e6),
        (partial(jn.layer_norm, epsilon=0), X * 1e-12),
        (jnp.log, np.exp(5 * X)),
        (lambda x: jnp.sin(x.astype("float32")), X),
        (lambda x: jnp.sin(1e4 * x.astype(jnp.result_type(float))), np.round(X * 8) / 8),
    ],
    ids=["at a kink", "many kinks", "offset", "tiny", "near the domain's edge", "rounds inside", "steep"],
)
def test_no_false_alarm_and_no_blind_spot(forward, x):
    def backward(factor, dy, x):
        return factor * jax.vjp(forward, x)[1](dy)[0]

    right, wrong = (jn.check_gradients(forward, partial(backward, f), x).pairs.popitem()[1] for f in (1, 1.5))
    assert right.largest < 1e-4
    assert wrong.backward_to_differences > 0.05


def test_a_gradient_that_is_stopped_on_purpose():
    def forward(x):
        return x * jax.lax.stop_gradient(x)

    assert jn.check_gradients(forward, None, X)["x"] > 0.4
    assert jn.check_gradients(forward, None, X, finite_differences=False)["x"] < 1e-6


def test_the_self_check_fails_loudly(monkeypatch):
    def wrong(case, library):
        return lambda x, scale, bias: tanh_with_vjp(lambda x: 123)(x) + (scale * bias)[None]

    monkeypatch.setattr(self_check, "_CASES", [Case("layer", (4, 8))])
    monkeypatch.setattr(self_check, "linen_forward", wrong)
    with pytest.raises(SystemExit, match="layer norm"):
        self_check.self_check()
