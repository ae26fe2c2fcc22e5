"""Sets of a few values, which have kernels of their own."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxnorm as jn
from tests.oracle import Norm, assert_close, check_step, normal, plain, step

CASES = [
    (Norm("layer"), (9001, 3), "float32"),
    (Norm("layer"), (5, 3), "float32"),
    (Norm("layer"), (7, 301, 12), "float32"),
    (Norm("rms"), (1003, 8), "bfloat16"),
    (Norm("group", groups=6), (1001, 30), "float32"),
    (Norm("instance", first=True), (70, 2, 2, 24), "float32"),
    (Norm("instance"), (70, 2, 2, 37), "float32"),
    (Norm("batch"), (4, 9001), "float32"),
]


@pytest.mark.parametrize(("norm", "shape", "dtype"), CASES, ids=str)
def test_values_and_gradients(implementation, norm, shape, dtype):
    arrays = norm.arrays(shape, dtype)
    check_step(norm, arrays, 2e-5 if dtype == "float32" else 4e-3)
    if implementation == "cpu":
        assert {choice.reason for choice in jn.explain(partial(step, norm), *arrays)} == {"the kernel for short sets"}


def test_hard_numbers(implementation):
    x = 1e6 + normal(1000, 3)
    x[0], x[1], x[2] = 1234567.9, (1e4, 0, 1), (3e19, 0, -3e19)
    y = np.asarray(jax.jit(Norm("layer"))(x, np.ones(3), np.zeros(3)))
    assert not y[0].any()
    assert np.isnan(y[2]).all()  # The variance overflows, and no plausible number hides that.
    assert_close(np.delete(y, 2, 0), np.delete(plain(np.float64(x), axis=-1), 2, 0))
