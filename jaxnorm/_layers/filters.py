"""Pick some of a model's layers, in the same way for nnx and linen."""

import fnmatch
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, cast

Path: TypeAlias = tuple[Hashable, ...]

# A part of a path, a class, a function of the path and the layer, or a list of these of which any may match.
Filter: TypeAlias = "str | type | Callable[[Path, object], bool] | Sequence[Filter]"

EVERY_LAYER = object


def checked_filter(caller: str, filter: Filter) -> Filter:
    """The filter in a form that can be hashed."""
    if isinstance(filter, list | tuple):
        return tuple(checked_filter(caller, part) for part in filter)
    if not (isinstance(filter, str) or callable(filter)):
        raise TypeError(
            f"{caller}: filter is {filter!r}. Pass a part of a path, a class, or a function of (path, layer)."
        )
    return filter


def matches(filter: Filter, path: Path, layer: object) -> bool:
    if isinstance(filter, str):
        parts, names = filter.strip("/").split("/"), list(map(str, path))
        starts = range(1 if filter.startswith("/") else len(names))
        runs = (names[start : start + len(parts)] for start in starts)
        return any(len(run) == len(parts) and all(map(fnmatch.fnmatchcase, run, parts)) for run in runs)
    if isinstance(filter, type):
        return isinstance(layer, filter)
    if isinstance(filter, tuple):
        return any(matches(part, path, layer) for part in filter)
    return bool(cast(Callable[[Path, object], bool], filter)(path, layer))
