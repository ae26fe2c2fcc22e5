"""The one formula over segments: a set is one channel of all rows that share an id.

x has shape (rows, channels), and the statistics (segments, channels). Padding has the last id, and lies outside
the mask, so its set has no members. The statistics are gathered for each row, and the usual element does the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import Axes
from jaxnorm._arrays.dtypes import narrow, widen
from jaxnorm._math import norm
from jaxnorm._math.collectives import Devices
from jaxnorm._math.elementwise import Element, deviation_of, standardize
from jaxnorm._math.operands import Implementation, InputGradients, Inputs, Outputs, Spec, Statistics
from jaxnorm._math.scatter import Rows
from jaxnorm._math.statistics import around, reciprocal_std
from jaxnorm._math.sums import inside, unbroadcast


class Segments(NamedTuple):
    """The static part of a segment norm."""

    axes: Axes  # This holds the axis of the rows. Any before it come from `vmap`.
    size: int  # the number of segments, the padding's included
    norm: Spec
    implementation: Implementation


class SegmentInputs(NamedTuple):
    inputs: Inputs
    ids: Array  # of shape (rows, 1)


class SegmentsLinearized(NamedTuple):
    """The operands of the backward pass."""

    at: SegmentInputs
    statistics: Statistics
    dy: Array


def _measure(x: Array, mask: Array, rows: Rows, center: bool) -> Statistics:
    count = jnp.broadcast_to(rows.counts(mask).astype(x.dtype), (rows.size, x.shape[1]))
    pivot = rows.typical_member(x, mask) if center else None
    deviation = inside(x if pivot is None else x - rows.spread(pivot), mask)
    *shift, mean_square = (total / jnp.maximum(count, 1) for total in rows.sums([deviation] * center + [deviation**2]))
    found = Statistics(None, None, mean_square) if pivot is None else around(pivot, shift[0], mean_square)
    return found._replace(count=count)


def _element(spec: Segments, inputs: Inputs, statistics: Statistics, rows: Rows) -> Element[Array]:
    assert inputs.epsilon is not None
    by_segment = statistics.mean, statistics.remainder, reciprocal_std(statistics.var, inputs.epsilon, statistics.count)
    mean, remainder, rstd = jax.tree.map(rows.spread, by_segment)
    deviation = deviation_of(widen(inputs.x), mean, remainder)
    element = standardize(deviation, rstd, inputs.scale, inputs.bias, inputs.mask, spec.norm.activation)
    return norm.joined(element, spec.norm, inputs)


def _unmapped(spec: Segments) -> Segments:
    return spec._replace(axes=(spec.axes[0] - 1,))


def forward(spec: Segments, at: SegmentInputs, devices: Devices = Devices()) -> Outputs:  # noqa: B008
    if spec.axes != (0,):
        return jax.vmap(lambda at: forward(_unmapped(spec), at, devices))(at)
    inputs, rows = at.inputs, Rows(at.ids[:, 0], spec.size, devices)
    assert inputs.mask is not None and spec.norm.dtype is not None
    statistics = _measure(widen(inputs.x), inputs.mask, rows, spec.norm.center)
    return Outputs(narrow(_element(spec, inputs, statistics, rows).output(), spec.norm.dtype), None, statistics)


def backward(spec: Segments, linearized: SegmentsLinearized) -> InputGradients:
    """∂ℓ/∂x = (g − mean(g) − x̂ · mean(g · x̂)) / σ, with the means over each segment."""
    if spec.axes != (0,):
        return jax.vmap(lambda own: backward(_unmapped(spec), own))(linearized)
    (inputs, ids), statistics, dy = linearized
    rows = Rows(ids[:, 0], spec.size, Devices())
    element = _element(spec, inputs, statistics, rows)
    dz = element.dz(dy.astype(element.x_hat.dtype))
    assert statistics.count is not None
    # γ is the same throughout a set, so the sums by segment also give its gradient.
    weighted, live = rows.sums([dz * element.x_hat, element.if_live(dz)])
    share = (1 if inputs.scale is None else inputs.scale) / jnp.maximum(statistics.count, 1)
    mean_g = rows.spread(live * share) if spec.norm.center else None
    return InputGradients(
        narrow(element.dx(element.dx_hat(dz), mean_g, rows.spread(weighted * share)), inputs.x.dtype),
        None if inputs.scale is None else unbroadcast(weighted, inputs.scale),
        None if inputs.bias is None else unbroadcast(dz, inputs.bias),
        shortcut=None if inputs.shortcut is None else narrow(dz, inputs.shortcut.dtype),
    )
