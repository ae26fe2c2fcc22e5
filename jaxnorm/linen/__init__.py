"""Drop-in replacements for the normalization layers of `flax.linen`, and tools for whole models."""

from jaxnorm.linen._batch import BatchNorm, DecorrelatedBatchNorm
from jaxnorm.linen._convert import convert, freeze, use_batch_statistics
from jaxnorm.linen._diagnose import diagnose
from jaxnorm.linen._fold import fold
from jaxnorm.linen._local_response import LocalResponseNorm
from jaxnorm.linen._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.linen._recalibrate import recalibrate
from jaxnorm.linen._scale import Scale

__all__ = [
    "BatchNorm",
    "LayerNorm",
    "RMSNorm",
    "GroupNorm",
    "InstanceNorm",
    "LocalResponseNorm",
    "DecorrelatedBatchNorm",
    "Scale",
    "convert",
    "diagnose",
    "recalibrate",
    "freeze",
    "use_batch_statistics",
    "fold",
]
