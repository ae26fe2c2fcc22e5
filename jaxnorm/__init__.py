"""Normalization for JAX: one formula, hand-derived gradients and fast kernels.

The Flax layers are in `jaxnorm.nnx` and `jaxnorm.linen`.
"""

from jaxnorm import backward, scalers
from jaxnorm._functions.batch import batch_norm
from jaxnorm._functions.benchmark import Timings, benchmark
from jaxnorm._functions.decorrelated import Whitening, decorrelated_batch_norm
from jaxnorm._functions.explain import explain
from jaxnorm._functions.gradient_check import Disagreement, GradientErrors, check_gradients
from jaxnorm._functions.local_response import local_response_norm
from jaxnorm._functions.moments import Moments, moments
from jaxnorm._functions.normalize import normalize
from jaxnorm._functions.presets import add_layer_norm, add_rms_norm, group_norm, instance_norm, layer_norm, rms_norm
from jaxnorm._functions.segments import segment_norm
from jaxnorm._functions.spectral import spectral_norm
from jaxnorm._functions.unit import unit_norm
from jaxnorm._functions.weights import weight_norm, weight_standardization
from jaxnorm._kernels.choose import Choice, use_implementation
from jaxnorm._layers.diagnosis import Diagnosis, Finding
from jaxnorm._layers.report import Report

__version__ = "0.2.0"

__all__ = [
    "normalize",
    "batch_norm",
    "layer_norm",
    "rms_norm",
    "group_norm",
    "instance_norm",
    "add_layer_norm",
    "add_rms_norm",
    "segment_norm",
    "local_response_norm",
    "decorrelated_batch_norm",
    "Whitening",
    "weight_norm",
    "weight_standardization",
    "spectral_norm",
    "unit_norm",
    "moments",
    "Moments",
    "benchmark",
    "Timings",
    "explain",
    "Choice",
    "use_implementation",
    "check_gradients",
    "GradientErrors",
    "Disagreement",
    "Diagnosis",
    "Finding",
    "Report",
    "backward",
    "scalers",
]
