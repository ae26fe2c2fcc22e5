"""Decorrelated batch norm, and the normalization of weights."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm._math.inverse_root import decompose
from tests.oracle import assert_close, normal, plain, step

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(8, 25, 6) @ (np.eye(6, dtype="float32") + 0.3 * normal(6, 6, seed=1)) + 3
SCALE, BIAS = normal(2, 6, seed=2)


def whiten(*args, **options):
    return jn.decorrelated_batch_norm(*args, **options)[0]


def covariance(y):
    return np.cov(np.reshape(y, (-1, y.shape[-1])).T, bias=True)


@pytest.mark.parametrize("options", [{}, {"method": "newton", "iterations": 25}], ids=["zca", "newton"])
def test_the_output_is_white(options):
    assert_close(covariance(whiten(X + 1e5, **options)), np.eye(6), 1e-3)
    halves = [jn.scalers.whiten(half, epsilon=1e-5)(half) for half in np.split(X, 2, -1)]
    y = whiten(np.moveaxis(X, -1, 1), SCALE, BIAS, num_groups=2, feature_axis=1, **options)
    assert_close(np.moveaxis(y, 1, -1), np.concatenate(halves, -1) * SCALE + BIAS)


def test_newton_is_iternorms_iteration():
    sigma = covariance(X) + 1e-5 * np.eye(6)
    p = np.eye(6)
    for _ in range(5):
        p = (3 * p - p @ p @ p @ sigma / sigma.trace()) / 2
    assert_close(jn.decorrelated_batch_norm(X, method="newton")[1].matrix[0], p / np.sqrt(sigma.trace()))


def test_gradients(x64):
    forward = partial(whiten, num_groups=2, activation="silu")
    assert (
        max(jn.check_gradients(forward, lambda *a: step(forward, *a)[1:], *map(np.float64, (X, SCALE, BIAS))).values())
        < 1e-10
    )

    def inverse_root(covariance):
        return decompose(covariance).inverse_root

    assert jn.check_gradients(inverse_root, jn.backward.inverse_root, covariance(X))["covariance"] < 1e-10
    x, (dy, direction) = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1]]), np.float64(normal(2, 4, 2))
    central = np.vdot(dy, whiten(x + 1e-6 * direction) - whiten(x - 1e-6 * direction)) / 2e-6
    assert_close(np.vdot(step(whiten, dy, x)[1], direction), central, 1e-6)


def test_dependent_channels_and_tiny_batches_stay_finite():
    for x in (1e3 * np.concatenate([X, X], -1), X[0, :1], X[0, :3], np.zeros((4, 6), "float32")):
        assert all(np.isfinite(a).all() for a in step(whiten, jnp.cos(x), x))


@pytest.mark.parametrize("method", ["zca", "newton"])
def test_masks_and_devices(method):
    mask = (np.arange(25) < np.array([25, 9, 2, 0, 1, 25, 0, 0])[:, None])[..., None]
    x, dy, valid = np.where(mask, X, np.nan), normal(*X.shape, seed=3) * mask, mask[..., 0]
    forward = partial(whiten, method=method)
    want = step(forward, dy[valid], X[valid], SCALE, BIAS)
    variants = [
        partial(forward, mask=mask),
        lambda x, *p: jax.vmap(lambda x, m: forward(x, *p, mask=m, axis_name="d"), axis_name="d")(x, mask),
    ]
    if jax.device_count() >= 4:
        mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
        local = jax.shard_map(
            lambda x, m, *p: forward(x, *p, mask=m, axis_name="d"),
            mesh=mesh,
            in_specs=(P("d"), P("d"), P(), P()),
            out_specs=P("d"),
        )
        variants.append(lambda x, *p: local(x, mask, *p))
    for variant in variants:
        y, dx, *rest = map(np.asarray, jax.jit(partial(step, variant))(dy, x, SCALE, BIAS))
        assert_close((y[valid], dx[valid], *rest), want, 5e-5)
        assert np.isfinite(y).all()
        assert not dx[~valid].any()
    np.testing.assert_array_equal(forward(x, SCALE, BIAS, mask=mask & False)[0, 0], BIAS)


def test_index_groups():
    paired = jax.vmap(partial(whiten, axis_name="d", axis_index_groups=[[0, 1], [2, 3]]), axis_name="d")(X[:4])
    assert_close(paired, np.concatenate([whiten(X[:2]), whiten(X[2:4])]), 5e-5)


def test_both_layers_keep_running_statistics():
    options = {"num_groups": 2, "momentum": 0.0}
    layer, module = (
        jaxnorm.nnx.DecorrelatedBatchNorm(6, rngs=nnx.Rngs(0), **options),
        jaxnorm.linen.DecorrelatedBatchNorm(**options),
    )
    variables, want = module.init(jax.random.key(0), X, False), whiten(X, num_groups=2)
    for x in (X, X[:0], X * np.nan):
        layer(x)
        variables |= module.apply(variables, x, False, mutable="batch_stats")[1]
    frozen = jaxnorm.nnx.freeze(layer)
    layer.eval()
    got = (
        layer(X[:1]),
        nnx.view(layer, use_running_average=True)(X[:1]),
        frozen(X[:1]),
        module.apply(variables, X[:1], True),
    )
    assert_close(got, [want[:1]] * 4)


def test_errors():
    for options, message in [
        ({"num_groups": 4}, "do not divide"),
        ({"method": "pca"}, "'pca'"),
        ({"mask": X > 0}, "varies along the channels"),
        ({"stats": jn.Whitening(BIAS, np.eye(6))}, r"\(1, 6, 6\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            whiten(X, **options)


def test_weight_standardization_and_norm():
    assert_close(jn.weight_standardization(X, SCALE), plain(np.float64(X), SCALE, axis=(0, 1)))
    assert_close(jn.weight_norm(X, SCALE), X / np.sqrt((X**2).sum((0, 1))) * SCALE)
    assert_close(jn.weight_norm(X, feature_axis=0), jn.unit_norm(X, axis=(1, 2)))


@pytest.mark.parametrize("wrapper", ["WeightNorm", "SpectralNorm"])
def test_flaxs_wrappers_work_beside_our_layers(wrapper):
    def with_nnx(library):
        rngs = nnx.Rngs(0)
        wrapped = getattr(nnx, wrapper)(nnx.Linear(6, 4, rngs=rngs), rngs=rngs)
        model = nnx.Sequential(wrapped, library.BatchNorm(4, rngs=rngs))
        return nnx.value_and_grad(lambda model: jnp.sin(model(X)).sum())(model)

    def with_linen(library):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                options = {"update_stats": True} if wrapper == "SpectralNorm" else {}
                return library.BatchNorm(False)(getattr(nn, wrapper)(nn.Dense(4))(x, **options))

        return Model().apply(Model().init(jax.random.key(0), X), X, mutable="batch_stats")

    assert_close((with_nnx(jaxnorm.nnx), with_linen(jaxnorm.linen)), (with_nnx(nnx), with_linen(nn)), 1e-3, floor=1)
