"""`spectral_norm`, against the singular value decomposition and against Flax's wrapper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm as jn
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

KERNEL, U, DY = normal(3, 2, 4, 5), normal(5, seed=1), normal(3, 2, 4, 5, seed=2)


@pytest.mark.parametrize("size", [1, 1e-30, 1e30])
@pytest.mark.parametrize("u", [U, 0 * U], ids=["random", "zeros"])
def test_it_converges_at_any_scale(size, u):
    y, u = jn.spectral_norm(KERNEL * np.float32(size), u, steps=100)
    assert_close(y, KERNEL / np.linalg.norm(KERNEL.reshape(-1, 5), 2))
    assert_close(jn.spectral_norm(KERNEL, u), (y, u), 1e-4)


def test_one_step_is_flaxs():
    linear = nnx.Linear(24, 5, use_bias=False, rngs=nnx.Rngs(0))
    kernel, wrapper = linear.kernel[...], nnx.SpectralNorm(linear, rngs=nnx.Rngs(1))
    u = wrapper.batch_stats["kernel", "u"][0]
    with jax.numpy_rank_promotion("allow"):
        assert_close(jn.spectral_norm(kernel, u)[0], wrapper(jnp.eye(24), update_stats=True))


def test_the_gradient():
    (got,) = jax.vjp(lambda kernel: jn.spectral_norm(kernel, U, steps=100)[0], KERNEL)[1](DY)
    (want,) = jax.vjp(lambda kernel: kernel / jnp.linalg.norm(kernel.reshape(-1, 5), 2), KERNEL)[1](DY)
    assert_close(got, want, 1e-4)
    (got,) = jax.vjp(lambda kernel: jn.spectral_norm(kernel, U)[0], KERNEL)[1](DY)
    assert_close(jn.backward.spectral_norm(DY, KERNEL, U), got)


def test_a_kernel_of_zeros_keeps_u_and_has_a_finite_gradient():
    (y, u), pull_back = jax.vjp(lambda kernel: jn.spectral_norm(kernel, U), 0 * KERNEL)
    assert not y.any()
    assert_close((u, pull_back((DY, U))), (U / np.linalg.norm(U), (DY,)))


def test_half_precision_vmap_and_shards():
    want = jn.spectral_norm(KERNEL, U)
    half, u = jn.spectral_norm(jnp.bfloat16(KERNEL), U)
    assert (half.dtype, u.dtype) == ("bfloat16", "float32")
    assert_close(jax.vmap(jn.spectral_norm, (0, None))(jnp.stack([KERNEL, 3 * KERNEL]), U)[0][1], want[0])
    kernel = normal(4 * jax.device_count(), 2 * jax.device_count())
    want = jn.spectral_norm(kernel, kernel[0], steps=2)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("d",))):
        for spec in (jax.P("d"), jax.P(None, "d")):
            y, _ = got = jn.spectral_norm(sharded := jax.device_put(kernel, spec), kernel[0], steps=2)
            assert_close(got, want)
            assert y.sharding.is_equivalent_to(sharded.sharding, 2)
            assert np.isfinite(jax.grad(lambda a: jn.spectral_norm(a, kernel[0])[0].sum())(sharded)).all()


def test_errors():
    with pytest.raises(ValueError, match=r"spectral_norm: .*u of shape \(outputs,\)"):
        jn.spectral_norm(KERNEL, U[None])
    with pytest.raises(ValueError, match="steps is 0"):
        jn.spectral_norm(KERNEL, U, steps=0)
