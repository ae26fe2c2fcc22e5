"""Errors that name what the user called, however deep they are raised."""

import contextvars

_caller = contextvars.ContextVar("caller", default="")


class called_as:
    """Errors in the block start with `name`. The outermost name wins, so a layer's hides its function's."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        self.token = _caller.set(_caller.get() or self.name)

    def __exit__(self, *_: object) -> None:
        _caller.reset(self.token)


def _named(message: str) -> str:
    return f"{_caller.get()}: {message}" if _caller.get() else message


def bad_value(message: str) -> ValueError:
    return ValueError(_named(message))


def bad_type(message: str) -> TypeError:
    return TypeError(_named(message))
