"""Fair timing of several contenders, for `jaxnorm.benchmark`, the commands and the project's own benchmarks."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import cast

import jax


def race(contenders: Mapping[str, Callable[[], object]], seconds: float = 0.5, rounds: int = 9) -> dict[str, float]:
    """Each contender's median time in seconds. They run in turn, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        jax.block_until_ready(run())
    # What ran just before decides what is in cache, so the order changes each round.
    shuffled = random.Random(0).sample
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        rounds -= 1
        for name in shuffled(list(contenders), len(contenders)):
            start = time.perf_counter()
            result = jax.block_until_ready(contenders[name]())
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(values) for name, values in times.items()}


def race_jitted(contenders: Mapping[str, functools.partial[object]], seconds: float) -> dict[str, float]:
    """As `race`, for jitted functions with their arguments. A GPU gives its own time, without that of the launch."""
    if jax.default_backend() != "gpu":
        return race(contenders, seconds)
    from jax.experimental.mosaic.gpu import profiler

    def median(run: functools.partial[object]) -> float:
        _, milliseconds = profiler.measure(run.func, iterations=15)(*run.args)
        return statistics.median(cast(list[float], milliseconds)) / 1e3

    return {name: median(run) for name, run in contenders.items()}


def training_step(forward: Callable[..., object]) -> Callable[..., object]:
    """`(dy, *args) -> (y, gradients)`: the forward and backward pass."""

    def step(dy: object, *args: object) -> object:
        y, pull_back = jax.vjp(forward, *args)
        return y, pull_back(dy)

    return step
