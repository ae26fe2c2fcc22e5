"""Results repeat bit for bit."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest

from tests.oracle import TEN, check_step, step


@pytest.mark.parametrize("norm", [TEN[0], TEN[2], TEN[3], TEN[5], TEN[7]], ids=str)
def test_large_inputs_are_right_and_repeat_under_threads(implementation, norm):
    arrays = norm.arrays((3, 96, 128, 64))  # large enough to be split, and to bypass the caches
    first = check_step(norm, arrays)
    train = jax.jit(partial(step, norm)).lower(*arrays).compile()  # the choice holds for this thread only
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda _: all(map(np.array_equal, train(*arrays), first)), range(18)))
