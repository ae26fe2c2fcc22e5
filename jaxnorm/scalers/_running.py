"""Running statistics of observations or rewards, for reinforcement learning.

All arrays of an observation are laid side by side as one row, so the state has the same few arrays for any pytree.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self, TypeAlias, cast

import jax
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Shape
from jaxnorm.scalers._core.affine import Affine, AffineOptions
from jaxnorm.scalers._core.dispatch import deliver
from jaxnorm.scalers._core.narrowing import Extent
from jaxnorm.scalers._core.precise import SHRINK, Real, namespace, nudge, split, value
from jaxnorm.scalers._core.reading import Data, Reading, numbers, result_dtype
from jaxnorm.scalers._core.rows import Line, Sample
from jaxnorm.scalers._core.scaler import Scaler, State
from jaxnorm.scalers._core.summaries import Moments
from jaxnorm.scalers._core.table import Table

_ENTRIES = ("statistics", "settings", "data_bytes")

Path: TypeAlias = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class RunningOptions(AffineOptions):
    limit: float = np.inf
    min_std: float = 0
    forget: float = 0  # 1 − decay, whose digits float32 keeps better


class _Leaf(NamedTuple):
    path: Path
    shape: Shape


def _is_array(node: object) -> bool:
    """A nested list of numbers is one array, and no pytree."""
    plain = type(node) in (list, tuple)
    return plain and all(isinstance(a, int | float | np.generic) for a in jax.tree.leaves(node)) and bool(node)


def _key(entry: object) -> str | int:
    (key,) = (getattr(entry, name) for name in type(entry).__match_args__)  # type: ignore[attr-defined]
    return key if isinstance(key, int) else str(key)


def _arrays(tree: object) -> tuple[dict[Path, Real], jax.tree_util.PyTreeDef]:
    leaves, structure = jax.tree.flatten_with_path(tree, _is_array)
    return {
        tuple(map(_key, path)): numbers(a, f"running: x{jax.tree_util.keystr(path)}") for path, a in leaves
    }, structure


def _in_words(path: Path) -> str:
    return "x" + "".join(f"[{key!r}]" for key in path)


class Running(Affine[RunningOptions, Moments], kinds=["running"]):
    @classmethod
    def _packed(cls, entries: State) -> State:
        """Each further array would cost a jitted update as much as its arithmetic does on a small batch."""
        found, settings, data_bytes = cast(tuple[dict[str, Real], Real, Real], (entries[k] for k in _ENTRIES))
        xp, options = namespace(settings, *found.values()), [settings, data_bytes[None].astype(settings.dtype)]
        options = xp.pad(xp.concatenate(options)[None], ((0, 2), (0, 0)))
        return {
            "statistics": {"packed": xp.concatenate([found["mean"], found["std"], found["count"][:, None], options], 1)}
        }

    @functools.cached_property
    def _entries(self) -> State:
        packed, size = cast(dict[str, Real], self.state["statistics"])["packed"], self.table.size
        found = {"count": packed[:, 2 * size], "mean": packed[:, :size], "std": packed[:, size : 2 * size]}
        entries = found, packed[0, 2 * size + 1 : -1], packed[0, -1]
        return dict(zip(_ENTRIES, entries, strict=True)) | {"columns": np.zeros(size, np.float32)}

    @functools.cached_property
    def _leaves(self) -> list[_Leaf]:
        return [_Leaf(*leaf) for leaf in cast(tuple, self.layout)]

    def _as_rows(self, arrays: dict[Path, Real]) -> Reading:
        if arrays.keys() != {leaf.path for leaf in self._leaves}:
            found, wanted = ([*map(_in_words, paths)] for paths in (arrays, (leaf.path for leaf in self._leaves)))
            raise ValueError(f"running: x holds {found}, but the example held {wanted}. Pass the same structure.")
        rows: list[Real] = []
        for path, shape in self._leaves:
            a = arrays[path]
            leading = a.shape[: a.ndim - len(shape)]
            if a.shape != (*leading, *shape) or (rows and rows[0].shape[:-1] != leading):
                raise ValueError(
                    f"running: {_in_words(path)} has shape {a.shape}, and in the example it had {shape}. The example "
                    "is one observation. Later data may add leading axes, which all its arrays share."
                )
            rows.append(a.reshape(*leading, math.prod(shape)))
        with jax.numpy_dtype_promotion("standard"):
            values = rows[0] if len(rows) == 1 else namespace(*rows).concatenate(rows, -1)
        return Reading(values, values.dtype)

    def _split(self, rows: Real) -> dict[Path, Real]:
        arrays, start = {}, 0
        for path, shape in self._leaves:
            end = start + math.prod(shape)
            arrays[path], start = rows[..., start:end].reshape((*rows.shape[:-1], *shape)), end
        return arrays

    def _on_tree(self, tree: object, inverse: bool, dtype_of: Callable[[Real, Real], np.dtype]) -> Array:
        arrays, structure = _arrays(tree)
        results = self._split(self._transform(self._as_rows(arrays), inverse=inverse, final=True).values)
        leaves = [results[path].astype(dtype_of(x, results[path]), copy=False) for path, x in arrays.items()]
        return structure.unflatten(map(deliver, leaves))

    def __call__(self, x: Data) -> Array:
        return self._on_tree(x, False, lambda x, y: result_dtype(x.dtype))

    def inverse(self, y: Data) -> Real:
        return self._on_tree(y, True, lambda y, x: x.dtype)

    def update(self, chunk: Data, *, weights: Data | None = None, axis_name: Hashable = None) -> Self:
        rows = self._as_rows(_arrays(chunk)[0])
        rows = rows._replace(values=rows.values[None]) if rows.values.ndim == 1 else rows
        return super().update(cast(Data, rows), weights=weights, axis_name=axis_name)

    def _updated(self, sample: Sample) -> Moments:
        own = self.fitted
        more = sample.moments_of_finite_rows(own)
        forgotten = value(own.count) * self.options.forget * (more.count[0] > 0)
        return own._replace(count=nudge(own.count, -forgotten)).merge(more)

    @property
    def statistics(self) -> dict[str, Real]:
        """The mean and std have the example's shapes. Those of a pytree are nested dictionaries."""
        found = super().statistics
        for name in ("mean", "std"):
            tree: dict[Hashable, object] = {}
            for path, array in self._split(found[name]).items():
                *inner, last = (name, *path)
                functools.reduce(lambda node, key: node.setdefault(key, {}), inner, tree)[last] = array  # type: ignore[arg-type, return-value]
            found[name] = cast(Real, tree[name])
        return found

    def _extent(self) -> Extent:
        std = value(self.fitted.std)
        return Extent(self.fitted.mean, std * (std > self.options.min_std) * SHRINK)

    @functools.cached_property
    def line(self) -> Line:
        (count, mean, std), options = self.fitted, self.options
        xp = namespace(count)
        spread = xp.maximum(value(std), options.min_std)
        spread = xp.where((count[0] == 0) | (spread == 0), 1, spread) * SHRINK
        return Line(mean * options.center, spread, lowest=-options.limit, highest=options.limit)


def running(
    example: object,
    *,
    clip: float | None = None,
    min_std: float = 1e-6,
    decay: float | None = None,
    center: bool = True,
) -> Scaler:
    """An empty scaler for y = (x − mean) / max(std, min_std), which learns from each `update`.

    Until the first update it changes nothing. An observation that holds NaN or infinity anywhere is skipped whole.
    In float32, a value beyond 1e15 counts as infinite, as sums of its square would be.

    Args:
        example: One observation, without batch axes: an array, a number such as a reward, or a pytree of them.
            Only its shapes are used. Later data may have any leading axes.
        clip: If given, y is held between −clip and clip.
        min_std: The floor on the standard deviation.
        decay: If given, each update first multiplies the weight of all earlier data by this, such as 0.99.
        center: Whether to subtract the mean. Rewards are usually only divided.

    >>> scaler = scalers.running({"speed": 0.0}).update({"speed": np.array([1.0, 3.0])})
    >>> print(scaler({"speed": 4.0})["speed"])
    2.0
    """
    if not (clip is None or clip > 0) or not 0 <= min_std < np.inf or not (decay is None or 0 < decay <= 1):
        raise ValueError(
            f"running: clip={clip}, min_std={min_std} and decay={decay}. "
            "Pass a positive clip, a min_std of 0 or more, and a decay above 0 and at most 1."
        )
    described = jax.tree.map(
        lambda a: np.broadcast_to(0.0, a.shape) if isinstance(a, jax.ShapeDtypeStruct) else a,
        example,
        is_leaf=_is_array,
    )
    layout = tuple((path, a.shape) for path, a in _arrays(described)[0].items())
    size = sum(math.prod(shape) for _, shape in layout)
    if size == 0:
        raise ValueError(f"running: the example {example!r} holds no values. Pass one observation.")
    limit, forget = np.inf if clip is None else clip, 0 if decay is None else 1 - decay
    options = RunningOptions(center=center, limit=limit, min_std=min_std, forget=forget)
    empty = Moments(split(0.0), split(np.zeros(size)), split(np.zeros(size)))
    return Running.of("running", Table((size,), (-1,)), options, empty, 4, layout)
