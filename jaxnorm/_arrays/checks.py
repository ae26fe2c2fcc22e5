"""Checks of axes, parameters and masks against the input's shape, with their messages."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axes, Axis, Shape, broadcasts, only
from jaxnorm._arrays.errors import bad_type, bad_value
from jaxnorm._arrays.inputs import Data, check_numeric
from jaxnorm._arrays.pieces import Pieces, split_on_device

WHOLE, REAL = (int, np.integer), (int, float, np.integer, np.floating)


def numeric(value: Data | None, name: str) -> Array:
    """An argument of a `compiled` function, as the JAX array that it must be."""
    if value is None:
        raise bad_type(f"{name} is None. Pass an array.")
    array = value.rounded if isinstance(value, Pieces) else jnp.asarray(value)
    check_numeric(array.dtype, name)
    return array


def in_pieces(x: Data) -> Pieces:
    """The input of a `compiled` function, with all its digits."""
    return x if isinstance(x, Pieces) else split_on_device(numeric(x, "x"))


class Checks(NamedTuple):
    """Checks arguments against the shape of the input x."""

    shape: Shape

    @classmethod
    def of(cls, x: Data) -> "Checks":
        return cls(numeric(x, "x").shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axes(self, axis: Axis, name: str = "axis") -> Axes:
        """Sorted, non-negative axes."""
        try:
            given = [operator.index(i) for i in (axis if isinstance(axis, Sequence) else [axis])]
        except TypeError:
            raise bad_type(
                f"{name} must be an integer or a tuple of integers, not {axis!r}. "
                "Under jax.jit, make it a static argument."
            ) from None
        for i in given:
            if not -self.rank <= i < self.rank:
                fix = (
                    f"Use an axis from {-self.rank} to {self.rank - 1}."
                    if self.rank
                    else "Pass an array, not a scalar."
                )
                raise bad_value(f"{name} {i} is out of range for shape {self.shape}. {fix}")
        axes = tuple(sorted({i % self.rank for i in given}))
        if len(axes) < len(given):
            raise bad_value(f"{name}={axis} repeats an axis of shape {self.shape}. Name each axis once.")
        return axes

    def one_axis(self, axis: int, name: str) -> int:
        axes = self.axes(axis, name)
        if len(axes) != 1:
            raise bad_value(f"{name}={axis} must be a single axis. Pass one integer.")
        return axes[0]

    def same_shape(self, value: Data | None, name: str) -> Array:
        array = numeric(value, name)
        if array.shape != self.shape:
            raise bad_value(f"{name} has shape {array.shape}, but x has shape {self.shape}. They must be equal.")
        return array

    def broadcast(self, value: Data, name: str) -> Array:
        """An array that broadcasts against x, at x's rank."""
        array = numeric(value, name)
        if not broadcasts(array.shape, self.shape):
            raise bad_value(
                f"{name} has shape {array.shape}, which does not broadcast to x's shape {self.shape}. "
                "Give it size 1, or x's size, on each axis."
            )
        return array.reshape((1,) * (self.rank - array.ndim) + array.shape)

    def by_feature(self, value: Data, name: str, features: Axes) -> Array:
        """An array with one entry for each position on `features`, at x's rank."""
        array, compact = numeric(value, name), tuple(self.shape[i] for i in features)
        if array.shape != compact:
            raise bad_value(
                f"{name} has shape {array.shape}, but x has shape {self.shape} with features on axes "
                f"{features}. Pass a {name} of shape {compact}, or name the axes that hold the features."
            )
        return array.reshape(only(self.shape, features))

    @overload
    def parameter(self, value: Data, name: str, features: Axes | None) -> Array: ...
    @overload
    def parameter(self, value: None, name: str, features: Axes | None) -> None: ...
    def parameter(self, value: Data | None, name: str, features: Axes | None) -> Array | None:
        """γ or β at x's rank. It has the shape of `features`, or else it broadcasts against x."""
        if value is None:
            return None
        array = numeric(value, name)
        if features is None or (array.ndim == self.rank and broadcasts(array.shape, self.shape)):
            return self.broadcast(array, name)
        return self.by_feature(array, name, features)

    def mask(self, mask: Data | None) -> Array | None:
        if mask is None:
            return None
        array = numeric(mask, "mask")
        if jnp.issubdtype(array.dtype, jnp.inexact):
            raise bad_value(
                f"mask has dtype {array.dtype}, but must be boolean, with True at the positions to use. "
                "For an additive mask pass mask == 0, and for one of zeros and ones mask != 0."
            )
        # A mask of lower rank lies on the last axes, as in Flax, unless it may well be meant for the first.
        missing = self.rank - array.ndim
        if missing > 0 and array.size != 1 and broadcasts(array.shape + (1,) * missing, self.shape):
            fix = f"To mask the leading axes, pass mask[...{', None' * missing}]"
            if broadcasts(array.shape, self.shape):
                fix += f", and for the last ones mask[{'None, ' * missing}...]"
            raise bad_value(f"mask has shape {array.shape} and x has shape {self.shape}. {fix}.")
        return self.broadcast(array, "mask").astype(bool)

    def groups(self, groups: int, axis: int) -> None:
        channels = self.shape[axis]
        if not isinstance(groups, WHOLE) or groups < 1:
            raise bad_value(f"the number of groups is {groups!r}. Pass a positive, static integer.")
        if channels % groups:
            last = axis == self.rank - 1
            raise bad_value(
                f"{groups} groups do not divide the {channels} channels on axis {-1 if last else axis} "
                f"of shape {self.shape}. Pick a divisor of {channels}."
                + (" For channels-first input, pass feature_axis=1." if last else "")
            )
