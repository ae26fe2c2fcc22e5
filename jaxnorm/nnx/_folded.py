"""The two layers of a folded pair."""

from collections.abc import Callable
from typing import NoReturn, cast

from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._layers.folding import OutputOfFoldedLayer, opened, refuse
from jaxnorm._math.activations import ActivationName
from jaxnorm.nnx._graph import seen_as


def _guarded(name: str) -> property:
    """The variable keeps its name in the layer's state, but the model's own code cannot take it for the old one."""

    def get(layer: "HoldsNorm") -> NoReturn:
        refuse(layer.pair, f"reads that layer's {name} (the folded one is `folded_{name}`)")

    return property(get, lambda layer, value: vars(layer).__setitem__(name, value))


class HoldsNorm(nnx.Module):
    """A Linear or Conv with a batch norm folded into its weights."""

    pair: str
    kernel, bias = _guarded("kernel"), _guarded("bias")
    folded_kernel = property(lambda self: vars(self)["kernel"])
    folded_bias = property(lambda self: vars(self)["bias"])

    def __call__(self, *args: object, **kwargs: object) -> OutputOfFoldedLayer:
        plain = seen_as(self, nnx.Conv if isinstance(self, nnx.Conv) else nnx.Linear)
        return OutputOfFoldedLayer(cast(Callable[..., Array], plain)(*args, **kwargs), self.pair)


class FoldedLinear(HoldsNorm, nnx.Linear):  # type: ignore[misc]
    pass


class FoldedConv(HoldsNorm, nnx.Conv):  # type: ignore[misc]
    pass


class Folded(nnx.Module):
    """Stands where a batch norm was: takes its arguments, and keeps only its shortcut, activation and dtype.

    `fold` makes it. It raises an error in training mode, or on any input but its own layer's output.
    """

    pair: str
    activation: ActivationName | None
    dtype: DTypeLike | None
    axis: int
    frozen: bool
    use_running_average: bool | None

    set_view = nnx.BatchNorm.set_view

    def __call__(
        self,
        x: OutputOfFoldedLayer,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        update_stats: bool = True,
        shortcut: Array | None = None,
    ) -> Array:
        infers = self.frozen or (self.use_running_average if use_running_average is None else use_running_average)
        return opened(
            x,
            self.pair,
            infers=bool(infers),
            axis=self.axis,
            activation=self.activation,
            dtype=self.dtype,
            shortcut=shortcut,
        )
