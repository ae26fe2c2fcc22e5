"""The routines of `rows` for traced, sharded and accelerator data. They run inside `jit`, in the data's precision."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.axes import Axes, others
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.pieces import LOW_BITS
from jaxnorm._kernels.xla import cpu, general
from jaxnorm._math.collectives import Devices
from jaxnorm._math.covariance import covariance
from jaxnorm._math.inverse_root import matmul
from jaxnorm._math.operands import Statistics
from jaxnorm._math.pivot import first_member
from jaxnorm._math.statistics import around, measure
from jaxnorm._math.sums import inside, sum_each, two_sum
from jaxnorm.scalers._core.device_order import values_at
from jaxnorm.scalers._core.precise import (
    SHRINK,
    Parts,
    Precise,
    Real,
    gap,
    nan_where,
    nudge,
    plus,
    root,
    split,
    stored_dtype,
)
from jaxnorm.scalers._core.reading import Reading
from jaxnorm.scalers._core.rows import HUGE, Line, Ranks, rounding_of
from jaxnorm.scalers._core.summaries import Covariance, Extremes, Moments
from jaxnorm.scalers._core.table import Table


def _parts(reading: Reading) -> tuple[Array, ...]:
    x = jnp.asarray(reading.values)
    if x.dtype.kind not in "iu" or x.dtype.itemsize < 4:
        return widen(x), *reading.lower
    low, nearest = x & LOW_BITS, x.astype(stored_dtype())
    return nearest, ((x - low).astype(nearest.dtype) - nearest) + low.astype(nearest.dtype)


def _around(parts: Sequence[Array], origin: Array) -> Array:
    """x − origin as one float. Near the origin there is room for all digits."""
    return sum(parts[1:], parts[0] - origin)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _extreme(x: Array, member: Array, axes: Axes, axis_name: Hashable, sign: int) -> Array:
    """The largest member, or with a sign of −1 the smallest."""
    best = jnp.max(jnp.where(member, sign * lax.stop_gradient(x), -jnp.inf), axes, keepdims=True, initial=-jnp.inf)
    return sign * (best if axis_name is None else lax.pmax(best, axis_name))


@_extreme.defjvp
def _extreme_jvp(
    axes: Axes, axis_name: Hashable, sign: int, args: tuple[Array, Array], steps: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The members that tie share the derivative. `pmax` has none of its own."""
    (x, member), found, devices = args, _extreme(*args, axes, axis_name, sign), Devices(axis_name)
    equal = member & (x == found)
    ties = devices.sum(equal.sum(axes, keepdims=True))
    return found, devices.sum(inside(steps[0], equal).sum(axes, keepdims=True)) / jnp.maximum(ties, 1)


def _unit_of(peak: Array) -> Array:
    """A power of two near `peak`. In such units no square overflows or underflows."""
    exponent = jnp.clip(jnp.frexp(lax.stop_gradient(peak))[1], -100, 100)
    return jnp.ldexp(jnp.ones_like(peak), exponent)


class DeviceSample:
    def __init__(
        self, kind: str, table: Table, reading: Reading, weights: Array | None, axis_name: Hashable, devices: int
    ) -> None:
        """The compiler may split x over as many as `devices`."""
        self.kind, self.table, self._source = kind, table, reading.source
        self._parts, self._weights = _parts(reading), weights
        self._x, self._axes = self._parts[0], table.reduced(reading.values.ndim)
        self._mapped, self._devices = Devices(axis_name), devices
        self.rows = table.rows(self._x.shape) * (1 if axis_name is None else lax.axis_size(axis_name))

    @property
    def rounding(self) -> tuple[float, float]:
        return rounding_of(self._source), max(8 * float(jnp.finfo(self._x.dtype).eps), 1e-13)

    def _precise(self, number: Real, remainder: Real | float = 0) -> Precise:
        return split(number, remainder).reshape(3, *self.table.shape)

    def _count(self, flags: Array) -> Array:
        return self._mapped.sum(*self._summer([flags.astype(int)], self._axes))

    def _precise_count(self, count: Array, spoiled: Array) -> Precise:
        low = count & LOW_BITS
        return nudge(self._precise(count - low + spoiled), low.reshape(self.table.shape))

    def _extremes(self, member: Array) -> tuple[Extremes, Array, Array]:
        """The extremes, and their first pieces at x's rank."""
        count, found = self._count(member), []
        for sign in (-1, 1):
            pieces: list[Array] = []
            tied = member
            for part in self._parts[:2]:
                best = _extreme(part, tied, self._axes, self._mapped.axis_name, sign)
                pieces.append(inside(best, count > 0))
                tied &= part == best
            found.append(pieces)
        (least, *_), (most, *_) = found
        spoiled = 0 * lax.stop_gradient(least) + 0 * lax.stop_gradient(most)
        return Extremes(self._precise_count(count, spoiled), *(self._precise(*a) for a in found)), least, most

    def extremes(self) -> Extremes:
        return self._extremes(~jnp.isnan(self._x))[0]

    def _moments(self, member: Array) -> Moments:
        weights = self._weights
        member = member if weights is None else member & (weights != 0)
        extremes, least, most = self._extremes(member)
        origin = lax.stop_gradient(0.5 * least + 0.5 * most) if len(self._parts) > 1 else jnp.zeros_like(least)
        unit = _unit_of(jnp.maximum(-least, most))
        x = _around([inside(part, member) for part in self._parts], origin) / unit
        found: Statistics = self._mapped.merge(
            measure(x, self._axes, member if weights is None else inside(weights, member), summer=self._summer)
        )
        assert found.mean is not None and found.remainder is not None and found.count is not None
        count = extremes.count
        if weights is not None:
            negative = self._mapped.sum(nan_where(~(weights >= 0).all()))  # type: ignore[arg-type]
            count = self._precise(found.count + negative) + 0 * count
        mean = self._precise(found.mean * unit, found.remainder * unit)
        mean = nudge(mean, origin.reshape(self.table.shape)) if len(self._parts) > 1 else mean
        std = jnp.where(gap(extremes.max, extremes.min) == 0, 0, self._precise(root(found.var) * unit))  # type: ignore[arg-type]
        return Moments(count, mean, std)

    def moments(self) -> Moments:
        return self._moments(~jnp.isnan(self._x))

    def _whole_rows(self, flags: Array) -> Array:
        return jnp.broadcast_to(flags.all(self.table.features, keepdims=True), flags.shape)

    def moments_of_finite_rows(self, earlier: Moments) -> Moments:
        x, axes = self._x, self._axes
        if len(self._parts) > 1 or not self.rows or not axes:
            count, mean, std = self._moments(self._whole_rows(jnp.isfinite(x)))
            return Moments(count.reshape(3, -1)[:, 0], mean, std)

        def carefully() -> Statistics:
            finite = (abs(x) < (HUGE if x.dtype.itemsize == 4 else jnp.inf)).all(self.table.features, keepdims=True)
            return general.measure(inside(x, finite), axes, finite, center=True, partitioned=True)

        def quickly_if_all_is_well() -> Statistics:
            """One pass, around the earlier mean or else the first row."""
            rows, first = self.table.rows(x.shape), first_member(x, axes)
            settled = self.rows <= 16 * earlier.count[0]  # What cancels is then small beside the union's variance.
            pivot = lax.stop_gradient(jnp.where(settled, earlier.mean[0].astype(x.dtype), first))
            deviation = x - pivot
            deviation = jnp.where(jnp.isfinite(deviation), deviation, lax.stop_gradient(deviation))
            shift, square = (total / rows for total in self._summer([deviation, deviation * deviation], axes))
            fine = (square * rows + pivot * pivot < HUGE**2 / 4) & (settled | (shift * shift <= 0.97 * square))
            count = jnp.full_like(shift, rows)
            return lax.cond(fine.all(), lambda: around(pivot, shift, square)._replace(count=count), carefully)

        # On an accelerator, a branch would wait for the host.
        found = self._mapped.merge(lax.platform_dependent(cpu=quickly_if_all_is_well, default=carefully))
        assert found.mean is not None and found.remainder is not None and found.count is not None
        mean = self._precise(*two_sum(found.mean, found.remainder))
        return Moments(split(found.count.ravel()[0]), mean, self._precise(root(found.var)))

    def _summer(self, terms: Sequence[Array], axes: Axes) -> list[Array]:
        """A CPU needs a form of its own for long sums to be fast and accurate."""
        on_cpu = functools.partial(cpu.strategy(self._devices, costly_activation=False).by_channel, terms, axes)
        return lax.platform_dependent(cpu=on_cpu, default=functools.partial(sum_each, terms, axes))

    def covariance(self) -> Covariance:
        complete = self._whole_rows(~jnp.isnan(self._x))
        found = self._moments(complete)
        counts = found.count.reshape(3, -1)
        count = counts[:, 0] + 0 * counts.sum(1)
        deviations = inside(
            jnp.asarray(gap(tuple(inside(part, complete) for part in self._parts), found.mean)), complete
        )
        products = covariance(deviations / SHRINK, self._axes, jnp.asarray(count[0]), self._mapped)
        return Covariance(count, found.mean, split(products))

    def order_statistics(self, *wanted: Ranks) -> tuple[Precise, list[Precise]]:
        order = self._axes + others(self._x.ndim, self._axes)
        parts = [part.transpose(order).reshape(-1, self.table.size) for part in self._parts]
        count = self._count(~jnp.isnan(self._x))
        at = functools.partial(
            values_at, count=count.ravel(), axis_name=self._mapped.axis_name, devices=self._devices, summer=self._summer
        )
        members, x, median = count.ravel().astype(stored_dtype()), parts[0], None
        if len(parts) > 1:
            median = lax.stop_gradient(at(x, members[None] // 2))
            x = _around(parts, median)

        def values(ranks_of: Ranks) -> Precise:
            found = split(at(x, jnp.asarray(ranks_of(members))))
            return (found if median is None else nudge(found, median)).reshape(3, -1, *self.table.shape)

        spoiled = jnp.asarray(nan_where(self._count(jnp.isinf(self._x)) > 0))
        return self._precise_count(count, spoiled), list(map(values, wanted))

    def sums(self, terms: Callable[[Parts], Sequence[Real]]) -> list[Real]:
        member = ~jnp.isnan(self._x)
        found = self._summer([inside(jnp.asarray(a), member) for a in terms(_filled(self._parts, member))], self._axes)
        return list(self._mapped.sum(jnp.stack(found)).reshape(-1, *self.table.shape))


def _filled(parts: Sequence[Array], present: Array) -> Parts:
    """x with 1 in its gaps, which is in every scaler's domain."""
    return jnp.where(present, parts[0], 1), *(inside(part, present) for part in parts[1:])


class DeviceBatch:
    def __init__(self, table: Table, reading: Reading, final: bool) -> None:
        self.reading, self.final, self._table = reading, final, table
        self._parts = _parts(reading)
        self._present = ~jnp.isnan(self._parts[0])

    def _result(self, y: Real, *lower: Real, present: Array | None = None) -> Reading:
        """The gaps get x's own NaN back. With `present`, whole rows do."""
        gaps = lax.stop_gradient(self._parts[0])
        y = jnp.where(self._present, y, gaps) if present is None else jnp.where(present, y, nan_where(~present))
        return self.reading._replace(values=y, lower=tuple(map(jnp.asarray, lower)), computed=True)

    def affine(self, line: Line) -> Reading:
        is_bounded = not (isinstance(line.highest, float) and line.highest == np.inf)

        def scaled(parts: Parts, line: Line, present: Array | None = None) -> Array:
            y = inside(jnp.asarray(gap(parts, line.center)), present) / line.spread * line.width + line.shift
            if not is_bounded:
                return y
            return jnp.where(y < line.lowest, line.lowest, jnp.where(y > line.highest, line.highest, y))

        @jax.numpy_rank_promotion("allow")  # A derivative's rule is traced later, outside `dispatch.run`.
        def with_gaps(parts: Parts, line: Line) -> Array:
            """A gap becomes the center, or a huge quotient could still reach the gradients."""
            present = ~jnp.isnan(parts[0])
            return jnp.where(present, scaled(parts, line, present), lax.stop_gradient(parts[0]))

        # NaN passes through by itself, so only a derivative pays for the gaps. The longer loop would make XLA wake
        # a second thread, even for a small batch.
        lean = jax.custom_jvp(lambda parts, line: scaled(parts, line))
        lean.defjvp(functools.partial(jax.jvp, with_gaps))
        return self.reading._replace(values=lean(self._parts, line), lower=(), computed=True)

    def mix(self, center: Precise, matrix: Real, *, inverse: bool, cancels: Real | bool = False) -> Reading:
        (axis,), complete = self._table.features, self._present.all(self._table.features, keepdims=True)
        x = inside(self._parts[0] * SHRINK if inverse else jnp.asarray(gap(self._parts, center)), complete)
        y = jnp.moveaxis(matmul(jnp.moveaxis(x, axis, -1), jnp.asarray(matrix)), -1, axis)
        return self._result(plus(y, center) if inverse else y / SHRINK, present=complete)

    def map(self, function: Callable[[Parts], Parts]) -> Reading:
        return self._result(*function(_filled(self._parts, self._present)))
