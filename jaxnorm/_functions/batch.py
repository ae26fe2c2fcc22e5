"""Batch norm, with ghost batches and renormalization."""

from __future__ import annotations

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axes, Axis, others
from jaxnorm._arrays.checks import WHOLE, Checks, in_pieces, numeric
from jaxnorm._arrays.compiled import AtLeastOne, NonNegative, compiled
from jaxnorm._arrays.dtypes import widen
from jaxnorm._arrays.errors import bad_type, bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._arrays.pieces import Pieces
from jaxnorm._functions.moments import Moments, moments, moments_of, only_usable, statistics_of
from jaxnorm._functions.normalize import Options, Sets, normalize_sets, output
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups
from jaxnorm._math.merging import pool
from jaxnorm._math.operands import Statistics
from jaxnorm._math.statistics import counted


def given_statistics(check: Checks, features: Axes, stats: Moments, name: str = "stats") -> Statistics:
    """Statistics that a user passed, at x's rank."""
    if not isinstance(stats, Moments):
        raise bad_type(f"{name} is a {type(stats).__name__}. Pass jaxnorm.Moments(mean, var).")
    _, remainder, _, count = statistics_of(stats)
    mean, var = (
        check.by_feature(stats.mean, f"{name}.mean", features),
        check.by_feature(stats.var, f"{name}.var", features),
    )
    if count is not None:
        count = jnp.broadcast_to(
            count if count.ndim == 0 else check.by_feature(count, f"{name}.count", features), mean.shape
        )
    return Statistics(mean, None if remainder is None else remainder.reshape(mean.shape), var, count)


def _ghost_batches(check: Checks, features: Axes, size: int) -> int:
    """How many ghost batches of `size` samples x has."""
    if 0 in features or not isinstance(size, WHOLE) or size < 1 or check.shape[0] % size:
        raise bad_value(
            f"ghost_batch_size={size} does not divide the batch of {check.shape[0]} on axis 0 of shape {check.shape}. "
            "Pick a divisor, or drop or pad (with a mask) a short last batch."
        )
    return check.shape[0] // size


def _average_of_ghosts(batch: Moments) -> Moments:
    """The variance is the average of the ghost batches' own, since those are what training divides by."""
    parts = statistics_of(only_usable(batch))
    within = pool(parts._replace(mean=None), 0).var
    return moments_of(pool(parts, 0)._replace(var=within), (0,))


def unbiased_statistics(batch: Statistics) -> Statistics:
    """A single value has no such variance. It counts as an empty set, which leaves running statistics alone."""
    count = batch.count
    assert count is not None
    return batch._replace(var=batch.var * count / jnp.maximum(count - 1, 1), count=jnp.where(count > 1, count, 0))


def _is_warm(renorm: bool, warmup: int, step: Data | None) -> Array | bool:
    """Whether the warm-up of batch renormalization is over."""
    if not isinstance(warmup, WHOLE) or not 0 <= warmup < 2**31:
        raise bad_value(f"renorm_warmup is {warmup!r}. Pass a whole number of steps, from 0 to 2³¹ − 1.")
    if not warmup:
        return True
    if not renorm:
        raise bad_value(f"renorm_warmup={warmup} is the warm-up of batch renormalization. Pass renorm=True too.")
    if step is None or numeric(step, "step").shape:
        raise bad_value(f"renorm_warmup={warmup} needs `step`, the number of training steps so far, as a scalar.")
    return numeric(step, "step") >= warmup


def _renormalized(
    scale: Array | None,
    bias: Array | None,
    batch: Moments,
    running: Statistics,
    epsilon: NonNegative,
    r_max: AtLeastOne,
    d_max: NonNegative,
    warm: Array | bool,
) -> tuple[Array, Array]:
    """γ and β that make batch norm give γ · (r · x̂ + d) + β."""
    assert running.mean is not None
    std = jnp.sqrt(running.var + epsilon)
    r = jnp.clip(jnp.sqrt(batch.var + epsilon) / std, 1 / r_max, r_max)
    d = jnp.where(batch.usable, jnp.clip((batch.mean - running.mean) / std, -d_max, d_max), 0)
    r, d = lax.stop_gradient((jnp.where(warm, r, 1), jnp.where(warm, d, 0)))
    gain = 1 if scale is None else widen(scale)
    return gain * r, gain * d + (0 if bias is None else bias)


@compiled
def batch_norm(
    x: Data,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    stats: Moments | None = None,
    feature_axis: Axis = -1,
    epsilon: NonNegative = 1e-5,
    unbiased: bool = False,
    ghost_batch_size: int | None = None,
    renorm: bool = False,
    running: Moments | None = None,
    r_max: AtLeastOne = 3.0,
    d_max: NonNegative = 5.0,
    renorm_warmup: int = 0,
    step: Data | None = None,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
) -> tuple[Array, Moments]:
    """Normalize each channel over the batch: S_i spans all axes but `feature_axis`.

    Returns y and the statistics, which have shape `(channels,)` as `scale` and `bias` do. In training,
    pass them to `Moments.update`. Ioffe and Szegedy 2015, arXiv:1502.03167.

    Args:
        stats: The statistics to normalize with, which makes this inference. The options below are
            for training, and then have no effect.
        unbiased: Return the unbiased variance, as the paper and PyTorch track it. y still uses the biased one.
        ghost_batch_size: Normalize each this many samples on their own, and return the average of their
            statistics. Hoffer et al. 2017, arXiv:1705.08741.
        renorm: Batch renormalization: correct y towards what the `running` statistics would give.
            Ioffe 2017, arXiv:1702.03275.
        running: The running statistics, which `renorm` needs.
        r_max: The largest factor of that correction.
        d_max: Its largest shift, in standard deviations.
        renorm_warmup: For this many steps there is no correction, so that the running statistics can settle.
        step: How many training steps came before this one, which a warm-up needs.

    >>> y, stats = jn.batch_norm([[1.0], [3.0]])
    >>> print(stats.mean, jn.batch_norm([[4.0]], stats=stats)[0].round(3))
    [2.] [[2.]]
    """
    check, x = Checks.of(x), in_pieces(x)
    features = check.axes(feature_axis, "feature_axis")
    sets = Sets(others(check.rank, features), features)
    options = Options(epsilon, mask, axis_name, axis_index_groups, activation, dtype, shortcut)
    if stats is not None:
        return output(
            normalize_sets(x, sets, scale, bias, options, statistics=given_statistics(check, features, stats))
        ), stats
    if not isinstance(renorm, bool | np.bool_) or renorm != (running is not None):
        raise bad_value(
            f"renorm={renorm!r}. For batch renormalization, pass renorm=True with the running statistics, "
            "and set its limits with r_max and d_max."
        )
    warm = _is_warm(renorm, renorm_warmup, step)

    shortcut = None if shortcut is None else check.same_shape(shortcut, "shortcut")
    scale, bias = check.parameter(scale, "scale", features), check.parameter(bias, "bias", features)
    mask, target = check.mask(mask), None if running is None else given_statistics(check, features, running, "running")
    if ghost_batch_size is not None:
        # A new first axis counts the ghost batches, and no set spans it.
        ghosts = _ghost_batches(check, features, ghost_batch_size)
        x, scale, bias, mask, target, shortcut = jax.tree.map(
            lambda a: a.reshape(*((ghosts, ghost_batch_size) if len(a) == check.shape[0] else (1, 1)), *a.shape[1:]),
            (x, scale, bias, mask, target, shortcut),
        )
        sets = Sets(tuple(i + 1 for i in sets.axes), None)
    assert isinstance(x, Pieces)
    if target is not None:
        first = moments(
            lax.stop_gradient(x), axis=sets.axes, mask=mask, axis_name=axis_name, axis_index_groups=axis_index_groups
        )
        first = jax.tree.map(lambda a: jnp.expand_dims(a, sets.axes), first)
        scale, bias = _renormalized(scale, bias, first, target, epsilon, r_max, d_max, warm)

    outputs = normalize_sets(x, sets, scale, bias, options._replace(mask=mask, shortcut=shortcut))
    assert outputs.statistics is not None
    found = counted(outputs.statistics, x.rounded, sets.axes, None)
    batch = moments_of(unbiased_statistics(found) if unbiased else found, sets.axes)
    return output(outputs).reshape(check.shape), batch if ghost_batch_size is None else _average_of_ghosts(batch)
