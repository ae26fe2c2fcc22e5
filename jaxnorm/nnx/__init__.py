"""Drop-in replacements for the normalization layers of `flax.nnx`, and tools for whole models."""

from jaxnorm.nnx._batch import BatchNorm, DecorrelatedBatchNorm
from jaxnorm.nnx._fold import Folded, fold
from jaxnorm.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.nnx._scale import Scale, ScalerState
from jaxnorm.nnx._surgery import convert, freeze, recalibrate

__all__ = [
    "BatchNorm",
    "DecorrelatedBatchNorm",
    "Folded",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "Scale",
    "ScalerState",
    "convert",
    "fold",
    "freeze",
    "recalibrate",
]
