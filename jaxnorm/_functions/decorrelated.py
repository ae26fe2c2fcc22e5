"""Decorrelated batch norm: whitening as a layer."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._arrays.checks import Checks, in_pieces
from jaxnorm._arrays.compiled import NonNegative, compiled
from jaxnorm._arrays.dtypes import narrow, widen
from jaxnorm._arrays.errors import bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._arrays.pieces import Pieces, centre
from jaxnorm._functions.normalize import Options, Sets, prepare
from jaxnorm._math.activations import ActivationName, activate
from jaxnorm._math.collectives import Devices, IndexGroups
from jaxnorm._math.covariance import covariance
from jaxnorm._math.elementwise import affine, deviation_of, is_live
from jaxnorm._math.inverse_root import newton_inverse_root
from jaxnorm._math.operands import Statistics
from jaxnorm._math.statistics import counted, measure, running_average
from jaxnorm._math.sums import inside
from jaxnorm._primitives.inverse_root import whitening_matrix

Method = Literal["zca", "newton"]


class Whitening(NamedTuple):
    """The mean of each channel, the whitening matrix of each group, and the number of samples."""

    mean: Array
    matrix: Array
    count: Array | None = None  # type: ignore[assignment]

    def update(self, batch: Whitening, momentum: float | Array) -> Whitening:
        """The running average. A group that is empty or not finite in `batch` keeps its old values."""
        return whitening_moved_towards(self, batch, 1 - momentum)


def whitening_moved_towards(running: Whitening, batch: Whitening, rate: float | Array) -> Whitening:
    """`Whitening.update`, from 1 − momentum."""
    usable = jnp.isfinite(batch.matrix).all((1, 2)) & jnp.isfinite(batch.mean).reshape(len(batch.matrix), -1).all(1)
    usable &= True if batch.count is None else batch.count > 0
    mean = running_average(running.mean, batch.mean, rate, jnp.repeat(usable, batch.matrix.shape[1]))
    return Whitening(mean, running_average(running.matrix, batch.matrix, rate, usable[:, None, None]))


def identities(channels: int, groups: int) -> Array:
    """The whitening matrices that change nothing."""
    Checks((channels,)).groups(groups, 0)
    return jnp.tile(jnp.eye(channels // groups, dtype=jnp.float32), (groups, 1, 1))


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


class _Batch(NamedTuple):
    deviation: Array  # x − μ
    mean: Array
    covariance: Array  # There is one matrix for each group.
    size: Array


def _measure(pieces: Pieces, mask: Array | None, groups: int, devices: Devices) -> _Batch:
    """The channels are last."""
    axes = tuple(range(pieces.rounded.ndim - 1))

    def statistics(x: Array) -> Statistics:
        return devices.merge(counted(measure(x, axes, mask), x, axes, mask))

    x, first, second = (
        centre(pieces, lambda x: cast(Array, statistics(x).mean)) if pieces.lower else (pieces.rounded, 0, 0)
    )
    mean, remainder, _, count = statistics(x)
    assert mean is not None and count is not None
    deviation, size = deviation_of(x, mean, remainder), count.max()
    matrices = covariance(_by_group(inside(deviation, mask), groups), axes, size, devices, groups=(x.ndim - 1,))
    return _Batch(deviation, (mean + second + first).ravel(), matrices, size)


@compiled
def decorrelated_batch_norm(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    stats: Whitening | None = None,
    num_groups: int = 1,
    method: Method = "zca",
    iterations: int = 5,
    feature_axis: int = -1,
    epsilon: NonNegative = 1e-5,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
) -> tuple[Array, Whitening]:
    """y = γ · (Σ + ε I)^(−1/2) (x − μ) + β, over the batch, in each of `num_groups` groups of adjacent channels.

    Returns y and the statistics that it used; passing `stats` is inference. "zca" is exact (Huang et al. 2018,
    arXiv:1804.08450). "newton" takes `iterations` steps towards it, and whitens the weak directions only
    in part (Huang et al. 2019, arXiv:1904.03441). A mask has size 1 on the channels.

    >>> y, stats = jn.decorrelated_batch_norm([[1.0, 2.0], [2.0, 1.0], [3.0, 6.0], [4.0, 3.0]])
    >>> print(abs(y.T @ y / 4).round(3))
    [[1. 0.]
     [0. 1.]]
    """
    check = Checks.of(x)
    axis = check.one_axis(feature_axis, "feature_axis")
    check.groups(num_groups, axis)
    channels, size = check.shape[axis], check.shape[axis] // num_groups
    if method not in ("zca", "newton") or iterations < 1:
        raise bad_value(f"method={method!r} and iterations={iterations}. Pass 'zca' or 'newton', and 1 or more.")
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut)
    spec, inputs = prepare(x, Sets((), (axis,)), scale, bias, options)
    inputs, pieces = jax.tree.map(lambda a: jnp.moveaxis(a, axis, -1), (inputs, in_pieces(x)))
    x = widen(inputs.x)
    if inputs.mask is not None and inputs.mask.shape[-1] != 1:
        raise bad_value(f"the mask varies along the channels. Pass mask.all({feature_axis}, keepdims=True).")

    if stats is None:
        batch = _measure(Pieces(x, pieces.lower), inputs.mask, num_groups, options.devices)
        damped = batch.covariance + inputs.epsilon.reshape(()) * jnp.eye(size, dtype=x.dtype)[None]
        matrix = whitening_matrix(damped) if method == "zca" else newton_inverse_root(damped, iterations)
        deviation, stats = batch.deviation, Whitening(batch.mean, jnp.where(batch.size > 0, matrix, 0), batch.size)
    elif (stats.mean.shape, stats.matrix.shape) == ((channels,), (num_groups, size, size)):
        deviation = x - lax.expand_dims(stats.mean.astype(x.dtype), range(x.ndim - 1))
        deviation = sum(pieces.lower, deviation)
    else:
        raise bad_value(
            f"stats has shapes {stats.mean.shape} and {stats.matrix.shape}. For x of shape {check.shape} in "
            f"{num_groups} groups, pass {(channels,)} and {(num_groups, size, size)}."
        )
    if inputs.mask is not None:
        deviation = inside(deviation, is_live(deviation, inputs.mask))
    matrix = stats.matrix.astype(x.dtype)
    white = jnp.einsum("...gi,gij->...gj", _by_group(deviation, num_groups), matrix, precision="highest")
    z = affine(white.reshape(x.shape), inputs.scale, inputs.bias)
    y = activate(z if inputs.shortcut is None else z + inputs.shortcut.astype(z.dtype), activation)
    return narrow(jnp.moveaxis(y, -1, axis), spec.dtype or x.dtype), stats
