"""A fitted scaler as named arrays, for a layer's state and for a file of its own."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnorm._arrays.compiled import hashable
from jaxnorm.scalers._chain import Chain
from jaxnorm.scalers._precise import exact, split, stored_dtype
from jaxnorm.scalers._scaler import Scaler
from jaxnorm.scalers._table import Table

_FORMAT = 1


def _steps(scaler: Scaler) -> tuple[Scaler, ...]:
    if not isinstance(scaler, Scaler):
        raise TypeError(f"{scaler!r} is not a fitted scaler. Fit one first, as in scalers.zscore(x).")
    return scaler.steps if isinstance(scaler, Chain) else (scaler,)


def form_of(scaler: Scaler) -> tuple[tuple[str, Table], ...]:
    """All that is not an array: each step's kind and table."""
    return tuple((step.kind, step.table) for step in _steps(scaler))


def to_arrays(scaler: Scaler) -> dict[str, Any]:
    """The names hold each step's kind, so one kind's checkpoint cannot restore into another."""
    return {
        f"{step.kind}{i}_{path[-1].key}": leaf
        for i, step in enumerate(_steps(scaler))
        for path, leaf in jax.tree.leaves_with_path(step.state)
    }


def from_arrays(form: Any, arrays: Any) -> Scaler:
    steps = []
    for i, (kind, table) in enumerate(form):
        own = {name.removeprefix(f"{kind}{i}_"): a for name, a in arrays.items() if name.startswith(f"{kind}{i}_")}
        if not own:
            raise ValueError(
                f"The stored arrays {list(arrays)} hold no {kind} scaler. Restore the checkpoint that has it."
            )
        state = {
            name: own.pop(name) for name in ("settings", "columns", "data_bytes", "bounds", "matrices") if name in own
        }
        steps.append(Scaler.kinds[kind](kind, table, state | {"statistics": own}))
    return steps[0] if len(steps) == 1 else Chain.from_steps(*steps)


def save(scaler: Scaler, path: str | os.PathLike[str]) -> None:
    """Write a scaler to one `.npz` file, which `load` opens without a template."""
    buffer, path = io.BytesIO(), Path(path)
    np.savez(buffer, header=json.dumps({"format": _FORMAT, "steps": form_of(scaler)}), **to_arrays(scaler))
    draft = path.with_name(f".{path.name}.{os.getpid()}")  # a failed write leaves the old file whole
    draft.write_bytes(buffer.getvalue())
    draft.replace(path)


def load(path: str | os.PathLike[str]) -> Scaler:
    """Read a scaler that `save` wrote."""
    try:
        with np.load(path) as file:
            arrays = dict(file)
        header = json.loads(str(arrays.pop("header")))
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"scalers.load: {path} is not a whole file from scalers.save.") from error
    if header["format"] != _FORMAT:
        raise ValueError(
            f"scalers.load: {path} has format {header['format']}, and this reads {_FORMAT}. Upgrade jaxnorm."
        )
    for name, array in arrays.items():  # saved with x64 on, and opened with it off
        if array.itemsize > stored_dtype().itemsize:
            arrays[name] = array.astype(np.float32) if name.endswith("_settings") else split(exact(array))
    return from_arrays([(kind, Table._make(map(hashable, table))) for kind, table in header["steps"]], arrays)
