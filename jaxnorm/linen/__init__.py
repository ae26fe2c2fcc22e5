"""Drop-in replacements for the normalization layers of `flax.linen`."""

from jaxnorm.linen._norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from jaxnorm.linen._scale import Scale

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "Scale"]
