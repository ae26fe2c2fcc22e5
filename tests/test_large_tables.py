"""The forward pass that a CPU gets for a table of many rows. The other tests' inputs are too small to reach it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
import jaxnorm.linen
from bench import networks
from tests.oracle import EPSILON, assert_close, normal, plain

NORMS = {True: jn.layer_norm, False: jn.rms_norm}
both = pytest.mark.parametrize("center", NORMS, ids=["layer", "rms"])
is_merged = jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12, 1)


def first_rows(norm, rows, *parameters):
    """Normalize `rows` as the start of a table that is large enough."""
    x = np.resize(np.float32(rows), (-(-(1 << 22) // len(rows[0])), len(rows[0])))
    (choice,) = jn.explain(norm, x)
    assert ("so many rows" in choice.reason) == is_merged
    return jax.jit(partial(norm, epsilon=EPSILON))(x, *parameters)[: len(rows)]


@both
@pytest.mark.parametrize("width", [33, 512])
def test_hard_rows(center, width):
    noise, spike = normal(width), np.arange(width) == 5
    rows = [offset + size * noise for offset in (0, 5, -1e6) for size in (1, 1e-3, 1e16)]
    rows += [noise + height * spike for height in (1e2, 1e4, -1e4, 1.2345e6, 3.3e9)]
    rows += [noise + 1e4 * (np.arange(width) % 2)]
    scale, bias = 1 + normal(width, seed=1) / 10, normal(width, seed=2)
    for row, got in zip(np.float32(rows), first_rows(NORMS[center], rows, scale, bias), strict=True):
        assert_close(got, plain(np.float64(row), axis=0, center=center) * scale + bias, 1e-5)


def test_a_constant_row_gives_zeros():
    assert not first_rows(jn.layer_norm, [np.full(255, value) for value in (0, 0.1, 1234567.9, -3e30)]).any()


@both
def test_a_row_that_overflows_or_is_not_finite_gives_nan_and_spoils_no_other(center):
    noise = normal(64)
    rows = [1e25 * noise, *(np.where(np.arange(64) == 3, bad, noise) for bad in (np.nan, np.inf, -np.inf)), noise]
    fused = partial(NORMS[center], activation="relu")
    for norm in (fused, lambda x, **options: jax.nn.relu(NORMS[center](x, **options))):
        y = first_rows(norm, rows)
        assert np.isnan(y[:-1]).all()
        assert_close(y[-1], np.maximum(plain(np.float64(noise), axis=0, center=center), 0), 1e-6)


@both
def test_derivatives_and_vmap_agree_with_a_few_rows(center):
    x, dx = normal(2, 8192, 512) + 3
    for transformed in (
        lambda x, dx: jax.jvp(NORMS[center], (x,), (dx,))[1],
        lambda x, dx: jax.vjp(NORMS[center], x)[1](dx)[0],
        lambda x, dx: jax.vmap(NORMS[center])(x),
    ):
        assert_close(transformed(x, dx)[:4], np.float64(transformed(x[:4], dx[:4])), 1e-5)


@both
@pytest.mark.skipif(not is_merged, reason="needs a CPU, and JAX 0.12.1 or later")
def test_an_mlp_around_it_stores_no_layer(center):
    network = networks.Network(networks.mlp if center else networks.rms_mlp, (20000, 24), 256)
    model, x = network.module(networks.Layers(jaxnorm.linen)), jax.ShapeDtypeStruct(network.shape, jnp.float32)
    compiled = jax.jit(model.apply).lower(jax.eval_shape(model.init, jax.random.key(0), x), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20000 * 256
