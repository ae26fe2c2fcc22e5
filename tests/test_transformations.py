"""Every JAX transformation gives what it gives for the plain formula."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxnorm as jn
from tests.oracle import FIVE, assert_close, in_float64, step

pytestmark = pytest.mark.usefixtures("quick_compiles")


def loss(f):
    return lambda *args: jnp.sin(f(*args)).sum()


def grad(f):
    return jax.grad(loss(f), (0, 1, 2))


def twice(a):
    return jnp.stack([a, a[::-1] + 1])


USES = {
    "jvp": lambda f, *a: jax.jvp(f, a, tuple(map(jnp.cos, a))),
    "jvp of the scale": lambda f, x, g, b: jax.jvp(lambda g: f(x, g, b), (g,), (b,)),
    "linearize": lambda f, *a: jax.linearize(f, *a)[1](*map(jnp.cos, a)),
    "hessian": lambda f, x, g, b: jax.hessian(loss(f), (0, 1))(x, g, b),
    "reverse over forward": lambda f, *a: grad(lambda *a: jax.jvp(f, a, tuple(map(jnp.cos, a)))[1])(*a),
    "gradient penalty": lambda f, *a: jax.grad(lambda *a: (grad(f)(*a)[0] ** 2).sum(), (0, 1, 2))(*a),
    "vmap over inputs": lambda f, x, g, b: grad(jax.vmap(f, (2, None, None)))(jnp.moveaxis(twice(x), 0, 2), g, b),
    "vmap over parameters": lambda f, x, g, b: grad(jax.vmap(f, (None, 0, None)))(x, twice(g), b),
    "per-example gradients": lambda f, x, g, b: jax.vmap(grad(f), (0, None, None))(twice(x), g, b),
    "remat": lambda f, *a: grad(jax.checkpoint(f))(*a),
    "scan": lambda f, *a: grad(lambda x, g, b: lax.scan(lambda x, g: (x + f(x, g, b), None), x, twice(g))[0])(*a),
    "cond": lambda f, *a: grad(lambda x, g, b: lax.cond(g[0] < 99, f, lambda x, *_: x, x, g, b))(*a),
}


@pytest.mark.parametrize("norm", FIVE[:4], ids=str)
@pytest.mark.parametrize("use", USES)
def test_transformation(implementation, norm, use):
    arrays = norm.arrays((2, 3, 8))[1:]
    got = jax.jit(partial(USES[use], norm))(*arrays)
    assert_close(got, in_float64(partial(USES[use], norm.reference), *arrays), 2e-5)


def test_eager_disabled_jit_and_donation(implementation):
    norm = FIVE[4]
    arrays = norm.arrays((2, 3, 8))
    want = in_float64(partial(step, norm.reference), *arrays)
    assert_close(step(norm, *arrays), want)
    with jax.disable_jit():
        assert_close(step(norm, *arrays), want)
    assert_close(jax.jit(partial(step, norm), donate_argnums=(0, 1))(*arrays), want)
    assert arrays[1].is_deleted()


def test_statistics_stay_unmapped_under_vmap_over_parameters():
    _, x, scale, _ = FIVE[2].arrays((5, 8))
    _, stats = jax.vmap(partial(jn.batch_norm, x), out_axes=(0, None))(twice(scale))
    assert_close(stats.mean, x.mean(0))


def test_epsilon_can_be_traced_mapped_and_differentiated():
    x = jnp.array([1.0, 3.0])
    slope = jax.vmap(jax.grad(lambda e: jn.layer_norm(x, epsilon=e)[1]))(jnp.array([0.0, 3.0]))
    assert_close(slope, np.array([-0.5, -1 / 16]))
    assert_close(jax.jit(jn.layer_norm)(x, epsilon=3.0), np.array([-0.5, 0.5]))


def run_python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_persistent_cache_in_a_fresh_process(tmp_path):
    code = """
import sys, jax, jaxnorm
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(jaxnorm.layer_norm([[1.0, 3.0]], [1, 1], [0, 0]).tolist()[0][1] > 0.99, any(hits))
"""
    assert [run_python(code, tmp_path).split() for _ in range(2)] == [["True", "False"], ["True", "True"]]


def all_five(x, scale, bias, mask):
    return [norm(x, scale, bias, mask=m) for norm in FIVE for m in (None, mask)]


def test_export_with_a_symbolic_batch_runs_without_jaxnorm(tmp_path):
    def train(x, scale, bias):
        return grad(lambda x, *p: sum(all_five(x, *p, x[..., :1] > 0)))(x, scale, bias)

    x, scale, bias = FIVE[0].arrays((5, 300, 8))[1:]
    symbolic = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 300, 8"), x.dtype)
    exported = export.export(jax.jit(train), platforms=("cpu", "cuda", "tpu"))(symbolic, scale, bias)
    (tmp_path / "train").write_bytes(exported.serialize())
    np.savez(tmp_path / "in.npz", x, scale, bias)
    code = """
import pathlib, sys, jax, numpy as np
sys.modules["jaxnorm"] = None
folder = pathlib.Path(sys.argv[1])
train = jax.export.deserialize(bytearray((folder / "train").read_bytes()))
np.savez(folder / "out.npz", *train.call(*np.load(folder / "in.npz").values()))
"""
    run_python(code, tmp_path)
    assert_close(list(np.load(tmp_path / "out.npz").values()), jax.jit(train)(x, scale, bias), 1e-4)
