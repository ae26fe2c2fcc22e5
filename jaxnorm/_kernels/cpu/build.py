"""Compile kernels, keep them in Numba's disk cache, and register them with XLA."""

import functools
import hashlib
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from typing import NamedTuple

import jax
import llvmlite.binding as llvm
import numba
import numpy as np
from numba import int64, void

from jaxnorm import _math
from jaxnorm._kernels.backend import Unsupported
from jaxnorm._kernels.cpu.backward import backward
from jaxnorm._kernels.cpu.codegen.call import OPTIONS, CallType
from jaxnorm._kernels.cpu.codegen.vector import Llvm, has_feature
from jaxnorm._kernels.cpu.ffi import abi, bridge
from jaxnorm._kernels.cpu.forward import forward
from jaxnorm._kernels.cpu.local_response import local_response
from jaxnorm._kernels.cpu.ordering import ordering
from jaxnorm._kernels.cpu.short import short
from jaxnorm._kernels.cpu.variant import Variant
from jaxnorm._numba import cached

TARGET = "jaxnorm_cpu"
_KERNELS = {
    "forward": forward,
    "backward": backward,
    "local_response": local_response,
    "ordering": ordering,
    "short": short,
}


class _Loaded(NamedTuple):
    number: int
    code: Llvm  # Holding it keeps the machine code in memory.


_lock = threading.Lock()
_loaded: dict[Variant, _Loaded] = {}
_directory = np.zeros((), bridge.DIRECTORY)  # Its pages are mapped only as it fills.


def check_support(*large: np.dtype) -> None:
    """Raises `Unsupported` if no kernel can be built here for large arrays of these dtypes."""
    dtypes = {dtype.name for dtype in large}
    if os.name != "posix" or sys.maxsize < 2**32:
        raise Unsupported("the CPU kernels need 64-bit Linux or macOS")
    if abi.installed_version() not in abi.TESTED_VERSIONS:
        raise Unsupported(f"this jaxlib's FFI version, {abi.installed_version()}, has not been tested")
    if not (dtypes <= {"float32", "bfloat16", "float16"} or dtypes == {"float64"}):
        raise Unsupported(f"no kernel takes {' with '.join(sorted(dtypes))}")
    if numba.config.DISABLE_JIT:
        raise Unsupported("NUMBA_DISABLE_JIT is set")
    if "float16" in dtypes and platform.machine() == "x86_64" and not has_feature("f16c"):
        raise Unsupported("this processor cannot convert float16")


def _source_files(folder: Traversable) -> Iterator[Traversable]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _source_files(entry)
        elif entry.name.endswith(".py"):
            yield entry


@functools.cache
def _sources() -> bytes:
    """All code that can end up in a kernel. The package may lie in a zip file."""
    folders = resources.files(_math), resources.files(__package__)
    return b"".join(file.read_bytes() for folder in folders for file in _source_files(folder))


def _digest(variant: Variant | None) -> int:
    return int.from_bytes(hashlib.sha256(_sources() + repr(variant).encode()).digest()[:7])


def _compile(function: Callable[..., object], signature: Llvm, variant: Variant | None = None) -> Llvm:
    return cached(functools.partial(numba.cfunc, signature, **OPTIONS), function, f"{_digest(variant):x}")


@functools.cache
def _connect() -> tuple[Llvm, Llvm]:
    llvm.add_symbol(bridge.DIRECTORY_SYMBOL, _directory.ctypes.data)
    task, handler = _compile(bridge.task, void(int64)), _compile(bridge.handler, int64(int64))
    _, _directory["minor_version"] = abi.installed_version()
    _directory["task"] = task.address
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return task, handler


def load(variant: Variant) -> int:
    """Make a kernel callable. Returns its number, which is the same in every process."""
    with _lock:
        if variant not in _loaded:
            _connect()
            code = _compile(_KERNELS[variant.kernel], void(CallType(variant), *[int64] * 4), variant)
            # The number goes in last, since a running handler stops searching at the first 0.
            _directory["addresses"][len(_loaded)] = code.address
            _directory["numbers"][len(_loaded)] = _digest(variant)
            _loaded[variant] = _Loaded(_digest(variant), code)
        return _loaded[variant].number
