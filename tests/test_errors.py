"""Bad input gets an error that names the values and the fix; odd input gets a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import TEN, assert_close, step, true_step

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = np.ones((2, 3, 4, 6), "float32")
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jn.layer_norm(X, axis=-5), ValueError, r"axis -5 .*\(2, 3, 4, 6\).*from -4 to 3"),
        (lambda: jaxnorm.nnx.BatchNorm(6, axis=-5, rngs=nnx.Rngs(0))(X), ValueError, "-5 is out of range"),
        (lambda: jaxnorm.linen.LayerNorm(reduction_axes=-5).init(KEY, X), ValueError, "reduction_axes -5"),
        (lambda: jn.layer_norm(1.0), ValueError, "not a scalar"),
        (lambda: jn.normalize(X, axis=(3, -1)), ValueError, r"\(3, -1\) repeats.*once"),
        (lambda: jn.normalize(X, axis=1.5), TypeError, "integer.*1.5"),
        (lambda: jax.jit(jn.layer_norm)(X, axis=1), TypeError, "static"),
        (lambda: jn.group_norm(X, num_groups=4), ValueError, "4 groups do not divide the 6 channels.*feature_axis=1"),
        (lambda: jn.group_norm(X, num_groups=0), ValueError, "is 0.*positive"),
        (lambda: jn.group_norm(X, num_groups=2, axis=1), ValueError, "must include the feature axis"),
        (lambda: jaxnorm.linen.GroupNorm(None, 4).init(KEY, X), ValueError, "group_size=4 does not divide the 6"),
        (lambda: jaxnorm.linen.GroupNorm(2, 3).init(KEY, X), ValueError, "num_groups=None"),
        (lambda: jn.instance_norm(X[0, 0, 0]), ValueError, r"x\[None\]"),
        (lambda: jn.batch_norm(X, np.ones(3)), ValueError, r"scale has shape \(3,\).*shape \(6,\)"),
        (lambda: jn.batch_norm(X, np.ones(6), feature_axis=1), ValueError, r"shape \(3,\)"),
        (lambda: jn.normalize(X, None, np.ones(4), axis=0), ValueError, r"bias has shape \(4,\).*size 1"),
        (lambda: jaxnorm.nnx.LayerNorm(5, rngs=nnx.Rngs(0))(X), ValueError, r"scale has shape \(5,\)"),
        (lambda: jn.batch_norm(X, stats=jn.Moments([0], [1])), ValueError, r"stats.mean has shape \(1,\)"),
        (lambda: jn.batch_norm(X, stats=(0, 1)), TypeError, r"Moments\(mean, var\)"),
        (lambda: jn.add_rms_norm(X, X[0]), ValueError, r"residual has shape \(3, 4, 6\)"),
        (lambda: jn.rms_norm(X, epsilon=-1e-5), ValueError, "-1e-05.*0 or more"),
        (lambda: jn.rms_norm(X, epsilon=jnp.float32("nan")), ValueError, "nan.*0 or more"),
        (lambda: jn.layer_norm(["a", "b"]), TypeError, "layer_norm: x has dtype <U1.*astype"),
        (lambda: jn.layer_norm(pd.DataFrame({"a": ["1", "2"]})), TypeError, "not numeric"),
        (lambda: jn.layer_norm(np.zeros(2, "m8[s]")), TypeError, "not numeric"),
        (lambda: jn.layer_norm(jax.random.split(KEY)), TypeError, "not numeric"),
        (lambda: jn.layer_norm(None), TypeError, "x is None"),
        (lambda: jn.layer_norm(X, dtype=int), ValueError, "floating"),
        (lambda: jn.layer_norm(X, activation="tanh"), ValueError, "'tanh'.*relu"),
        (lambda: jn.layer_norm(X, eps=1), TypeError, "unexpected keyword argument 'eps'"),
        (lambda: jn.layer_norm(X, mask=X[:, :2] > 0), ValueError, "mask.*does not broadcast"),
        (lambda: jn.use_implementation("cuda"), ValueError, "'cuda'.*'gpu'"),
    ],
)
def test_error(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("norm", TEN[:5], ids=str)
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_empty_arrays(norm, shape):
    y, dx, d_scale, d_bias = step(norm, *norm.arrays(shape))
    assert y.shape == dx.shape == shape
    assert not d_scale.any()
    assert not d_bias.any()


@pytest.mark.parametrize("norm", [TEN[0], TEN[2], TEN[8], TEN[9]], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 5, 6), (5, 1, 6)], ids=str)
def test_axes_of_size_one(implementation, norm, shape):
    arrays = norm.arrays(shape)
    assert_close(step(norm, *arrays), true_step(norm.reference, *arrays), floor=10)
