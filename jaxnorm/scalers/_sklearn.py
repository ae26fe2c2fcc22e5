"""Take over a fitted scikit-learn scaler, by its attributes alone."""

from typing import Any

import numpy as np

from jaxnorm.scalers._affine import Affine, settings
from jaxnorm.scalers._chain import Chain
from jaxnorm.scalers._precise import split
from jaxnorm.scalers._scaler import Scaler
from jaxnorm.scalers._table import Table


def _zscore(s: Any) -> tuple[str, dict[str, Any], Any]:
    # scikit-learn stores the scale 1 for a feature that it holds to be constant.
    std = 0 if s.scale_ is None else np.where((s.scale_ == 1) & (s.var_ < 0.5), 0, s.scale_)
    found = {"mean": 0 if s.mean_ is None else s.mean_, "std": std}
    return "zscore", found, settings(center=s.with_mean, scale=s.with_std)


def _minmax(s: Any) -> tuple[str, dict[str, Any], Any]:
    return "minmax", {"min": s.data_min_, "max": s.data_max_}, settings(s.feature_range[0], s.feature_range[1], s.clip)


def _maxabs(s: Any) -> tuple[str, dict[str, Any], Any]:
    if getattr(s, "clip", False):
        raise ValueError("from_sklearn: maxabs does not clip. Set clip=False, and follow it with scalers.clip.")
    return "maxabs", {"peak": s.max_abs_}, settings()


def _robust(s: Any) -> tuple[str, dict[str, Any], Any]:
    found = {"median": 0 if s.center_ is None else s.center_, "low": 0, "high": 1 if s.scale_ is None else s.scale_}
    return (
        "robust",
        found,
        (*settings(center=s.with_centering, scale=s.with_scaling), *np.divide(s.quantile_range, 100)),
    )


_READERS = {"StandardScaler": _zscore, "MinMaxScaler": _minmax, "MaxAbsScaler": _maxabs, "RobustScaler": _robust}


def from_sklearn(scaler: Any) -> Scaler:
    """The equal of a fitted StandardScaler, MinMaxScaler, MaxAbsScaler or RobustScaler, or a Pipeline of them."""
    name = type(scaler).__name__
    if name == "Pipeline":
        return Chain.from_steps(*(from_sklearn(step) for _, step in scaler.steps if step not in (None, "passthrough")))
    if name not in _READERS:
        raise TypeError(
            f"from_sklearn: a {name} is not supported. Pass one of {list(_READERS)}, or a Pipeline of them."
        )
    if not hasattr(scaler, "n_features_in_"):
        raise ValueError(f"from_sklearn: this {name} is not fitted. Call its fit first.")
    kind, found, options = _READERS[name](scaler)
    shape, names = (scaler.n_features_in_,), getattr(scaler, "feature_names_in_", None)
    seen = ~np.isnan(sum(found.values()))
    found = {"count": getattr(scaler, "n_samples_seen_", 1), **found}
    statistics = {name: split(np.broadcast_to(np.where(seen, a, 0), shape)) for name, a in found.items()}
    return Affine.of(
        kind, Table(shape, (-1,), None if names is None else tuple(names)), statistics, options, np.float64
    )
