"""What JAX can do with Flax's layers, it can do with ours."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import P
from jax.experimental import checkify

import jaxnorm as jn
import jaxnorm.nnx
from tests.oracle import FIVE, Norm, assert_close, normal, step

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = jnp.asarray(normal(8, 6))
FUNCTIONS = {
    "layer": jn.layer_norm,
    "unit": jn.unit_norm,
    "local response": jn.local_response_norm,
    "ghost": lambda x: jn.batch_norm(x, ghost_batch_size=4)[0],
    "masked": lambda x: jn.batch_norm(x, mask=np.arange(8)[:, None] < 5)[0],
    "whitening": lambda x: jn.decorrelated_batch_norm(x, num_groups=3)[0],
    "axis_name": jax.vmap(lambda row: jn.batch_norm(row[None], axis_name="i")[0][0], axis_name="i"),
    "merge": lambda x: x * jn.moments(x[:3], axis=0).merge(jn.moments(x[3:], axis=0)).var[None],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_gradient_can_be_transposed(name):
    pull_back = jax.vjp(FUNCTIONS[name], X)[1]
    (found,) = jax.linear_transpose(lambda dy: pull_back(dy)[0], X)(X[::-1])
    assert_close(found, jax.jvp(FUNCTIONS[name], (X,), (X[::-1],))[1], 1e-4)


def test_solvers_and_the_transpose_of_inference(implementation):
    pull_back = jax.vjp(jn.layer_norm, X)[1]
    solution, _ = jax.scipy.sparse.linalg.gmres(lambda v: pull_back(v)[0] + v, X[::-1])
    assert_close(pull_back(solution)[0] + solution, X[::-1], 1e-3)
    stats = jn.Moments(jnp.zeros(6), jnp.full(6, 4.0))
    assert_close(jax.linear_transpose(lambda x: jn.batch_norm(x, stats=stats, epsilon=0)[0], X)(X), X / 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_debugging_modes_raise_no_false_alarm_and_miss_no_nan(name):
    function = FUNCTIONS[name]
    with jax.disable_jit(), jax.debug_nans():
        assert_close(function(X), jax.jit(function)(X))
    checked = jax.jit(checkify.checkify(function, checkify.float_checks))
    assert checked(X)[0].get() is None
    assert "nan" in checked(X.at[0, 0].set(jnp.nan))[0].get()


def test_options_that_change_compile_nothing(caplog):
    layer = jaxnorm.nnx.BatchNorm(6, renorm=True, rngs=nnx.Rngs(0))
    for _ in range(2):
        layer(X)
    with jax.log_compiles():
        layer.momentum, layer.epsilon, layer.r_max = 0.0, 0.3, 1.5
        layer(X)
    assert "Compiling" not in caplog.text
    assert_close(layer.mean[...], X.mean(0))


def test_options_held_in_variables():
    layer = jaxnorm.nnx.BatchNorm(6, momentum=nnx.Variable(jnp.array(0.5)), epsilon=nnx.Variable(0.3), rngs=nnx.Rngs(0))
    for call in (lambda layer: layer(X), nnx.jit(lambda layer: layer(X))):
        assert_close(call(layer), jn.batch_norm(X, epsilon=0.3)[0])
    assert_close(layer.mean[...], 0.75 * X.mean(0))


@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_a_mask_on_a_mesh_of_one_device(implementation, norm):
    arrays, mask = norm.arrays((4, 3, 6)), np.arange(12).reshape(4, 3, 1) % 5 > 0
    want = step(partial(norm, mask=mask), *arrays)
    with jax.set_mesh(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])):
        dy, x, mask = jax.device_put((*arrays[:2], mask), P("data"))
        got = jax.jit(lambda mask, *a: step(partial(norm, mask=mask), *a))(mask, dy, x, *map(np.asarray, arrays[2:]))
    assert_close(got, want)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("norm", FIVE[:3], ids=str)
def test_reduced_shardings(implementation, norm):
    dy, x, scale, bias = map(np.asarray, norm.arrays((8, 6)))
    want = step(lambda x: norm(x, scale, bias), dy, x)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):

        @jax.jit
        def run(dy, x):
            def forward(x):
                y = norm(jax.sharding.reshard(x, P("a", None, reduced={"b"})), scale, bias)
                assert jax.typeof(y).sharding.spec.reduced == {"b"}
                return jax.sharding.reshard(y, P("a"))

            return step(forward, dy, x)

        assert_close(run(*jax.device_put((dy, x), P("a"))), want)


def test_lowering_for_two_platforms_keeps_the_cpu_kernel_off_the_gpu():
    text = jax.jit(jn.layer_norm).trace(X).lower(lowering_platforms=("cpu", "cuda")).as_text()
    assert "stablehlo.reduce" in text
    assert text.count("jaxnorm_cpu") <= 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU")
def test_a_recomputed_pass_writes_no_output_that_nothing_reads():
    gradient = jax.grad(jax.checkpoint(lambda x: Norm("layer")(x, X[0]).sum()))
    with jn.use_implementation("cpu"):
        calls = [line for line in jax.jit(gradient).lower(X).as_text().splitlines() if "@jaxnorm_cpu" in line]
    assert ["tensor<8x6xf32>" in call.split("->")[-1] for call in calls] == [False, True]
