"""Feature scalers. Each function fits and returns a `Scaler`; `zscore` explains the shared arguments."""

from jaxnorm.scalers._affine import maxabs, meannorm, minmax, robust, zscore
from jaxnorm.scalers._chain import chain
from jaxnorm.scalers._pointwise import clip, log
from jaxnorm.scalers._scaler import Scaler
from jaxnorm.scalers._sklearn import from_sklearn
from jaxnorm.scalers._storage import load, save
from jaxnorm.scalers._whiten import whiten

__all__ = [
    "Scaler",
    "chain",
    "clip",
    "from_sklearn",
    "load",
    "log",
    "maxabs",
    "meannorm",
    "minmax",
    "robust",
    "save",
    "whiten",
    "zscore",
]
