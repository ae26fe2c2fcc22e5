"""A JAX primitive whose operands and results are typed records.

JAX's hooks take and return flat lists. `Operation` keeps the record's structure as a parameter of the
primitive, and converts at each hook, so that the rules in the other files see only records.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.tree_util import PyTreeDef

from jaxnorm._arrays import sharding
from jaxnorm._arrays.axes import Axes
from jaxnorm._kernels.backend import Backend, Site, Traced
from jaxnorm._kernels.choose import run_pass
from jaxnorm._math.operands import Implementation
from jaxnorm._primitives.derivatives import rules_apply
from jaxnorm._primitives.site import PLATFORMS, site_of


class Static(Protocol):
    """The static part of a pass: a `Spec`, `Segments` or a `Window`."""

    @property
    def axes(self) -> Axes: ...
    @property
    def implementation(self) -> Implementation: ...
    def _replace(self, *, axes: Axes) -> Self: ...


S = TypeVar("S", bound=Static)
In = TypeVar("In")
Out = TypeVar("Out")
Tree = TypeVar("Tree")


def type_of(value: Array) -> ShapedArray:
    """The type of a leaf of a record, which may hold types in place of arrays."""
    return value if isinstance(value, ShapedArray) else jax.typeof(value)


def type_like(value: Array, **changes: object) -> Array:
    """The type of a result, in the place of an array."""
    return cast(Array, type_of(value).update(weak_type=False, **changes))


def pushed_forward(pull_back: Callable[[Out], Tree], result_types: Out, changes: Tree) -> Out:
    """The results' changes, by transposing the backward pass, so that forward mode needs no formula of its own.

    `changes` holds None for an operand that does not change.
    """
    zeros = jax.tree.map(ad.zeros_like_aval, result_types)
    push = jax.linear_transpose(lambda gradients: _matching(pull_back(gradients), changes), zeros)
    (found,) = push(jax.tree.leaves(changes))
    return found


class MappedAxis(NamedTuple):
    """The axis of a `vmap`. An array that it maps has it in front, and so has one axis more than `rank`."""

    size: int
    mesh_axis: object
    rank: int

    def maps(self, tree: object) -> bool:
        return any(a.ndim > self.rank for a in jax.tree.leaves(tree))

    def filled(self, tree: Tree) -> Tree:
        """The arrays with the whole axis in front."""
        return jax.tree.map(
            lambda a: batching.bdim_at_front(a, 0 if self.maps(a) else None, self.size, self.mesh_axis), tree
        )

    def added(self, tree: Tree) -> Tree:
        """The arrays with the axis in front, which has size 1 where it was missing."""
        return jax.tree.map(lambda a: a if self.maps(a) else a[None], tree)


class Lowering(NamedTuple, Generic[S, In, Out]):
    """How an operation reaches the back ends."""

    method: Callable[[Backend], Callable[[S, In, Site], Traced[Out]]]
    # Computes one device's results on explicit mesh axes, from the whole operands' types and its own shards.
    on_shard: Callable[[S, In, In], Out]


class Operation(Generic[S, In, Out]):
    """A primitive, called as `operation(spec, operands)`.

    Args:
        formula: Defines it, and gives its derivatives unless another rule is set.
        types: Takes a record of the operands' types to a record of the results' types.
        x_of: Picks x from the operands. The others are sharded as x is.
        lowering: Without one, the formula is what runs.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[[S, In], Out],
        types: Callable[[S, In], Out],
        x_of: Callable[[In], Array],
        lowering: Lowering[S, In, Out] | None = None,
    ) -> None:
        self.name, self.formula, self.types, self.x_of, self.lowering = name, formula, types, x_of, lowering
        self.primitive = Primitive(f"jaxnorm_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(
            lambda *a, spec, tree: jax.tree.leaves(types(spec, jax.tree.unflatten(tree, a)))
        )
        self._jitted = jax.jit(self.primitive.bind, static_argnames=("spec", "tree"))
        self.primitive.def_impl(self._run_eagerly)
        self.set_jvp(self.differentiate_formula)
        ad.primitive_transposes[self.primitive] = self._transpose_formula
        self.set_batching(lambda spec, operands, axis: self(spec, axis.filled(operands)))
        for platform in (*PLATFORMS, None):
            mlir.register_lowering(self.primitive, functools.partial(self._lower, platform), platform)

    def result_types(self, spec: S, operands: In) -> Out:
        return self.types(spec, jax.tree.map(type_of, operands))

    def __call__(self, spec: S, operands: In) -> Out:
        if not rules_apply(operands):
            return self.formula(spec, operands)
        leaves, tree = jax.tree.flatten(operands)
        results = self.primitive.bind(*sharding.align(leaves, self.x_of(operands)), spec=spec, tree=tree)
        # `checkify` looks for NaN only after primitives that it knows. XLA drops the multiplication.
        return jax.tree.unflatten(jax.tree.structure(self.result_types(spec, operands)), [a * 1 for a in results])

    def _run_eagerly(self, *args: Array, spec: S, tree: PyTreeDef) -> list[Array]:
        with jax.disable_jit(False):
            return self._jitted(*args, spec=spec, tree=tree)

    def differentiate_formula(self, spec: S, operands: In, changes: In) -> tuple[Out, Out]:
        leaves, tree = jax.tree.flatten(operands)
        moving = {i: change for i, change in enumerate(_matching(changes, operands)) if change is not None}

        def formula(own: dict[int, Array]) -> Out:
            return self.formula(spec, jax.tree.unflatten(tree, [own.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(formula, ({i: leaves[i] for i in moving},), (moving,))

    def _transpose_formula(self, cotangents: Sequence[Any], *args: Any, spec: S, tree: PyTreeDef) -> list[Array | None]:
        """The default rule, for an operation that is linear in some operands, as a backward pass is in dy."""
        unknown = {i: ad.zeros_like_aval(a.aval) for i, a in enumerate(args) if ad.is_undefined_primal(a)}

        def formula(own: dict[int, Array]) -> list[Array]:
            return jax.tree.leaves(
                self.formula(spec, jax.tree.unflatten(tree, [own.get(i, a) for i, a in enumerate(args)]))
            )

        (gradients,) = jax.linear_transpose(formula, unknown)(list(map(ad.instantiate_zeros, cotangents)))
        return [gradients.get(i) for i in range(len(args))]

    def set_pruning(self, rule: Callable[[S, In, Out], tuple[S, In] | None]) -> None:
        """`rule(spec, operands, a flag for each result that is read)` may give a smaller call with those results."""

        def prune(read: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
            equation: JaxprEqn = rest[-1]  # From JAX 0.12 on, another argument comes before it.
            if not any(read):
                return [False] * len(equation.invars), None
            spec, tree = equation.params["spec"], equation.params["tree"]
            kinds = jax.tree.unflatten(tree, [variable.aval for variable in equation.invars])
            results = jax.tree.structure(self.types(spec, kinds))
            smaller = rule(spec, kinds, jax.tree.unflatten(results, read))
            if smaller is None:
                return [True] * len(equation.invars), equation
            spec, kept = smaller
            needed = [kind is not None for kind in _matching(kept, kinds)]
            remaining: list[Any] = _matching(jax.tree.unflatten(results, equation.outvars), self.types(spec, kept))
            return needed, equation.replace(
                invars=list(itertools.compress(equation.invars, needed)),
                outvars=remaining,
                params={"spec": spec, "tree": jax.tree.structure(kept)},
            )

        partial_eval.dce_rules[self.primitive] = prune

    def set_jvp(self, rule: Callable[[S, In, In], tuple[Out, Out]]) -> None:
        """`rule(spec, operands, their changes)` gives the results and their changes. None stands for no change."""

        def jvp(
            args: Sequence[Array], tangents: Sequence[Any], *, spec: S, tree: PyTreeDef
        ) -> tuple[list[Array], list[Any]]:
            results, changes = rule(
                spec, jax.tree.unflatten(tree, args), jax.tree.unflatten(tree, _without_zeros(tangents))
            )
            leaves = jax.tree.leaves(results)
            return leaves, [
                ad.Zero(jax.typeof(leaf).to_tangent_aval()) if change is None else change
                for leaf, change in zip(leaves, _matching(changes, results), strict=True)
            ]

        ad.primitive_jvps[self.primitive] = jvp

    def set_transpose(self, rule: Callable[[S, In, Out], In]) -> None:
        """`rule(spec, operands, the results' gradients)` gives the operands' gradients. None stands for zero.

        The operands in which the operation is linear have no value yet, and are None too.
        """

        def transpose(cotangents: Sequence[Any], *args: Any, spec: S, tree: PyTreeDef) -> list[Array | None]:
            linear = [ad.is_undefined_primal(a) for a in args]
            kinds = jax.tree.unflatten(
                tree, [a.aval if unknown else a for a, unknown in zip(args, linear, strict=True)]
            )
            known = jax.tree.unflatten(tree, [None if unknown else a for a, unknown in zip(args, linear, strict=True)])
            given = jax.tree.unflatten(jax.tree.structure(self.result_types(spec, kinds)), _without_zeros(cotangents))
            gradients = _matching(rule(spec, known, given), kinds)
            return [gradient if unknown else None for gradient, unknown in zip(gradients, linear, strict=True)]

        ad.primitive_transposes[self.primitive] = transpose

    def set_batching(self, rule: Callable[[S, In, MappedAxis], Out]) -> None:
        """The mapped axis becomes one more axis, in front, that no set spans. `rule` gets a spec that allows for it."""

        def batch(axis: Any, args: Sequence[Array], dims: Sequence[int | None], *, spec: S, tree: PyTreeDef) -> Any:
            if all(dim is None for dim in dims):
                results = self.primitive.bind(*args, spec=spec, tree=tree)
                return results, [None] * len(results)
            mapped = MappedAxis(axis.size, axis.explicit_mesh_axis, args[0].ndim - (dims[0] is not None))
            moved = [a if dim is None else jax.numpy.moveaxis(a, dim, 0) for a, dim in zip(args, dims, strict=True)]
            shifted = spec._replace(axes=tuple(i + 1 for i in spec.axes))
            results = jax.tree.leaves(rule(shifted, jax.tree.unflatten(tree, moved), mapped))
            return results, [0 if mapped.maps(a) else None for a in results]

        batching.fancy_primitive_batchers[self.primitive] = batch

    def _lower(self, platform: str | None, ctx: mlir.LoweringRuleContext, *args: Any, spec: S, tree: PyTreeDef) -> Any:
        kinds, lowering = cast(In, jax.tree.unflatten(tree, ctx.avals_in)), self.lowering
        x = type_of(self.x_of(kinds))
        site, mesh = site_of(ctx, platform), x.sharding.mesh

        def run(operands: In) -> Out:
            if lowering is None:
                return self.formula(spec, operands)
            # Even on a mesh of one device, a kernel cannot take operands whose types hold a sharding.
            if mesh.explicit_axes and not site.exported and not sharding.has_automatic_axes(mesh):
                on_shard = functools.partial(lowering.on_shard, spec, kinds)
                return sharding.on_each_shard(on_shard, mesh, operands, self.types(spec, kinds))
            return run_pass(
                lambda backend: lowering.method(backend)(spec, operands, site),
                self.name,
                x.shape,
                spec.implementation,
                site,
            )

        return mlir.lower_fun(lambda *leaves: jax.tree.leaves(run(jax.tree.unflatten(tree, leaves))))(ctx, *args)


def _matching(record: Tree, like: Tree) -> list[Array | None]:
    """For each leaf of `like`, what `record` has in the same field, if anything."""
    found = dict(jax.tree.leaves_with_path(record))
    return [found.get(path) for path, _ in jax.tree.leaves_with_path(like)]


def _without_zeros(changes: Sequence[Any]) -> list[Array | None]:
    return [None if type(change) is ad.Zero else change for change in changes]
