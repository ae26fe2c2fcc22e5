"""`normalize`, and the famous norms as choices of its axes."""

from collections.abc import Hashable, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from jaxnorm._axes import Axes, Axis, Checks, collapsed, others
from jaxnorm._core import Options, floating, prepare, run, run_grouped
from jaxnorm._formula import Operands, Spec
from jaxnorm._inputs import Data, compiled
from jaxnorm._moments import Moments, members


def _placed(check: Checks, features: Axes, **parameters: Any) -> Operands:
    return {name: check.place(value, name, features) for name, value in parameters.items()}


def _as_moments(spec: Spec, x: Array, out: Operands) -> Moments:
    count = out["count"] if "count" in out else jnp.zeros_like(out["var"]) + members(x, spec.axes, None)
    return Moments(*(value.squeeze(spec.axes) for value in (out["mean"], out["var"], count)))


@compiled
def normalize(
    x: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    axis: Axis,
    center: bool = True,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> Array:
    """Normalize over any set of axes.

        y = γ · (x − μ) / √(σ² + ε) + β

    μ and σ² are taken over the set S_i: all positions that differ from i only on `axis`.

    Args:
        x: An array of any rank, a nested list or a table.
        scale: γ, which broadcasts against x. A shape such as (batch, 1, C) gives each sample its own.
        bias: β, likewise.
        axis: The reduced axes.
        center: Whether to subtract μ. Without it, σ² is the mean square.
        epsilon: ε.
        mask: Picks the members of S_i. It has x's rank and broadcasts. Other positions are still
            normalized, and give β if they are not finite. A set with no members gives β.
        axis_name: A mapped axis of `shard_map`, `pmap` or `vmap`, or several, that S_i also spans.
        axis_index_groups: Lists of indices on that axis; each list pools its statistics apart.
        activation: "relu", "silu" or "gelu", as in `jax.nn`, applied in the same pass.
        dtype: The result's dtype; by default x's, and float32 for integers. Arithmetic runs in at
            least float32 and is rounded once.

    >>> print(jn.normalize([5000.25, 5000.5, 5000.75, 5001.5], axis=0).round(3))
    [-1.069 -0.535  0.     1.604]
    """
    check = Checks.of("normalize", x)
    scale, bias = check.broadcast(scale, "scale"), check.broadcast(bias, "bias")
    return run(*prepare(check, check.axes(axis), center, epsilon, options, x=x, scale=scale, bias=bias), options)["y"]


@compiled
def moments(
    x: Data,
    *,
    axis: Axis,
    mask: Data = None,
    axis_name: Hashable = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
) -> Moments:
    """The mean, biased variance and count over `axis`, which is dropped. An empty set gives zeros.

    >>> print(jn.moments([[1, 2], [3, 6]], axis=0).var)
    [1. 4.]
    """
    check = Checks.of("moments", x)
    options = Options(mask=mask, axis_name=axis_name, axis_index_groups=axis_index_groups)
    spec, a = prepare(check, check.axes(axis), True, 0, options, x=x)
    del a["epsilon"]
    return _as_moments(spec, x, run(spec._replace(dtype=None), a, options))


def _over_features(
    caller: str, x: Array, residual: Any, axis: Axis, center: bool, epsilon: float, options: Options, **parameters: Any
) -> Operands:
    check = Checks.of(caller, x)
    axes = check.axes(axis)
    if caller.startswith("add_"):
        if residual is None:
            raise TypeError(f"{caller}: residual is None. Without one, call {caller.removeprefix('add_')}.")
        if residual.shape != x.shape:
            raise check.error(f"residual has shape {residual.shape}, but x has shape {x.shape}. They must be equal.")
        dtype = jnp.result_type(floating(x), floating(residual))
        x, residual = x.astype(dtype), residual.astype(dtype)
    placed = _placed(check, axes, **parameters)
    return run(*prepare(check, axes, center, epsilon, options, x=x, residual=residual, **placed), options)


@compiled
def layer_norm(
    x: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> Array:
    """Normalize each sample over its features: S_i spans `axis`.

    `scale` and `bias` have the shape of those axes. In every preset they may instead have x's rank
    and broadcast. The other arguments are those of `normalize`. Ba et al. 2016, arXiv:1607.06450.

    >>> print(jn.layer_norm([[1.0, 3.0], [10.0, 30.0]], bias=[0.0, 5.0]).round(3))
    [[-1.  6.]
     [-1.  6.]]
    """
    return _over_features("layer_norm", x, None, axis, True, epsilon, options, scale=scale, bias=bias)["y"]


@compiled
def rms_norm(
    x: Data, scale: Data = None, *, axis: Axis = -1, epsilon: float = 1e-6, **options: Unpack[Options]
) -> Array:
    """Layer norm without the mean: y = γ · x / √(mean(x²) + ε).

    Zhang and Sennrich 2019, arXiv:1910.07467.

    >>> print(jn.rms_norm([1.0, 7.0]).round(3))
    [0.2 1.4]
    """
    return _over_features("rms_norm", x, None, axis, False, epsilon, options, scale=scale)["y"]


@compiled
def add_layer_norm(
    x: Data,
    residual: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> tuple[Array, Array]:
    """`(layer_norm(x + residual), x + residual)` in one pass over memory.

    >>> y, total = jn.add_layer_norm([1.0, 2.0], [0.0, 3.0])
    >>> print(y.round(3), total)
    [-1.  1.] [1. 5.]
    """
    out = _over_features("add_layer_norm", x, residual, axis, True, epsilon, options, scale=scale, bias=bias)
    return out["y"], out["total"]


@compiled
def add_rms_norm(
    x: Data,
    residual: Data,
    scale: Data = None,
    *,
    axis: Axis = -1,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> tuple[Array, Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass over memory."""
    out = _over_features("add_rms_norm", x, residual, axis, False, epsilon, options, scale=scale)
    return out["y"], out["total"]


def _within_sample(check: Checks, features: Axes) -> Axes:
    if 0 in features:
        raise check.error(
            f"the features are on axis 0 of shape {check.shape}, which is the batch. "
            "Add a batch axis with x[None], or name another feature axis."
        )
    return others(len(check.shape), (0, *features))


@compiled
def instance_norm(
    x: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    feature_axis: Axis = -1,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> Array:
    """Normalize each channel of each sample: S_i spans all axes but the first and `feature_axis`.

    `scale` and `bias` have one value a channel. Ulyanov et al. 2016, arXiv:1607.08022.

    >>> print(jn.instance_norm([[[1.0, 10.0], [3.0, 30.0]]]).round(3))
    [[[-1. -1.]
      [ 1.  1.]]]
    """
    check = Checks.of("instance_norm", x)
    features = check.axes(feature_axis, "feature_axis")
    placed = _placed(check, features, scale=scale, bias=bias)
    return run(*prepare(check, _within_sample(check, features), True, epsilon, options, x=x, **placed), options)["y"]


@compiled
def group_norm(
    x: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    num_groups: int,
    feature_axis: int = -1,
    axis: Axis | None = None,
    epsilon: float = 1e-6,
    **options: Unpack[Options],
) -> Array:
    """Normalize groups of adjacent channels in each sample.

    S_i spans one of `num_groups` groups on `feature_axis`, and the other axes in `axis`: by default
    all but the first. `scale` and `bias` have one value a channel. Wu and He 2018, arXiv:1803.08494.

    >>> print(jn.group_norm([[1.0, 3.0, 10.0, 30.0]], num_groups=2).round(3))
    [[-1.  1. -1.  1.]]
    """
    check = Checks.of("group_norm", x)
    channels = check.one_axis(feature_axis, "feature_axis")
    check.groups(num_groups, channels)
    if axis is not None and channels not in check.axes(axis):
        raise check.error(f"the reduced axes {axis} must include the feature axis, {feature_axis}. Add it.")
    axes = range(1, x.ndim) if axis is None else check.axes(axis)
    if channels == 0 and axis is None and x.ndim > 1:
        _within_sample(check, (channels,))
    placed = _placed(check, (channels,), scale=scale, bias=bias)
    spec, a = prepare(check, tuple(i for i in axes if i != channels), True, epsilon, options, x=x, **placed)
    return run_grouped(spec, a, options, channels, num_groups)


def given_statistics(check: Checks, features: Axes, stats: Moments) -> Operands:
    """Inference statistics as operands."""
    if not isinstance(stats, Moments):
        raise TypeError(f"{check.caller}: stats is a {type(stats).__name__}. Pass jaxnorm.Moments(mean, var).")
    shape = collapsed(check.shape, others(len(check.shape), features))
    fields: Operands = {
        name: value
        if name == "count" and value.ndim == 0
        else check.place(value, f"stats.{name}", features, compact_only=True)
        for name, value in vars(stats).items()
        if value is not None
    }
    return {name: jnp.broadcast_to(value, shape) for name, value in (fields | {"low": 0.0}).items()}


@compiled
def batch_norm(
    x: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    stats: Moments | None = None,
    feature_axis: Axis = -1,
    epsilon: float = 1e-5,
    **options: Unpack[Options],
) -> tuple[Array, Moments]:
    """Normalize each channel over the batch: S_i spans all axes but `feature_axis`.

    Returns y and the statistics that it used, one value a channel, as `scale` and `bias` have.
    Passing `stats` is inference. Ioffe and Szegedy 2015, arXiv:1502.03167.

    >>> y, stats = jn.batch_norm([[1.0], [3.0]])
    >>> print(stats.mean, jn.batch_norm([[4.0]], stats=stats)[0].round(3))
    [2.] [[2.]]
    """
    check = Checks.of("batch_norm", x)
    features = check.axes(feature_axis, "feature_axis")
    arrays = _placed(check, features, scale=scale, bias=bias)
    if stats is not None:
        arrays |= given_statistics(check, features, stats)
    spec, a = prepare(check, others(x.ndim, features), True, epsilon, options, x=x, **arrays)
    out = run(spec, a, options)
    return out["y"], _as_moments(spec, x, out) if stats is None else stats
