"""Logarithms."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.fitted import Fitted, Options
from jaxnorm.scalers._core.logarithm import check_domain, exponential, logarithm
from jaxnorm.scalers._core.precise import Parts, Precise, Real, nan_where, value
from jaxnorm.scalers._core.reading import Data, Reading
from jaxnorm.scalers._core.rows import Batch, Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.summaries import Union


class _Form(NamedTuple):
    name: str
    plus_one: bool
    signed: bool
    bound: float  # x must be above this


_FORMS = {
    "log": _Form("plain", plus_one=False, signed=False, bound=0),
    "log1p": _Form("log1p", plus_one=True, signed=False, bound=-1),
    "signed_log": _Form("signed", plus_one=True, signed=True, bound=-np.inf),
}


class Least(NamedTuple):
    count: Precise  # type: ignore[assignment]
    min: Precise

    def merge(self, other: Least) -> Least:
        union = Union(self.count, other.count)
        return Least(union.count, union.smallest(self.min, other.min))


class Log(Fitted[Options, Least], kinds=list(_FORMS)):
    @classmethod
    def _fit(cls, sample: Sample, options: Options) -> Least:
        extremes = sample.extremes()
        return Least(extremes.count, extremes.min)

    def _check_fit(self, sample: Reading) -> None:
        fix = "form='log1p' takes values above -1, and form='signed' takes all."
        check_domain(self.kind, self.table, *self.fitted, _FORMS[self.kind].bound, fix)

    @functools.cached_property
    def _bad(self) -> Real:
        """NaN for a feature that left the domain in a traced fit, which cannot raise."""
        count, least = self.fitted
        return nan_where((value(least) <= _FORMS[self.kind].bound) & (count[0] > 0)) + 0 * count[0]

    def _forward(self, x: Batch) -> Reading:
        form, bad = _FORMS[self.kind], self._bad

        def scale(parts: Parts) -> Parts:
            y, *lower = logarithm(parts, plus_one=form.plus_one, signed=form.signed, precise=not x.final)
            return y + bad, *lower

        return x.map(scale)

    def _backward(self, y: Batch) -> Reading:
        form, bad = _FORMS[self.kind], self._bad
        return y.map(lambda y: (exponential(y[0], plus_one=form.plus_one, signed=form.signed) + bad,))


def log(
    x: Data,
    *,
    form: Literal["plain", "log1p", "signed"] = "plain",
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit y = log x, log(1 + x), or for all reals `sign(x) · log(1 + |x|)`. Fitting checks the domain.

    >>> print(scalers.log([-5.0, 3.0], form="signed")([-1.0, 0.0]).round(3))
    [-0.693  0.   ]
    """
    kinds = {known.name: kind for kind, known in _FORMS.items()}
    if form not in kinds:
        raise ValueError(f"log: form={form!r} is unknown. Pass one of {list(kinds)}.")
    return Log.fit(kinds[form], x, Options(), axis, axis_name)
