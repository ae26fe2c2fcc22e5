"""Sparse matrices, of which only the stored entries are touched."""

from collections.abc import Hashable
from typing import Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._arrays.dtypes import widen
from jaxnorm.scalers._core.precise import Precise, Real, is_concrete, split
from jaxnorm.scalers._core.reading import result_dtype
from jaxnorm.scalers._core.table import Table


class Sparse(Protocol):
    """SciPy's CSR or CSC, or JAX's BCOO. Each has some of these."""

    shape: tuple[int, ...]
    ndim: int
    dtype: np.dtype
    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    format: str
    has_canonical_format: bool
    nse: int
    n_sparse: int
    indices_sorted: bool
    unique_indices: bool

    def __init__(self, arrays: tuple[Real, ...], *, shape: tuple[int, ...], **flags: bool) -> None: ...
    def copy(self) -> Self: ...
    def sum_duplicates(self, nse: int = ...) -> Self: ...


Matrix = TypeVar("Matrix", bound=Sparse)


def _is_bcoo(x: Sparse) -> bool:
    if x.ndim == 2 and getattr(x, "format", None) in ("csr", "csc"):
        return False
    if x.ndim == 2 and type(x).__name__ == "BCOO" and x.n_sparse == 2:
        return True
    raise TypeError(
        f"maxabs: x is a {type(x).__name__} of shape {x.shape}. Pass a CSR or CSC matrix (.tocsr()), "
        "or a BCOO with two sparse axes."
    )


def _features(x: Sparse, table: Table) -> Real:
    """The feature of each stored entry."""
    if len(table.features) != 1:
        raise ValueError("maxabs: a sparse x is scaled by column or by row. Pass axis=0 or axis=1.")
    axis = table.features[0] % 2
    if _is_bcoo(x):
        return x.indices[:, axis]
    return x.indices if axis == (x.format == "csr") else np.repeat(np.arange(x.shape[axis]), np.diff(x.indptr))


def peaks(x: Sparse, table: Table, axis_name: Hashable) -> tuple[Precise, Precise]:
    """Each feature's count, and its largest magnitude."""
    peak: Real
    if _is_bcoo(x):
        x = x.sum_duplicates(nse=x.nse)
        entries = abs(widen(jnp.asarray(x.data)))
        peak = (
            jnp.zeros(table.size, entries.dtype)
            .at[_features(x, table)]
            .max(jnp.nan_to_num(entries, posinf=np.inf), mode="drop")
        )
        peak = peak if axis_name is None else lax.pmax(peak, axis_name)
    else:
        if not x.has_canonical_format:
            x = x.copy()
            x.sum_duplicates()
        peak = np.zeros(table.size)
        np.fmax.at(peak, _features(x, table), np.abs(x.data, dtype=np.float64))
    if is_concrete(peak):
        table.check_finite("maxabs", np.asarray(peak)[None])
    peak = (np.asarray(peak) if is_concrete(peak) else peak).reshape(table.shape)
    rows = table.rows(x.shape) * (1 if axis_name is None else lax.axis_size(axis_name))
    return split(0 * peak + rows), split(peak)


def rescale(x: Matrix, table: Table, spread: Real, power: int) -> Matrix:
    """x times or over each feature's spread."""
    bcoo = _is_bcoo(x)
    by_entry = (jnp.asarray(spread) if bcoo else spread).ravel()[_features(x, table)]
    data = x.data * by_entry if power > 0 else x.data / by_entry
    if bcoo:
        flags = {"indices_sorted": x.indices_sorted, "unique_indices": x.unique_indices}
        return type(x)((data.astype(result_dtype(x.dtype)), x.indices), shape=x.shape, **flags)
    dtype = x.dtype if x.dtype.kind == "f" else np.float32
    return type(x)((data.astype(dtype), x.indices.copy(), x.indptr.copy()), shape=x.shape)
