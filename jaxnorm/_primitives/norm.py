"""The three primitives of the one formula."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxnorm import _formula, _sharding
from jaxnorm._axes import Axes, collapsed
from jaxnorm._formula import Operands, Spec, present, statistics_of
from jaxnorm._moments import Statistics, across_devices, members, wide_dtype, widen
from jaxnorm._primitives.operation import Names, Operation, Pass, nonzero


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


def _forward_jvp(args: Any, tangents: Any, *, spec: Spec, names: Names) -> Any:
    a, moving = dict(zip(names, args, strict=True)), nonzero(names, tangents)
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
    moving = nonzero(list(tangent.results(spec, known)), cotangents)
    out = _pull_back(backward, spec, _primals(a), moving)
    return [out.get(name) if ad.is_undefined_primal(value) else None for name, value in a.items()]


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


forward = Operation("forward", _formula.forward, _forward_types, _forward_shard)
tangent = Operation("tangent", _tangent_formula, _tangent_types)
backward = Operation("backward", _formula.backward, _backward_types, _backward_shard)
ad.primitive_jvps[forward.primitive] = _forward_jvp
ad.primitive_transposes[tangent.primitive] = _tangent_transpose
