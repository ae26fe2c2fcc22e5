"""A fitted scaler as a layer."""

from __future__ import annotations

import jax.numpy as jnp
from flax import linen
from jax import Array

from jaxnorm._arrays.inputs import Data
from jaxnorm.scalers import Scaler
from jaxnorm.scalers._storage import form_of, from_arrays, to_arrays


class Scale(linen.Module):
    """Applies a fitted scaler, which `init` puts in the collection "scalers". `apply` reads only that.

    To refit, replace the layer's entry in the collection by `Scale.variables_of(new_scaler)`.
    """

    scaler: Scaler

    @staticmethod
    def variables_of(scaler: Scaler) -> dict[str, dict[str, Array]]:
        return {"state": {name: jnp.asarray(a) for name, a in to_arrays(scaler).items()}}

    @linen.compact
    def __call__(self, x: Data) -> Array:
        if not self.is_initializing() and not self.has_variable("scalers", "state"):
            raise ValueError("Scale: the variables hold no scaler. Pass the collection 'scalers' along with 'params'.")
        state = self.variable("scalers", "state", lambda: self.variables_of(self.scaler)["state"])
        return from_arrays(form_of(self.scaler), state.value)(x)
