"""A JAX primitive from a formula, with its batching and lowering rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm import _kernels, _sharding
from jaxnorm._formula import Operands

Pass = Callable[[Any, Operands], Operands]
Names = tuple[str, ...]


class Operation:
    """A primitive whose operands and results have names.

    Args:
        formula: Defines it, and gives its derivatives unless another rule is registered.
        types: From the operands' types to the results'.
        on_shard: `(spec, global types, local operands)` computes one device's results. Only an
            operation that has this may be lowered to a kernel.
    """

    def __init__(self, name: str, formula: Pass, types: Pass, on_shard: Callable[..., Operands] | None = None) -> None:
        self.name, self.formula, self.types, self.on_shard = name, formula, types, on_shard
        self.primitive = Primitive(f"jaxnorm_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(
            lambda *a, spec, names: list(types(spec, dict(zip(names, a, strict=True))).values())
        )
        self._jitted = jax.jit(self.primitive.bind, static_argnames=("spec", "names"))
        self.primitive.def_impl(self._run_eagerly)
        ad.primitive_jvps[self.primitive] = self.differentiate_formula
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        mlir.register_lowering(self.primitive, self._lower)

    def results(self, spec: Any, operands: Operands) -> Operands:
        return self.types(spec, {name: jax.typeof(a) for name, a in operands.items()})

    def __call__(self, spec: Any, operands: Operands) -> Operands:
        operands = _sharding.align(operands)
        out = self.primitive.bind(*operands.values(), spec=spec, names=tuple(operands))
        return dict(zip(self.results(spec, operands), out, strict=True))

    def _run_eagerly(self, *args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(*args, **params)

    def differentiate_formula(self, args: Any, tangents: Any, *, spec: Any, names: Names) -> Any:
        operands = dict(zip(names, args, strict=True))
        moving = nonzero(names, tangents)
        out, d_out = jax.jvp(
            lambda a: self.formula(spec, operands | a), ({name: operands[name] for name in moving},), (moving,)
        )
        order = self.results(spec, operands)
        return [out[name] for name in order], [d_out[name] for name in order]

    def _batch(self, axis: Any, args: Any, dims: Any, *, spec: Any, names: Names) -> Any:
        """The mapped axis becomes one more axis that is not reduced."""
        mapped = {name for name, dim in zip(names, dims, strict=True) if dim is not None}
        if not mapped:
            out = self.primitive.bind(*args, spec=spec, names=names)
            return out, [None] * len(out)
        # An operand with a gradient gets one for each example, so it needs the full axis.
        shared = {"mask", "epsilon"} | ({"scale", "bias"} if self.name == "forward" else set())
        operands = {
            name: a[None]
            if name in shared - mapped
            else batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis)
            for name, a, dim in zip(names, args, dims, strict=True)
        }
        results = self(spec._replace(axes=tuple(i + 1 for i in spec.axes)), operands)
        alike = set(results) - {"y"} if self.name == "forward" and not mapped & {"x", "residual", "mask"} else set()
        return (
            [a[0] if name in alike else a for name, a in results.items()],
            [None if name in alike else 0 for name in results],
        )

    def _lower(self, ctx: mlir.LoweringRuleContext, *args: Any, spec: Any, names: Names) -> Any:
        types = dict(zip(names, ctx.avals_in, strict=True))
        results = self.types(spec, types)
        site = _kernels.Site.of(ctx, types["x"])
        if self.on_shard is None:
            run = self.formula
        elif site.explicit:
            local = functools.partial(self.on_shard, spec, types)
            run = lambda _, a: _sharding.on_each_shard(local, a, results)  # noqa: E731
        else:
            run = _kernels.choose(self.name, self.formula, spec, types, results, site)

        def flat(*args: Any) -> list[Any]:
            out = run(spec, dict(zip(names, args, strict=True)))
            return [out[name] for name in results]

        return mlir.lower_fun(flat)(ctx, *args)


def nonzero(names: Sequence[str], tangents: Sequence[Any]) -> Operands:
    return {name: t for name, t in zip(names, tangents, strict=True) if type(t) is not ad.Zero}
