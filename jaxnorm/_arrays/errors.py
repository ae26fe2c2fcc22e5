"""Errors that name what the user called, however deep they are raised."""

import contextlib
import contextvars
from collections.abc import Iterator

_caller = contextvars.ContextVar("caller", default="")


@contextlib.contextmanager
def called_as(name: str) -> Iterator[None]:
    """Errors in the block start with `name`. The outermost name wins, so a layer's hides its function's."""
    token = _caller.set(_caller.get() or name)
    try:
        yield
    finally:
        _caller.reset(token)


def _named(message: str) -> str:
    return f"{_caller.get()}: {message}" if _caller.get() else message


def bad_value(message: str) -> ValueError:
    return ValueError(_named(message))


def bad_type(message: str) -> TypeError:
    return TypeError(_named(message))
