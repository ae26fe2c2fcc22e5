"""Values and gradients of every norm, on every implementation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnorm as jn
from tests.oracle import EPSILON, FIVE, TEN, Norm, assert_close, check_step, normal, plain, step, true_step

FAMILIES = [Norm("layer"), Norm("layer", True), Norm("group"), Norm("group", True)]


@pytest.mark.parametrize("norm", TEN, ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7, 38), (2, 67, 61, 70), (9, 3, 2100)], ids=str)
def test_float32(implementation, norm, shape):
    arrays = norm.arrays(shape)
    y, *_ = check_step(norm, arrays)
    assert_close(y, norm.reference(*(np.asarray(a, np.float64) for a in arrays[1:]), xp=np))


@pytest.mark.parametrize("norm", TEN, ids=str)
def test_the_named_implementation_is_in_the_program(implementation, norm):
    train, arrays = partial(step, norm), norm.arrays((3, 5, 7, 38))
    choices = jn.explain(train, *arrays)
    assert {(c.operation, c.implementation) for c in choices} == {
        ("forward", implementation),
        ("backward", implementation),
    }
    calls = jax.jit(train).lower(*arrays).as_text().count("custom_call")
    assert calls == 0 if implementation == "xla" else calls >= 2


@pytest.mark.parametrize("norm", FAMILIES, ids=str)
def test_float64(implementation, x64, norm):
    y, *_ = check_step(norm, norm.arrays((3, 41, 38), "float64"), 1e-10)
    assert y.dtype == "float64"


@pytest.mark.parametrize(
    ("norm", "dtype"),
    [(n, "bfloat16") for n in (*FAMILIES, Norm("rms"))] + [(FIVE[0], "float16"), (FIVE[2], "float16")],
    ids=str,
)
def test_half_precision_is_rounded_once(implementation, norm, dtype):
    arrays = norm.arrays((3, 41, 38), dtype)
    got, want = step(norm, *arrays), true_step(norm.reference, *arrays)
    for mine, true in zip(got[:2], want[:2], strict=True):
        assert mine.dtype == dtype
        np.testing.assert_allclose(np.float64(mine), true, rtol=float(jnp.finfo(dtype).eps) / 2, atol=2e-6)
    assert_close(got[2:], want[2:])


@st.composite
def problems(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 5, 16, 19]), min_size=1, max_size=4)))
    axis = tuple(i for i in range(len(shape)) if draw(st.booleans()))
    return shape, axis, tuple(size if draw(st.booleans()) else 1 for size in shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
@pytest.mark.parametrize("name", ["xla", "auto"])
@settings(max_examples=16)
@given(problem=problems())
def test_any_shape_axes_and_parameters(name, dtype, tolerance, problem):
    shape, axis, parameter = problem
    with jax.enable_x64(dtype == "float64"), jn.use_implementation(name):
        arrays = [jnp.asarray(a, dtype) for a in (*normal(2, *shape), *normal(2, *parameter, seed=1))]
        # A large ε keeps the gradient of a set of two, which cancels to almost nothing, well-conditioned.
        got = jax.jit(partial(step, partial(jn.normalize, axis=axis, epsilon=0.1)))(*arrays)
        by_hand = jn.backward.normalize(*arrays, axis=axis, epsilon=0.1)
    want = true_step(partial(plain, axis=axis, epsilon=0.1, xp=jnp), *arrays)
    assert_close((got, by_hand), (want, want[1:]), tolerance, floor=0.1)


@pytest.mark.parametrize("norm", [*FAMILIES, Norm("batch")], ids=str)
def test_without_parameters(implementation, norm):
    check_step(norm, norm.arrays((3, 41, 38))[:2])


@pytest.mark.parametrize("norm", [Norm("group", groups=5), Norm("batch")], ids=str)
def test_no_spatial_axes(implementation, norm):
    check_step(norm, norm.arrays((700, 35)))


@pytest.mark.parametrize("first", [False, True])
def test_inference(implementation, first):
    norm = Norm("batch", first)
    dy, x, scale, bias = norm.arrays((4, 33, 21))

    def ours(x, scale, bias, mean, var):
        return norm(x, scale, bias, stats=jn.Moments(mean, var))

    def reference(x, scale, bias, mean, var):
        scale, bias, mean, var = (a[None, None] for a in (scale, bias, mean, var))
        y = (jnp.moveaxis(x, norm.axis, -1) - mean) / jnp.sqrt(var + EPSILON) * scale + bias
        return jnp.moveaxis(y, -1, norm.axis)

    arrays = dy, x, scale, bias, bias + 1, scale**2 + 0.5
    assert_close(step(ours, *arrays), true_step(reference, *arrays))


def test_returned_statistics_and_their_gradients(implementation):
    x, weights = normal(6, 9, 20), (normal(6, 9, 20, seed=1), *normal(2, 20, seed=2))

    def ours(x):
        y, stats = jn.batch_norm(x)
        return y, stats.mean, stats.var

    want = true_step(lambda x: (plain(x, axis=(0, 1), xp=jnp), x.mean((0, 1)), x.var((0, 1))), weights, x)
    assert_close(step(ours, weights, x), want)
    alone = jn.moments(x, axis=(0, 1))
    assert_close((alone.mean, alone.var, alone.count), (*want[0][1:], np.full(20, 54)))


def test_moments_merge_as_one_set():
    x = 1e3 + normal(50, 3)
    merged = jn.moments(x[:7], axis=0).merge(jn.moments(x[:0], axis=0)).merge(jn.moments(x[7:], axis=0))
    want = np.float64(x).mean(0), np.float64(x).var(0), np.full(3, 50)
    assert_close((merged.mean, merged.var, merged.count), want, 1e-4)


@pytest.mark.parametrize(
    "hold", [list, np.array, pd.DataFrame, partial(pd.DataFrame, dtype="Int64"), partial(np.array, dtype="uint8")]
)
def test_data_as_people_hold_it(hold):
    rows = [[1, 2, 7], [4, 0, 9]]
    y = jn.layer_norm(hold(rows), [1, 2, 3], pd.Series([0, 1, 0]), axis=[-1])
    assert y.dtype == "float32"
    np.testing.assert_array_equal(y, jn.layer_norm(jnp.float32(rows), jnp.float32([1, 2, 3]), jnp.float32([0, 1, 0])))


def test_gaps_are_nan_and_large_integers_do_not_wrap():
    table = pd.DataFrame({"a": pd.array([1, None, 3], "Int64"), "b": [1.0, 2.0, 3.0]})
    assert_close(jn.batch_norm(table, mask=table.notna())[0], np.array([[-1, -1.2247], [0, 0], [1, 1.2247]]), 1e-4)
    assert_close(jn.layer_norm(np.array([0, 2**40])), np.array([-1, 1]))


def test_strict_promotion_is_respected():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for norm in FIVE:
            arrays = norm.arrays((3, 41, 38), "bfloat16")
            with jn.use_implementation("xla"):
                assert step(norm, *arrays)[1].dtype == "bfloat16"


@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_backward_keeps_only_the_input_and_statistics(norm):
    _, x, scale, bias = norm.arrays((4, 128, 128))
    kept = jax.tree.leaves(jax.vjp(norm, x, scale, bias)[1])
    assert sum(a.nbytes for a in kept) < 1.04 * x.nbytes
