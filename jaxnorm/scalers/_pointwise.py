"""The scalers that are not linear: `log` and `clip`."""

from collections.abc import Hashable
from typing import Any, Literal, NoReturn

import jax.numpy as jnp
import numpy as np

from jaxnorm._arrays.axes import Axis, broadcasts
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import host_array
from jaxnorm.scalers._affine import fractions
from jaxnorm.scalers._precise import on_host, split, value
from jaxnorm.scalers._scaler import Scaler
from jaxnorm.scalers._summary import Sample, Summary, quantiles, summarize
from jaxnorm.scalers._table import Data

# Each form's function, its inverse, and the bound that x must exceed.
_LOGS: dict[str, Any] = {
    "log": (lambda xp, x: xp.log(x), lambda xp, y: xp.exp(y), 0),
    "log1p": (lambda xp, x: xp.log1p(x), lambda xp, y: xp.expm1(y), -1),
    "signed_log": (lambda xp, x: _odd(xp, xp.log1p, x), lambda xp, y: _odd(xp, xp.expm1, y), -np.inf),
}


def _odd(xp: Any, function: Any, x: Any) -> Any:
    sign = xp.where(x < 0, -1, 1)  # unlike sign(x), this leaves the slope at 0
    return sign * function(sign * x)


def _by_chunks(scaler: Scaler, function: Any, x: Any, dtype: np.dtype) -> Any:
    """`function(xp, x, flatten)` in NumPy's float64 for host state, and otherwise in JAX."""
    if not isinstance(scaler.state["settings"], np.ndarray):
        return function(jnp, widen(jnp.asarray(x, None if x.dtype.itemsize < 8 else float)), lambda a: a).astype(dtype)
    from jaxnorm.scalers import _host

    def write(chunk: np.ndarray, out: np.ndarray) -> None:
        with np.errstate(invalid="ignore", divide="ignore"):
            out[...] = function(np, chunk.astype(np.float64), np.ravel)

    return _host.map_rows(write, x, scaler.table.reduced(x.ndim), dtype)


class Log(Scaler, kinds=tuple(_LOGS)):
    @classmethod
    def _measure(cls, kind: str, sample: Sample, settings: Any) -> Summary:
        found = summarize(sample)
        if on_host(found):
            least, bound = value(np.asarray(found["min"])), _LOGS[kind][2]
            outside = (least <= bound) & (np.asarray(found["count"][0]) > 0)
            if outside.any():
                raise ValueError(
                    f"{kind}: {sample.table.feature(outside)} goes down to {least[outside][0]:g}, but must be above "
                    f"{bound}. form='log1p' takes values above -1, and form='signed' takes all."
                )
        return {"count": found["count"], "min": found["min"]}

    def _spoiled(self) -> Any:
        """NaN for a feature that left the domain in a traced fit, which cannot raise."""
        found = self.state["statistics"]
        xp = found["min"].__array_namespace__()
        return xp.where((value(found["min"]) > _LOGS[self.kind][2]) | (found["count"][0] == 0), 0, xp.nan)

    def _forward(self, x: Any, dtype: np.dtype) -> Any:
        spoiled = self._spoiled()
        return _by_chunks(self, lambda xp, x, flatten: _LOGS[self.kind][0](xp, x) + flatten(spoiled), x, dtype)

    def _backward(self, y: Any) -> Any:
        xp = y.__array_namespace__()
        return _LOGS[self.kind][1](xp, y if xp is np else widen(y)) + self._spoiled()


def log(
    x: Data,
    *,
    form: Literal["plain", "log1p", "signed"] = "plain",
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Fit y = log x, log(1 + x), or for all reals sign(x) · log(1 + |x|). Fitting checks the domain.

    >>> print(scalers.log([-5.0, 3.0], form="signed")([-1.0, 0.0]).round(3))
    [-0.693  0.   ]
    """
    kinds = dict(zip(("plain", "log1p", "signed"), _LOGS, strict=True))
    if form not in kinds:
        raise ValueError(f"log: form={form!r} is unknown. Pass one of {list(kinds)}.")
    return Log.fit(kinds[form], x, axis, axis_name, [0])


class Clip(Scaler, kinds=("clip", "clip_quantiles")):
    @classmethod
    def _measure(cls, kind: str, sample: Sample, settings: Any) -> Summary:
        return {} if kind == "clip" else quantiles(sample, low=settings[0], high=settings[1])

    def _forward(self, x: Any, dtype: np.dtype) -> Any:
        found = self.state["statistics"]
        low, high = (value(found["low"]), value(found["high"])) if found else value(self.state["bounds"])
        return _by_chunks(self, lambda xp, x, flatten: xp.clip(x, flatten(low), flatten(high)), x, dtype)

    def inverse(self, y: Data) -> NoReturn:
        raise ValueError("clip has no inverse: all values beyond a bound become that bound.")


def clip(
    x: Data,
    *,
    bounds: tuple[Data, Data] | None = None,
    quantile_range: tuple[float, float] | None = None,
    axis: Axis | None = None,
    axis_name: Hashable = None,
) -> Scaler:
    """Clip to fixed `bounds`, or to each feature's percentiles in `quantile_range`: by default (1, 99).

    A bound is a number, one number a feature, or None.

    >>> print(scalers.clip([0.0, 5.0], bounds=(None, 2))([-9.0, 9.0]))
    [-9.  2.]
    """
    if bounds is None:
        return Clip.fit("clip_quantiles", x, axis, axis_name, fractions("clip", quantile_range or (1, 99)))
    if quantile_range is not None:
        raise ValueError("clip: both bounds and quantile_range are given. Pass one of them.")
    scaler = Clip.fit("clip", x, axis, axis_name, [0])
    shape, compact = scaler.table.shape, tuple(scaler.table.shape[i] for i in scaler.table.features)
    low, high = (
        host_array(b if b is not None else open_, "clip: a bound")
        for b, open_ in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    if not all(broadcasts(b.shape, compact) for b in (low, high)) or not np.all(low <= high):
        raise ValueError(
            f"clip: bounds is {bounds}. Pass (low, high), each a number or of shape {compact}, with low ≤ high."
        )
    pieces = split([np.broadcast_to(b, compact).reshape(shape) for b in (low, high)])
    return Clip("clip", scaler.table, scaler.state | {"bounds": pieces})
