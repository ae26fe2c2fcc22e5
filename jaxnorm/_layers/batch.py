"""Batch norm and its decorrelated form, with their running statistics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm import _normalize
from jaxnorm._axes import WHOLE, Axes, Axis, Checks, others
from jaxnorm._decorrelate import Whitening, decorrelated_batch_norm
from jaxnorm._inputs import compiled
from jaxnorm._layers.stateless import compact, result_dtype, shared
from jaxnorm._moments import Moments, Statistics, pool, widen

# The options that Flax's layer lacks, with the defaults that make ours equal to it.
EXTRAS: dict[str, Any] = {"unbiased": False, "ghost_batch_size": None, "renorm": False, "r_max": 3.0, "d_max": 5.0}


def _ghost_batches(check: Checks, features: Axes, size: Any, x: Array, mask: Any) -> tuple[Array, Any]:
    """x and the mask, with a new first axis that counts the ghost batches."""
    if 0 in features or not isinstance(size, WHOLE) or size < 1 or len(x) % size:
        raise check.error(
            f"ghost_batch_size={size} does not divide the batch of {len(x)} on axis 0 of shape {x.shape}. "
            "Pick a divisor, or drop or pad (with a mask) a short last batch."
        )
    mask = check.mask(mask)
    if mask is not None:
        mask = mask.reshape(*((1, 1) if len(mask) == 1 else (len(x) // size, size)), *mask.shape[1:])
    return x.reshape(len(x) // size, size, *x.shape[1:]), mask


def _renormalized(
    scale: Any, bias: Any, batch: Moments, running: Moments, epsilon: float, r_max: float, d_max: float
) -> Any:
    """γ and β that make batch norm give γ · (r · x̂ + d) + β (Ioffe 2017, arXiv:1702.03275)."""
    std, batch = jnp.sqrt(running.var + epsilon), lax.stop_gradient(batch)
    r = jnp.clip(jnp.sqrt(batch.var + epsilon) / std, 1 / r_max, r_max)
    d = jnp.where(batch.usable, jnp.clip((batch.mean - running.mean) / std, -d_max, d_max), 0)
    r, d = lax.stop_gradient((r, d))
    scale = 1 if scale is None else widen(scale)
    return scale * r, scale * d + (0 if bias is None else bias)


def _only_usable(batch: Any) -> Statistics:
    return Statistics(batch.mean, 0.0, batch.var, jnp.where(batch.usable, batch.count, 0))


@compiled
def _batch_norm(
    x: Array,
    scale: Any,
    bias: Any,
    *,
    running: Moments,
    mode: str,
    axis: Axis,
    momentum: float,
    promote_running: bool,
    unbiased: bool,
    ghost_batch_size: int | None,
    renorm: bool,
    r_max: float,
    d_max: float,
    dtype: Any,
    mask: Any,
    **options: Any,
) -> tuple[Array, Moments | None]:
    check = Checks.of("BatchNorm", x)
    features, stored = check.axes(axis), running.mean.shape
    options["dtype"] = result_dtype(dtype, x, scale, bias, running.mean if promote_running else None)
    scale, bias, *fields = (compact(check, value, features) for value in (scale, bias, *vars(running).values()))
    running = Moments(*fields)
    check.place(running.mean, "the running mean", features, compact_only=True)
    if mode == "infer":
        return _normalize.batch_norm(x, scale, bias, stats=running, feature_axis=features, mask=mask, **options)[
            0
        ], None

    if ghost_batch_size is not None:
        x, mask = _ghost_batches(check, features, ghost_batch_size, x, mask)
        features = (0, *(i + 1 for i in features))
        scale, bias = (None if p is None else jnp.broadcast_to(p, (len(x), *p.shape)) for p in (scale, bias))
    if renorm and mode == "train":
        devices = {name: options[name] for name in ("axis_name", "axis_index_groups")}
        first = _normalize.moments(lax.stop_gradient(x), axis=others(x.ndim, features), mask=mask, **devices)
        scale, bias = _renormalized(scale, bias, first, running, options["epsilon"], r_max, d_max)
    y, batch = _normalize.batch_norm(x, scale, bias, feature_axis=features, mask=mask, **options)

    if unbiased and mode == "train":  # one value has no such variance, and leaves the running statistics alone
        count: Any = batch.count
        batch = Moments(batch.mean, batch.var * count / jnp.maximum(count - 1, 1), jnp.where(count > 1, count, 0))
    parts = _only_usable(batch)
    if ghost_batch_size is not None:
        # Training averages the ghost batches' variances; the population's also holds the spread of their means.
        union = pool(parts, 0)
        var = pool(parts._replace(mean=None), 0).var if mode == "train" else union.var
        parts = Statistics(union.mean[0], 0.0, var[0], union.count[0])
    batch = Moments(parts.mean, parts.var, parts.count)
    running = running.update(batch, momentum) if mode == "train" else running.merge(batch)
    return y.reshape(check.shape), jax.tree.map(lambda a: a.reshape(stored), running)


def batch_norm(
    layer: Any, x: Any, scale: Any, bias: Any, mask: Any, running: Moments, mode: str, promote_running: bool
) -> tuple[Array, Any]:
    """y and the new statistics.

    Args:
        mode: "infer" uses `running`; "train" updates it; "count" merges the batch into it by count;
            "init" is "train" for an example that need not fit the devices or the ghost batches.
        promote_running: Whether the statistics' dtype joins the result's.
    """
    extras: dict[str, Any] = {name: getattr(layer, name, default) for name, default in EXTRAS.items()}
    if (
        extras["renorm"]
        and isinstance(extras["r_max"], int | float)
        and not (extras["r_max"] >= 1 and extras["d_max"] >= 0)
    ):
        raise ValueError(f"BatchNorm: r_max={layer.r_max} must be 1 or more, and d_max={layer.d_max} 0 or more.")
    if mode == "init":
        extras["ghost_batch_size"] = None
    return _batch_norm(
        x,
        scale,
        bias,
        running=running,
        mode="train" if mode == "init" else mode,
        axis=layer.axis,
        momentum=layer.momentum,
        promote_running=promote_running,
        **extras,
        **shared(layer, mask, mode == "init"),
    )


@compiled
def _decorrelated(
    x: Array, scale: Any, bias: Any, *, running: Whitening, infer: bool, momentum: float, dtype: Any, **options: Any
) -> Any:
    Checks.of("DecorrelatedBatchNorm", x).place(
        running.mean, "the running mean", (options["feature_axis"] % x.ndim,), True
    )
    dtype = result_dtype(dtype, x, scale, bias)
    y, batch = decorrelated_batch_norm(x, scale, bias, stats=running if infer else None, dtype=dtype, **options)
    return y, None if infer else running.update(batch, momentum)


def decorrelated(
    layer: Any, x: Any, scale: Any, bias: Any, mask: Any, running: Whitening, mode: str
) -> tuple[Array, Any]:
    options = {name: getattr(layer, name) for name in ("momentum", "num_groups", "method", "iterations")}
    options |= shared(layer, mask, mode == "init")
    return _decorrelated(x, scale, bias, running=running, infer=mode == "infer", feature_axis=layer.axis, **options)


def identities(channels: int, groups: int) -> Array:
    """The whitening matrices of a new layer."""
    Checks("DecorrelatedBatchNorm", (channels,)).groups(groups, 0)
    return jnp.tile(jnp.eye(channels // groups, dtype=jnp.float32), (groups, 1, 1))
