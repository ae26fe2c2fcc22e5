"""A fitted scaler as a layer."""

from __future__ import annotations

from collections.abc import Hashable

from flax import linen
from jax import Array

from jaxnorm.scalers import Scaler
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.storage import form_of, from_arrays, layer_arrays


class Scale(linen.Module):
    """Applies a fitted scaler, which `init` puts in the collection "scalers". `apply` reads only that.

    To refit, replace the layer's entry in the collection by `Scale.variables_of(new_scaler)`.
    A call with `update=True` first takes x into the statistics, and needs `mutable=["scalers"]`.

    Attributes:
        axis_name: A mapped axis over which the data of an update is also spread.
    """

    scaler: Scaler
    axis_name: Hashable = None

    @staticmethod
    def variables_of(scaler: Scaler) -> dict[str, dict[str, Array]]:
        return {"state": layer_arrays(scaler)}

    @linen.compact
    def __call__(self, x: Data, *, update: bool = False) -> Array:
        if not self.is_initializing() and not self.has_variable("scalers", "state"):
            raise ValueError("Scale: the variables hold no scaler. Pass the collection 'scalers' along with 'params'.")
        state = self.variable("scalers", "state", lambda: self.variables_of(self.scaler)["state"])
        scaler = from_arrays(form_of(self.scaler), state.value)
        if update and not self.is_initializing():
            scaler = scaler.update(x, axis_name=self.axis_name)
            state.value = self.variables_of(scaler)["state"]
        return scaler(x)
