"""Feature scalers. Each function fits and returns a `Scaler`; `zscore` explains the shared arguments."""

from jaxnorm.scalers._chain import chain
from jaxnorm.scalers._clip import clip
from jaxnorm.scalers._columns import columns
from jaxnorm.scalers._core import old_pickles  # noqa: F401
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.storage import load, save
from jaxnorm.scalers._from_sklearn import from_sklearn
from jaxnorm.scalers._from_statistics import from_statistics
from jaxnorm.scalers._log import log
from jaxnorm.scalers._maxabs import maxabs
from jaxnorm.scalers._meannorm import meannorm
from jaxnorm.scalers._minmax import minmax
from jaxnorm.scalers._power import power
from jaxnorm.scalers._quantile import quantile
from jaxnorm.scalers._robust import robust
from jaxnorm.scalers._running import running
from jaxnorm.scalers._to_sklearn import to_sklearn
from jaxnorm.scalers._whiten import whiten
from jaxnorm.scalers._zscore import zscore

__all__ = [
    "zscore",
    "minmax",
    "maxabs",
    "meannorm",
    "robust",
    "quantile",
    "power",
    "log",
    "clip",
    "whiten",
    "running",
    "chain",
    "columns",
    "from_statistics",
    "Scaler",
    "save",
    "load",
    "from_sklearn",
    "to_sklearn",
]
