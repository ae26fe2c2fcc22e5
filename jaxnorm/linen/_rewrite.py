"""A linen module whose layers behave differently, although its code is the same.

A rewritten module is a copy in a subclass of the same name. While one of its methods runs, an interceptor offers
each layer's call to the module's rules. Flax keeps interceptors for each thread, so nothing else sees them.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import ClassVar, NamedTuple, TypeVar, cast

import jax
from flax import linen
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict

from jaxnorm._layers.recalibration import watching
from jaxnorm._layers.report import Report, Reporter, path_name, warn_if_unchanged
from jaxnorm.linen._calls import Args, Call, Kwargs, marked, unmarked

M = TypeVar("M", bound=linen.Module)

PASS = object()  # A rule returns this for a call that it leaves to the next rule, or to the layer.


class Visit(NamedTuple):
    """One call of a method of a layer, as a rule sees it."""

    proceed: Call
    args: Args
    kwargs: Kwargs
    context: InterceptorContext
    path: tuple[str, ...]  # from the rewritten module on
    report: Report  # which the rule fills in

    @property
    def layer(self) -> linen.Module:
        return self.context.module

    def changed(self) -> None:
        self.report.changed.append(path_name(self.path))

    def left_alone(self, reason: str) -> None:
        self.report.left_alone[path_name(self.path)] = reason


@dataclasses.dataclass(frozen=True)
class Rule:
    tool: ClassVar[str]
    precedence: ClassVar[int]  # The lowest is asked first.
    reaches_outside: ClassVar[bool] = True  # whether it covers layers that the module calls but does not own
    report: Reporter | None

    def apply(self, visit: Visit) -> object:
        raise NotImplementedError

    def freezes(self, path: tuple[str, ...], layer: linen.Module) -> bool:
        return False

    @property
    def needs_marks(self) -> bool:
        """Whether it can treat equal layers differently, with nothing in their variables to show it."""
        return False


class _Active(NamedTuple):
    rule: Rule
    root: tuple[str, ...]


# This is part of jit's cache key, so a block that the model jits itself is traced anew under other rules.
_active = jax.make_user_context(())
_reports: contextvars.ContextVar[Mapping[Rule, Report]] = contextvars.ContextVar("reports")


def without_rules() -> contextlib.AbstractContextManager[None]:
    return _active(())


def _under(layer: linen.Module) -> Iterator[tuple[Rule, tuple[str, ...]]]:
    """The rules that apply to a layer, with its path for each."""
    path = () if layer.scope is None else layer.path
    for rule, root in _active.value:
        if path[: len(root)] == root:
            yield rule, path[len(root) :]
        elif rule.reaches_outside:
            yield rule, path


def is_frozen(layer: linen.Module) -> bool:
    return any(rule.freezes(path, layer) for rule, path in _under(layer))


def is_under(layer: linen.Module, tool: str) -> bool:
    return any(rule.tool == tool for rule, _ in _under(layer))


def _intercept(call: Call, args: Args, kwargs: Kwargs, context: InterceptorContext) -> object:
    if context.method_name == "__call__":
        for rule, path in _under(context.module):
            result = rule.apply(Visit(call, args, kwargs, context, path, _reports.get()[rule]))
            if result is not PASS:
                return result
    return call(*args, **kwargs)


@dataclasses.dataclass
class _Told:
    reports: list[Report]
    has_changed_a_layer: bool  # A later call may take all its layers from jit's cache, and so see none.


@functools.lru_cache(256)
def _told(cls: Hashable, rule: Rule) -> _Told:
    return _Told([], False)


def _tell(cls: type, rule: Rule, found: Report) -> None:
    """A linen model has layers only while it runs. So the first call reports, and any later one that differs."""
    found, told = dataclasses.replace(found, changed=list(dict.fromkeys(found.changed))), _told(cls, rule)
    if rule.report is not None and found not in told.reports and (found.changed or not told.has_changed_a_layer):
        told.reports.append(found)
        told.has_changed_a_layer |= bool(found.changed)
        rule.report(found)
        warn_if_unchanged(found)


@contextlib.contextmanager
def _rewriting(module: Rewritten, root: tuple[str, ...]) -> Iterator[None]:
    outer = _active.value
    new = [entry for entry in (_Active(rule, root) for rule in module.jaxnorm_rules) if entry not in outer]
    reports = {rule: Report(rule.tool, [], {}) for rule, _ in new}
    token = _reports.set({**_reports.get({}), **reports})
    intercepted = contextlib.nullcontext() if outer else linen.intercept_methods(_intercept)
    try:
        with _active(tuple(sorted([*outer, *new], key=lambda entry: entry.rule.precedence))), intercepted:
            yield
    finally:
        _reports.reset(token)
    if not watching.value:  # Those tools answer the calls of the layers themselves.
        for rule, found in reports.items():
            _tell(module.original_class, rule, found)


class Rewritten:
    """`init` and `apply` are covered whole, since their `method` can be a function of the original class."""

    jaxnorm_rules: ClassVar[tuple[Rule, ...]]
    original_class: ClassVar[type[linen.Module]]

    def apply(self, variables: VariableDict, *args: object, **kwargs: object) -> object:
        needs_marks = any(rule.needs_marks for rule in self.jaxnorm_rules)
        with _rewriting(self, ()):
            result = super().apply(marked(variables) if needs_marks else variables, *args, **kwargs)  # type: ignore[misc]
        returns_variables = kwargs.get("mutable", False) is not False or kwargs.get("capture_intermediates")
        return (result[0], unmarked(result[1])) if needs_marks and returns_variables else result

    def init_with_output(self, *args: object, **kwargs: object) -> object:
        with _rewriting(self, ()):
            return super().init_with_output(*args, **kwargs)  # type: ignore[misc]

    def __reduce__(self) -> tuple[object, ...]:
        return rewritten, (original_of(cast(linen.Module, self)), *self.jaxnorm_rules)


def _covered(method: Call) -> Call:
    """The methods are covered too, for a module that is bound, or is part of another."""

    @functools.wraps(method)
    def call(self: linen.Module, *args: object, **kwargs: object) -> object:
        with _rewriting(cast(Rewritten, self), () if self.scope is None else self.path):
            return method(self, *args, **kwargs)

    return linen.nowrap(call)


@functools.lru_cache(256)
def _subclass(cls: type, rules: tuple[Rule, ...]) -> type:
    methods = {
        name: _covered(method)
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if name == "__call__" or not (name.startswith("__") or hasattr(linen.Module, name))
        if not isinstance(inspect.getattr_static(cls, name), staticmethod)
    }
    own = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "jaxnorm_rules": rules,
        "original_class": cls,
    }
    return type(cls.__name__, (Rewritten, cls), methods | own)


def _in_class(module: M, cls: type[linen.Module]) -> M:
    copy = module.clone()
    object.__setattr__(copy, "__class__", cls)
    return copy


def _original_class(module: linen.Module) -> type:
    return module.original_class if isinstance(module, Rewritten) else type(module)


def original_of(module: M) -> M:
    """An unbound copy without rules."""
    return _in_class(module, _original_class(module))


def may_be_frozen(module: linen.Module) -> bool:
    return isinstance(module, Rewritten) and any(rule.tool == "freeze" for rule in module.jaxnorm_rules)


def rewritten(module: M, *rules: Rule) -> M:
    if not isinstance(module, linen.Module):
        raise TypeError(f"{rules[0].tool}: {module!r} is no linen module. Pass an instance, as in Model(features=8).")
    earlier = module.jaxnorm_rules if isinstance(module, Rewritten) else ()
    original = _original_class(module)
    for rule in rules:
        _told(original, rule).reports.clear()
    cls = _subclass(original, tuple(dict.fromkeys((*earlier, *rules))))
    if module.scope is None:
        return _in_class(module, cls)
    view: M = object.__new__(cls)  # A bound module, as in a compact method, keeps its variables.
    vars(view).update(vars(module))
    return view
