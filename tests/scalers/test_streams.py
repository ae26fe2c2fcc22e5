"""`running`, and quantiles from long streams."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnorm import scalers
from tests.oracle import assert_close, normal
from tests.scalers.cases import X, both, standard


def scan(scaler, batches):
    return jax.jit(lambda scaler, batches: jax.lax.scan(lambda s, x: (s.update(x), None), scaler, batches)[0])(
        scaler, batches
    )


def loop(scaler, batches):
    for batch in batches:
        scaler = scaler.update(batch)
    return scaler


@pytest.mark.parametrize(("stream", "steps"), [(scan, 200_000), (loop, 1000)])
@pytest.mark.parametrize("decay", [None, 0.999])
def test_a_long_drifting_stream(stream, steps, decay):
    drift = np.linspace(0, 1, steps)[:, None, None]
    x = np.float32([1e4, 0, -3] + drift * [5, 1000, 0] + normal(steps, 4, 3) * (1 + drift * [0, 0, 50]))
    weights = np.repeat((decay or 1.0) ** np.arange(steps)[::-1], 4)
    rows = np.float64(x).reshape(-1, 3)
    mean = np.average(rows, 0, weights)
    std = np.average((rows - mean) ** 2, 0, weights) ** 0.5
    found = stream(scalers.running(x[0, 0], decay=decay), x).statistics
    np.testing.assert_allclose([(found["mean"] - mean) / std, found["std"] / std - 1], 0, atol=1e-6)
    np.testing.assert_allclose(found["count"], weights.sum(), rtol=1e-6 if decay else 0)


def test_it_keeps_moving_after_billions_of_steps():
    scaler = scalers.running(0.0).update([0.0, 2.0])
    for _ in range(35):
        scaler = scaler.merge(scaler)
    found = scan(scaler, jnp.full(1000, 5.0)).statistics
    assert found["count"] == 2**36 + 1000
    np.testing.assert_allclose([found["mean"] - 1, found["std"] ** 2 - 1], np.array([4000, 15000]) / 2**36, rtol=1e-4)


class Observation(NamedTuple):
    joints: object
    sensors: dict


@both
def test_pytrees_and_observations_that_are_not_finite(wrap):
    image, flag = np.uint8(normal(40, 2, 2, seed=1) * 20 + 100), X[:, 0] > 1
    joints = X.copy()
    joints[3, 1], joints[7] = np.inf, np.nan
    batch = Observation(joints, {"image": image, "flag": flag})
    empty = scalers.running(Observation([0, 0, 0], {"image": image[0], "flag": False}))
    scaler = wrap(lambda s, x: s.update(x))(empty, batch)
    clean = jax.tree.map(lambda a: np.delete(a, [3, 7], 0), batch)
    y = wrap(lambda s, x: s(x))(scaler, clean)
    assert_close(y, jax.tree.map(lambda a: standard(np.float64(a)), clean))
    assert_close(scaler.inverse(y), jax.tree.map(np.float64, clean))
    assert_close(scaler.statistics["mean"]["sensors"]["image"], clean.sensors["image"].mean(0))
    assert scaler.statistics["count"] == 38


@both
def test_the_start_the_floor_and_the_limit(wrap):
    after = wrap(lambda s, seen, x: s.update(seen)(x))
    x = np.float32([-1, 3, 100])
    assert_close(after(scalers.running(0.0), np.float32([np.nan]), x), x)
    assert_close(after(scalers.running(0.0, min_std=0.5, clip=10), np.float32(2), x), np.array([-6, 2, 10]))
    assert_close(after(scalers.running(0.0, center=False), np.float32([[1, 5], [5, 1]]), x), x / 2)
    assert_close(after(scalers.running(0.0), np.float32([1, 3e30, 3]), x), x - 2)


@both
def test_an_outlier_in_the_first_row_and_a_jump(wrap):
    x = 1e3 + normal(3, 100_000, 2)
    x[0, 0], x[2] = 1e5, x[2] + 1e4
    scaler, update = scalers.running(x[0, 0]), wrap(lambda s, x: s.update(x))
    for i, batch in enumerate(x):
        scaler = update(scaler, batch)
        assert_close(scaler.statistics["std"], np.float64(x[: i + 1]).std((0, 1)), 1e-6)


def test_under_vmap():
    empty, batches = scalers.running(X[0]), X.reshape(4, 10, 3)
    apart = jax.vmap(empty.update)(batches)
    assert_close(jax.vmap(lambda s, x: s(x))(apart, batches), np.stack(list(map(standard, batches))))
    for x in (batches, X):  # Each environment has a batch, or one observation.
        together = jax.vmap(lambda x: empty.update(x, axis_name="env"), axis_name="env", out_axes=None)(x)
        assert_close(together(X), standard(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scalers.running(X[0], decay=1.5), "decay=1.5"),
        (lambda: scalers.running({}), "holds no values"),
        (lambda: scalers.running({"a": 0.0}).update({"b": 0.0}), r"""x holds \["x\['b'\]"\]"""),
        (lambda: scalers.running(X).update(X[:5]), "The example is one observation"),
        (lambda: scalers.running({"a": 0, "b": 0})({"a": [1, 2], "b": [1]}), "which all its arrays share"),
        (lambda: scalers.running(0.0).merge(scalers.running(0.0, decay=0.9)), "different options"),
    ],
)
def test_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def awkward_streams(rows):
    """Columns: heavy tails, rising, falling, drifting, two far clusters, few distinct values, and closing in."""
    z, t = np.float64(normal(rows)), np.linspace(0, 1, rows)
    columns = (
        np.exp(3 * z),
        np.sort(z),
        -np.sort(z),
        z + 8 * t,
        z + 1e4 * (z > 0.3),
        np.round(2 * z),
        np.sign(z) * (1 - t),
    )
    return np.float32(columns).T


def rank_error(scaler, x):
    """How far each stored quantile is from the ranks that it should have, as a share of all rows."""
    knots, levels = scaler.statistics["quantiles"], np.linspace(0, 1, 1000)
    errors = []
    for column, found in zip(np.sort(x, 0).T, knots.T, strict=True):
        below, upto = (np.searchsorted(column, found, side) / len(x) for side in ("left", "right"))
        errors.append(np.maximum(below - levels, levels - upto).max())
    return np.array(errors)


@pytest.mark.parametrize(
    ("stream", "chunks", "rows"),
    [(loop, 200, 100), (loop, 40, 5000), (scan, 50, 400), pytest.param(loop, 3000, 30, marks=pytest.mark.slow)],
)
def test_streamed_quantiles_keep_their_stated_error_and_their_size(stream, chunks, rows):
    x = awkward_streams(chunks * rows)
    first, *rest = x.reshape(chunks, rows, -1)
    scaler = stream(start := scalers.quantile(first), np.stack(rest))
    assert (rank_error(scaler, x) < [0.002] * 6 + [0.01]).all()
    np.testing.assert_array_equal(scaler.statistics["quantiles"][[0, -1]], [x.min(0), x.max(0)])
    assert jax.tree.map(np.shape, scaler.state) == jax.tree.map(np.shape, start.state)


def test_merging_many_fits_in_a_tree():
    x = awkward_streams(256_000)
    parts = [scalers.quantile(part) for part in np.split(x, 64)]
    while len(parts) > 1:
        parts = [a.merge(b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    assert rank_error(parts[0], x).max() < 0.002


def test_a_streamed_power_and_robust_scaler():
    x = np.exp(normal(60_000, 2)) - np.float32([0, 1])
    for fit in (scalers.power, scalers.robust):
        assert_close(loop(fit(x[:3000]), x[3000:].reshape(19, -1, 2))(x), fit(x)(x), 5e-3)
