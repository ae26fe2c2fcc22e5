"""Local response norm as a layer."""

from __future__ import annotations

from flax import nnx
from jax import Array

from jaxnorm._arrays.errors import called_as
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.local_response import local_response_norm


class LocalResponseNorm(nnx.Module):
    """`jaxnorm.local_response_norm` with these options. It has no variables."""

    def __init__(
        self,
        size: int | tuple[int, int] = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 2.0,
        feature_axis: int = -1,
    ) -> None:
        self.size, self.alpha, self.beta, self.k, self.feature_axis = size, alpha, beta, k, feature_axis

    def __call__(self, x: Data) -> Array:
        with called_as(type(self).__name__):
            return local_response_norm(
                x, size=self.size, alpha=self.alpha, beta=self.beta, k=self.k, feature_axis=self.feature_axis
            )
