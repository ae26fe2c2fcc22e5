"""Axes and shapes."""

import math
from collections.abc import Sequence

Axis = int | Sequence[int]  # as a user gives it
Axes = tuple[int, ...]  # checked: sorted and not negative
Shape = tuple[int, ...]


def others(rank: int, axes: Axes) -> Axes:
    return tuple(i for i in range(rank) if i not in axes)


def collapsed(shape: Shape, axes: Axes) -> Shape:
    """`shape` with size 1 on `axes`."""
    return tuple(1 if i in axes else size for i, size in enumerate(shape))


def only(shape: Shape, axes: Axes) -> Shape:
    """`shape` with size 1 on all but `axes`."""
    return collapsed(shape, others(len(shape), axes))


def size_of(shape: Shape, axes: Axes) -> int:
    """The number of positions on `axes`."""
    return math.prod(shape[i] for i in axes)


def is_static(shape: Shape, axes: Axes) -> bool:
    """Whether the sizes on `axes` are numbers. In an exported function they can be symbols."""
    return all(isinstance(shape[i], int) for i in axes)


def broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        size in (1, full) for size, full in zip(shape[::-1], target[::-1], strict=False)
    )
