"""The choice between a kernel and the XLA path, made when a primitive is lowered."""

import contextlib
import contextvars
import importlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from jaxnorm import _sharding
from jaxnorm._formula import Operands, Spec

Implementation = Literal["auto", "xla", "cpu", "gpu"]

# "plain" also drops the hand-derived rules, which gives `check_gradients` its reference.
selected = jax.make_user_context("auto")
_KERNELS = {"cpu": "cpu", "cuda": "gpu"}


def use_implementation(name: Implementation) -> contextlib.AbstractContextManager[None]:
    """Choose how the calls in a `with` block run, in this thread and jitted functions included.

    "auto" takes a kernel where one fits and is faster, and else the formula, which is "xla".
    A kernel asked for by name, "cpu" or "gpu", runs or raises NotImplementedError with the reason.

    >>> with jn.use_implementation("xla"):
    ...     y = jn.layer_norm(jnp.ones((2, 8)))
    """
    if name not in ("auto", "xla", "cpu", "gpu"):
        raise ValueError(f"use_implementation: {name!r} is unknown. Pass 'auto', 'xla', 'cpu' or 'gpu'.")
    return selected(name)


class Choice(NamedTuple):
    """The implementation that one pass gets, and why."""

    operation: str
    shape: tuple[int, ...]
    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operation} {self.shape}: {self.implementation} ({self.reason})"


_log: contextvars.ContextVar[list[Choice]] = contextvars.ContextVar("choices")


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Choice]:
    """The implementation of each distinct normalization in `function(*args, **kwargs)`, without running it.

    `function` may be a norm, a layer, a whole model or a gradient. Arrays among the arguments are traced.

    >>> with jn.use_implementation("xla"):
    ...     print(*jn.explain(jn.layer_norm, jnp.ones((4, 64))))
    forward (4, 64): xla (asked for by name)
    """
    leaves, tree = jax.tree.flatten((function, args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

    def call(arrays: dict[int, Any]) -> Any:
        # A layer is rebuilt inside the trace, so that it may update its copy's state.
        function, args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    choices: list[Choice] = []
    token = _log.set(choices)
    try:
        jax.jit(call).lower(arrays)
    finally:
        _log.reset(token)
    return list(dict.fromkeys(choices))


class Site(NamedTuple):
    """Where a primitive is being lowered."""

    platform: str
    obstacle: str | None  # why no kernel can run here
    explicit: bool  # x is on a mesh whose axes can all be made manual

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, x: Any) -> "Site":
        module = ctx.module_context
        platform = (ctx.platforms or module.platforms)[0]
        where: Any = module.axis_context
        if isinstance(where, mlir.SPMDAxisContext):
            local = all(size == 1 for name, size in where.mesh.shape.items() if name not in where.manual_axes)
        else:
            local = where.num_devices == 1
        if module.lowering_parameters.for_export:
            return cls(platform, "an exported function must run without jaxnorm", False)
        if local:
            return cls(platform, None, False)
        mesh = x.sharding.mesh
        explicit = bool(mesh.explicit_axes) and not _sharding.has_automatic_axes(mesh)
        obstacle = "automatic partitioning would gather a kernel's operands; use explicit axes or shard_map"
        return cls(platform, obstacle, explicit)


def _kernel(operation: str, spec: Spec, types: Operands, results: Operands, site: Site) -> tuple[Any, str]:
    """The kernel for a pass, and its description. Raises NotImplementedError with the reason."""
    name = _KERNELS.get(site.platform)
    if name is None or spec.implementation not in ("auto", name):
        raise NotImplementedError(f"the call is compiled for {site.platform}")
    if site.obstacle:
        raise NotImplementedError(site.obstacle)
    return importlib.import_module(f"jaxnorm._kernels.{name}").kernel(operation, spec, types, results)


def choose(
    operation: str, formula: Any, spec: Any, types: Operands, results: Operands, site: Site
) -> Callable[[Spec, Operands], Operands]:
    """The function that a pass is lowered from."""
    run, name, reason = formula, "xla", "asked for by name"
    if spec.implementation != "xla":
        try:
            run, reason = _kernel(operation, spec, types, results, site)
            name = _KERNELS[site.platform]
        except NotImplementedError as refusal:
            reason = str(refusal)
            if spec.implementation != "auto":
                raise NotImplementedError(
                    f"The {spec.implementation!r} implementation cannot run the {operation} pass for shape "
                    f"{types['x'].shape}: {reason}. With 'auto', such a call takes the XLA path."
                ) from None
    _log.get([]).append(Choice(operation, types["x"].shape, name, reason))
    return run
