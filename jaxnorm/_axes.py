"""Checks of axes, shapes and masks, with their messages."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxnorm._inputs import check_numeric

Axis = int | Sequence[int]
Axes = tuple[int, ...]
Shape = tuple[int, ...]
Operands = dict[str, Any]  # arrays or their types, by name
WHOLE, REAL = (int, np.integer), (int, float, np.integer, np.floating)


def others(rank: int, axes: Axes) -> Axes:
    return tuple(i for i in range(rank) if i not in axes)


def collapsed(shape: Shape, axes: Axes) -> Shape:
    """`shape` with size 1 on `axes`."""
    return tuple(1 if i in axes else size for i, size in enumerate(shape))


def broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        size in (1, full) for size, full in zip(shape[::-1], target[::-1], strict=False)
    )


class Checks(NamedTuple):
    """Checks the arguments of the function `caller` against the shape of its input."""

    caller: str
    shape: Shape

    @classmethod
    def of(cls, caller: str, x: Array) -> "Checks":
        if x is None:
            raise TypeError(f"{caller}: x is None. Pass the array to normalize.")
        check_numeric(x.dtype, f"{caller}: x")
        return cls(caller, x.shape)

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.caller}: {message}")

    def axes(self, axis: Axis, name: str = "axis") -> Axes:
        """Sorted, non-negative axes."""
        rank = len(self.shape)
        try:
            given = [operator.index(i) for i in (axis if isinstance(axis, Sequence) else [axis])]
        except TypeError:
            raise TypeError(
                f"{self.caller}: {name} must be an integer or a tuple of integers, not {axis!r}. "
                "Under jax.jit, make it a static argument."
            ) from None
        for i in given:
            if not -rank <= i < rank:
                fix = f"Use an axis from {-rank} to {rank - 1}." if rank else "Pass an array, not a scalar."
                raise self.error(f"{name} {i} is out of range for shape {self.shape}. {fix}")
        axes = tuple(sorted({i % rank for i in given}))
        if len(axes) < len(given):
            raise self.error(f"{name}={axis} repeats an axis of shape {self.shape}. Name each axis once.")
        return axes

    def one_axis(self, axis: int, name: str) -> int:
        axes = self.axes(axis, name)
        if len(axes) != 1:
            raise self.error(f"{name}={axis} must be a single axis. Pass one integer.")
        return axes[0]

    def broadcast(self, value: Array | None, name: str) -> Array | None:
        """A parameter that broadcasts against x, at x's rank."""
        if value is None:
            return None
        if not broadcasts(value.shape, self.shape):
            raise self.error(
                f"{name} has shape {value.shape}, which does not broadcast to x's shape {self.shape}. "
                "Give it size 1, or x's size, on each axis."
            )
        return value.reshape((1,) * (len(self.shape) - value.ndim) + value.shape)

    def place(self, value: Array | None, name: str, features: Axes, compact_only: bool = False) -> Any:
        """A parameter with one entry for each position on `features`, at x's rank."""
        if value is None:
            return None
        compact = tuple(self.shape[i] for i in features)
        if value.shape == compact:
            return value.reshape(collapsed(self.shape, others(len(self.shape), features)))
        if not compact_only and value.ndim == len(self.shape) and broadcasts(value.shape, self.shape):
            return value
        raise self.error(
            f"{name} has shape {value.shape}, but x has shape {self.shape} with features on axes "
            f"{features}. Pass a {name} of shape {compact}, or name the axes that hold the features."
        )

    def mask(self, mask: Array | None) -> Array | None:
        if mask is None:
            return None
        missing = len(self.shape) - mask.ndim
        if missing > 0:
            raise self.error(
                f"mask has shape {mask.shape} and x has shape {self.shape}; a mask needs x's rank. "
                f"To mask the leading axes, pass mask[...{', None' * missing}]."
            )
        if not broadcasts(mask.shape, self.shape):
            raise self.error(
                f"mask has shape {mask.shape}, which does not broadcast to x's shape {self.shape}. "
                "Give it size 1, or x's size, on each axis."
            )
        return mask.astype(bool)

    def epsilon(self, epsilon: Any) -> None:
        if not isinstance(epsilon, jax.core.Tracer) and not (isinstance(epsilon, REAL) and epsilon >= 0):
            raise self.error(f"epsilon is {epsilon!r}, but must be 0 or more. Try 1e-5.")

    def groups(self, groups: int, axis: int) -> None:
        channels = self.shape[axis]
        if not isinstance(groups, WHOLE) or groups < 1:
            raise self.error(f"the number of groups is {groups!r}. Pass a positive, static integer.")
        if channels % groups:
            last = axis == len(self.shape) - 1
            raise self.error(
                f"{groups} groups do not divide the {channels} channels on axis {-1 if last else axis} "
                f"of shape {self.shape}. Pick a divisor of {channels}."
                + (" For channels-first input, pass feature_axis=1." if last else "")
            )
