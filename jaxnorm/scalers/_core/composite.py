"""A scaler that is made of other scalers."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Self, TypeAlias, cast

import jax
import numpy as np

from jaxnorm.scalers._core.precise import Real, is_concrete
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.scaler import Scaler

# A function such as `scalers.zscore`. One with options is given by `functools.partial`.
Fit: TypeAlias = Callable[[Data], Scaler]


def fitted_by(fit: Fit, x: Data, caller: str) -> Scaler:
    scaler = fit(x)
    if not isinstance(scaler, Scaler):
        raise TypeError(f"{caller}: {fit!r} gave a {type(scaler).__name__}. Pass a function that fits a scaler.")
    return scaler


def _merged(first: Scaler, second: Scaler) -> Scaler:
    """A step that does not learn must be the same in both. If it is not, its own `merge` refuses."""
    (ours, form), (theirs, other_form) = jax.tree.flatten(first), jax.tree.flatten(second)
    stays = not first.learns and form == other_form and is_concrete((ours, theirs))  # type: ignore[operator]
    return first if stays and all(map(np.array_equal, ours, theirs)) else first.merge(second)


class Composite(Scaler):
    @property
    def steps(self) -> tuple[Scaler, ...]:
        return tuple(cast(list[Scaler], self.state["steps"]))

    def _with_steps(self, steps: Iterable[Scaler]) -> Self:
        return dataclasses.replace(self, state={"steps": list(steps)})

    @property
    def statistics(self) -> dict[str, Real]:
        return {f"{i}.{name}": a for i, step in enumerate(self.steps) for name, a in step.statistics.items()}

    def compact(self) -> Self:
        return self._with_steps(step.compact() for step in self.steps)

    def merge(self, other: Self) -> Self:
        self._check_alike(other)
        if len(other.steps) != len(self.steps):
            raise ValueError(f"{self.kind}: cannot merge {self!r} with {other!r}. Fit both the same way.")
        return self._with_steps(map(_merged, self.steps, other.steps))

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.steps))})"
