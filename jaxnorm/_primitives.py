"""Three JAX primitives, with all derivative, batching and lowering rules.

`forward` normalizes, `tangent` is its derivative, and `backward` is the transpose of that. Each is
defined by a formula, which gives the higher derivatives; only its lowering may pick a kernel.
A `custom_vjp` would be shorter, but would break `jax.jvp`.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm import _formula, _kernels, _sharding
from jaxnorm._axes import Axes, collapsed
from jaxnorm._formula import Operands, Spec, present, statistics_of
from jaxnorm._moments import Statistics, across_devices, members, wide_dtype, widen

Pass = Callable[[Spec, Operands], Operands]
Names = tuple[str, ...]


class _Operation:
    """A primitive whose operands and results have names."""

    def __init__(self, name: str, formula: Pass, types: Pass) -> None:
        self.name, self.formula, self.types = name, formula, types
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

    def results(self, spec: Spec, operands: Operands) -> Operands:
        return self.types(spec, {name: jax.typeof(a) for name, a in operands.items()})

    def __call__(self, spec: Spec, operands: Operands) -> Operands:
        operands = _sharding.align(operands)
        out = self.primitive.bind(*operands.values(), spec=spec, names=tuple(operands))
        return dict(zip(self.results(spec, operands), out, strict=True))

    def _run_eagerly(self, *args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(*args, **params)

    def differentiate_formula(self, args: Any, tangents: Any, *, spec: Spec, names: Names) -> Any:
        operands = dict(zip(names, args, strict=True))
        moving = _nonzero(names, tangents)
        out, d_out = jax.jvp(
            lambda a: self.formula(spec, operands | a), ({name: operands[name] for name in moving},), (moving,)
        )
        order = self.results(spec, operands)
        return [out[name] for name in order], [d_out[name] for name in order]

    def _batch(self, axis: Any, args: Any, dims: Any, *, spec: Spec, names: Names) -> Any:
        """The mapped axis becomes one more axis that is not reduced."""
        mapped = {name for name, dim in zip(names, dims, strict=True) if dim is not None}
        if not mapped:
            out = self.primitive.bind(*args, spec=spec, names=names)
            return out, [None] * len(out)
        # An operand with a gradient gets one for each example, so it needs the full axis.
        shared = {"mask", "epsilon"} | ({"scale", "bias"} if self is forward else set())
        operands = {
            name: a[None]
            if name in shared - mapped
            else batching.bdim_at_front(a, dim, axis.size, axis.explicit_mesh_axis)
            for name, a, dim in zip(names, args, dims, strict=True)
        }
        results = self(spec._replace(axes=tuple(i + 1 for i in spec.axes)), operands)
        alike = set(results) - {"y"} if self is forward and not mapped & {"x", "residual", "mask"} else set()
        return (
            [a[0] if name in alike else a for name, a in results.items()],
            [None if name in alike else 0 for name in results],
        )

    def _lower(self, ctx: mlir.LoweringRuleContext, *args: Any, spec: Spec, names: Names) -> Any:
        types = dict(zip(names, ctx.avals_in, strict=True))
        results = self.types(spec, types)
        site = _kernels.Site.of(ctx, types["x"])
        if self is tangent:
            run = self.formula
        elif site.explicit:
            local = functools.partial(_forward_shard if self is forward else _backward_shard, spec, types)
            run = lambda _, a: _sharding.on_each_shard(local, a, results)  # noqa: E731
        else:
            run = _kernels.choose(self.name, spec, types, results, site)

        def flat(*args: Any) -> list[Any]:
            out = run(spec, dict(zip(names, args, strict=True)))
            return [out[name] for name in results]

        return mlir.lower_fun(flat)(ctx, *args)


def _nonzero(names: Sequence[str], tangents: Sequence[Any]) -> Operands:
    return {name: t for name, t in zip(names, tangents, strict=True) if type(t) is not ad.Zero}


def _like(a: Any, dtype: Any = None, reduced: Axes = ()) -> Any:
    shape = collapsed(a.shape, reduced)
    return a.update(shape=shape, dtype=dtype or a.dtype, weak_type=False, sharding=_sharding.sharding_like(a, shape))


def _forward_types(spec: Spec, a: Operands) -> Operands:
    x = a["x"]
    statistic = None if spec.given else _like(x, wide_dtype(x.dtype), spec.axes)
    return present(
        y=None if spec.dtype is None else _like(x, spec.dtype),
        total=_like(x) if "residual" in a else None,
        mean=statistic if spec.center else None,
        low=statistic if spec.center else None,
        var=statistic,
        count=statistic if "mask" in a else None,
    )


def _inputs(spec: Spec, a: Operands) -> list[str]:
    """The operands that the hand-derived formulas give a gradient."""
    return [name for name in ("x", "scale", "bias", *(("mean", "var") if spec.given else ())) if name in a]


def _backward_types(spec: Spec, a: Operands) -> Operands:
    return {f"d_{name}": _like(a[name]) for name in _inputs(spec, a)}


def _tangent_types(spec: Spec, a: Operands) -> Operands:
    results = _forward_types(spec, a)
    return {f"d_{name}": results[name] for name in ("y", "total", "mean", "var") if name in results}


def _primals(a: Operands) -> Operands:
    return {name: value for name, value in a.items() if not name.startswith("d_") and name != "residual"}


def _pull_back(run: Pass, spec: Spec, primals: Operands, cotangents: Operands) -> Operands:
    """The gradients that the cotangents of any of `forward`'s results lead to."""
    direct = {name: cotangents[name] for name in ("d_y", "d_total") if name in cotangents}
    out = run(spec, primals | direct) if "d_y" in direct else present(d_x=direct.get("d_total"))
    if len(direct) < len(cotangents):
        out["d_x"] = out.get("d_x", 0) + _formula.through_statistics(spec, primals | cotangents)
    return out


def _tangent_formula(spec: Spec, a: Operands) -> Operands:
    types = {name: jax.typeof(value) for name, value in a.items()}
    pull_back = functools.partial(_pull_back, _formula.backward, spec, _primals(a))
    push = jax.linear_transpose(pull_back, jax.tree.map(ad.zeros_like_aval, _tangent_types(spec, types)))
    inputs = _backward_types(spec, types)
    return push({name: a[name] if name in a else ad.zeros_like_aval(inputs[name]) for name in inputs})[0]


forward = _Operation("forward", _formula.forward, _forward_types)
tangent = _Operation("tangent", _tangent_formula, _tangent_types)
backward = _Operation("backward", _formula.backward, _backward_types)


def _forward_jvp(args: Any, tangents: Any, *, spec: Spec, names: Names) -> Any:
    a, moving = dict(zip(names, args, strict=True)), _nonzero(names, tangents)
    if "epsilon" in moving:
        return forward.differentiate_formula(args, tangents, spec=spec, names=names)
    out = forward(spec, a)
    if "residual" in moving:
        moving["x"] = moving["x"] + moving["residual"] if "x" in moving else moving["residual"]
    primals = a | present(**statistics_of(out)._asdict())
    if "residual" in a:  # only the sum is kept; the residual's name stays, to ask for d_total
        primals |= {"x": out["total"], "residual": out["total"]}
    d_out = tangent(spec, primals | {f"d_{name}": moving[name] for name in _inputs(spec, moving)})
    zero = lambda value: ad.Zero(jax.typeof(value).to_tangent_aval())  # noqa: E731
    return list(out.values()), [d_out.get(f"d_{name}", zero(value)) for name, value in out.items()]


def _tangent_transpose(cotangents: Any, *args: Any, spec: Spec, names: Names) -> list[Any]:
    a = dict(zip(names, args, strict=True))
    known = {name: value for name, value in a.items() if not name.startswith("d_")}
    moving = _nonzero(list(tangent.results(spec, known)), cotangents)
    out = _pull_back(backward, spec, _primals(a), moving)
    return [out.get(name) if ad.is_undefined_primal(value) else None for name, value in a.items()]


ad.primitive_jvps[forward.primitive] = _forward_jvp
ad.primitive_transposes[tangent.primitive] = _tangent_transpose


def in_two_passes(run: Pass, spec: Spec, a: Operands, merge: Callable[[Statistics], Statistics]) -> Operands:
    """Normalize where a set is more than `spec.axes` holds: take statistics, `merge` them, apply them."""
    a, out = dict(a), {}
    if "residual" in a:
        a["x"] = out["total"] = _formula.add(a["x"], a.pop("residual"))
    a["x"] = widen(a["x"])  # the two passes' gradients are added before they are rounded
    sets = present(x=a["x"], mask=a.get("mask"))
    local = statistics_of(run(spec._replace(dtype=None, activation=None), sets))
    if local.count is None:
        local = local._replace(count=jnp.zeros_like(local.var) + members(a["x"], spec.axes, None))
    merged = present(**merge(local)._asdict())
    if spec.dtype is not None:
        # Cast as one array, so that their gradients share one collective.
        stacked = _sharding.vary_like(jnp.stack(list(merged.values())), a["x"])
        out |= run(spec._replace(given=True), a | dict(zip(merged, stacked, strict=True)))
    return out | merged


def _forward_shard(spec: Spec, types: Operands, a: Operands) -> Operands:
    split = _sharding.mesh_axes(types["x"], spec.axes)
    if spec.given or not split:
        return forward(spec, a)
    out = in_two_passes(forward, spec, a, lambda local: across_devices(local, split))
    return {name: out[name] for name in _forward_types(spec, types)}


def _backward_shard(spec: Spec, types: Operands, a: Operands) -> Operands:
    x = types["x"]

    def shared_by(name: str) -> tuple[Hashable, ...]:
        return _sharding.mesh_axes(x, tuple(i for i, size in enumerate(types[name].shape) if size == 1))

    def summed(out: Operands) -> Operands:
        return {name: lax.psum(value, shared_by(name[2:])) for name, value in out.items()}

    if spec.given or not shared_by("var"):
        return summed(backward(spec, a))
    wide = {name: value for name, value in a.items() if name != "d_total"} | {"x": widen(a["x"])}
    out = summed(backward(spec._replace(given=True), wide))
    count = a.get("count", members(x, spec.axes, None))
    dx = out["d_x"] + _formula.through_statistics(spec, wide | out | {"count": count})
    out["d_x"] = (dx + widen(a["d_total"]) if "d_total" in a else dx).astype(x.dtype)
    return {name: out[name] for name in _backward_types(spec, types)}
