"""The exponent of a power transform that makes each feature most nearly normal.

With u = log x for Box-Cox, and u = sign(x) · log(1 + |x|) for Yeo-Johnson, both transforms are

    y = (exp(a · u) − 1) / a,  where a = λ, except that Yeo-Johnson takes a = λ − 2 for negative x.

The most likely λ minimizes ½ log var(y) − λ · mean(u), which is convex. Newton's method finds it. Data of one sign
is measured from an anchor, its mean u, which only shifts and scales y, and keeps the digits of a small variance.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax

from jaxnorm.scalers._core.logarithm import logarithm
from jaxnorm.scalers._core.precise import SHRINK, Parts, Precise, Real, gap, namespace, root, split, value
from jaxnorm.scalers._core.sketch import Sketch

# Takes a function of the data to each feature's sums of its results.
Sums: TypeAlias = Callable[[Callable[[Parts], Sequence[Real]]], list[Real]]

_MOST_STEPS = 60
_CLOSE = 1e-3  # Each of Newton's steps squares the error, and two more follow one of this size.


class Estimate(NamedTuple):
    power: Real
    anchor: Precise
    mean: Real  # of y, measured from the anchor
    std: Real


def logs(x: Parts, yeo_johnson: bool) -> Parts:
    return logarithm(x, plus_one=yeo_johnson, signed=yeo_johnson)


def _fixed(a: Real) -> Real:
    return a if isinstance(a, np.ndarray | np.generic) else lax.stop_gradient(a)


def _curve(t: Real, shift: Real) -> tuple[Real, Real, Real]:
    """φ(t) = (eᵗ − 1) / t and its first two derivatives, all times exp(−shift), so that none overflows."""
    xp, damping = namespace(t), namespace(t).exp(-shift)
    grown, near = xp.exp(t - shift), xp.abs(t) < 0.5
    # Near 0 the quotients cancel. There φ″ comes from its series, and the same recurrences run backwards.
    small, large = xp.where(near, t, 0), 1 / xp.where(near, 1, t)
    series: Real | float = 0.0
    for k in reversed(range(9)):
        series = series * small + 1 / (math.factorial(k) * (k + 3))
    near_second = series * damping
    near_first = (grown - small * near_second) / 2
    far = (grown - damping) * large
    far_first = (grown - far) * large
    return (
        xp.where(near, grown - small * near_first, far),
        xp.where(near, near_first, far_first),
        xp.where(near, near_second, (grown - 2 * far_first) * large),
    )


class _Slope(NamedTuple):
    """The loss's two derivatives, and y's moments with theirs, for a λ that is measured in 1 / `_Problem.unit`."""

    first: Real
    second: Real
    mean: Real
    d_mean: Real
    var: Real
    d_var: Real
    size: Real  # y is this many times what the moments describe


class _Problem(NamedTuple):
    yeo_johnson: bool
    members: Real
    anchor: Precise
    ends: Real  # the least u, the median and the largest, measured from the anchor
    unit: Real  # the deviation of u

    def _rate(self, power: Real, v: Real) -> Real:
        if not self.yeo_johnson:
            return power
        return namespace(v).where((self.anchor[0] < 0) | ((v < 0) & (self.anchor[0] == 0)), power - 2, power)

    def slope(self, power: Real, sums: Sums) -> _Slope:
        xp = namespace(power, self.ends)
        shift = _fixed(xp.maximum((self._rate(power, self.ends) * self.ends).max(0), 0))

        def outputs(v: Real) -> tuple[Real, Real, Real]:
            (curve, first, second), w = _curve(self._rate(power, v) * v, shift), v / self.unit
            square = w * w
            return w * curve, square * first, square * w * second

        # The median of y is within a deviation of its mean, so sums around it do not cancel.
        pivot = [_fixed(a) for a in outputs(self.ends[1])]

        def terms(x: Parts) -> list[Real]:
            v = gap(logs(x, self.yeo_johnson), self.anchor) / SHRINK
            y, dy, ddy = (a - b for a, b in zip(outputs(v), pivot, strict=True))
            return [v, y, dy, ddy, y * y, y * dy, dy * dy + y * ddy]

        v, y, dy, ddy, square, product, bend = (a / self.members for a in sums(terms))
        var, covariance = square - y * y, product - y * dy
        divisor = xp.where(var > 0, var, 1)
        growth = covariance / divisor
        second = (bend - dy * dy - y * ddy) / divisor - 2 * growth * growth
        size = self.unit * xp.exp(shift)
        return _Slope(growth - v / self.unit, second, y + pivot[0], dy + pivot[1], var, 2 * covariance, size)


class _Search(NamedTuple):
    steps: Real | int
    power: Real
    low: Real
    high: Real
    moved: Real


def _newton(slope: _Slope, limit: Real | float) -> Real:
    """Far from the minimum the loss is nearly straight, and a full step would overshoot."""
    xp = namespace(slope.first)
    return xp.clip(-slope.first / xp.maximum(slope.second, 1e-6), -limit, limit)


def _minimize(problem: _Problem, sums: Sums, power: Real, varies: Real) -> Real:
    xp = namespace(power, problem.ends)

    def unfinished(search: _Search) -> Real:
        return xp.any(search.moved > _CLOSE) & (search.steps < _MOST_STEPS)

    def improve(search: _Search) -> _Search:
        slope = _Slope(*map(_fixed, problem.slope(search.power, sums)))
        low = xp.where(slope.first < 0, search.power, search.low)
        high = xp.where(slope.first > 0, search.power, search.high)
        power = search.power + _newton(slope, xp.maximum(2, xp.abs(search.power - 1) * problem.unit)) / problem.unit
        # A step across most of the known interval could be undone by the next, so the interval is halved instead.
        bounded = high - low < np.inf
        halve = bounded & (abs(power - search.power) > (high - low) / 2)
        power = xp.where(
            varies, xp.where(halve, xp.where(bounded, low, 0) / 2 + xp.where(bounded, high, 0) / 2, power), 1
        )
        return _Search(search.steps + 1, power, low, high, abs(power - search.power) * problem.unit)

    everywhere = xp.full_like(power, np.inf)
    search = _Search(0, power, -everywhere, everywhere, everywhere)
    if xp is not np:
        return lax.while_loop(unfinished, improve, search).power
    while unfinished(search):
        search = improve(search)
    return search.power


def _points(sketch: Sketch) -> tuple[Parts, Real]:
    """The sketch as weighted data. Its empty slots hold 1, which is in each transform's domain."""
    xp, values, weights = namespace(*sketch), sketch.values, sketch.weights
    if xp is np:
        used = weights.reshape(len(weights), -1).any(1)
        values, weights = value(values[:, used])[None], weights[used].astype(np.float64)
    return tuple(xp.where(weights > 0, piece, i == 0) for i, piece in enumerate(values[:2])), weights


def _posed(points: Parts, weights: Real, members: Real, yeo_johnson: bool) -> tuple[_Problem, Real]:
    """The problem, and which features vary. The result depends on neither the anchor nor the unit."""
    xp, u, present = namespace(weights), jax.tree.map(_fixed, logs(points, yeo_johnson)), weights > 0

    def mean(a: Real) -> Real:
        return (a * weights).sum(0) / members

    def ends(v: Real) -> Real:
        least, most = (sign * xp.max(sign * v, 0, where=present, initial=-np.inf) for sign in (-1, 1))
        median = xp.max(v, 0, where=present & (xp.cumsum(weights, 0) - weights < members / 2), initial=-np.inf)
        return xp.where(present.any(0), xp.stack([least, median, most]), 0)

    least, _, most = ends(u[0])
    anchor = split(xp.where(yeo_johnson & (least < 0) & (most > 0), 0, mean(u[0])))
    v = gap(u, anchor) / SHRINK
    found = ends(v)
    varies = found[2] > found[0]
    reach = xp.where(varies, found[2] - found[0], 1)
    unit = xp.where(varies, reach * root(mean(((v - mean(v)) / reach) ** 2)), 1)
    return _Problem(yeo_johnson, members, anchor, found, unit), varies


def most_likely(sketch: Sketch, yeo_johnson: bool, sums: Sums | None = None) -> Estimate:
    """The estimate for a sketch. With the `sums` over all of the data, it goes on from there to the exact one."""
    (points, weights), xp = _points(sketch), namespace(*sketch)
    problem, varies = _posed(points, weights, xp.maximum(value(sketch.members), 1), yeo_johnson)

    def of_sketch(terms: Callable[[Parts], Sequence[Real]]) -> list[Real]:
        return [(xp.where(weights > 0, term, 0) * weights).sum(0) for term in terms(points)]

    power = _minimize(problem, of_sketch, xp.ones_like(problem.unit), varies)
    if sums is not None:
        power = _minimize(problem, sums, power, varies)
    # One more step, outside the loop, gives λ its derivative. The moments follow it to first order.
    slope = problem.slope(power, sums or of_sketch)
    step = xp.where(varies, _newton(slope, 10 * _CLOSE), 0)
    std = root(slope.var + step * slope.d_var) * slope.size
    # A constant feature keeps λ = 1 and its own units, which the anchor has shrunk.
    std = xp.where(varies, std, xp.exp(-abs(problem.anchor[0]) if yeo_johnson else -problem.anchor[0]))
    return Estimate(power + step / problem.unit, problem.anchor, (slope.mean + step * slope.d_mean) * slope.size, std)
