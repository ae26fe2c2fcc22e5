"""What recalibration does at one batch norm, and how it goes through the batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Unpack

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.axes import Axis, others
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.batch import batch_norm
from jaxnorm._functions.moments import Moments, moments, only_usable
from jaxnorm._layers.shared import PassedOn, result_dtype, unflattened


@compiled
def count_batch(
    x: Data,
    scale: Data | None,
    bias: Data | None,
    mask: Data | None,
    *,
    seen: Moments,
    axis: Axis,
    ghost_batch_size: int | None,
    dtype: DTypeLike | None,
    **options: Unpack[PassedOn],
) -> tuple[Array, Moments]:
    """The layer's output with the batch's own statistics, and `seen` merged with the batch."""
    check = Checks.of(x)
    features, dtype = check.axes(axis), result_dtype(dtype, x, scale, bias)
    scale, bias = unflattened(check, scale, features), unflattened(check, bias, features)
    y, _ = batch_norm(
        x, scale, bias, feature_axis=features, ghost_batch_size=ghost_batch_size, mask=mask, dtype=dtype, **options
    )
    batch = moments(
        x,
        axis=others(check.rank, features),
        mask=mask,
        axis_name=options["axis_name"],
        axis_index_groups=options["axis_index_groups"],
    )
    return y, seen.merge(jax.tree.map(lambda a: a.reshape(seen.mean.shape), only_usable(batch)))


def each_batch(batches: Iterable[object], progress: bool) -> Iterator[tuple[object, ...]]:
    """The arguments of each call that recalibration makes."""
    from tqdm import tqdm

    if hasattr(batches, "shape"):
        raise TypeError(
            f"recalibrate: batches is one array of shape {batches.shape}. Pass a list of batches, such as [x]."
        )
    batch = None
    for batch in tqdm(batches, desc="recalibrate", unit="batch", disable=not progress):
        yield batch if isinstance(batch, tuple) else (batch,)
    if batch is None:
        raise ValueError("recalibrate: batches is empty. Pass at least one; an iterator may be used up.")
