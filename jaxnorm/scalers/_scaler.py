"""What all scalers share: the frozen pytree, the reading of data, streaming and saving."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axis
from jaxnorm._arrays.compiled import hashable
from jaxnorm._arrays.inputs import as_array
from jaxnorm.scalers import _summary
from jaxnorm.scalers._precise import on_host, stored_dtype, value
from jaxnorm.scalers._summary import Sample, Summary
from jaxnorm.scalers._table import Data, Names, Table, fingerprints, read


def result_dtype(x: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.dtype(np.float32) if x.dtype.kind in "iub" else x.dtype)


def _weights(caller: str, weights: Data, shape: tuple[int, ...], table: Table) -> Any:
    if weights is None:
        return None
    weights, axes = as_array(weights, f"{caller}: weights"), table.reduced(len(shape))
    given = weights.shape
    if weights.ndim == 1:
        weights = weights.reshape([-1 if i == axes[0] else 1 for i in range(len(shape))])
    sizes = [{1, size} if i in axes else {1} for i, size in enumerate(shape)]
    if weights.ndim != len(shape) or not all(map(set.__contains__, sizes, weights.shape)):
        raise ValueError(f"{caller}: weights has shape {given} and x has shape {shape}. Pass one weight a row.")
    if on_host(weights) and not (np.all(np.isfinite(weights)) and np.all(np.asarray(weights) >= 0)):
        raise ValueError(f"{caller}: a weight is negative or not finite. Use 0 to leave a row out.")
    return weights.astype(float)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Scaler:
    """A fitted scaler: a frozen pytree. Call it to transform data.

    Attributes:
        kind: The name of the function that fitted it.
        state: Its arrays: the statistics, each the sum of three floats on its first axis, and the settings.
    """

    kind: str
    table: Table
    state: dict[str, Any]

    kinds: ClassVar[dict[str, type["Scaler"]]] = {}

    def __init_subclass__(cls, kinds: Sequence[str] = ()) -> None:
        Scaler.kinds.update(dict.fromkeys(kinds, cls))
        jax.tree_util.register_dataclass(cls, ["state"], ["kind", "table"])

    @classmethod
    def fit(
        cls, kind: str, x: Data, axis: Axis | None, axis_name: Hashable, settings: Any, weights: Data = None
    ) -> Self:
        x, names = read(x, kind)
        table = Table.of(kind, x.shape, hashable(axis), names)
        if axis_name is None and any(x.shape[i] == 0 for i in table.reduced(x.ndim)):
            raise ValueError(f"{kind}: x has shape {x.shape}, with no rows to fit on. Pass at least one.")
        sample = Sample(kind, x, table, axis_name, _weights(kind, weights, x.shape, table))
        return cls.of(kind, table, cls._measure(kind, sample, settings), settings, x.dtype)

    @classmethod
    def of(cls, kind: str, table: Table, statistics: Summary, settings: Any, dtype: Any) -> Self:
        state = {
            "statistics": statistics,
            "settings": np.array(settings, stored_dtype()),
            "columns": fingerprints(table.names, table.columns),
            "data_bytes": np.array(np.dtype(dtype).itemsize, np.float32),
        }
        return cls(kind, table, state)

    @classmethod
    def _measure(cls, kind: str, sample: Sample, settings: Any) -> Summary:
        raise NotImplementedError

    def _forward(self, x: Any, dtype: np.dtype) -> Any:
        """Transform x. NumPy input comes only with NumPy state, and may give NumPy output."""
        raise NotImplementedError

    def _backward(self, y: Any) -> Any:
        raise NotImplementedError

    @property
    def statistics(self) -> dict[str, Any]:
        """What was measured of each feature, such as "mean" and "std"; in float64 outside `jit`."""
        return {name: value(a) for name, a in self._concrete().state["statistics"].items()}

    def _concrete(self) -> Self:
        """With NumPy arrays, unless it is traced."""
        leaves = jax.tree.leaves(self.state)
        if all(type(leaf) is np.ndarray for leaf in leaves):
            return self
        return jax.tree.map(np.asarray if on_host(leaves) else jnp.asarray, self)

    def _read(self, x: Data) -> tuple[Any, tuple[int, ...]]:
        """Checked data, and the shape that it came in."""
        x, names = read(x, self.kind)
        shape = x.shape
        if x.ndim < 2 and self.table.shape == (1,):
            x = x.reshape(-1, 1)
        self._check(x.shape, names)
        return x, shape

    def _check(self, shape: tuple[int, ...], names: Names) -> None:
        self.table.check_shape(self.kind, shape)
        if not isinstance(self.state["columns"], jax.core.Tracer):
            if np.isnan(self.state["data_bytes"]):
                raise ValueError(f"{self.kind}: this scaler is blank. Restore it from a checkpoint that holds it.")
            if names is not None:
                self.table.check_names(self.kind, self.state["columns"], fingerprints(names, 0), names)
        elif names is not None and self.table.names is not None:
            self.table.check_names(self.kind, fingerprints(self.table.names, 0), fingerprints(names, 0), names)

    def __call__(self, x: Data) -> Array:
        """The scaled data, in x's floating dtype or float32. NaN stays NaN."""
        x, shape = self._read(x)
        dtype = result_dtype(x)
        y = self._transform(x, dtype)
        y = y if y.shape == shape else y.reshape(shape)
        # device_put can take a large result over without a copy, and asarray costs less for a small one.
        return (jax.device_put if y.size > 1 << 15 and isinstance(y, np.ndarray) else jnp.asarray)(
            y.astype(dtype, copy=False)
        )

    def _transform(self, x: Any, dtype: np.dtype) -> Any:
        """For data that has been read. Host data stays on the host, in `dtype` or in float32 if that is narrower."""
        if isinstance(x, jax.Array):
            return _forward(self, x, dtype)
        scaler = self._concrete()
        if isinstance(scaler.state["settings"], np.ndarray):
            return scaler._forward(x, np.promote_types(dtype, np.float32))
        with jax.numpy_rank_promotion("allow"):
            return scaler._forward(x, jax.dtypes.canonicalize_dtype(dtype))

    def inverse(self, y: Data) -> Any:
        """The data that gives y.

        Outside `jit`, a scaler fitted on 64-bit host data returns a float64 NumPy array, which can hold it.
        """
        y, shape = self._read(y)
        if on_host((self.state, y)) and self.state["data_bytes"] > stored_dtype().itemsize:
            return self._concrete()._backward(np.asarray(y, np.float64)).reshape(shape)
        dtype = result_dtype(y)
        return _backward(self, jnp.asarray(y, dtype)).astype(dtype).reshape(shape)

    def update(self, chunk: Data, *, weights: Data = None, axis_name: Hashable = None) -> Self:
        """The scaler that a fit on the earlier data and `chunk` together gives."""
        self._check_mergeable()
        x, _ = self._read(chunk)
        if weights is not None and self.kind != "zscore":
            raise ValueError(f"{self.kind}: only zscore takes weights.")
        sample = Sample(self.kind, x, self.table, axis_name, _weights(self.kind, weights, x.shape, self.table))
        return self._with(self._measure(self.kind, sample, self.state["settings"]))

    def merge(self, other: Self) -> Self:
        """The scaler that a fit on both scalers' data together gives."""
        self._check_mergeable()
        if not isinstance(other, Scaler) or (self.kind, self.table[:2]) != (other.kind, other.table[:2]):
            raise ValueError(f"{self.kind}: cannot merge {self!r} with {other!r}. Fit both alike.")
        if on_host((self.state, other.state)):
            self.table.check_names(
                self.kind, self.state["columns"], np.asarray(other.state["columns"]), other.table.names
            )
            if not np.array_equal(self.state["settings"], other.state["settings"]):
                raise ValueError(f"{self.kind}: cannot merge scalers with different options. Fit both the same way.")
        return self._with(other.state["statistics"])

    def _check_mergeable(self) -> None:
        if "low" in self.state["statistics"]:
            raise ValueError(
                f"{self.kind}: quantiles cannot be updated or merged exactly. Fit on all the data, or a sample."
            )

    def _with(self, more: Summary) -> Self:
        merged = _summary.merge(self.state["statistics"], more) if more else more
        return dataclasses.replace(self, state=self.state | {"statistics": merged})

    def blank(self) -> Self:
        """A scaler of this form with no values, to restore a checkpoint into. Until then it cannot be used."""
        return jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), self)

    def __repr__(self) -> str:
        parts = [f"columns={list(self.table.names)}" if self.table.names else f"features={self.table.shape}"]
        leaves = jax.tree.leaves(self.state)
        if on_host(leaves) and all(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves):
            shown = {name: a for name, a in self.statistics.items() if name not in ("covariance", "rounding")}
            options: Any = {"precision": 4, "threshold": 6, "edgeitems": 2, "separator": ", ", "max_line_width": 200}
            parts += [f"{name}={np.array2string(np.squeeze(a), **options)}" for name, a in shown.items()]
        return f"{self.kind}({', '.join(parts)})"


# A scaler's arrays lack the data's leading axes, which may differ from call to call, so they rely on rank promotion.
@functools.partial(jax.jit, static_argnums=2)
def _forward(scaler: Scaler, x: Array, dtype: np.dtype) -> Array:
    with jax.numpy_rank_promotion("allow"):
        return scaler._forward(x, dtype)


@jax.jit
def _backward(scaler: Scaler, y: Array) -> Array:
    with jax.numpy_rank_promotion("allow"):
        return scaler._backward(y)
