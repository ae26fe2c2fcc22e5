"""A fitted scaler as a layer."""

from __future__ import annotations

from collections.abc import Hashable

from flax import nnx
from jax import Array

from jaxnorm.scalers import Scaler
from jaxnorm.scalers._core.reading import Data
from jaxnorm.scalers._core.storage import form_of, from_arrays, layer_arrays


class ScalerState(nnx.Variable):
    """The variables of `Scale`. They are no `nnx.Param`, so an optimizer leaves them alone."""


class Scale(nnx.Module):
    """Applies a fitted scaler, which is saved with the model.

    To restore a checkpoint, build the layer from `scaler.blank()`: should the checkpoint lack the scaler,
    a call then raises, or under `jit` gives NaN.
    """

    state: nnx.Dict

    def __init__(self, scaler: Scaler) -> None:
        self.refit(scaler)

    def refit(self, scaler: Scaler) -> None:
        """Hold `scaler` from now on, in functions that are already jitted too."""
        arrays = layer_arrays(scaler)
        if getattr(self, "form", None) == form_of(scaler):
            for name, array in arrays.items():
                self.state[name].set_value(array)
        else:
            self.form = form_of(scaler)
            self.state = nnx.Dict({name: ScalerState(array) for name, array in arrays.items()})

    @property
    def scaler(self) -> Scaler:
        return from_arrays(self.form, {name: variable[...] for name, variable in self.state.items()})

    def update(self, chunk: Data, *, axis_name: Hashable = None) -> None:
        """Take `chunk` into the scaler's statistics. This also works under `nnx.jit` and `nnx.scan`."""
        self.refit(self.scaler.update(chunk, axis_name=axis_name))

    def __call__(self, x: Data) -> Array:
        return self.scaler(x)
