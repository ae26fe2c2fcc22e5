"""`maxabs` on sparse matrices, which touches only the stored entries."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.compiled import hashable
from jaxnorm._arrays.dtypes import widen
from jaxnorm.scalers._precise import on_host, split
from jaxnorm.scalers._scaler import result_dtype
from jaxnorm.scalers._summary import Sample, Summary, over_devices
from jaxnorm.scalers._table import Table


def table_of(x: Any, axis: Axis | None) -> Table:
    table = Table.of("maxabs", x.shape, hashable(axis), None)
    if any(x.shape[i] == 0 for i in table.reduced(x.ndim)):
        raise ValueError(f"maxabs: x has shape {x.shape}, with no rows to fit on. Pass at least one.")
    return table


def _is_bcoo(x: Any) -> bool:
    if x.ndim == 2 and getattr(x, "format", None) in ("csr", "csc"):
        return False
    if x.ndim == 2 and type(x).__name__ == "BCOO" and x.n_sparse == 2:
        return True
    raise TypeError(
        f"maxabs: x is a {type(x).__name__} of shape {x.shape}. Pass a CSR or CSC matrix (.tocsr()), "
        "or a BCOO with two sparse axes."
    )


def _features(x: Any, table: Table) -> Any:
    """The feature of each stored entry."""
    if len(table.features) != 1:
        raise ValueError("maxabs: a sparse x is scaled by column or by row. Pass axis=0 or axis=1.")
    axis = table.features[0] % 2
    if _is_bcoo(x):
        return x.indices[:, axis]
    return x.indices if axis == (x.format == "csr") else np.repeat(np.arange(x.shape[axis]), np.diff(x.indptr))


def summarize(x: Any, table: Table, axis_name: Hashable) -> Summary:
    size, rows = table.shape[0] if table.shape else 1, x.shape[table.reduced(2)[0]]
    peak: Any
    count: Any
    if _is_bcoo(x):
        x = x.sum_duplicates(nse=x.nse)
        entries = abs(widen(x.data))
        peak = (
            jnp.zeros(size, entries.dtype)
            .at[_features(x, table)]
            .max(jnp.where(jnp.isnan(entries), 0, entries), mode="drop")
        )
        peak, count = (
            over_devices(lax.pmax, peak, axis_name),
            jnp.full(size, over_devices(lax.psum, rows, axis_name), peak.dtype),
        )
    else:
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
        peak, count = np.zeros(size), np.full(size, rows)
        np.fmax.at(peak, _features(x, table), np.abs(x.data, dtype=np.float64))
    if on_host(peak):
        Sample("maxabs", x, table).check_extremes(np.zeros(size), np.asarray(peak))
    return {"count": split(count.reshape(table.shape)), "peak": split((peak + 0 * peak).reshape(table.shape))}


def rescale(x: Any, table: Table, spread: Any, power: int) -> Any:
    """x times or over each feature's spread."""
    bcoo = _is_bcoo(x)
    by_entry = (jnp.asarray(spread) if bcoo else spread).ravel()[_features(x, table)]
    data = x.data * by_entry if power > 0 else x.data / by_entry
    if bcoo:
        flags = {"indices_sorted": x.indices_sorted, "unique_indices": x.unique_indices}
        return type(x)((data.astype(result_dtype(x)), x.indices), shape=x.shape, **flags)
    dtype = x.dtype if x.dtype.kind == "f" else np.float32
    return type(x)((data.astype(dtype), x.indices.copy(), x.indptr.copy()), shape=x.shape)
