"""The structures of XLA's foreign function interface that the bridge touches, from `xla/ffi/api/c_api.h`."""

import functools
import re
from pathlib import Path

import jax
import numpy as np

# The versions whose layout the tests have held against the header.
TESTED_VERSIONS = ((0, 3), (0, 4), (0, 5), (0, 6))
METADATA_EXTENSION, NOT_FOUND, RESOURCE_EXHAUSTED = 1, 5, 8


def _struct(*fields: str, **typed: object) -> np.dtype:
    """Pointers and sizes by name alone, then fields of other types."""
    return np.dtype([(name, np.int64) for name in fields] + list(typed.items()), align=True)


_HEAD = ("struct_size", "extension_start")
_WORD, _ENUM = np.int64, np.int32
VERSION = _struct(*_HEAD, major_version=_ENUM, minor_version=_ENUM)
_ARGS = _struct(*_HEAD, "size", "types", "args")
_RETS = _struct(*_HEAD, "size", "types", "rets")
_ATTRS = _struct(*_HEAD, "size", "types", "names", "attrs")
CALL_FRAME = _struct(*_HEAD, "api", "ctx", stage=_ENUM, args=_ARGS, rets=_RETS, attrs=_ATTRS)
BUFFER = _struct(*_HEAD, dtype=_ENUM, data=_WORD)
ARRAY = _struct(dtype=_ENUM, size=_WORD, data=_WORD)
EXTENSION = _struct("struct_size", type=_ENUM, next=_WORD, metadata=_WORD)
METADATA = _struct("struct_size", api_version=VERSION, traits=np.uint32)
ERROR_ARGS = _struct(*_HEAD, "message", errc=_ENUM)
DESTROY_ARGS = _struct(*_HEAD, "error")
SCHEDULE_ARGS = _struct(*_HEAD, "ctx", "task", "data")
THREADS_ARGS = _struct(*_HEAD, "ctx", "num_threads")
API = _struct(
    *_HEAD,
    api_version=VERSION,
    internal_api=_WORD,
    XLA_FFI_Error_Create=_WORD,
    unused=_WORD,
    XLA_FFI_Error_Destroy=_WORD,
    **{f"unused_{i}": _WORD for i in range(8)},
    XLA_FFI_ThreadPool_Schedule=_WORD,
    XLA_FFI_ThreadPool_NumThreads=_WORD,
)


def header() -> Path:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")


@functools.cache
def installed_version() -> tuple[int, ...]:
    """The interface's version in this jaxlib, or () where it ships no header."""
    text = header().read_text(encoding="utf-8") if header().exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))
