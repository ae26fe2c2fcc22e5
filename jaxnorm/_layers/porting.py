"""Norms from PyTorch and Keras, read without importing either."""

import math
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, Protocol, TypeAlias, cast, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Shape
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.inputs import Data, as_array


@runtime_checkable
class TorchModule(Protocol):
    training: bool

    def state_dict(self) -> Mapping[str, Data]: ...


@runtime_checkable
class KerasLayer(Protocol):
    def get_weights(self) -> Sequence[Data]: ...
    def get_config(self) -> Mapping[str, object]: ...
    def get_build_config(self) -> Mapping[str, Shape] | None: ...


TorchSource: TypeAlias = TorchModule | Mapping[str, Data]
KerasSource: TypeAlias = KerasLayer | Mapping[str, Data] | Sequence[Data]


class Port(NamedTuple):
    """A layer in Flax's terms."""

    features: Shape | None  # the shape of γ, if the source shows it
    options: dict[str, object]
    arrays: dict[str, Array]
    training: bool | None = None


# For each of Flax's classes: the source's classes, and its names for γ, β, the mean and the variance.
_FLAX = ("scale", "bias", "mean", "var")
_TORCH = {
    "BatchNorm": (("_BatchNorm",), ("weight", "bias", "running_mean", "running_var")),
    "LayerNorm": (("LayerNorm",), ("weight", "bias")),
    "RMSNorm": (("RMSNorm",), ("weight",)),
    "GroupNorm": (("GroupNorm",), ("weight", "bias")),
    "InstanceNorm": (("_InstanceNorm",), ("weight", "bias")),
}
_KERAS = {
    "BatchNorm": (("BatchNormalization",), ("gamma", "beta", "moving_mean", "moving_variance")),
    "LayerNorm": (("LayerNormalization",), ("gamma", "beta")),
    "RMSNorm": (("RMSNormalization",), ("scale",)),
    "GroupNorm": (("GroupNormalization",), ("gamma", "beta")),
    "InstanceNorm": (("GroupNormalization",), ("gamma", "beta")),
}


def kind_of(cls: type) -> str:
    """The name of the Flax class that a layer of ours extends."""
    return next(
        base.__name__ for base in cls.__mro__ if base.__module__.startswith("flax.") and base.__name__ in _TORCH
    )


def _check_class(caller: str, source: object, kind: str, names: Sequence[str], method: str, library: str) -> None:
    cls = type(source)
    if not any(base.__name__ in names and library in base.__module__ for base in cls.__mro__):
        raise TypeError(
            f"{caller}: a {cls.__name__} is not {library}'s own layer for {kind}. "
            "If it computes the same, pass its arrays and its ε instead."
        )
    if not getattr(cls, method).__module__.removeprefix("tf_").startswith(library):
        raise TypeError(
            f"{caller}: {cls.__name__} has a {method} of its own. If it computes the same, pass its arrays."
        )


def _array(value: Data, caller: str) -> Array:
    is_tensor = hasattr(value, "detach")  # NumPy cannot read a tensor that has a gradient or is in bfloat16.
    return widen(jnp.asarray(as_array(value.tolist() if is_tensor and hasattr(value, "tolist") else value, caller)))


def _port(caller: str, kind: str, given: Mapping[str, Data], names: Sequence[str], features: Shape | None) -> Port:
    known = {*names, "num_batches_tracked"} if kind == "BatchNorm" else {*names}
    if given.keys() - known or any(given.get(name) is None for name in names[2:]):
        raise ValueError(
            f"{caller}: got the arrays {list(given)}. Pass one layer's {tuple(names)}, "
            "of which the scale and the bias are optional."
        )
    found = {name: _array(given[name], caller) for name in names if given.get(name) is not None}
    shapes = {name: a.shape for name, a in found.items()}
    features = next(iter(shapes.values()), features)
    most_axes = math.inf if kind in ("LayerNorm", "RMSNorm") else 1
    if len(set(shapes.values())) > 1 or (features is not None and not 1 <= len(features) <= most_axes):
        raise ValueError(f"{caller}: the arrays have shapes {shapes}. Each needs one value a channel.")
    arrays = {ours: found[name] for ours, name in zip(_FLAX, names, strict=False) if name in found}
    options: dict[str, object] = {"use_scale": "scale" in arrays}
    if kind != "RMSNorm":
        options["use_bias"] = "bias" in arrays
    if features is not None and len(features) > 1:
        options |= dict.fromkeys(("reduction_axes", "feature_axes"), tuple(range(-len(features), 0)))
    return Port(features, options, arrays)


def _only_for(caller: str, kind: str, wanted: str, name: str, is_given: bool) -> None:
    if is_given and kind != wanted:
        raise TypeError(f"{caller}: {name} is a setting of {wanted}, and not of {kind}.")


def from_torch(
    kind: str, source: TorchSource, momentum: float | EllipsisType | None, eps: float | None, num_groups: int | None
) -> Port:
    _only_for("from_torch", kind, "BatchNorm", "momentum", momentum is not ...)
    _only_for("from_torch", kind, "GroupNorm", "num_groups", num_groups is not None)
    (classes, names), settings, features, training = _TORCH[kind], dict[str, object](), None, None
    if isinstance(source, TorchModule):
        _check_class("from_torch", source, kind, classes, "forward", "torch")
        settings, training, source = vars(source), source.training, source.state_dict()
        size = next(settings[name] for name in ("normalized_shape", "num_features", "num_channels") if name in settings)
        features = tuple(np.atleast_1d(cast(int, size)).tolist())
        if features == (0,):
            raise ValueError("from_torch: the layer is lazy, and has no size yet. Call it once.")
    if kind == "BatchNorm" and settings and "running_mean" not in source:
        raise ValueError(
            "from_torch: with track_running_stats=False there are no statistics to port. "
            "Build a BatchNorm, and pass the model to use_batch_statistics."
        )
    if kind == "InstanceNorm" and "running_mean" in source:
        raise ValueError(
            "from_torch: an instance norm with running statistics evaluates as a batch norm does, and ours cannot. "
            "For evaluation alone, pass its state to BatchNorm.from_torch."
        )
    port = _port("from_torch", kind, source, names, features)._replace(training=training)
    # For RMS norm PyTorch takes the machine ε of its arithmetic, which is float32 for half precision too.
    is_double = "64" in str(getattr(source.get("weight"), "dtype", ""))
    default = (
        float(np.finfo(np.float64 if is_double and training is not None else np.float32).eps)
        if kind == "RMSNorm"
        else 1e-5
    )
    port.options["epsilon"] = next(a for a in (eps, settings.get("eps"), default) if a is not None)
    if kind == "BatchNorm":
        rate = cast(float | None, settings.get("momentum", 0.1)) if isinstance(momentum, EllipsisType) else momentum
        if rate is None:
            raise ValueError(
                "from_torch: momentum=None, a cumulative average, has no counterpart. "
                "Pass a number, and use recalibrate."
            )
        # PyTorch's momentum weights the new value, and its running variance is unbiased.
        port.options.update(momentum=1 - rate, unbiased=True)
    if kind == "GroupNorm":
        if (groups := num_groups or settings.get("num_groups")) is None:
            raise TypeError("from_torch: the state does not say how many groups there are. Pass num_groups.")
        port.options["num_groups"] = groups
    return port


class KerasSettings(NamedTuple):
    """What the user passed. None stands for the layer's own setting, or else Keras's default."""

    momentum: float | None
    epsilon: float | None
    scale: bool | None
    center: bool | None
    groups: int | None


def _keras_axes(kind: str, axis: int | Sequence[int]) -> dict[str, object]:
    if kind in ("LayerNorm", "RMSNorm"):
        axes = axis if isinstance(axis, int) else tuple(axis)
        return {"reduction_axes": axes, "feature_axes": axes}
    return {{"BatchNorm": "axis", "GroupNorm": "feature_axis", "InstanceNorm": "feature_axes"}[kind]: axis}


def _keras_config(kind: str, layer: KerasLayer, has_axis_name: bool) -> tuple[dict[str, object], Shape]:
    """The layer's settings, and the shape of its features."""
    _check_class("from_keras", layer, kind, _KERAS[kind][0], "call", "keras")
    config, built = dict(layer.get_config()), layer.get_build_config()
    if not built:
        raise ValueError("from_keras: the layer is not built, so it has no weights. Call it once.")
    refused = {
        "rms_scaling": "divides by the centred deviation without subtracting the mean, which no layer of ours does",
        "renorm": "keeps statistics of its own, which ours does not",
        "synchronized": None if has_axis_name else "pools over devices. Pass the axis_name that does so here",
    }
    for name, reason in refused.items():
        if config.get(name) and reason:
            raise ValueError(f"from_keras: with {name}=True, the layer {reason}.")
    shape = built["input_shape"]
    axes = np.atleast_1d(cast(int, config["axis"])) % len(shape)
    # Keras counts from the front once it is built. From the end, the last axis stays last at any rank.
    last = list(axes) == list(range(len(shape) - len(axes), len(shape)))
    axes = (axes - len(shape) * last).tolist()
    return config | {"axis": axes[0] if len(axes) == 1 else axes}, tuple(shape[i] for i in axes)


def from_keras(kind: str, source: KerasSource, passed: KerasSettings, has_axis_name: bool) -> Port:
    _only_for("from_keras", kind, "BatchNorm", "momentum", passed.momentum is not None)
    _only_for("from_keras", kind, "GroupNorm", "groups", passed.groups is not None)
    names, features = _KERAS[kind][1], None
    groups, epsilon = 32 if kind == "GroupNorm" else -1, 1e-6 if kind == "RMSNorm" else 1e-3
    settings: dict[str, object] = {
        "momentum": 0.99,
        "epsilon": epsilon,
        "scale": True,
        "center": True,
        "groups": groups,
    }
    if isinstance(source, KerasLayer):
        config, features = _keras_config(kind, source, has_axis_name)
        settings, source = settings | config, source.get_weights()
    settings |= {name: a for name, a in passed._asdict().items() if a is not None}
    if not isinstance(source, Mapping):
        used = [
            name for name, flag in zip(names, (settings["scale"], settings["center"], True, True), strict=False) if flag
        ]
        if len(source) != len(used):
            raise ValueError(f"from_keras: got {len(source)} arrays for {used}. Pass the layer's scale and center too.")
        source = dict(zip(used, source, strict=True))
    port = _port("from_keras", kind, source, names, features)
    port.options.update(
        _keras_axes(kind, cast(int, settings["axis"])) if "axis" in settings else {}, epsilon=settings["epsilon"]
    )
    if kind == "BatchNorm":
        port.options.update(momentum=settings["momentum"], unbiased=False)
    if kind == "GroupNorm":
        each_alone = settings["groups"] == -1
        port.options.update(num_groups=None if each_alone else settings["groups"], group_size=1 if each_alone else None)
    if kind == "InstanceNorm" and settings["groups"] not in (-1, *(port.features or ())):
        raise ValueError(
            f"from_keras: with groups={settings['groups']} it is no instance norm. Use GroupNorm.from_keras."
        )
    return port
