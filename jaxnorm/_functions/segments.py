"""Segment norm, for batched graphs and packed sequences."""

from __future__ import annotations

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._arrays.checks import WHOLE, Checks, in_pieces, numeric
from jaxnorm._arrays.compiled import Ids, NonNegative, compiled
from jaxnorm._arrays.errors import bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._arrays.pieces import centre
from jaxnorm._arrays.sharding import left_to_xla
from jaxnorm._functions.normalize import Options, Sets, output, prepare
from jaxnorm._math import segments as formulas
from jaxnorm._math.activations import ActivationName
from jaxnorm._math.collectives import IndexGroups
from jaxnorm._math.operands import Inputs
from jaxnorm._math.segments import SegmentInputs, Segments
from jaxnorm._primitives.segments import forward


def _checked_ids(check: Checks, segment_ids: Data, num_segments: int) -> Array:
    """The ids, with `num_segments` for padding, and with x's rank."""
    ids = numeric(segment_ids, "segment_ids")
    if not isinstance(num_segments, WHOLE) or not 0 <= num_segments < 2**31 - 1:
        raise bad_value(f"num_segments is {num_segments!r}. Pass a static integer, from 0 to 2³¹ − 2.")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise bad_value(f"segment_ids has dtype {ids.dtype}. Pass integers, with −1 for a row that has no segment.")
    if not ids.ndim or ids.shape != check.shape[: ids.ndim]:
        raise bad_value(
            f"segment_ids has shape {ids.shape}, but x has shape {check.shape}. "
            f"Pass one id for each row, such as an array of shape {check.shape[:-1] or check.shape}."
        )
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    ids = jnp.where((ids >= 0) & (ids < num_segments), ids, num_segments).astype(jnp.int32)
    return jax.lax.expand_dims(ids, range(ids.ndim, check.rank))


def prepare_segments(
    x: Data, segment_ids: Data, scale: Data | None, bias: Data | None, num_segments: int, center: bool, options: Options
) -> tuple[Segments, SegmentInputs]:
    """Check the arguments, and bring the arrays to the shape (rows, channels)."""
    check, leading = Checks.of(x), numeric(segment_ids, "segment_ids").ndim
    ids, mask = _checked_ids(check, segment_ids, num_segments), check.mask(options.mask)
    members = ids < num_segments if mask is None else mask & (ids < num_segments)
    features = tuple(range(leading, check.rank))
    scale, bias = (
        None if a is None else check.by_feature(a, name, features) for name, a in (("scale", scale), ("bias", bias))
    )
    norm, inputs = prepare(x, Sets((0,), features, center), scale, bias, options._replace(mask=members))
    if jnp.iscomplexobj(inputs.x):
        raise bad_value(f"x is taken as {inputs.x.dtype}, but must be real.")

    def flat(a: Array) -> Array:
        tail = check.shape[leading:] if any(size != 1 for size in a.shape[leading:]) else a.shape[leading:]
        return jnp.broadcast_to(a, a.shape[:leading] + tail).reshape(math.prod(a.shape[:leading]), math.prod(tail))

    spec = Segments((0,), num_segments + 1, norm, norm.implementation)
    at, pieces = jax.tree.map(flat, (SegmentInputs(inputs, ids), in_pieces(x)))
    if not (center and pieces.lower):
        return spec, at

    def mean_of(value: Array) -> Array:
        measured = SegmentInputs(Inputs(value, at.inputs.epsilon, mask=at.inputs.mask), at.ids)
        found = formulas.forward(spec, measured, options.devices).statistics
        assert found is not None and found.mean is not None
        return found.mean[at.ids[:, 0]]

    near = centre(jax.tree.map(lambda piece: piece.astype(inputs.x.dtype), pieces), mean_of).near
    return spec, at._replace(inputs=at.inputs._replace(x=near))


@compiled
def segment_norm(
    x: Data,
    segment_ids: Ids,
    scale: Data | None = None,
    bias: Data | None = None,
    *,
    num_segments: int,
    center: bool = True,
    epsilon: NonNegative = 1e-6,
    mask: Data | None = None,
    axis_name: Hashable = None,
    axis_index_groups: IndexGroups | None = None,
    activation: ActivationName | None = None,
    dtype: DTypeLike | None = None,
    shortcut: Data | None = None,
) -> Array:
    """Normalize each channel over the rows that share an id, such as the nodes of one graph in a batch.

    Its time and memory grow with rows + segments. The other arguments are those of `normalize`.

    Args:
        segment_ids: An integer for each row, in any order. Its shape is that of x's leading axes. The axes after
            those are the channels, and give the shape of `scale` and `bias`. A row with an id that is negative,
            or is `num_segments` or more, is padding: it joins no set, and gives β.
        num_segments: How many ids there are. A segment may be empty.

    >>> print(jn.segment_norm([[1.0], [10.0], [3.0], [30.0], [7.0]], [0, 1, 0, 1, -1], num_segments=2).ravel().round(3))
    [-1. -1.  1.  1.  0.]
    """
    options, rounded = Options(epsilon, None, axis_name, axis_index_groups, activation, dtype), numeric(x, "x")
    spans_devices = axis_name is not None or any(jax.typeof(rounded).sharding.spec.partitions)

    def run(
        x: Data, ids: Data, scale: Data | None, bias: Data | None, mask: Data | None, shortcut: Data | None
    ) -> Array:
        spec, at = prepare_segments(
            x, ids, scale, bias, num_segments, center, options._replace(mask=mask, shortcut=shortcut)
        )
        # A kernel sees one device's rows, so JAX differentiates the formula where a segment may span several.
        outputs = formulas.forward(spec, at, options.devices) if spans_devices else forward(spec, at)
        return output(outputs).reshape(rounded.shape)

    return left_to_xla(run, rounded, like_x=True)(x, segment_ids, scale, bias, mask, shortcut)
