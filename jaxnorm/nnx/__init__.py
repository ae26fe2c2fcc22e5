"""Drop-in replacements for the normalization layers of `flax.nnx`, and tools for whole models."""

from jaxnorm.nnx._batch import BatchNorm, DecorrelatedBatchNorm
from jaxnorm.nnx._convert import convert, freeze, use_batch_statistics
from jaxnorm.nnx._diagnose import diagnose
from jaxnorm.nnx._fold import fold
from jaxnorm.nnx._folded import Folded
from jaxnorm.nnx._local_response import LocalResponseNorm
from jaxnorm.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.nnx._recalibrate import recalibrate
from jaxnorm.nnx._scale import Scale, ScalerState

__all__ = [
    "BatchNorm",
    "LayerNorm",
    "RMSNorm",
    "GroupNorm",
    "InstanceNorm",
    "LocalResponseNorm",
    "DecorrelatedBatchNorm",
    "Scale",
    "ScalerState",
    "convert",
    "diagnose",
    "recalibrate",
    "freeze",
    "use_batch_statistics",
    "fold",
    "Folded",
]
