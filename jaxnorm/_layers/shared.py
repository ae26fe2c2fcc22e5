"""The rules that all layers share."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypedDict

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.checks import Checks, numeric
from jaxnorm._arrays.compiled import NonNegative
from jaxnorm._arrays.inputs import Data
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups


class FlaxLayer(Protocol):
    """The options that every norm of Flax has, in both APIs."""

    @property
    def epsilon(self) -> float | Array: ...
    @property
    def dtype(self) -> DTypeLike | None: ...
    @property
    def axis_name(self) -> Hashable: ...
    @property
    def axis_index_groups(self) -> IndexGroups | None: ...


class Layer(FlaxLayer, Protocol):
    """The options that every layer of ours has."""

    @property
    def activation(self) -> ActivationName | None: ...


class Extras(NamedTuple):
    """The arrays that a layer's call may have beside x."""

    mask: Data | None = None
    shortcut: Data | None = None
    gate: Data | None = None
    residual: Data | None = None

    @classmethod
    def among(cls, keywords: Mapping[str, object]) -> Extras:
        return cls._make(map(keywords.get, cls._fields))


class PassedOn(TypedDict):
    """The keyword arguments that go unchanged from a layer to its function."""

    epsilon: NonNegative
    axis_name: Hashable
    axis_index_groups: IndexGroups | None
    activation: ActivationName | None
    mask: Data | None
    shortcut: Data | None


def passed_on(layer: Layer, extras: Extras, initializing: bool = False) -> PassedOn:
    """The example that linen initializes with is not mapped over `axis_name`."""
    return PassedOn(
        epsilon=layer.epsilon,
        axis_name=None if initializing else layer.axis_name,
        axis_index_groups=layer.axis_index_groups,
        activation=layer.activation,
        mask=extras.mask,
        shortcut=extras.shortcut,
    )


def default_scale_init(key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> Array:
    """Ones, or zeros in a layer that is `zero_centered`. Either way γ starts at 1."""
    return jax.nn.initializers.ones(key, shape, dtype)


def unflattened(check: Checks, value: Data | None, features: Axes) -> Array | None:
    """A variable in the shape of the feature axes. nnx keeps it flat where there are several."""
    if value is None:
        return None
    array, shape = numeric(value, "a variable"), tuple(check.shape[i] for i in features)
    return array.reshape(shape) if array.shape == (math.prod(shape),) else array


def result_dtype(dtype: DTypeLike | None, *arrays: Data | None) -> DTypeLike:
    """Flax's rule: `dtype`, or else the promotion of the input and the parameters."""
    if dtype is not None:
        return dtype
    promoted = jnp.result_type(*(numeric(a, "an input") for a in arrays if a is not None))
    return promoted if jnp.issubdtype(promoted, jnp.inexact) else jnp.float32
