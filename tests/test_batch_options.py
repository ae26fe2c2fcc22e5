"""BatchNorm's further options, and layers from other libraries."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import assert_close, normal, plain
from tests.test_layers import ONE, Layer, apis

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = 2 * normal(12, 5, 8) + 1
make = partial(Layer, name="BatchNorm", x=X[:1], momentum=0.0)


@apis
def test_unbiased(api):
    layer = make(api, unbiased=True, **ONE)
    assert_close(layer(X), plain(X, axis=(0, 1)))
    layer(X[:1, :1])
    assert_close(layer.running, np.array([X.mean((0, 1)), X.var((0, 1), ddof=1)]))


@apis
def test_ghost_batches(api):
    layer, alone = make(api, ghost_batch_size=4, unbiased=True), make(api, unbiased=True)
    mask, parts = (np.arange(12) < 8)[:, None, None], [(alone(x), alone.running) for x in (X[:4], X[4:8])]
    assert_close(layer(X, mask=mask)[:8], np.concatenate([y for y, _ in parts]))
    assert_close(layer.running, np.mean([running for _, running in parts], 0))
    before = layer.running
    with pytest.raises(ValueError, match="ghost_batch_size=4 does not divide the batch of 10"):
        layer(X[:10])
    np.testing.assert_array_equal(layer.running, before)


@apis
@pytest.mark.parametrize("ghosts", [1, 3])
@pytest.mark.parametrize(("r_max", "d_max"), [(10, 10), (1.5, 0.5), (1, 0)])
def test_renormalization(api, ghosts, r_max, d_max):
    def paper(x):
        x = x.reshape(ghosts, -1, 8)
        r = jnp.clip(jnp.sqrt((x.var(1, keepdims=True) + 1e-5) / (1 + 1e-5)), 1 / r_max, r_max)
        r, d = jax.lax.stop_gradient((r, jnp.clip(x.mean(1, keepdims=True) / np.sqrt(1 + 1e-5), -d_max, d_max)))
        return (plain(x, axis=1, xp=jnp) * r + d).reshape(X.shape)

    fresh = partial(make, api, renorm=True, r_max=r_max, d_max=d_max, ghost_batch_size=4 if ghosts > 1 else None, **ONE)
    assert_close((fresh()(X), fresh().gradients(X)[1]), (paper(X), jax.grad(lambda x: jnp.sin(paper(x)).sum())(X)))


def run_ported(api, method, x, *args, **options):
    """The output in training, and then in inference."""
    made = getattr(getattr(jaxnorm, api).BatchNorm, method)(*args, **options)
    if api == "nnx":
        return made(x, False), made(x, True)
    layer, variables = made
    y, updates = layer.apply(variables, x, False, mutable="batch_stats")
    return y, layer.apply(variables | updates, x, True)


@apis
@pytest.mark.parametrize("affine", [True, False])
def test_from_torch(api, affine):
    torch = pytest.importorskip("torch")
    theirs, x = torch.nn.BatchNorm1d(5, eps=0.01, momentum=0.3, affine=affine), torch.tensor(X)
    for array in list(theirs.state_dict().values())[:-1]:
        array.uniform_(1, 2)
    ours = run_ported(api, "from_torch", X, theirs.state_dict(), momentum=0.3, eps=0.01, axis=1)
    assert_close(ours, [theirs(x).detach().numpy(), theirs.eval()(x).detach().numpy()])


@apis
def test_from_keras(api):
    beta, mean, var = abs(normal(3, 8))
    mean_after, var_after = 0.99 * mean + 0.01 * X.mean((0, 1)), 0.99 * var + 0.01 * X.var((0, 1))
    want = plain(X, None, beta, axis=(0, 1), epsilon=1e-3), (X - mean_after) / np.sqrt(var_after + 1e-3) + beta
    assert_close(run_ported(api, "from_keras", X, [beta, mean, var], scale=False), want)
    assert_close(run_ported(api, "from_keras", X, {"beta": beta, "moving_mean": mean, "moving_variance": var}), want)


def test_porting_errors():
    layer, state = jaxnorm.nnx.BatchNorm, {"running_mean": np.zeros(3), "running_var": np.ones(3)}
    for call, message in [
        (lambda: layer.from_torch(state | {"weight": np.ones(4)}), r"'weight': \(4,\)"),
        (lambda: layer.from_torch(state | {"bn1.weight": np.ones(3)}), "one layer's"),
        (lambda: layer.from_torch(state, momentum=None), "recalibrate"),
        (lambda: layer.from_keras([np.ones(3)] * 3), "scale and center"),
        (lambda: jaxnorm.linen.fold(np.ones((2, 4)), None, {}, {"mean": [0], "var": [1]}, epsilon=0), "4 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_renormalization_is_plain_batch_norm_during_its_warm_up(api):
    x, options = 3 + 2 * normal(16, 4), {"renorm": True, "renorm_warmup": 2, "use_running_average": False}
    if api == "nnx":
        layer = jaxnorm.nnx.BatchNorm(4, rngs=nnx.Rngs(0), **options)
        layer(x, True), layer(x, update_stats=False)  # Neither is a training step.
        outputs, step = [nnx.jit(lambda layer: layer(x))(layer) for _ in range(3)], layer.step[...]
    else:
        layer, outputs = jaxnorm.linen.BatchNorm(**options), []
        variables = layer.init(jax.random.key(0), x)
        for _ in range(3):
            y, updated = layer.apply(variables, x, mutable="batch_stats")
            variables, outputs = variables | updated, [*outputs, y]
        step = variables["batch_stats"]["step"]
    uncorrected, batch = jn.batch_norm(x)
    running = jn.Moments(np.zeros(4), np.ones(4)).update(batch, 0.99).update(batch, 0.99)
    assert_close(outputs, [uncorrected, uncorrected, jn.batch_norm(x, renorm=True, running=running)[0]])
    assert step == 2
    assert abs(outputs[2] - uncorrected).max() > 1


def test_a_warm_up_needs_renormalization_and_a_step():
    x, running = normal(8, 2), jn.Moments(np.zeros(2), np.ones(2))
    with pytest.raises(ValueError, match="Pass renorm=True too"):
        jn.batch_norm(x, renorm_warmup=5, step=0)
    with pytest.raises(ValueError, match="needs `step`"):
        jn.batch_norm(x, renorm=True, running=running, renorm_warmup=5)
