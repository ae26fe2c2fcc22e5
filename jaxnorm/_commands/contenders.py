"""One norm on one shape, in jaxnorm and in Flax. The commands and the project's benchmarks all time these."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxnorm.linen


class Case(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    first: bool = False  # channels first
    activation: str | None = None
    inference: bool = False
    groups: int = 32
    mask: str | None = None  # "padding" has size 1 on the channels, and "full" has x's shape
    residual: bool = False

    @property
    def axis(self) -> int:
        return 1 if self.first else -1

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * {"float64": 8, "float32": 4}.get(self.dtype, 2)

    def floor(self, what: str) -> int:
        """The least traffic. "forward" reads x and writes y, and "step" also reads x and dy and writes dx."""
        arrays = {"forward": 4, "step": 8} if self.residual else {"forward": 2, "step": 5}
        return arrays[what] * self.bytes

    @property
    def mask_shape(self) -> tuple[int, ...]:
        channels = self.axis % len(self.shape)
        return tuple(1 if i == channels and self.mask == "padding" else size for i, size in enumerate(self.shape))

    def __str__(self) -> str:
        words = [self.residual and "add +", self.norm, self.activation and f"+ {self.activation}"]
        words += ["×".join(map(str, self.shape)), self.mask and f"{self.mask} mask"]
        words += [{"bfloat16": "bf16", "float16": "f16", "float64": "f64"}.get(self.dtype)]
        words += [self.first and "first", self.inference and "inference"]
        return " ".join(word for word in words if word)

    def arrays(self) -> list[np.ndarray]:
        """dy, x, γ and β in float32. Channels have their own means, as after a convolution."""
        random = np.random.default_rng(0)
        dy, x = random.standard_normal((2, *self.shape), np.float32)
        scale, bias, offset = random.standard_normal((3, self.channels), np.float32)
        x += offset.reshape(-1, *[1] * (len(self.shape) - 2 if self.first else 0))
        return [dy, x, scale, bias]


def arrays(case: Case) -> tuple[Array, Array, Array, Array]:
    """dy, x, γ and β on the default device."""
    dy, x, scale, bias = case.arrays()
    return jnp.asarray(dy, case.dtype), jnp.asarray(x, case.dtype), jnp.asarray(scale), jnp.asarray(bias)


def layer_options(case: Case, ours: bool) -> tuple[str, dict[str, object]]:
    """The class name and constructor options, which linen and nnx share."""
    name = {"rms": "RMSNorm"}.get(case.norm, f"{case.norm.title()}Norm")
    by_norm: dict[str, dict[str, object]] = {
        "batch": {"axis": case.axis, "use_running_average": case.inference},
        "group": {"num_groups": case.groups} | ({"feature_axis": case.axis} if ours else {}),
        "instance": {"feature_axes": case.axis},
    }
    options = by_norm.get(case.norm, {"reduction_axes": case.axis, "feature_axes": case.axis})
    return name, options | {"dtype": case.dtype} | ({"activation": case.activation} if ours else {})


def as_flax_needs(case: Case, call: Callable[[Array], Array], x: Array) -> Array:
    """Flax has no fused activation, and its GroupNorm only takes channels last."""
    moved = case.norm == "group" and case.first
    y = jnp.moveaxis(call(jnp.moveaxis(x, 1, -1)), -1, 1) if moved else call(x)
    if case.activation == "gelu_exact":
        return jax.nn.gelu(y, approximate=False)
    return getattr(jax.nn, case.activation)(y) if case.activation else y


def _reduce_window_form(x: Array, axis: int) -> Array:
    """Local response norm as JAX users write it; Flax has none."""
    window = [5 if i == axis % x.ndim else 1 for i in range(x.ndim)]
    return x / (2 + 1e-4 * lax.reduce_window(x * x, 0.0, lax.add, window, [1] * x.ndim, "SAME")) ** 0.75


def linen_forward(case: Case, library: ModuleType, **more: object) -> Callable[..., Array]:
    """The case as a function of x, γ and β, with the layers of `library`."""
    if case.norm == "local":
        if library is flax.linen:
            return lambda x, *_: _reduce_window_form(x, case.axis)
        return lambda x, *_: jaxnorm.local_response_norm(x, feature_axis=case.axis)
    name, options = layer_options(case, library is jaxnorm.linen)
    layer = getattr(library, name)(**options, **more)
    running = {"mean": jnp.linspace(-1, 1, case.channels), "var": jnp.linspace(1, 2, case.channels)}

    def forward(x: Array, scale: Array, bias: Array, mask: Array | None = None) -> Array:
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": running}

        def call(x: Array) -> Array:
            return layer.apply(variables, x, mask=mask, mutable="batch_stats")[0]

        return as_flax_needs(case, call, x) if library is flax.linen else call(x)

    return forward
