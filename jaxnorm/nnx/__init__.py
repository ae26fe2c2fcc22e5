"""Drop-in replacements for the normalization layers of `flax.nnx`."""

from jaxnorm.nnx._norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"]
