"""What folding a whole model takes in both APIs: the checks of a pair, and the guard on its output.

Folding is right only on the path that was traced, where the first layer's output goes straight to the
norm. So that output travels in a wrapper that only its own norm opens, and any other path raises.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.folding import fold
from jaxnorm._layers.report import Report, Reporter
from jaxnorm._math.activations import ActivationName, activate

Model = TypeVar("Model")

_TOLERANCE = 1e-3  # Of the largest output, in float32. Half precision gets a few of its own roundings.

NOT_REACHED = "the example does not reach it"
NOT_PAIRED = "it is not the one reader of a plain {linear} or Conv, with both called once"
SUBCLASS = "is a subclass, which may do anything with its weights"


class NormCall(NamedTuple):
    input_dtype: np.dtype
    output_dtype: np.dtype
    obstacle: str | None

    @classmethod
    def of(cls, x: Array, y: Array, axis: int, mask: object) -> "NormCall":
        obstacle = None if axis in (-1, x.ndim - 1) else "it is not over the last axis"
        return cls(x.dtype, y.dtype, obstacle if mask is None else "it has a mask")

    @property
    def changed_dtype(self) -> np.dtype | None:
        return None if self.output_dtype == self.input_dtype else self.output_dtype


class Pair(NamedTuple):
    linear: str
    norm: str
    call: NormCall


def own_function(options: Mapping[str, object], promote_dtype: object) -> str | None:
    """Says so if a layer's options replace a part of its formula."""
    plain = {
        "dot_general": lax.dot_general,
        "conv_general_dilated": lax.conv_general_dilated,
        "promote_dtype": promote_dtype,
        "dot_general_cls": None,
        "conv_general_dilated_cls": None,
    }
    return next(
        (f"has its own {name}" for name, usual in plain.items() if options.get(name) not in (None, usual)), None
    )


def in_training(path: str, fix: str) -> ValueError:
    return ValueError(f"fold: the batch norm at {path} is in training mode. {fix}")


class Folding(NamedTuple):
    """A pair's new weights, in the layer's dtype, and what they came from."""

    kernel: Array
    bias: Array
    mean: Array
    var: Array
    epsilon: float

    @classmethod
    def of(cls, kernel: Array, bias: Array | None, norm: Mapping[str, Array], epsilon: float) -> "Folding":
        """`norm` holds the batch norm's variables. Layers that are stacked for `scan` have them on leading axes."""
        each = functools.partial(fold, epsilon=epsilon)
        for _ in range(norm["mean"].ndim - 1):
            each = jax.vmap(each)  # type: ignore[assignment]
        new_kernel, new_bias = (a.astype(kernel.dtype) for a in each(kernel, bias, norm, norm))
        return cls(new_kernel, new_bias, norm["mean"], norm["var"], epsilon)

    def rounding(self, call: NormCall) -> float:
        return max(float(jnp.finfo(dtype).eps) for dtype in (call.input_dtype, self.kernel.dtype))

    def loses_precision(self, call: NormCall) -> bool:
        """The folded weights are rounded before the mean cancels, so their error grows with the mean over σ."""
        offset = np.abs(np.asarray(self.mean, float)) / np.sqrt(np.asarray(self.var, float) + self.epsilon)
        overflows = not all(jnp.isfinite(a.astype(call.input_dtype)).all() for a in (self.kernel, self.bias))
        return overflows or self.rounding(call) * offset.max() > max(4 * self.rounding(call), _TOLERANCE)


def _with_noise(value: object) -> object:
    """An example such as zeros could hide a difference, so floating inputs are also tried with noise."""
    if isinstance(value, Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating):
        return value + np.random.default_rng(0).uniform(0.5, 1.5, value.shape).astype(value.dtype)
    return value


def _agree(got: list[np.ndarray], want: list[np.ndarray], tolerance: float) -> bool:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        size = np.abs(b).max(initial=0, where=np.isfinite(b))
        return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True)

    return len(got) == len(want) and all(map(close, got, want))


def fold_what_is_safe(
    foldings: Mapping[Pair, Folding],
    left_alone: dict[str, str],
    folded: Callable[[Sequence[Pair]], Model],
    run: Callable[..., object],
    example: tuple[Sequence[object], Mapping[str, object]],
    report: Reporter,
) -> Model:
    """`folded` with those pairs that keep the result of `run(model, *args, **kwargs)` on the example."""
    imprecise = [pair for pair, folding in foldings.items() if folding.loses_precision(pair.call)]
    left_alone = left_alone | {pair.norm: "the folded weights would lose too much in their dtype" for pair in imprecise}
    pairs = [pair for pair in foldings if pair not in imprecise]
    tolerance = max([_TOLERANCE, *(8 * foldings[pair].rounding(pair.call) for pair in pairs)])

    def outputs(chosen: Sequence[Pair]) -> list[np.ndarray]:
        model = folded(chosen)
        with jax.default_matmul_precision("highest"):
            results = [run(model, *args, **kwargs) for args, kwargs in (example, jax.tree.map(_with_noise, example))]
        return [np.asarray(leaf).astype(complex) for leaf in jax.tree.leaves(results)]

    want = outputs([]) if pairs else []

    def keeps_the_function(chosen: list[Pair]) -> bool:
        try:
            return _agree(outputs(chosen), want, tolerance)
        except Exception:  # The model's own code stumbles over the guarded output, or misses the old weights.
            return False

    if pairs and not keeps_the_function(pairs):
        candidates, pairs = pairs, []
        for pair in candidates:
            if keeps_the_function([*pairs, pair]):
                pairs.append(pair)
            else:
                left_alone[pair.norm] = "the folded model did not reproduce the original's output"
    report(Report("fold", [pair.norm for pair in pairs], left_alone))
    return folded(pairs)


def refuse(pair: str, what: str) -> NoReturn:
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
        refuse(self.pair, "reads that layer's output without the norm")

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


def opened(
    x: object,
    pair: str,
    *,
    infers: bool,
    axis: int,
    activation: ActivationName | None,
    dtype: DTypeLike | None,
    shortcut: Data | None,
) -> Array:
    """What is left of a folded batch norm: its shortcut, its activation and its dtype."""
    if not infers:
        refuse(pair, "is in training mode")
    if not isinstance(x, OutputOfFoldedLayer) or x.pair != pair:
        refuse(pair, "gives the norm another input")
    if axis not in (-1, x.value.ndim - 1):
        refuse(pair, "has another rank, so the norm is not over the layer's features")
    z = widen(x.value)
    if shortcut is not None:
        z += Checks(z.shape).same_shape(shortcut, "shortcut").astype(z.dtype)
    return activate(z, activation).astype(dtype or x.value.dtype)
