"""The power transforms of Box and Cox, and of Yeo and Johnson. `likelihood` has the formulas and finds the power."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from jaxnorm._arrays.axes import Axis
from jaxnorm.scalers._core.fitted import Options
from jaxnorm.scalers._core.likelihood import Sums, logs, most_likely
from jaxnorm.scalers._core.logarithm import check_domain, exponential
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import SHRINK, Parts, Precise, Real, gap, namespace, plus, split, value
from jaxnorm.scalers._core.reading import Data, Reading
from jaxnorm.scalers._core.rows import Batch, Sample
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.sketch import Sketch, Sketched, at_fractions, measure


@dataclasses.dataclass(frozen=True)
class PowerOptions(Options):
    standardize: bool


class Powers(NamedTuple):
    count: Precise  # type: ignore[assignment]
    min: Precise
    max: Precise
    power: Precise  # λ
    anchor: Precise  # the logarithm from which y is measured
    mean: Precise
    std: Precise
    sketch: Precise | None = None
    sketch_weights: Real | None = None


def _estimated(kind: str, sketch: Sketch, options: PowerOptions, sums: Sums | None) -> Powers:
    found, ends = most_likely(sketch, kind == "yeo_johnson", sums), sketch.quantiles(at_fractions(0.0, 1.0))
    xp, wanted = namespace(*sketch), options.standardize != 0
    mean, std = split(xp.where(wanted, found.mean, 0)), split(xp.where(wanted, found.std, 1))
    return Powers(
        sketch.members, ends[:, 0], ends[:, 1], split(found.power), found.anchor * wanted, mean, std, *sketch[1:]
    )


class _Branches(NamedTuple):
    """Yeo-Johnson has a branch for each sign. On the one without the anchor, y = offset + gain · its own curve."""

    negative: Real  # whether the anchor is
    rate: Real
    other_rate: Real
    offset: Real
    gain: Real


class Power(Sketched[PowerOptions, Powers], kinds=["yeo_johnson", "box_cox"]):
    @classmethod
    def _fit(cls, sample: Sample, options: PowerOptions) -> Powers:
        sketch, _ = measure(sample)
        holds_all = sample.rows <= len(sketch.weights)
        return _estimated(sample.kind, sketch, options, None if holds_all else sample.sums)

    def _from_sketch(self, sketch: Sketch, added_rows: Real | int) -> Powers:
        return _estimated(self.kind, sketch, self.options, None)

    def _check_fit(self, sample: Reading) -> None:
        if self.kind == "box_cox":
            fix = "method='yeo-johnson' takes all values."
            check_domain(self.kind, self.table, self.fitted.count, self.fitted.min, 0, fix)

    def _extent(self) -> Extent:
        return Extent(self.fitted.min, gap(self.fitted.max, self.fitted.min))

    @functools.cached_property
    def _branches(self) -> _Branches:
        power, anchor = value(self.fitted.power), value(self.fitted.anchor)
        xp, negative = namespace(power), (anchor < 0) & (self.kind == "yeo_johnson")
        # At a rate of 0 the curve is u itself, which a tiny rate gives to the last digit.
        rate, other = (xp.where(abs(a) < 1e-19, 1e-19, a) for a in (power - 2 * negative, power - 2 * ~negative))
        exponent = xp.minimum(-rate * anchor, 0.9 * np.log(np.finfo(power.dtype).max))
        return _Branches(negative, rate, other, xp.expm1(exponent) / rate, xp.exp(exponent))

    @functools.cached_property
    def _mean_and_std(self) -> tuple[Real, Real]:
        return value(self.fitted.mean) + self._unseen(), value(self.fitted.std)

    def _scaled(self, x: Parts) -> Real:
        yeo_johnson, branches, (mean, std) = self.kind == "yeo_johnson", self._branches, self._mean_and_std
        xp, u = namespace(*x), logs(x, yeo_johnson)
        v, rate = gap(u, self.fitted.anchor) / SHRINK, branches.rate
        if not yeo_johnson:
            return (xp.expm1(rate * v) / rate - mean) / std
        crossed = (u[0] < 0) != branches.negative
        v, rate = xp.where(crossed, u[0], v), xp.where(crossed, branches.other_rate, rate)
        y = xp.where(crossed, branches.offset, 0) + xp.where(crossed, branches.gain, 1) * (xp.expm1(rate * v) / rate)
        return (y - mean) / std

    def _restored(self, y: Real) -> Real:
        yeo_johnson, branches, (mean, std) = self.kind == "yeo_johnson", self._branches, self._mean_and_std
        xp, curve = namespace(y), y * std + mean
        crossed = yeo_johnson & ((curve < branches.offset) != branches.negative)
        curve = (curve - xp.where(crossed, branches.offset, 0)) / xp.where(crossed, branches.gain, 1)
        rate = xp.where(crossed, branches.other_rate, branches.rate)
        v = xp.log1p(rate * curve) / rate
        u = xp.where(crossed, v, plus(v * SHRINK, self.fitted.anchor))
        x = exponential(u, plus_one=yeo_johnson, signed=yeo_johnson)
        # A strong power, as for a rare flag, is flat at one end. There the fitted extreme is the best answer.
        for end in (value(self.fitted.min), value(self.fitted.max)):
            lost = (xp.abs(y - self._scaled((end,))) <= 2e-6 * xp.abs(y)) & ~(xp.abs(x - end) <= 1e-4 * xp.abs(end))
            x = xp.where(lost, end, x)
        return x

    def _forward(self, x: Batch) -> Reading:
        return x.map(lambda parts: (self._scaled(parts),))

    def _backward(self, y: Batch) -> Reading:
        return y.map(lambda parts: (self._restored(parts[0]),))


def power(
    x: Data,
    *,
    method: Literal["yeo-johnson", "box-cox"] = "yeo-johnson",
    standardize: bool = True,
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit the power transform that makes each feature most nearly normal, by maximum likelihood.

    Box-Cox is y = (x^λ − 1) / λ, for positive x. Yeo-Johnson is that of 1 + x, and for negative x
    its mirror image with 2 − λ. `statistics["power"]` holds λ.

    Args:
        standardize: Whether y is then brought to mean 0 and variance 1.

    >>> x = np.exp([-2.0, -1.0, 0.0, 1.0, 2.0])
    >>> print(scalers.power(x, method="box-cox")(x[3:]).round(3))
    [0.707 1.414]
    """
    if method not in ("yeo-johnson", "box-cox"):
        raise ValueError(f"power: method={method!r} is unknown. Pass 'yeo-johnson' or 'box-cox'.")
    return Power.fit(method.replace("-", "_"), x, PowerOptions(bool(standardize)), axis, axis_name)
