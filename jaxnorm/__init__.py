"""Normalization for JAX: one formula, hand-derived gradients and fast kernels.

The Flax layers are in `jaxnorm.nnx` and `jaxnorm.linen`.
"""

from jaxnorm import backward, scalers
from jaxnorm._check import check_gradients
from jaxnorm._decorrelate import Whitening, decorrelated_batch_norm
from jaxnorm._kernels import Choice, explain, use_implementation
from jaxnorm._local import local_response_norm
from jaxnorm._moments import Moments
from jaxnorm._normalize import (
    add_layer_norm,
    add_rms_norm,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    moments,
    normalize,
    rms_norm,
)
from jaxnorm._unit import unit_norm
from jaxnorm._weights import weight_norm, weight_standardization

__all__ = [
    "Choice",
    "Moments",
    "Whitening",
    "add_layer_norm",
    "add_rms_norm",
    "backward",
    "batch_norm",
    "check_gradients",
    "decorrelated_batch_norm",
    "explain",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "moments",
    "normalize",
    "rms_norm",
    "scalers",
    "unit_norm",
    "use_implementation",
    "weight_norm",
    "weight_standardization",
]
