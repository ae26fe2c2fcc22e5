"""Let scalers that were pickled with jaxnorm 0.1 open. Their state is unchanged, but they name classes that moved."""

import sys
import types

from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._core.table import Table


class _ByKind(Scaler):
    """It stands for a class that served several kinds, and becomes the class of its own kind."""

    def __setstate__(self, fields: dict[str, object]) -> None:
        object.__setattr__(self, "__class__", Scaler.kinds[str(fields["kind"])])
        vars(self).update(fields)


for _name in ("_affine", "_pointwise", "_table"):
    _module = sys.modules[f"jaxnorm.scalers.{_name}"] = types.ModuleType(f"jaxnorm.scalers.{_name}")
    vars(_module).update(Affine=_ByKind, Log=_ByKind, Clip=_ByKind, Table=Table)
