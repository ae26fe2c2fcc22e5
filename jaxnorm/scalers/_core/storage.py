"""A fitted scaler as named arrays, for a layer's state and for a file of its own."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.compiled import hashable
from jaxnorm.scalers._core.composite import Composite
from jaxnorm.scalers._core.fitted import Fitted
from jaxnorm.scalers._core.precise import Real, split, stored_dtype, value
from jaxnorm.scalers._core.scaler import Scaler, State
from jaxnorm.scalers._core.table import Table

# Format 2 adds kinds, sketches, and the last fields of `Step` and `Table`. Their defaults are what format 1 means.
_FORMAT = 2
_SHARED = ("settings", "columns", "data_bytes")


class Step(NamedTuple):
    """All of a scaler that is not an array."""

    kind: str
    table: Table
    layout: Hashable = ()
    parts: tuple[Step, ...] = ()


# The steps of a chain. Any other scaler is a single step.
Form: TypeAlias = tuple[Step, ...]


def _steps(scaler: Scaler) -> Sequence[Scaler]:
    if not isinstance(scaler, Scaler):
        raise TypeError(f"{scaler!r} is not a fitted scaler. Fit one first, as in scalers.zscore(x).")
    return scaler.steps if isinstance(scaler, Composite) and scaler.kind == "chain" else (scaler,)


def _form(steps: Sequence[Scaler]) -> Form:
    return tuple(Step(s.kind, s.table, s.layout, _form(s.steps) if isinstance(s, Composite) else ()) for s in steps)


def form_of(scaler: Scaler) -> Form:
    return _form(_steps(scaler))


def _arrays(steps: Sequence[Scaler]) -> dict[str, Real]:
    def own(step: Scaler) -> dict[str, Real]:
        if isinstance(step, Composite):
            return _arrays(step.steps)
        return {path[-1].key: leaf for path, leaf in jax.tree.leaves_with_path(step.state)}

    return {f"{step.kind}{i}_{name}": a for i, step in enumerate(steps) for name, a in own(step).items()}


def to_arrays(scaler: Scaler) -> dict[str, Real]:
    """The names hold each step's kind, so one kind's checkpoint cannot restore into another."""
    return _arrays(_steps(scaler))


def layer_arrays(scaler: Scaler) -> dict[str, Array]:
    """What a layer holds. Without their sketches, `robust` and `clip` have the variables of format 1."""
    return {name: jnp.asarray(a) for name, a in _arrays([step.compact() for step in _steps(scaler)]).items()}


def _built(form: Form, arrays: Mapping[str, Real]) -> list[Scaler]:
    steps = []
    for i, (kind, table, layout, parts) in enumerate(form):
        cls, prefix = Scaler.kinds[kind], f"{kind}{i}_"
        own = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
        state: State
        if not issubclass(cls, Fitted):
            state = {"steps": _built(parts, own)}
        elif own:
            state = {name: own.pop(name) for name in (*_SHARED, *cls.aside) if name in own}
            state["statistics"] = own
        else:
            raise ValueError(
                f"The stored arrays {list(arrays)} hold no {kind} scaler. Restore the checkpoint that has it."
            )
        steps.append(cls(kind, table, state, layout))
    return steps


def _joined(steps: list[Scaler]) -> Scaler:
    return steps[0] if len(steps) == 1 else Scaler.kinds["chain"]("chain", steps[0].table, {"steps": steps})


def from_arrays(form: Form, arrays: Mapping[str, Real]) -> Scaler:
    return _joined(_built(form, arrays))


def save(scaler: Scaler, path: str | os.PathLike[str]) -> None:
    """Write a scaler to one `.npz` file, which `load` opens without a template.

    A file that is already there keeps its permissions, and stays whole if the write fails. Links are followed.
    """
    header, arrays = json.dumps({"format": _FORMAT, "steps": form_of(scaler)}), to_arrays(scaler)
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            np.savez_compressed(file, allow_pickle=False, header=header, **arrays)
        draft.replace(target)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"scalers.save: the folder {target.parent} does not exist.") from error
    finally:
        draft.unlink(missing_ok=True)


def _read_form(steps: Sequence[Sequence[object]]) -> Form:
    found = [Step(*step) for step in hashable(steps)]  # type: ignore[attr-defined]
    return tuple(step._replace(table=Table(*step.table), parts=_read_form(step.parts)) for step in found)


def _narrowed(name: str, array: np.ndarray) -> Real:
    """An array that was saved with x64 on keeps its precision where that is off."""
    if array.itemsize <= stored_dtype().itemsize:
        return array
    return array.astype(np.float32) if name.endswith(("_settings", "_weights")) else split(array[0], value(array[1:]))


def _whole(scaler: Scaler) -> Scaler:
    """This raises if an array is missing. It also marks a scaler of format 1 that needs 64 bits."""
    if isinstance(scaler, Composite):
        return scaler._with_steps(map(_whole, scaler.steps))
    assert isinstance(scaler, Fitted)
    _ = scaler.options, scaler.fitted, scaler._array("columns")
    return scaler.marked()


def load(path: str | os.PathLike[str]) -> Scaler:
    """Read a scaler that `save` wrote, with this or any earlier version."""
    try:
        with np.load(path) as file:
            header = json.loads(str(file["header"]))
            number, steps = header["format"], header["steps"]
            if 1 <= number <= _FORMAT:
                arrays = {name: _narrowed(name, a) for name, a in file.items() if name != "header"}
                return _whole(from_arrays(_read_form(steps), arrays))
    except (LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"scalers.load: {path} is not a whole file from scalers.save.") from error
    raise ValueError(f"scalers.load: {path} has format {number}, and this reads up to {_FORMAT}. Upgrade jaxnorm.")
