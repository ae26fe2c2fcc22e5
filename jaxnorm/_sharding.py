"""Keep operands' types in step on a mesh, and run a pass on each shard."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxnorm._axes import Axes, Operands, Shape


def sharding_like(x: Any, shape: Shape) -> NamedSharding:
    """The explicit sharding of the type `x`, for an array of `shape` that broadcasts against it."""
    spec = (axis if size == full else None for axis, size, full in zip(x.sharding.spec, shape, x.shape, strict=True))
    return NamedSharding(x.sharding.mesh, PartitionSpec(*spec))


def mesh_axes(x: Any, axes: Axes) -> tuple[Hashable, ...]:
    """The explicit mesh axes that split `axes` of the type `x`."""
    return tuple(jax.tree.leaves([x.sharding.spec[i] for i in axes]))


def shard_like(value: Any, x: Any) -> Any:
    """`value`, which broadcasts against x, with x's explicit sharding."""
    own, wanted = jax.typeof(value).sharding, sharding_like(jax.typeof(x), value.shape)
    if own.spec == wanted.spec:
        return value
    return jax.sharding.reshard(value, wanted.update(mesh=own.mesh) if wanted.mesh.empty else wanted)


def vary_like(value: Any, *peers: Any) -> Any:
    """`value`, typed as varying over every manual axis that one of `peers` varies over."""
    own, *theirs = (jax.typeof(a).manual_axis_type.varying for a in (value, *peers))
    missing = tuple(sorted(own.union(*theirs) - own, key=str))
    return lax.pcast(value, missing, to="varying") if missing else value


def align(operands: Operands) -> Operands:
    """Shard the operands as x is, and let them vary over the same manual axes.

    JAX transposes these casts into the sums over devices that the parameters' gradients need.
    """
    return {name: vary_like(shard_like(a, operands["x"]), *operands.values()) for name, a in operands.items()}


def has_automatic_axes(mesh: Any) -> bool:
    """Whether the compiler, not the program, decides how arrays on `mesh` are split."""
    kinds = zip(mesh.axis_types, mesh.axis_sizes, strict=True)
    return any(kind == AxisType.Auto and size > 1 for kind, size in kinds)


def on_each_shard(run: Callable[[Operands], Operands], operands: Operands, results: Operands) -> Operands:
    """Call `run` on each device's shards; `results` holds the types that it returns."""
    mesh = jax.typeof(operands["x"]).sharding.mesh
    return jax.shard_map(
        run,
        mesh=mesh,
        in_specs=({name: jax.typeof(a).sharding.spec for name, a in operands.items()},),
        out_specs={name: aval.sharding.spec for name, aval in results.items()},
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(operands)


def may_cut_groups(x: Any, axis: int, groups: int) -> bool:
    """Whether the channels of the type `x` may be sharded so that a reshape into groups moves data."""
    mesh = x.sharding.mesh
    if groups % math.prod(mesh.shape[name] for name in mesh_axes(x, (axis,))):
        return True
    sizes = [mesh.shape[name] for name in mesh.auto_axes]
    return any(x.shape[axis] % n == 0 and groups % n and n % groups for n in (*sizes, math.prod(sizes)))


def whole_on(x: Any, axis: int) -> Any:
    """x, with `axis` gathered if it is explicitly sharded."""
    sharding = jax.typeof(x).sharding
    if sharding.spec[axis] is None:
        return x
    spec = PartitionSpec(*(None if i == axis else names for i, names in enumerate(sharding.spec)))
    return jax.sharding.reshard(x, sharding.update(spec=spec))
