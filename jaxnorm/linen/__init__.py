"""Drop-in replacements for the normalization layers of `flax.linen`, and tools for their variables."""

from jaxnorm._functions.folding import fold
from jaxnorm.linen._batch import BatchNorm, DecorrelatedBatchNorm
from jaxnorm.linen._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.linen._recalibrate import recalibrate
from jaxnorm.linen._scale import Scale

__all__ = [
    "BatchNorm",
    "DecorrelatedBatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "Scale",
    "fold",
    "recalibrate",
]
