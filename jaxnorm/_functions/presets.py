"""The famous norms without state. Each says what its sets are, and calls the one normalization."""

from __future__ import annotations

from collections.abc import Hashable

from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axes, Axis, others
from jaxnorm._arrays.checks import Checks, numeric
from jaxnorm._arrays.compiled import NonNegative, compiled
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.errors import bad_type, bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.normalize import Options, Sets, normalize_sets, output
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups


def _gain(scale: Data | None, zero_centered: bool) -> Data | None:
    return 1 + widen(numeric(scale, "scale")) if zero_centered and scale is not None else scale


@compiled
def layer_norm(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axis = -1,
    epsilon: NonNegative = 1e-6,
    zero_centered: bool = False,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Array:
    """Normalize each sample over its features: S_i spans `axis`.

    `scale` and `bias` have the shape of those axes. In every preset they may instead have x's rank
    and broadcast. With `zero_centered`, γ is 1 + `scale`. The other arguments are those of `normalize`.
    Ba et al. 2016, arXiv:1607.06450.

    >>> print(jn.layer_norm([[1.0, 3.0], [10.0, 30.0]], bias=[0.0, 5.0]).round(3))
    [[-1.  6.]
     [-1.  6.]]
    """
    features = Checks.of(x).axes(axis)
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return output(normalize_sets(x, Sets(features, features), _gain(scale, zero_centered), bias, options))


@compiled
def rms_norm(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axis = -1,
    epsilon: NonNegative = 1e-6,
    zero_centered: bool = False,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Array:
    """Layer norm without the mean: y = γ · x / √(mean(x²) + ε) + β.

    With `gate`, it is the gated RMS norm of Mamba-2. Zhang and Sennrich 2019, arXiv:1910.07467.

    >>> print(jn.rms_norm([1.0, 7.0]).round(3))
    [0.2 1.4]
    """
    features = Checks.of(x).axes(axis)
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return output(normalize_sets(x, Sets(features, features, center=False), _gain(scale, zero_centered), bias, options))


def _add_and_normalize(
    x: Data, residual: Data | None, sets: Sets, scale: Data | None, bias: Data | None, options: Options
) -> tuple[Array, Array]:
    if residual is None:
        raise bad_type("residual is None. Without one, call layer_norm or rms_norm.")
    outputs = normalize_sets(x, sets, scale, bias, options, residual=Checks.of(x).same_shape(residual, "residual"))
    assert outputs.summed is not None
    return output(outputs), outputs.summed


@compiled
def add_layer_norm(
    x: Data,
    residual: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axis = -1,
    epsilon: NonNegative = 1e-6,
    zero_centered: bool = False,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> tuple[Array, Array]:
    """`(layer_norm(x + residual), x + residual)` in one pass over memory.

    >>> y, total = jn.add_layer_norm([1.0, 2.0], [0.0, 3.0])
    >>> print(y.round(3), total)
    [-1.  1.] [1. 5.]
    """
    features = Checks.of(x).axes(axis)
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return _add_and_normalize(x, residual, Sets(features, features), _gain(scale, zero_centered), bias, options)


@compiled
def add_rms_norm(
    x: Data,
    residual: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    axis: Axis = -1,
    epsilon: NonNegative = 1e-6,
    zero_centered: bool = False,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> tuple[Array, Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass over memory."""
    features = Checks.of(x).axes(axis)
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    sets = Sets(features, features, center=False)
    return _add_and_normalize(x, residual, sets, _gain(scale, zero_centered), bias, options)


def _within_sample(check: Checks, features: Axes) -> Axes:
    """All axes but the batch and the features."""
    if 0 in features:
        raise bad_value(
            f"the features are on axis 0 of shape {check.shape}, which is the batch. "
            "Add a batch axis with x[None], or name another feature axis."
        )
    return others(check.rank, (0, *features))


@compiled
def instance_norm(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    feature_axis: Axis = -1,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Array:
    """Normalize each channel of each sample: S_i spans all axes but the first and `feature_axis`.

    `scale` and `bias` have shape `(channels,)`. Ulyanov et al. 2016, arXiv:1607.08022.

    >>> print(jn.instance_norm([[[1.0, 10.0], [3.0, 30.0]]]).round(3))
    [[[-1. -1.]
      [ 1.  1.]]]
    """
    check = Checks.of(x)
    features = check.axes(feature_axis, "feature_axis")
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return output(normalize_sets(x, Sets(_within_sample(check, features), features), scale, bias, options))


def _across_group(check: Checks, axis: Axis | None, feature_axis: int) -> Axes:
    """The axes that a group's set spans beside the channels."""
    channels = feature_axis % check.rank
    if axis is None:
        return _within_sample(check, (channels,)) if check.rank > 1 else ()
    if channels not in check.axes(axis):
        raise bad_value(f"the reduced axes {axis} must include the feature axis, {feature_axis}. Add it.")
    return tuple(i for i in check.axes(axis) if i != channels)


def group_sets(check: Checks, num_groups: int, feature_axis: int, axis: Axis | None, center: bool) -> Sets:
    channels = check.one_axis(feature_axis, "feature_axis")
    check.groups(num_groups, channels)
    return Sets(_across_group(check, axis, feature_axis), (channels,), center, num_groups)


@compiled
def group_norm(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    num_groups: int,
    feature_axis: int = -1,
    axis: Axis | None = None,
    center: bool = True,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
    gate: Data | None = None,
    gate_first: bool = False,
) -> Array:
    """Normalize groups of adjacent channels in each sample.

    S_i spans one of `num_groups` groups on `feature_axis`, and the other axes in `axis`: by default
    all but the first. `scale` and `bias` have shape `(channels,)`. Wu and He 2018, arXiv:1803.08494.

    With `center=False` it is grouped RMS norm. Mamba-2 takes that for each token, which is `axis=-1`.

    >>> print(jn.group_norm([[1.0, 3.0, 10.0, 30.0]], num_groups=2).round(3))
    [[-1.  1. -1.  1.]]
    """
    sets = group_sets(Checks.of(x), num_groups, feature_axis, axis, center)
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut, gate, gate_first)
    return output(normalize_sets(x, sets, scale, bias, options))
