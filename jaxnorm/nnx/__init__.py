"""Drop-in replacements for the normalization layers of `flax.nnx`."""

from jaxnorm.nnx._norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.nnx._scale import Scale, ScalerState

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "Scale", "ScalerState"]
