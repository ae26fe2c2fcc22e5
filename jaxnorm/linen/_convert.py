"""Swap a linen module's norms for ours, and fix the mode of its batch norms, without editing its code."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import cast

from flax import linen, traverse_util
from jax import Array

from jaxnorm._layers import takeover
from jaxnorm._layers.examination import noted
from jaxnorm._layers.filters import EVERY_LAYER, Filter, checked_filter, matches
from jaxnorm._layers.recipe import Refusal
from jaxnorm._layers.report import Reporter, log, path_name
from jaxnorm._layers.shared import Extras
from jaxnorm._layers.takeover import Original
from jaxnorm._layers.trials import Function
from jaxnorm.linen._batch import BatchNorm, DecorrelatedBatchNorm
from jaxnorm.linen._calls import OURS, Kwargs, call_as, defining_class, input_of, is_lookalike, is_marked, own_arrays
from jaxnorm.linen._rewrite import PASS, M, Rule, Visit, original_of, rewritten, without_rules

_BATCH_NORMS = (linen.BatchNorm, BatchNorm, DecorrelatedBatchNorm)


def _options(layer: linen.Module) -> dict[str, object]:
    return {
        f.name: getattr(layer, f.name) for f in dataclasses.fields(layer) if f.init and f.name not in ("parent", "name")
    }


def _as_function(layer: linen.Module, names: Sequence[str], visit: Visit) -> Function:
    settings, keywords = visit.args[1:], visit.kwargs

    def call(arrays: Sequence[Array], x: Array) -> Array:
        params = traverse_util.unflatten_dict(dict(zip(names, arrays, strict=True)), sep="/")
        with without_rules():
            y, written = layer.apply({"params": params}, x, *settings, mutable=linen.DenyList("params"), **keywords)  # type: ignore[arg-type]
        if kept := written.keys() - {"params_axes"}:
            raise Refusal(f"has more than parameters: it uses the collection {min(kept)!r}")
        return y

    return call


def _key(visit: Visit) -> Hashable:
    key = type(visit.layer), *_options(visit.layer).values(), visit.args[1:], *visit.kwargs.items()
    try:
        hash(key)
    except TypeError:  # An option such as a list makes each call trace the layer, to see what it does.
        return object()
    return key


@dataclasses.dataclass(frozen=True)
class _Convert(Rule):
    tool, precedence = "convert", 3
    classes: tuple[type, ...]

    def _take_over(self, visit: Visit) -> object:
        if not takeover.is_plain_call(visit.args, visit.kwargs):
            visit.left_alone("it was called with further arrays, so its own code runs")
            return PASS
        # The class itself makes its parameters, so that they get its names, boxes and initial values.
        first = visit.proceed(*visit.args, **visit.kwargs) if visit.layer.is_initializing() else None
        named, x = own_arrays(visit.layer, "params"), cast(Array, visit.args[0])

        def original() -> Original:
            layer = original_of(visit.layer)
            precise = layer.clone(**{name: takeover.in_float32(a) for name, a in _options(layer).items()})  # type: ignore[arg-type]
            return Original(_as_function(layer, list(named), visit), _as_function(precise, list(named), visit))

        try:
            plan = takeover.plan(_key(visit), original, list(named.values()), x)
        except Refusal as refusal:
            raise ValueError(takeover.refusal_message(type(visit.layer), path_name(visit.path), refusal)) from None
        visit.changed()
        if first is not None:
            return first
        return noted(path_name(visit.layer.path), visit.layer, plan.recipe, x, plan(list(named.values()), x))

    def apply(self, visit: Visit) -> object:
        layer = visit.layer
        if isinstance(layer, self.classes) and type(layer) not in (*OURS, *OURS.values()):
            return self._take_over(visit) if defining_class(visit.context, [type(layer)]) else PASS
        if theirs := defining_class(visit.context, OURS):
            visit.changed()
            return call_as(OURS[theirs], layer, visit.args, visit.kwargs)
        if isinstance(layer, tuple(OURS)) or layer.scope is None or not _is_small(layer):
            return PASS
        y = visit.proceed(*visit.args, **visit.kwargs)
        if is_lookalike(layer):
            visit.left_alone(takeover.not_named(type(layer)))
        return y


def _is_small(layer: linen.Module) -> bool:
    """A quick test that spares the blocks of a large model a closer look."""
    return len(layer.variables.get("params", {})) <= 2


def convert(module: M, classes: Sequence[type[linen.Module]] = (), *, report: Reporter = log) -> M:
    """A copy of `module` that runs jaxnorm's code for its norms, and has the same variables.

    It is a module like any other. The arguments are those of `jaxnorm.nnx.convert`. A linen model has layers only
    while it runs, so the report, the warning and the refusal of a class come from `init` or `apply`.
    """
    return rewritten(module, _Convert(report, takeover.checked_classes(classes, linen.Module)))


@dataclasses.dataclass(frozen=True)
class _FixMode(Rule):
    filter: Filter

    @property
    def needs_marks(self) -> bool:
        return self.filter is not EVERY_LAYER

    def _run(self, cls: type[linen.Module], visit: Visit, x: object, arrays: Kwargs) -> object:
        raise NotImplementedError

    def apply(self, visit: Visit) -> object:
        layer, cls = visit.layer, defining_class(visit.context, _BATCH_NORMS)
        if cls is None:
            own = (
                {}
                if layer.scope is None or isinstance(layer, linen.BatchNorm)
                else layer.variables.get("batch_stats", {})
            )
            if any(hasattr(a, "shape") for a in own.values()) and matches(self.filter, visit.path, layer):
                visit.left_alone(f"{type(layer).__name__} keeps statistics, but is no BatchNorm of Flax's or ours")
            return PASS
        assert layer.scope is not None
        jitted = any("jit(" in part for part in layer.scope.debug_path)
        if self.needs_marks and jitted and not is_marked(layer) and not layer.is_initializing():
            raise ValueError(
                f"{self.tool}: a filter cannot tell apart the blocks under linen.jit in a module that is bound, or is "
                f"part of another. Call {self.tool} on the outermost module, and use its apply."
            )
        if not matches(self.filter, visit.path, layer):
            return PASS
        visit.changed()
        arrays = {name: a for name, a in visit.kwargs.items() if name in Extras._fields}
        return self._run(cls, visit, input_of(visit.args, visit.kwargs), arrays)


@dataclasses.dataclass(frozen=True)
class _Freeze(_FixMode):
    tool, precedence = "freeze", 1

    def freezes(self, path: tuple[str, ...], layer: linen.Module) -> bool:
        return matches(self.filter, path, layer)

    def _run(self, cls: type[linen.Module], visit: Visit, x: object, arrays: Kwargs) -> object:
        return call_as(OURS.get(cls, cls), visit.layer, (x,), arrays, use_running_average=True)


@dataclasses.dataclass(frozen=True)
class _UseBatch(_FixMode):
    tool, precedence = "use_batch_statistics", 2

    def _run(self, cls: type[linen.Module], visit: Visit, x: object, arrays: Kwargs) -> object:
        options = arrays | {"update_stats": False}
        return call_as(OURS.get(cls, cls), visit.layer, (x,), options, use_running_average=False)


def freeze(module: M, filter: Filter = EVERY_LAYER, *, report: Reporter = log) -> M:
    """A copy of `module` whose batch norms use their running statistics, whatever mode it is called in.

    γ and β still learn. `filter` is as in `jaxnorm.nnx.freeze`, on the paths of the variables.
    """
    return rewritten(module, _Freeze(report, checked_filter("freeze", filter)))


def use_batch_statistics(module: M, filter: Filter = EVERY_LAYER, *, report: Reporter = log) -> M:
    """A copy of `module` whose batch norms use each batch's own statistics and store nothing, so none is `mutable`."""
    return rewritten(module, _UseBatch(report, checked_filter("use_batch_statistics", filter)))
