"""Decorrelated batch norm: whitening as a layer."""

from typing import Any, Literal, NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._axes import Checks
from jaxnorm._core import Options, prepare
from jaxnorm._elements import Element
from jaxnorm._inputs import Data, compiled
from jaxnorm._moments import across_devices, members, running_average, statistics, sum_over_devices, widen
from jaxnorm._spectral import inverse_root, matmul, outer_products, plain_inverse_root


class Whitening(NamedTuple):
    """The mean of each channel, the whitening matrix of each group, and the number of samples."""

    mean: Array
    matrix: Array
    count: Array | None = None  # type: ignore[assignment]

    def update(self, batch: "Whitening", momentum: float) -> "Whitening":
        """The running average. A group that is empty or not finite in `batch` keeps its old values."""
        usable = jnp.isfinite(batch.matrix).all((1, 2)) & jnp.isfinite(batch.mean).reshape(len(batch.matrix), -1).all(1)
        usable &= True if batch.count is None else batch.count > 0
        mean = running_average(self.mean, batch.mean, momentum, jnp.repeat(usable, batch.matrix.shape[1]))
        return Whitening(mean, running_average(self.matrix, batch.matrix, momentum, usable[:, None, None]))


def _newton(covariance: Array, iterations: int) -> Array:
    """IterNorm's P ← (3 P − P³ Σ) / 2 on Σ / tr Σ, in the coupled form, which does not diverge by rounding."""
    trace, identity = (
        jnp.trace(covariance, axis1=1, axis2=2)[:, None, None],
        jnp.eye(covariance.shape[1], dtype=covariance.dtype)[None],
    )
    root, inverse = covariance / trace, identity
    for _ in range(iterations):
        step = 1.5 * identity - 0.5 * matmul(inverse, root)
        root, inverse = matmul(root, step), matmul(step, inverse)
    return inverse / jnp.sqrt(trace)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def _measure(x: Array, mask: Any, groups: int, options: Options) -> tuple[Array, Array, Array, Array]:
    """x − μ, μ, the covariance of each group, and the count."""
    axes, devices = tuple(range(x.ndim - 1)), (options.get("axis_name"), options.get("axis_index_groups"))
    stats = statistics(x, axes, mask)
    stats = stats._replace(count=jnp.zeros_like(stats.var) + members(x, axes, mask))
    if devices[0] is not None:
        stats = across_devices(stats, *devices)
    deviation, count = (x - stats.mean) - stats.low, stats.count.max()
    inside = _by_group(deviation if mask is None else jnp.where(mask, deviation, 0), groups)
    products = outer_products(inside, axes, (x.ndim - 1,))
    if devices[0] is not None:
        products = sum_over_devices(products, *devices)
    return deviation, stats.mean.ravel(), products / jnp.maximum(count, 1), count


@compiled
def decorrelated_batch_norm(
    x: Data,
    scale: Data = None,
    bias: Data = None,
    *,
    stats: Whitening | None = None,
    num_groups: int = 1,
    method: Literal["zca", "newton"] = "zca",
    iterations: int = 5,
    feature_axis: int = -1,
    epsilon: float = 1e-5,
    **options: Unpack[Options],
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
    check = Checks.of("decorrelated_batch_norm", x)
    axis = check.one_axis(feature_axis, "feature_axis")
    check.groups(num_groups, axis)
    channels, size = x.shape[axis], x.shape[axis] // num_groups
    if method not in ("zca", "newton") or iterations < 1:
        raise check.error(f"method={method!r} and iterations={iterations}. Pass 'zca' or 'newton', and 1 or more.")
    placed = {"scale": check.place(scale, "scale", (axis,)), "bias": check.place(bias, "bias", (axis,))}
    spec, a = prepare(check, (), True, epsilon, options, x=x, **placed)
    a = {name: jnp.moveaxis(value, axis, -1) for name, value in a.items()}
    x, mask = widen(a["x"]), a.get("mask")
    if mask is not None and mask.shape[-1] != 1:
        raise check.error(f"the mask varies along the channels. Pass mask.all({feature_axis}, keepdims=True).")

    if stats is None:
        deviation, mean, covariance, count = _measure(x, mask, num_groups, options)
        covariance += a["epsilon"].reshape(()) * jnp.eye(size, dtype=x.dtype)[None]
        exact: Any = plain_inverse_root if spec.implementation == "plain" else inverse_root
        matrix = (
            exact(covariance, jnp.zeros(covariance.shape[:2], x.dtype))
            if method == "zca"
            else _newton(covariance, iterations)
        )
        stats = Whitening(mean, jnp.where(count > 0, matrix, 0), count)
    elif (stats.mean.shape, stats.matrix.shape) == ((channels,), (num_groups, size, size)):
        deviation = x - lax.expand_dims(stats.mean.astype(x.dtype), range(x.ndim - 1))
    else:
        raise check.error(
            f"stats has shapes {stats.mean.shape} and {stats.matrix.shape}. For x of shape {check.shape} in "
            f"{num_groups} groups, pass {(channels,)} and {(num_groups, size, size)}."
        )
    if mask is not None:
        deviation = jnp.where(mask | (abs(deviation) < 1e30), deviation, 0)
    white = jnp.einsum(
        "...gi,gij->...gj", _by_group(deviation, num_groups), stats.matrix.astype(x.dtype), precision="highest"
    )
    y = Element(white.reshape(x.shape), None, a.get("scale"), a.get("bias"), None, None, spec.activation).output()
    return jnp.moveaxis(y, -1, axis).astype(spec.dtype), stats
