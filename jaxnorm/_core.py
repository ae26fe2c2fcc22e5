"""One normalization from checked arguments: options become a `Spec`, and arrays become operands."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxnorm import _formula, _kernels, _sharding
from jaxnorm._axes import Axes, Checks
from jaxnorm._elements import ACTIVATIONS
from jaxnorm._formula import Operands, Spec, present
from jaxnorm._inputs import Data, check_numeric
from jaxnorm._moments import Statistics, across_devices, pool, wide_dtype
from jaxnorm._primitives import norm


class Options(TypedDict, total=False):
    """The keyword arguments that every norm takes; `normalize` explains them."""

    mask: Data
    axis_name: Hashable
    axis_index_groups: Sequence[Sequence[int]] | None
    activation: Literal["relu", "silu", "gelu"] | None
    dtype: DTypeLike | None


def floating(x: Array) -> Array:
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def prepare(
    check: Checks, axes: Axes, center: bool, epsilon: Any, options: Options, **arrays: Array | None
) -> tuple[Spec, Operands]:
    """Check the shared options. `arrays` are x and its companions, at x's rank."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{check.caller}() got an unexpected keyword argument {min(unknown)!r}")
    check.epsilon(epsilon)
    activation = options.get("activation")
    if activation is not None and activation not in ACTIVATIONS:
        raise check.error(f"activation={activation!r} is unknown. Pass one of {list(ACTIVATIONS)}, or None.")
    a = present(**arrays)
    x = a["x"] = floating(a["x"])
    dtype = jax.dtypes.canonicalize_dtype(x.dtype if options.get("dtype") is None else options["dtype"])
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise check.error(f"dtype={dtype} cannot hold a normalized value. Pass a floating dtype.")
    wide = wide_dtype(x.dtype, dtype, *(value.dtype for value in a.values() if jnp.iscomplexobj(value)))
    if wide != wide_dtype(x.dtype) and "residual" not in a:
        a["x"] = x.astype(wide)
    wide = wide_dtype(a["x"].dtype)
    real = jnp.finfo(wide).dtype
    for name in sorted(a.keys() - {"x", "residual"}):
        check_numeric(a[name].dtype, f"{check.caller}: {name}")
        a[name] = a[name].astype(real if name in ("var", "count") else wide)
    a["epsilon"] = jnp.asarray(epsilon, real).reshape((1,) * x.ndim)
    spec = Spec(axes, center, activation, dtype, "var" in a, _kernels.selected.value)
    return spec, a | present(mask=check.mask(options.get("mask")))


def _forward(spec: Spec, a: Operands) -> Operands:
    plain = spec.implementation == "plain" or jnp.iscomplexobj(a["x"])
    return (_formula.forward if plain else norm.forward)(spec, a)


def run(spec: Spec, a: Operands, options: Options) -> Operands:
    """The forward pass, with statistics over devices where `axis_name` asks for them."""
    name, groups = options.get("axis_name"), options.get("axis_index_groups")
    if name is None or spec.given:
        return _forward(spec, a)
    return norm.in_two_passes(_forward, spec, a, lambda local: across_devices(local, name, groups))


def run_grouped(spec: Spec, a: Operands, options: Options, axis: int, groups: int) -> Array:
    """y, where each set spans `spec.axes` and one of `groups` stretches of the channel `axis`."""
    x = a["x"]
    size = x.shape[axis] // groups
    if _sharding.may_cut_groups(jax.typeof(x), axis, groups):
        return _run_by_channel(spec, a, options, axis, groups)

    def split(value: Array) -> Array:
        halves = (groups, size) if value.shape[axis] != 1 or x.shape[axis] == 1 else (1, 1)
        return value.reshape(*value.shape[:axis], *halves, *value.shape[axis + 1 :])

    axes = tuple(sorted([i + (i > axis) for i in spec.axes] + [axis + 1]))
    out = run(spec._replace(axes=axes), {name: split(value) for name, value in a.items()}, options)
    return out["y"].reshape(x.shape)


def _run_by_channel(spec: Spec, a: Operands, options: Options, axis: int, groups: int) -> Array:
    """Group norm without a reshape of x, which would gather groups that straddle devices."""
    channels, rank = a["x"].shape[axis], a["x"].ndim
    owner = np.arange(channels) // (channels // groups) == np.arange(groups)[:, None]
    shape = tuple(channels if i == axis else 1 for i in range(rank))
    owner = jnp.stack([_sharding.shard_like(row.reshape(shape), a["x"]) for row in owner])

    def merge(local: Statistics) -> Statistics:
        pooled = pool(jax.tree.map(lambda field: field[None], local), axis + 1, owner)
        if options.get("axis_name") is not None:
            pooled = across_devices(pooled, options["axis_name"], options.get("axis_index_groups"))
        return jax.tree.map(lambda field: jnp.where(owner, field, 0).sum(0), pooled)

    return norm.in_two_passes(_forward, spec, a, merge)["y"]
