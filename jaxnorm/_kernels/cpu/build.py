"""Compile kernels, keep them in Numba's disk cache, and register them with XLA."""

import functools
import hashlib
import platform
import threading
from pathlib import Path
from typing import Any

import jax
import llvmlite.binding as llvm
import numba
import numpy as np
from numba import int64, void

from jaxnorm import _elements, _window
from jaxnorm._kernels.cpu import abi, backward, bridge, forward, local
from jaxnorm._kernels.cpu.call import OPTIONS, Call
from jaxnorm._kernels.cpu.plan import Variant
from jaxnorm._kernels.cpu.vector import has_feature
from jaxnorm._numba import cached

TARGET = "jaxnorm_cpu"
_lock = threading.Lock()
_loaded: dict[Variant, tuple[int, Any]] = {}
_directory = np.zeros(1 << 18, np.int64)  # more than all variants; pages are mapped as it fills


def obstacle(dtypes: set[str]) -> str | None:
    """Why Numba cannot compile a kernel for `dtypes` here."""
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    if "float16" in dtypes and platform.machine() == "x86_64" and not has_feature("f16c"):
        return "this processor cannot convert float16"
    return None


@functools.cache
def _sources() -> bytes:
    files = [Path(_elements.__file__), Path(_window.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
    return b"".join(file.read_bytes() for file in files)


def _digest(key: object) -> int:
    return int.from_bytes(hashlib.sha256(_sources() + repr(key).encode()).digest()[:7])


def _compile(function: Any, signature: Any, key: object) -> Any:
    return cached(functools.partial(numba.cfunc, signature, **OPTIONS), function, f"{_digest(key):x}")


@functools.cache
def _connect() -> Any:
    llvm.add_symbol(bridge.DIRECTORY, _directory.ctypes.data)
    task, handler = _compile(bridge.task, void(int64), None), _compile(bridge.handler, int64(int64), None)
    _directory[:2] = abi.installed_version()[1], task.address
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return task, handler


def load(variant: Variant) -> int:
    """Make a kernel callable. Returns its number, which is the same in every process."""
    with _lock:
        if variant not in _loaded:
            _connect()
            function = {"forward": forward.forward, "backward": backward.backward}.get(variant.operation, local.local)
            kernel = _compile(function, void(Call(variant), *[int64] * 4), variant)
            entry = bridge.FIRST_ENTRY + 2 * len(_loaded)
            _directory[entry : entry + 2] = _digest(variant), kernel.address
            _loaded[variant] = _digest(variant), kernel
        return _loaded[variant][0]
