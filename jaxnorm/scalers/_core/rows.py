"""The few routines that touch every row. `host` and `device` each have them, and all other code is written once."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxnorm.scalers._core.precise import Parts, Precise, Real
from jaxnorm.scalers._core.reading import Reading
from jaxnorm.scalers._core.summaries import Covariance, Extremes, Moments
from jaxnorm.scalers._core.table import Table

# Takes each feature's count, of shape (features,), to whole numbers of shape (wanted, features). 0 is the smallest.
Ranks: TypeAlias = Callable[[Real], Real]

HUGE = 1e15


@functools.cache
def rounding_of(dtype: np.dtype) -> float:
    """The share of a value that storing it in this dtype can lose."""
    return float(jnp.finfo(dtype).eps) / 2 if jnp.issubdtype(dtype, jnp.floating) else 0


class Line(NamedTuple):
    """y = (x − center) / spread · width + shift, held within two limits."""

    center: Precise
    spread: Real  # times SHRINK
    width: Real | float = 1.0
    shift: Real | float = 0.0
    lowest: Real | float = -np.inf
    highest: Real | float = np.inf


class Sample(Protocol):
    """Data to fit on. NaN is skipped, and a feature with no values gets zeros.

    Infinity is an error on the host. A device cannot raise, and makes that feature's count NaN.
    """

    @property
    def kind(self) -> str: ...

    @property
    def table(self) -> Table: ...

    @property
    def rows(self) -> int:
        """The number of rows on all devices together."""

    @property
    def rounding(self) -> tuple[float, float]:
        """The share of a value, and of a sum of squares, that may be rounding noise."""

    def extremes(self) -> Extremes: ...

    def moments(self) -> Moments:
        """This alone honours the weights."""

    def moments_of_finite_rows(self, earlier: Moments) -> Moments:
        """A row that holds NaN, infinity or a float32 beyond `HUGE` is skipped whole, so there is one count.

        The result need only be precise enough to be merged into `earlier`.
        """

    def covariance(self) -> Covariance:
        """A row that holds NaN is skipped whole."""

    def order_statistics(self, *wanted: Ranks) -> tuple[Precise, list[Precise]]:
        """Each feature's count, and for each of `wanted` the values that have those ranks."""

    def sums(self, terms: Callable[[Parts], Sequence[Real]]) -> list[Real]:
        """Each feature's sum of each term."""


class Batch(Protocol):
    """Data to transform. NaN stays NaN, and does not reach the gradients."""

    @property
    def reading(self) -> Reading: ...

    @property
    def final(self) -> bool:
        """Whether the user gets the result. Otherwise another scaler does, and needs all its digits."""

    def affine(self, line: Line) -> Reading: ...

    def mix(self, center: Precise, matrix: Real, *, inverse: bool, cancels: Real | bool = False) -> Reading:
        """(x − center) · matrix, or x · matrix + center. If the product `cancels`, the host takes it in float64."""

    def map(self, function: Callable[[Parts], Parts]) -> Reading:
        """Apply a function of single elements. An array of the table's shape broadcasts against its argument."""
