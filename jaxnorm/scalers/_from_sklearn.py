"""Take over a fitted scikit-learn scaler, by its attributes alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxnorm.scalers._chain import Chain
from jaxnorm.scalers._columns import Columns, Groups
from jaxnorm.scalers._core.affine import AffineOptions
from jaxnorm.scalers._core.fitted import Fitted, Options
from jaxnorm.scalers._core.precise import Precise, split
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.summaries import Extremes, Moments
from jaxnorm.scalers._core.table import Table
from jaxnorm.scalers._maxabs import MaxAbs, Peak
from jaxnorm.scalers._minmax import MinMax
from jaxnorm.scalers._power import Power, PowerOptions, Powers
from jaxnorm.scalers._quantile import Knots, Quantile
from jaxnorm.scalers._robust import Quartiles, Robust, RobustOptions
from jaxnorm.scalers._zscore import ZScore

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def _table(source: BaseEstimator) -> Table:
    names = getattr(source, "feature_names_in_", None)
    return Table((source.n_features_in_,), (-1,), None if names is None else tuple(names))


def _counted(source: BaseEstimator, *statistics: np.ndarray | float) -> list[Precise]:
    """The count and the statistics. A feature that scikit-learn never saw has NaN there, and zeros here."""
    seen = np.broadcast_to(~np.isnan(sum(statistics)), source.n_features_in_)
    return [split(np.where(seen, a, 0)) for a in (getattr(source, "n_samples_seen_", 1), *statistics)]


def _data_bytes(attribute: np.ndarray | None) -> int:
    return 8 if attribute is None else attribute.itemsize


def _is_constant(divisor: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """scikit-learn gives the divisor 1 to a feature that it holds to be constant."""
    return np.isclose(divisor, 1) & (spread < 0.5)


def _standard(source: BaseEstimator) -> Scaler:
    std = 0 if source.scale_ is None else np.where(_is_constant(source.scale_, source.var_), 0, source.scale_)
    found = Moments(*_counted(source, 0 if source.mean_ is None else source.mean_, std))
    return ZScore.of("zscore", _table(source), AffineOptions(center=source.with_mean, scale=source.with_std), found, 8)


def _minmax(source: BaseEstimator) -> Scaler:
    least, most = source.feature_range
    constant = _is_constant((most - least) / source.scale_, source.data_range_)
    found = Extremes(*_counted(source, source.data_min_, np.where(constant, source.data_min_, source.data_max_)))
    return MinMax.of("minmax", _table(source), AffineOptions(least, most, source.clip), found, _data_bytes(source.min_))


def _maxabs(source: BaseEstimator) -> Scaler:
    if getattr(source, "clip", False):
        raise ValueError("from_sklearn: maxabs does not clip. Set clip=False, and follow it with scalers.clip.")
    found = Peak(*_counted(source, np.where(_is_constant(source.scale_, source.max_abs_), 0, source.max_abs_)))
    return MaxAbs.of("maxabs", _table(source), AffineOptions(), found, _data_bytes(source.scale_))


def _robust(source: BaseEstimator) -> Scaler:
    median, spread = 0 if source.center_ is None else source.center_, 1 if source.scale_ is None else source.scale_
    low, high = np.divide(source.quantile_range, 100)
    options = RobustOptions(center=source.with_centering, scale=source.with_scaling, low=low, high=high)
    found = Quartiles(*_counted(source, median, 0, spread))
    return Robust.of("robust", _table(source), options, found, _data_bytes(source.center_))


def _quantile(source: BaseEstimator) -> Scaler:
    knots = np.maximum.accumulate(np.nan_to_num(source.quantiles_))
    knots = np.concatenate([knots, knots]) if len(knots) == 1 else knots
    found = Knots(_counted(source, source.quantiles_[0])[0], split(float(len(knots))), split(knots))
    return Quantile.of(f"quantile_{source.output_distribution}", _table(source), Options(), found, 8)


def _power(source: BaseEstimator) -> Scaler:
    power, kind = source.lambdas_.astype(np.float64), source.method.replace("-", "_")
    anchor, std = np.zeros_like(power), np.ones_like(power)
    if source.standardize:
        # The anchor is the logarithm at which the transform has its mean. Only this private attribute holds that.
        mean, std = source._scaler.mean_, source._scaler.scale_
        rate = power - 2 * ((mean < 0) & (kind == "yeo_johnson"))
        rate = np.where(rate == 0, 1e-19, rate)
        growth = np.maximum(rate * mean, -1 + 2.0**-53)
        anchor, std = np.log1p(growth) / rate, std / (1 + growth)
    count, zeros, *rest = _counted(source, 0, power, anchor, 0, std)
    return Power.of(kind, _table(source), PowerOptions(source.standardize), Powers(count, zeros, zeros, *rest), 8)


def _passes_through(step: object) -> bool:
    """A fitted ColumnTransformer holds "passthrough" as a FunctionTransformer with no function."""
    is_identity = type(step).__name__ == "FunctionTransformer" and getattr(step, "func", True) is None
    return step is None or step == "passthrough" or is_identity


def _pipeline(source: BaseEstimator) -> Scaler:
    steps = [from_sklearn(step) for _, step in source.steps if not _passes_through(step)]
    if not steps:
        raise ValueError("from_sklearn: this Pipeline holds no scaler.")
    return Chain.from_steps(*steps)


def _column_transformer(source: BaseEstimator) -> Scaler:
    if source.transformer_weights or source.sparse_output_:
        raise ValueError(
            "from_sklearn: a ColumnTransformer with transformer_weights or sparse output is not supported."
        )
    steps, scaled = [], []
    kept: list[int] = []
    output: list[int] = []
    for name, step, _ in source.transformers_:
        # Columns can be given as names, masks, slices or functions. Only this private attribute has them resolved.
        group = tuple(int(i) % source.n_features_in_ for i in source._transformer_to_input_indices[name])
        if step == "drop" or not group:
            continue
        output += group
        if _passes_through(step):
            kept += group
        else:
            steps.append(from_sklearn(step))
            scaled.append(group)
    return Columns.of(_table(source), steps, Groups(tuple(scaled), tuple(kept), tuple(output)))


_READERS: dict[str, Callable[[BaseEstimator], Scaler]] = {
    "StandardScaler": _standard,
    "MinMaxScaler": _minmax,
    "MaxAbsScaler": _maxabs,
    "RobustScaler": _robust,
    "QuantileTransformer": _quantile,
    "PowerTransformer": _power,
    "Pipeline": _pipeline,
    "ColumnTransformer": _column_transformer,
    "Transformer": lambda source: source.scaler_,  # from `to_sklearn`
}


def from_sklearn(scaler: BaseEstimator) -> Scaler:
    """The equal of a fitted scikit-learn scaler.

    It takes StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler, QuantileTransformer and PowerTransformer,
    and a Pipeline or ColumnTransformer of them. The columns come out in scikit-learn's order.
    """
    name = type(scaler).__name__
    if name not in _READERS or not type(scaler).__module__.startswith(("sklearn.", "jaxnorm.")):
        raise TypeError(f"from_sklearn: a {name} is not supported. Pass one of {list(_READERS)[:-1]}.")
    if name != "Pipeline" and not hasattr(scaler, "n_features_in_"):
        raise ValueError(f"from_sklearn: this {name} is not fitted. Call its fit first.")
    found = _READERS[name](scaler)
    return found.marked() if isinstance(found, Fitted) else found
