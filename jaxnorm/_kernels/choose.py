"""The choice between a kernel and the XLA path, made when a primitive is lowered."""

import contextlib
import contextvars
import functools
import logging
import typing
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jaxnorm._kernels import xla
from jaxnorm._kernels.backend import Backend, Result, Site, Traced, Unsupported
from jaxnorm._math.operands import Implementation

selected = jax.make_user_context("auto")  # It is part of the key of `jit`'s cache.


class Kernels(NamedTuple):
    """The back end for a platform. It is imported on first use, as Numba and Pallas are slow to import."""

    name: str
    load: Callable[[], Backend]


def _cpu() -> Backend:
    from jaxnorm._kernels import cpu

    return cpu


def _gpu() -> Backend:
    from jaxnorm._kernels import gpu

    return gpu


KERNELS = {"cpu": Kernels("cpu", _cpu), "cuda": Kernels("gpu", _gpu)}


def use_implementation(name: Implementation) -> contextlib.AbstractContextManager[None]:
    """Choose how the calls in a `with` block run, in this thread and jitted functions included.

    "auto" takes a kernel where one fits and is faster, and else the formula, which is "xla".
    A kernel asked for by name, "cpu" or "gpu", runs or raises NotImplementedError with the reason.

    >>> with jn.use_implementation("xla"):
    ...     y = jn.layer_norm(jnp.ones((2, 8)))
    """
    if name not in typing.get_args(Implementation):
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


@contextlib.contextmanager
def recording_choices() -> Iterator[list[Choice]]:
    """Collects the choices that are made in the block."""
    token = _log.set([])
    try:
        yield _log.get()
    finally:
        _log.reset(token)


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger("jaxnorm").warning("jaxnorm takes the XLA path, which is slower, because %s", reason)


def _kernels_at(site: Site, wanted: Implementation) -> Kernels:
    kernels = KERNELS.get(site.platform)
    if kernels is None or wanted not in ("auto", kernels.name):
        raise Unsupported(f"the call is compiled for {site.platform}")
    if site.exported:
        raise Unsupported("an exported function must run without jaxnorm")
    if site.partitioned:
        raise Unsupported("automatic partitioning would gather a kernel's operands; use explicit axes or shard_map")
    return kernels


def run_pass(
    trace: Callable[[Backend], Traced[Result]],
    operation: str,
    shape: tuple[int, ...],
    wanted: Implementation,
    site: Site,
) -> Result:
    """Call `trace` with the site's kernels, or with the XLA path if they decline and none was asked for by name."""
    reason = "asked for by name"
    if wanted != "xla":
        try:
            kernels = _kernels_at(site, wanted)
            traced = trace(kernels.load())
        except Unsupported as refusal:
            reason = str(refusal)
            if wanted != "auto":
                raise NotImplementedError(
                    f"The {wanted!r} implementation cannot run the {operation} pass for shape {shape}: {reason}. "
                    "With 'auto', such a call takes the XLA path."
                ) from None
        except Exception as failure:  # A kernel is an optimization, so whatever stops it must not stop the program.
            if wanted != "auto":
                raise
            reason = f"the kernels failed with {type(failure).__name__}: {failure}".splitlines()[0]
            _warn_once(reason)
        else:
            _log.get([]).append(Choice(operation, shape, kernels.name, traced.description))
            return traced.result
    _log.get([]).append(Choice(operation, shape, "xla", reason))
    return trace(xla).result
