"""Keep operands' types in step on a mesh, and run a pass on each shard."""

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxnorm._arrays.axes import Axes, Shape

In = TypeVar("In")
Out = TypeVar("Out")


def sharding_like(x: ShapedArray, shape: Shape) -> NamedSharding:
    """x's explicit sharding, for an array of `shape` that broadcasts against it."""
    spec = x.sharding.spec
    kept = (axis if size == full else None for axis, size, full in zip(spec.partitions, shape, x.shape, strict=True))
    return NamedSharding(x.sharding.mesh, PartitionSpec(*kept))


def mesh_axes(x: ShapedArray, axes: Axes) -> tuple[Hashable, ...]:
    """The explicit mesh axes that split `axes` of x."""
    names = jax.tree.leaves([x.sharding.spec.partitions[i] for i in axes])
    return tuple(name for name in names if x.sharding.mesh.shape[name] > 1)


def shard_like(value: Array, x: Array) -> Array:
    """`value`, which broadcasts against x, with x's explicit sharding."""
    own, wanted = jax.typeof(value).sharding, sharding_like(jax.typeof(x), value.shape)
    if own.spec == wanted.spec:
        return value
    return jax.sharding.reshard(value, wanted.update(mesh=own.mesh) if wanted.mesh.empty else wanted)


def outside_reduced(function: Callable[[In], Out], operands: In) -> Out:
    """Call `function` with operands that are sharded as `P(reduced=...)` cast to plain replicated ones.

    Such a value is the same on each device, and only its gradient is typed differently. The first result,
    which is the normalized input, gets that type back.
    """

    def reduced_over(a: object) -> frozenset[Hashable]:
        return jax.typeof(a).sharding.spec.reduced if isinstance(a, Array) else frozenset()

    def cast(a: Array, reduced: frozenset[Hashable]) -> Array:
        sharding = jax.typeof(a).sharding
        return jax.sharding.reshard(a, sharding.update(spec=sharding.spec.update(reduced=reduced)))

    names = frozenset[Hashable]().union(*map(reduced_over, jax.tree.leaves(operands)))
    if not names:
        return function(operands)
    (y, *rest), tree = jax.tree.flatten(
        function(jax.tree.map(lambda a: cast(a, frozenset()) if reduced_over(a) else a, operands))
    )
    return jax.tree.unflatten(tree, [cast(y, names), *rest])


def vary_like(value: Array, *peers: Array) -> Array:
    """`value`, typed as varying over every manual axis that one of `peers` varies over."""
    own, *theirs = (jax.typeof(a).manual_axis_type.varying for a in (value, *peers))
    missing = tuple(sorted(own.union(*theirs) - own, key=str))
    return lax.pcast(value, missing, to="varying") if missing else value


def align(operands: list[Array], x: Array) -> list[Array]:
    """Shard the operands as x is, and let them vary over the same manual axes.

    JAX transposes these casts into the sums over devices that the parameters' gradients need.
    """
    return [vary_like(shard_like(a, x), *operands) for a in operands]


def has_automatic_axes(mesh: AbstractMesh) -> bool:
    """Whether the compiler, not the program, decides how arrays on `mesh` are split."""
    kinds = zip(mesh.axis_types, mesh.axis_sizes, strict=True)
    return any(kind == AxisType.Auto and size > 1 for kind, size in kinds)


def on_each_shard(run: Callable[[In], Out], mesh: AbstractMesh, operands: In, result_types: Out) -> Out:
    """Call `run` on each device's shards of `operands`."""
    return jax.shard_map(
        run,
        mesh=mesh,
        in_specs=(jax.tree.map(lambda a: jax.typeof(a).sharding.spec, operands),),
        out_specs=jax.tree.map(lambda kind: kind.sharding.spec, result_types),
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(operands)


def may_cut_groups(x: ShapedArray, axis: int, groups: int) -> bool:
    """Whether x's channels may be sharded so that a reshape into groups moves data."""
    mesh = x.sharding.mesh
    if groups % math.prod(mesh.shape[name] for name in mesh_axes(x, (axis,))):
        return True
    sizes = [mesh.shape[name] for name in mesh.auto_axes]
    return any(x.shape[axis] % n == 0 and groups % n and n % groups for n in (*sizes, math.prod(sizes)))


def whole_on(x: Array, axis: int) -> Array:
    """x, with `axis` gathered if it is explicitly sharded."""
    sharding = jax.typeof(x).sharding
    if sharding.spec.partitions[axis] is None:
        return x
    partitions = [None if i == axis else names for i, names in enumerate(sharding.spec.partitions)]
    return jax.sharding.reshard(x, sharding.update(spec=sharding.spec.update(partitions=partitions)))


def left_to_xla(function: Callable[..., Out], x: Array, *, like_x: bool) -> Callable[..., Out]:
    """`function`, with x's explicit mesh axes as automatic ones. Its results are sharded like x, or replicated."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec.partitions):
        return function
    automatic = jax.sharding.auto_axes(function, out_sharding=sharding if like_x else sharding.update(spec=jax.P()))

    def run(*args: object) -> Out:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return automatic(*args)

    return run
