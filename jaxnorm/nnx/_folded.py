"""The two layers of a folded pair.

Folding is right only on the path that was traced, where the first layer's output goes straight to the
norm. So that output travels in a wrapper that only its own `Folded` opens, and any other path raises.
"""

import dataclasses
from collections.abc import Callable
from typing import NoReturn, cast

from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.dtypes import widen
from jaxnorm._math.activations import ActivationName, activate
from jaxnorm.nnx._graph import seen_as


def _refuse(pair: str, what: str) -> NoReturn:
    raise TypeError(
        f"fold: the batch norm at {pair} was folded into the layer before it, but this call {what}. "
        "Use the original model for this path, or fold with an example that takes it."
    )


@dataclasses.dataclass(frozen=True, repr=False)
class OutputOfFoldedLayer:
    """Only the batch norm that was folded into the layer may read this."""

    value: Array
    pair: str

    def _misused(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse(self.pair, "reads that layer's output without the norm")

    def __getattr__(self, name: str) -> object:
        if name in ("shape", "ndim", "dtype"):
            return getattr(self.value, name)
        if name.startswith("_"):
            raise AttributeError(name)
        self._misused()

    def __repr__(self) -> str:
        return f"<output of the layer that holds the folded batch norm {self.pair}: use the original model to read it>"

    __array__ = __getitem__ = __neg__ = __abs__ = __pow__ = __matmul__ = _misused
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _misused


def _guarded(name: str) -> property:
    """The variable keeps its name in the layer's state, but the model's own code cannot take it for the old one."""

    def get(layer: "HoldsNorm") -> NoReturn:
        _refuse(layer.pair, f"reads that layer's {name} (the folded one is `folded_{name}`)")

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
    """Stands where a batch norm was: takes its arguments, and keeps only its activation and dtype.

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
        self, x: OutputOfFoldedLayer, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        if not (self.frozen or (self.use_running_average if use_running_average is None else use_running_average)):
            _refuse(self.pair, "is in training mode")
        if not isinstance(x, OutputOfFoldedLayer) or x.pair != self.pair:
            _refuse(self.pair, "gives the norm another input")
        if self.axis not in (-1, x.value.ndim - 1):
            _refuse(self.pair, "has another rank, so the norm is not over the layer's features")
        y = x.value if self.activation is None else activate(widen(x.value), self.activation)
        return y.astype(self.dtype or x.value.dtype)
