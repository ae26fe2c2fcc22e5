"""Slopes measured from a function's values alone, which no derivative rule can reach.

No one step suits all functions: a small one drowns in rounding, and a large one sees curvature or
crosses a kink. So each slope is taken over a ladder of steps, and comes with its own uncertainty.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

_LADDER = range(-44, 0, 4)  # The steps, as powers of two relative to the argument's largest entry.
_ENTRIES, _MIXTURES = 16, 4


class Slope(NamedTuple):
    value: float
    uncertainty: float


def directions(shape: tuple[int, ...], favourites: Iterable[int], random: np.random.Generator) -> Iterator[np.ndarray]:
    """Single entries, the `favourites` among them, and then mixtures that move all entries by ±1 or ±2."""
    size = math.prod(shape)
    for entry in sorted({*favourites, *random.choice(size, min(size, _ENTRIES), replace=False)}):
        yield (np.arange(size) == entry).reshape(shape).astype(np.int8)
    for _ in range(_MIXTURES if size > _ENTRIES else 0):
        yield random.choice(np.array([-2, -1, 1, 2], np.int8), shape)


def _by_step(change: Callable[[float], float], size: float, rounding: float) -> Iterator[Slope]:
    for power in _LADDER:
        step = math.ldexp(1, math.frexp(size)[1] + power)  # A power of two adds to the argument without rounding.
        right, left = change(step) / step, -change(-step) / step
        if math.isfinite(right + left) and (right or left):  # No change may only mean that the step was rounded away.
            yield Slope((right + left) / 2, abs(right - left) + rounding / step)


def slope(change: Callable[[float], float], size: float, rounding: float) -> Slope:
    """The slope at 0 of `change`, which is 0 there. At a kink, the uncertainty spans both sides' slopes.

    Args:
        size: The magnitude of the argument that is moved.
        rounding: How much of a value of `change` may be rounding.
    """
    best = Slope(0.0, math.inf)
    for small, large in itertools.pairwise(_by_step(change, size, rounding)):
        found = Slope(small.value, small.uncertainty + abs(small.value - large.value))
        if found.uncertainty < best.uncertainty:
            best = found
        elif found.uncertainty > 100 * best.uncertainty:
            break  # Still larger steps may reach a plateau, where the slope looks certain and is not.
    return best if math.isfinite(best.uncertainty) or change(size / 16) else Slope(0.0, rounding / size)
