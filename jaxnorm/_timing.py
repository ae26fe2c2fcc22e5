"""Fair timing of several contenders, for `python -m jaxnorm` and the benchmarks."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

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


def training_step(forward: Callable[..., object]) -> Callable[..., object]:
    """`(dy, *args) -> (y, gradients)`: the forward and backward pass."""

    def step(dy: object, *args: object) -> object:
        y, pull_back = jax.vjp(forward, *args)
        return y, pull_back(dy)

    return step
