"""Local response norm."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import affine, assert_close, in_float64, normal, step, true_step
from tests.test_transformations import USES


def reference(x, below=2, above=2, axis=-1, alpha=0.3, beta=0.75, k=2.0):
    distance = np.arange(x.shape[axis])[:, None] - np.arange(x.shape[axis])
    sums = jnp.moveaxis(x, axis, -1) ** 2 @ ((distance >= -below) & (distance <= above))
    return x / (k + alpha * jnp.moveaxis(sums, -1, axis)) ** beta


@pytest.mark.parametrize(("size", "sides"), [(5, (2, 2)), (4, (2, 1)), ((0, 3), (0, 3))])
@pytest.mark.parametrize(("shape", "axis"), [((3, 900, 53), -1), ((3, 9, 7, 5), 1), ((37, 3), 0)])
def test_values_and_gradient(implementation, shape, axis, size, sides):
    dy, x = 3 * normal(2, *shape)
    options = {"size": size, "alpha": 0.3, "feature_axis": axis}
    want = true_step(lambda x: reference(x, *sides, axis), dy, x)
    assert_close(step(partial(jn.local_response_norm, **options), dy, x), want)
    assert_close(jn.backward.local_response_norm(dy, x, **options), want[1])


def test_float64_and_other_constants(implementation, x64):
    dy, x = np.float64(normal(2, 5, 20)) * np.logspace(-4, 4, 5)[:, None]
    options = {"alpha": 2.0, "beta": 1.3, "k": 1e-3}
    assert_close(
        step(partial(jn.local_response_norm, **options), dy, x), true_step(partial(reference, **options), dy, x), 1e-10
    )


def test_nothing_overflows_silently(implementation):
    y = jn.local_response_norm(jnp.array([300, 10, 1], "float16"), size=3)
    assert y.dtype == "float16"
    np.testing.assert_allclose(y, reference(np.array([300.0, 10, 1]), 1, 1, alpha=1e-4), rtol=1e-3)
    assert np.isnan(jn.local_response_norm(jnp.array([3e20, 1, 1]))).all()


@pytest.mark.parametrize("use", ["jvp", "gradient penalty", "per-example gradients", "vmap over inputs", "scan"])
def test_transformation(use):
    arrays = normal(3, 8), *normal(2, 8, seed=1)
    ours = jax.jit(partial(USES[use], lambda x, g, b: jn.local_response_norm(affine(x, g, b), alpha=0.3)))(*arrays)
    assert_close(ours, in_float64(partial(USES[use], lambda x, g, b: reference(affine(x, g, b))), *arrays))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("spec", [P("d"), P(None, "d")])
def test_explicit_sharding(spec):
    dy, x = normal(2, 8, 8)
    want = true_step(reference, dy, x)
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        assert_close(step(partial(jn.local_response_norm, alpha=0.3), *jax.device_put((dy, x), spec)), want)


@pytest.mark.parametrize("size", [4, 5])
def test_same_as_pytorch(size):
    torch = pytest.importorskip("torch")
    dy, x = 3 * normal(2, 2, 12, 5, 5)
    given = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.local_response_norm(given, size, alpha=0.5)
    y.backward(torch.tensor(dy))
    ours = partial(jn.local_response_norm, size=size, alpha=0.5 / size, k=1.0, feature_axis=1)
    assert_close(step(ours, dy, x), (y.detach().numpy(), given.grad.numpy()))


def test_odd_and_bad_input():
    assert jn.local_response_norm(np.ones((0, 3))).shape == (0, 3)
    assert_close(jn.local_response_norm([1, 2], size=10**6, alpha=0.3), reference(np.array([1.0, 2])))
    for options in ({"size": 0}, {"size": 2.5}, {"k": -1}, {"feature_axis": 2}):
        with pytest.raises(ValueError, match=next(iter(options))):
            jn.local_response_norm([1.0], **options)


def test_the_layers():
    options, x = {"size": 3, "alpha": 0.5, "beta": 0.6, "k": 1.0, "feature_axis": 1}, normal(2, 5, 3)
    got = jaxnorm.nnx.LocalResponseNorm(**options)(x), jaxnorm.linen.LocalResponseNorm(**options).apply({}, x)
    assert_close(got, (jn.local_response_norm(x, **options),) * 2)
