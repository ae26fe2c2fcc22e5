"""Spectral normalization of a layer's weights."""

from __future__ import annotations

from jax import Array

from jaxnorm._arrays.checks import WHOLE, numeric
from jaxnorm._arrays.compiled import Rounded, compiled
from jaxnorm._arrays.dtypes import floating, widen
from jaxnorm._arrays.errors import bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._arrays.sharding import left_to_xla
from jaxnorm._math import spectral
from jaxnorm._math.spectral import Singular


def estimate(kernel: Data, u: Data, steps: int) -> tuple[Array, Singular]:
    """The kernel in the working dtype, and its largest singular value."""
    weights, vector = widen(numeric(kernel, "kernel")), numeric(u, "u")
    if weights.ndim < 2 or not weights.size or weights.dtype.kind == "c" or vector.shape != weights.shape[-1:]:
        raise bad_value(
            f"kernel has shape {weights.shape} and u has shape {vector.shape}. "
            "Pass a real kernel with its outputs on the last of two or more axes, and a u of shape (outputs,)."
        )
    if not isinstance(steps, WHOLE) or steps < 1:
        raise bad_value(f"steps is {steps!r}. Pass a whole number of 1 or more.")
    iterate = left_to_xla(lambda weights, u: spectral.iterate(weights, u, steps), weights, like_x=False)
    return weights, iterate(weights, vector.astype(weights.dtype))


@compiled
def spectral_norm(kernel: Rounded, u: Rounded, *, steps: int = 1) -> tuple[Array, Array]:
    """The kernel over its largest singular value σ, and the new `u`. Miyato et al. 2018, arXiv:1802.05957.

    σ is estimated by `steps` of power iteration from `u`, which has shape `(outputs,)`. Start from a random one,
    and pass the result on to the next call: the weights change slowly, so one step a call is enough. The kernel
    has its outputs last, and all other axes count as inputs. No gradient flows through the iteration.

    >>> print(jn.spectral_norm([[3.0, 0.0], [0.0, 4.0]], [1.0, 1.0], steps=30)[0].round(3))
    [[0.75 0.  ]
     [0.   1.  ]]
    """
    (weights, found), given = estimate(kernel, u, steps), floating(numeric(kernel, "kernel"))
    return left_to_xla(spectral.forward, weights, like_x=True)(weights, found).astype(given.dtype), found.u
