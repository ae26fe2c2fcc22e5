"""Several scalers, each fitted on the output of the one before."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Self, cast

from jax import Array

from jaxnorm.scalers._core.composite import Composite, Fit, fitted_by
from jaxnorm.scalers._core.precise import Real
from jaxnorm.scalers._core.reading import Data, Reading, handed_on, is_sparse
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.table import Names

_FIXED = ("log", "log1p", "signed_log", "clip", "from_statistics")  # More data does not change what these do.


def _pass_on(step: Scaler, x: Data | Reading) -> Data | Reading:
    return step(cast(Data, x)) if is_sparse(x) else step._transform(x, inverse=False, final=False)


class Chain(Composite, kinds=["chain"]):
    @classmethod
    def from_steps(cls, *steps: Scaler) -> Self:
        flat = [part for step in steps for part in (step.steps if isinstance(step, Chain) else [step])]
        return cls("chain", flat[0].table, {"steps": flat})

    def _transform(self, x: Data | Reading, *, inverse: bool, final: bool) -> Reading:
        *first, last = self.steps[::-1] if inverse else self.steps
        for step in first:
            x = step._transform(x, inverse=inverse, final=False)
        return last._transform(x, inverse=inverse, final=final)

    def __call__(self, x: Data) -> Array:
        if not is_sparse(x):
            return super().__call__(x)
        for step in self.steps:
            x = step(x)
        return cast(Array, x)

    def inverse(self, y: Data) -> Real:
        if not is_sparse(y):
            return super().inverse(y)
        for step in reversed(self.steps):
            y = step.inverse(y)
        return cast(Real, y)

    def _output_position(self, position: int) -> int:
        for step in self.steps:
            position = step._output_position(position)
        return position

    def _outputs(self, names: Names) -> Names:
        for step in self.steps:
            names = step._outputs(names)
        return names

    def _invert_column(self, y: Reading, position: int, final: bool) -> Reading:
        first, *rest = self.steps
        if rest:
            y = self.from_steps(*rest)._invert_column(y, first._output_position(position), False)
        return first._invert_column(y, position, final)

    def _check_mergeable(self) -> None:
        for step in self.steps[:-1]:
            if step.kind not in _FIXED:
                raise ValueError(
                    f"chain: more data would change {step.kind}, and with it what the later steps were fitted on. "
                    "Fit the first scaler on all chunks, then the next on its output."
                )

    def update(self, chunk: Data, *, weights: Data | None = None, axis_name: Hashable = None) -> Self:
        self._check_mergeable()
        steps, x = [], cast(Data | Reading, chunk)
        for step in self.steps[:-1]:
            steps.append(step.update(cast(Data, x), axis_name=axis_name) if step.learns else step)
            x = _pass_on(step, x)
        return self._with_steps([*steps, self.steps[-1].update(cast(Data, x), weights=weights, axis_name=axis_name)])

    def merge(self, other: Self) -> Self:
        self._check_mergeable()
        return super().merge(other)


def chain(x: Data, *fits: Fit) -> Scaler:
    """Fit each of `fits` in turn. Give one its options with `functools.partial`.

    >>> scaler = scalers.chain([1.0, 10.0, 100.0], scalers.log, scalers.minmax)
    >>> print(scaler([10.0]))
    [0.5]
    """
    if not fits or any(isinstance(fit, Scaler) or not callable(fit) for fit in fits):
        raise TypeError(
            "chain: pass the data, then the functions that fit, as in chain(x, scalers.log, scalers.zscore)."
        )
    steps, current = [fitted_by(fits[0], x, "chain")], cast(Data | Reading, x)
    for fit in fits[1:]:
        current = _pass_on(steps[-1], current)
        with handed_on(current) as values:
            steps.append(fitted_by(fit, values, "chain"))
    return Chain.from_steps(*steps)
