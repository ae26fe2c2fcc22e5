"""The statistics that scalers are fitted from, by name and as precise numbers, and their exact merging.

Host data is read by `_host`; traced, sharded and accelerator data by the JAX code here.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.dtypes import widen
from jaxnorm._math.collectives import Devices
from jaxnorm._math.statistics import measure
from jaxnorm.scalers._precise import SHRINK, Precise, gap, nudge, on_host, split, stored_dtype, value
from jaxnorm.scalers._table import Table

Summary = dict[str, Precise]
_BASIC = ("count", "mean", "std", "min", "max")


class Sample(NamedTuple):
    """Data to fit on."""

    caller: str
    x: Any
    table: Table
    axis_name: Hashable = None
    weights: Any = None  # at x's rank, with size 1 on the features

    @property
    def axes(self) -> Axes:
        return self.table.reduced(self.x.ndim)

    @property
    def on_host(self) -> bool:
        """Whether NumPy can read the data where it lies."""
        if self.axis_name is not None or isinstance(self.x, Tracer) or isinstance(self.weights, Tracer):
            return False
        return isinstance(self.x, np.ndarray) or [device.platform for device in self.x.devices()] == ["cpu"]

    def rows(self) -> tuple[np.ndarray, Any]:
        from jaxnorm.scalers import _host

        rows, weights = _host.as_rows(np.asarray(self.x), self.axes), self.weights
        if weights is not None:
            shape = [size if i in self.axes else 1 for i, size in enumerate(self.x.shape)]
            weights = np.broadcast_to(weights, shape).astype(np.float64).ravel()
        return rows, weights

    def on_device(self) -> Array:
        return widen(jnp.asarray(self.x, stored_dtype()) if self.x.dtype.itemsize == 8 else jnp.asarray(self.x))

    def check_extremes(self, least: Any, most: Any) -> None:
        largest = np.finfo(stored_dtype()).max
        if not np.maximum(-least, most).max() <= largest:
            beyond = ~(np.maximum(-least, most) <= largest)
            infinite = np.isinf(least) | np.isinf(most)
            if infinite.any():
                raise ValueError(
                    f"{self.caller}: {self.table.feature(infinite)} holds infinity. Replace it, for example by NaN."
                )
            raise ValueError(f"{self.caller}: {self.table.feature(beyond)} is beyond float32. Turn on JAX's x64.")


def over_devices(combine: Any, local: Any, axis_name: Hashable) -> Any:
    return local if axis_name is None else combine(local, axis_name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _extreme(x: Array, member: Array, axes: Axes, axis_name: Hashable, sign: int) -> Array:
    """The largest member, or with a sign of −1 the smallest."""
    best = jnp.max(jnp.where(member, sign * lax.stop_gradient(x), -jnp.inf), axes, keepdims=True, initial=-jnp.inf)
    return sign * over_devices(lax.pmax, best, axis_name)


@_extreme.defjvp
def _extreme_jvp(axes: Axes, axis_name: Hashable, sign: int, args: Any, steps: Any) -> tuple[Array, Array]:
    """The members that tie share the derivative; `pmax` has none of its own."""
    (x, member), found = args, _extreme(args[0], args[1], axes, axis_name, sign)
    equal = member & (x == found)
    ties = over_devices(lax.psum, equal.sum(axes, keepdims=True), axis_name)
    total = over_devices(lax.psum, jnp.where(equal, steps[0], 0).sum(axes, keepdims=True), axis_name)
    return found, total / jnp.maximum(ties, 1)


def _unit_of(peak: Array) -> Array:
    """A power of two near `peak`. In such units no square overflows or underflows."""
    exponent = jnp.clip(jnp.frexp(lax.stop_gradient(peak))[1], -100, 100)
    return jnp.ldexp(jnp.ones_like(peak), exponent)


def _root(var: Any, xp: Any) -> Any:
    return xp.where(var > 0, xp.sqrt(xp.where(var > 0, var, 1)), var * 0)  # whose gradient is finite at 0


@functools.partial(jax.jit, static_argnums=(2, 3))
def _summarize_on_device(x: Array, weights: Any, axes: Axes, axis_name: Hashable) -> Summary:
    member = ~jnp.isnan(x) if weights is None else ~jnp.isnan(x) & (weights != 0)
    least, most = (_extreme(x, member, axes, axis_name, sign) for sign in (-1, 1))
    seen = least <= most
    least, most = jnp.where(seen, least, 0), jnp.where(seen, most, 0)
    unit = _unit_of(jnp.maximum(-least, most))
    stats = measure(jnp.where(member, x, 0) / unit, axes, member if weights is None else jnp.where(member, weights, 0))
    stats = Devices(axis_name).merge(stats)
    assert stats.mean is not None and stats.remainder is not None and stats.count is not None
    # A traced fit cannot raise, so infinity or a negative weight turns the feature into NaN.
    spoiled = 0 * lax.stop_gradient(least) + 0 * lax.stop_gradient(most)
    if weights is not None:
        spoiled += over_devices(lax.psum, jnp.where((weights >= 0).all(), 0, jnp.nan), axis_name)
    std = jnp.where(least == most, 0, _root(stats.var, jnp) * unit)
    summary = {
        name: split(a + spoiled)
        for name, a in zip(_BASIC, (stats.count, stats.mean * unit, std, least, most), strict=True)
    }
    return summary | {"mean": summary["mean"].at[1].set(stats.remainder * unit)}


def summarize(sample: Sample) -> Summary:
    """Each feature's count, mean, std, min and max, without NaN; zeros for a feature with no values."""
    shape = (3, *sample.table.shape)
    if sample.on_host:
        from jaxnorm.scalers import _host

        found = _host.summarize(*sample.rows())
        sample.check_extremes(found[3], found[4])
        return dict(zip(_BASIC, split(found.reshape(-1, *shape[1:])).swapaxes(0, 1), strict=True))
    x = sample.on_device()
    summary = _summarize_on_device(x, sample.weights, sample.axes, sample.axis_name)
    if on_host(summary):
        spoiled = np.where(np.isnan(summary["count"][0]), np.inf, 0)
        sample.check_extremes(spoiled, spoiled)
    return {name: summary[name].reshape(shape) for name in _BASIC}


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantiles_on_device(x: Array, fractions: tuple[float, ...], axes: Axes, axis_name: Hashable) -> list[Precise]:
    """By bisection on the floats' bits, which needs no sort and never gathers a sharded x."""
    member, bits = ~jnp.isnan(x), 8 * x.dtype.itemsize
    raw = lax.bitcast_convert_type(lax.stop_gradient(jnp.where(x == 0, 0, x)), f"uint{bits}")
    top = np.array(1 << bits - 1, raw.dtype)
    key = jnp.where(raw >= top, ~raw, raw | top)  # ordered as the floats are

    def number(flags: Array) -> Array:
        return over_devices(lax.psum, (flags & member).sum(axes, keepdims=True), axis_name)

    def at(fraction: float) -> Precise:
        position = fraction * jnp.maximum(count - 1, 0).astype(x.dtype)
        rank = jnp.minimum(position.astype(count.dtype), count - 1)

        def refine(i: Array, found: Array) -> Array:
            trial = found | top >> i.astype(key.dtype)
            return jnp.where(number(key < trial) <= rank, trial, found)

        found = lax.fori_loop(0, bits, refine, jnp.zeros_like(count, key.dtype))
        below = _extreme(x, member & (key <= found), axes, axis_name, 1)
        tied = (number(key <= found) > rank + 1) | (rank + 1 >= count)
        above = jnp.where(tied, below, _extreme(x, member & (key > found), axes, axis_name, -1))
        step = (above * SHRINK - below * SHRINK) * (position % 1) / SHRINK
        return nudge(split(below + jnp.where(number(jnp.isinf(x)) > 0, jnp.nan, 0)), step)

    count = number(member)
    return [split(count.astype(x.dtype)), *map(at, fractions), number(jnp.isinf(x))]


def quantiles(sample: Sample, **fractions: float) -> Summary:
    """Each feature's count and the named quantiles, without NaN."""
    names, shape = ("count", *fractions), (3, *sample.table.shape)
    if sample.on_host:
        from jaxnorm.scalers import _host

        found = _host.quantiles(sample.rows()[0], (*fractions.values(), 0, 1))
        sample.check_extremes(*np.where(found[0] > 0, found[-2:], 0))
        pieces = list(split(found[:-2]).swapaxes(0, 1))
    else:
        *pieces, infinities = _quantiles_on_device(
            sample.on_device(), tuple(fractions.values()), sample.axes, sample.axis_name
        )
        if on_host(infinities):
            sample.check_extremes(*[np.where(infinities, np.inf, 0)] * 2)
    return {name: a.reshape(shape) for name, a in zip(names, pieces, strict=True)}


def merge(a: Summary, b: Summary) -> Summary:
    """The summary of two sets together, for whichever statistics both hold."""
    xp: Any = np if on_host((a, b)) else jnp
    a, b = jax.tree.map(xp.asarray, (a, b))
    # The larger set moves by a small step, which precise numbers never round away.
    swap = value(b["count"]) > value(a["count"])
    a, b = (jax.tree.map(lambda first, second: xp.where(swap, second, first), *pair) for pair in ((a, b), (b, a)))
    added = value(b["count"])
    out = {"count": nudge(a["count"], added)}
    share = added / xp.where(added > 0, value(out["count"]), 1)
    for name, sign in (("min", -1), ("max", 1), ("peak", 1)):
        if name in a:
            out[name] = xp.where((added != 0) & ~(sign * gap(b[name], a[name]) <= 0), b[name], a[name])
    if "rounding" in a:
        out["rounding"] = xp.maximum(a["rounding"], b["rounding"])
    if "mean" in a:
        apart = gap(b["mean"], a["mean"])
        out["mean"] = nudge(a["mean"], share * apart / SHRINK)
    if "std" in a:
        own, other = value(a["std"]) * SHRINK, value(b["std"]) * SHRINK
        unit = xp.maximum(xp.maximum(own, other), abs(apart))
        unit = xp.where(unit > 0, unit, 1)
        own, other, distance = own / unit, other / unit, apart / unit
        growth = share * (other * other - own * own + (1 - share) * distance * distance)
        both = own + _root(own * own + growth, xp)
        out["std"] = nudge(a["std"], growth / xp.where(both > 0, both, 1) * unit / SHRINK)
    if "covariance" in a:
        between = xp.outer(apart, apart) / SHRINK**2 * (1 - share)
        out["covariance"] = nudge(a["covariance"], share * (gap(b["covariance"], a["covariance"]) / SHRINK + between))
    return out
