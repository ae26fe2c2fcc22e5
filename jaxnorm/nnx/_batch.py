"""The norms with running statistics. These only fetch and store variables."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from flax import nnx
from jax import Array

from jaxnorm._decorrelate import Whitening
from jaxnorm._inputs import Data
from jaxnorm._layers import batch, porting
from jaxnorm._moments import Moments
from jaxnorm.nnx._norms import Norm


def _store(variable: nnx.Variable, value: Array) -> None:
    """A statistic that was cast to half precision, where its average would stall, becomes float32."""
    if variable.dtype.itemsize < 4:
        variable.set_value(value)
    else:
        variable[...] = value


def infers(layer: Any, use_running_average: bool | None) -> bool:
    """Whether a call uses the running statistics."""
    choices = (getattr(layer, "frozen", False) or None, use_running_average, layer.use_running_average)
    choice = next((choice for choice in choices if choice is not None), None)
    if choice is None:
        raise ValueError(
            f"{type(layer).__name__}: use_running_average is None. Pass it to the constructor or the call, "
            "or set it with train(), eval() or nnx.view."
        )
    return choice


class BatchNorm(Norm, nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with more options.

    Args:
        activation: "relu", "silu" or "gelu", applied in the same pass.
        unbiased: Track the unbiased variance, as the paper and PyTorch do. The output still uses the biased one.
        ghost_batch_size: Normalize each this many samples on their own. The running statistics follow their average.
        renorm: Batch renormalization: correct the output towards the running statistics, by a factor of
            at most `r_max` and a shift of at most `d_max`.
    """

    frozen: bool = False  # set by `freeze`
    tally: nnx.Variable  # each channel's count, only while `recalibrate` runs

    def __init__(
        self,
        num_features: int,
        *,
        unbiased: bool = False,
        ghost_batch_size: int | None = None,
        renorm: bool = False,
        r_max: float = 3.0,
        d_max: float = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, **kwargs)
        self.unbiased, self.ghost_batch_size = unbiased, ghost_batch_size
        self.renorm, self.r_max, self.d_max = renorm, r_max, d_max

    def __call__(self, x: Data, use_running_average: bool | None = None, *, mask: Data = None) -> Array:
        x, mean, var, scale, bias = self._fetch(x, "mean", "var", "scale", "bias")
        if infers(self, use_running_average) and "tally" not in vars(self):
            return batch.batch_norm(self, x, scale, bias, mask, Moments(mean, var), "infer", True)[0]
        state = [self.mean, self.var, *([self.tally] if "tally" in vars(self) else [])]
        running, mode = Moments(*(variable[...] for variable in state)), "count" if state[2:] else "train"
        y, running = batch.batch_norm(self, x, scale, bias, mask, running, mode, True)
        for variable, value in zip(state, vars(running).values(), strict=False):
            _store(variable, value)
        return y

    @classmethod
    def _from_port(cls, port: porting.Port, options: dict[str, Any]) -> Self:
        layer = cls(len(port[1]["mean"]), rngs=nnx.Rngs(0), **port[0] | options)
        for name, value in port[1].items():
            getattr(layer, name)[...] = value.astype(getattr(layer, name).dtype)
        return layer

    @classmethod
    def from_torch(
        cls, state: Mapping[str, Data], *, momentum: float | None = 0.1, eps: float = 1e-5, **options: Any
    ) -> Self:
        """From one PyTorch layer's `state_dict()` and its settings. For channels first, also pass `axis=1`."""
        return cls._from_port(porting.from_torch(state, momentum, eps), options)

    @classmethod
    def from_keras(
        cls,
        weights: Mapping[str, Data] | Sequence[Data],
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        scale: bool = True,
        center: bool = True,
        **options: Any,
    ) -> Self:
        """From one Keras layer's `get_weights()`, or its arrays by name, and its settings."""
        return cls._from_port(porting.from_keras(weights, momentum, epsilon, scale, center), options)


class DecorrelatedBatchNorm(Norm):
    """`jaxnorm.decorrelated_batch_norm` with γ, β, a running mean and a running whitening matrix.

    It takes `num_groups`, `method` and `iterations` as that function does, and the options of `flax.nnx.BatchNorm`.
    """

    frozen: bool = False
    use_running_average: bool | None
    set_view = nnx.BatchNorm.set_view

    def __init__(
        self,
        num_features: int,
        *,
        num_groups: int = 1,
        method: str = "zca",
        iterations: int = 5,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activation=activation)
        plain = nnx.BatchNorm(num_features, **kwargs)
        for name, value in vars(plain).items():
            if name != "var" and not name.startswith("_"):
                setattr(self, name, nnx.data(value) if name in ("scale", "bias") else value)
        self.matrix = nnx.BatchStat(batch.identities(num_features, num_groups))
        self.num_groups, self.method, self.iterations = num_groups, method, iterations

    def __call__(self: Any, x: Data, use_running_average: bool | None = None, *, mask: Data = None) -> Array:
        mode = "infer" if infers(self, use_running_average) else "train"
        x, scale, bias = self._fetch(x, "scale", "bias")
        y, running = batch.decorrelated(self, x, scale, bias, mask, Whitening(self.mean[...], self.matrix[...]), mode)
        if mode == "train":
            _store(self.mean, running.mean)
            _store(self.matrix, running.matrix)
        return y
