"""Several scalers, each fitted on the output of the one before."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxnorm.scalers._pointwise import Log
from jaxnorm.scalers._scaler import Scaler, result_dtype
from jaxnorm.scalers._table import Data, is_sparse


def _pass_on(step: Scaler, x: Data) -> Any:
    """A step's output at the precision of its input, so that the next step still sees all of a timestamp."""
    if is_sparse(x) or isinstance(step, Chain):
        return step(x)
    x, shape = step._read(x)
    wide = isinstance(x, np.ndarray) and (x.itemsize == 8 or x.dtype.kind in "iu")
    return step._transform(x, np.dtype(np.float64) if wide else np.promote_types(result_dtype(x), np.float32)).reshape(
        shape
    )


class Chain(Scaler, kinds=("chain",)):
    @property
    def steps(self) -> tuple[Scaler, ...]:
        return tuple(self.state["steps"])

    @property
    def statistics(self) -> dict[str, Any]:
        return {f"{i}.{name}": a for i, step in enumerate(self.steps) for name, a in step.statistics.items()}

    @classmethod
    def from_steps(cls, *steps: Scaler) -> Self:
        flat = [part for step in steps for part in (step.steps if isinstance(step, Chain) else [step])]
        return cls("chain", flat[0].table, {"steps": flat})

    def _before_last(self, x: Data) -> Any:
        for step in self.steps[:-1]:
            x = _pass_on(step, x)
        return x

    def __call__(self, x: Data) -> Array:
        y = self.steps[-1](self._before_last(x))
        if is_sparse(y):
            return y
        return y.astype(result_dtype(x)) if isinstance(x, np.ndarray | jax.Array) else y

    def inverse(self, y: Data) -> Any:
        for step in reversed(self.steps):
            y = step.inverse(y)
        return y

    def _check_mergeable(self) -> None:
        for step in self.steps[:-1]:
            if not isinstance(step, Log) and step.kind != "clip":
                raise ValueError(
                    f"chain: more data would change {step.kind}, and with it what the later steps were fitted on. "
                    "Only log and clip with fixed bounds may come before the last step. Stream the data once a step."
                )

    def update(self, chunk: Data, *, weights: Data = None, **options: Any) -> Self:
        self._check_mergeable()
        steps = []
        for step in self.steps[:-1]:
            steps.append(step.update(chunk, **options))
            chunk = _pass_on(step, chunk)
        return dataclasses.replace(
            self, state={"steps": [*steps, self.steps[-1].update(chunk, weights=weights, **options)]}
        )

    def merge(self, other: Self) -> Self:
        self._check_mergeable()
        if not isinstance(other, Chain) or len(other.steps) != len(self.steps):
            raise ValueError(f"chain: cannot merge {self!r} with {other!r}. Fit both the same way.")
        return self.from_steps(*(a.merge(b) for a, b in zip(self.steps, other.steps, strict=True)))

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.steps))})"


def chain(x: Data, *fits: Callable[[Data], Scaler]) -> Scaler:
    """Fit each of `fits` in turn. Give one its options with `functools.partial`.

    >>> scaler = scalers.chain([1.0, 10.0, 100.0], scalers.log, scalers.minmax)
    >>> print(scaler([10.0]))
    [0.5]
    """
    if not fits or any(isinstance(fit, Scaler) or not callable(fit) for fit in fits):
        raise TypeError(
            "chain: pass the data, then the functions that fit, as in chain(x, scalers.log, scalers.zscore)."
        )
    steps = [fits[0](x)]
    for fit in fits[1:]:
        x = _pass_on(steps[-1], x)
        steps.append(fit(x))
    return Chain.from_steps(*steps)
