"""Logarithms that keep their digits in float32.

Near 10,000, float32 rounds log x by a thousandth of what a change of 5 in x does to it. A scaler that
comes after the logarithm would magnify that, so it gets the logarithm in two parts.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._math.sums import two_sum
from jaxnorm.scalers._core.precise import Parts, Precise, Real, namespace, value
from jaxnorm.scalers._core.table import Table

_BITS = 10
_LOGS = np.log1p(np.arange(1 << _BITS) / (1 << _BITS))
_LOG_2 = 45426 / 65536  # So few bits that any exponent times this is exact.


def _in_two_parts(x: Array, low: Array | float, plus_one: bool) -> Parts:
    """log x = log b + log(1 + (x − b) / b), where b has so few bits that its logarithm is in a table."""
    base = lax.reduce_precision(lax.stop_gradient(x + plus_one), 8, _BITS)
    usual = (base > 0) & (base < jnp.inf)
    base = jnp.where(usual, base, 1)
    excess = jnp.where(base < 2, x - (base - 1), (x - base) + 1) if plus_one else x - base
    bits = lax.bitcast_convert_type(base, jnp.int32)
    exponent, index = ((bits >> 23) - 127).astype(x.dtype), bits >> (23 - _BITS) & (1 << _BITS) - 1
    high: Real
    high, rest = (jnp.asarray(a, x.dtype)[index] for a in (_LOGS, _LOGS - _LOGS.astype(np.float32)))
    high, carry = two_sum(exponent * _LOG_2, high)
    near = jnp.log1p(jnp.where(usual, excess + low, 0) / base)
    high, carry = two_sum(high, (carry + exponent * float(np.log(2) - _LOG_2) + rest) + near)
    return jnp.where(usual, high, jnp.log(jnp.where(usual, 1, x + plus_one))), carry


def logarithm(x: Parts, *, plus_one: bool, signed: bool, precise: bool = True) -> Parts:
    """log x or log(1 + x). If `signed`, it is that of |x|, with the sign of x."""
    xp = namespace(*x)
    if signed:
        sign = xp.where(x[0] < 0, -1, 1).astype(x[0].dtype)  # Unlike sign(x), this leaves the slope at 0 as it is.
        return tuple(
            sign * part for part in logarithm(tuple(sign * a for a in x), plus_one=True, signed=False, precise=precise)
        )
    if xp is np or x[0].dtype != np.float32 or not precise:
        return (xp.log1p(x[0]) if plus_one else xp.log(x[0]),)
    return _in_two_parts(jnp.asarray(x[0]), sum(map(jnp.asarray, x[1:]), 0.0), plus_one)


def exponential(y: Real, *, plus_one: bool, signed: bool) -> Real:
    """Undo `logarithm`."""
    xp = namespace(y)
    sign = xp.where(y < 0, -1, 1).astype(y.dtype) if signed else 1
    return sign * (xp.expm1(sign * y) if plus_one else xp.exp(y))


def check_domain(caller: str, table: Table, count: Precise, least: Precise, bound: float, fix: str) -> None:
    outside = (value(least) <= bound) & (count[0] > 0)
    if outside.any():
        raise ValueError(
            f"{caller}: {table.feature(outside)} goes down to {value(least)[outside][0]:g}, "
            f"but must be above {bound:g}. {fix}"
        )
