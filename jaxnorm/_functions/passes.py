"""Run the forward primitive on sets that it cannot take as they are: across devices, in groups, or in pieces."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays import sharding
from jaxnorm._arrays.axes import only
from jaxnorm._arrays.pieces import Pieces, centre
from jaxnorm._math.collectives import Devices
from jaxnorm._math.merging import pool
from jaxnorm._math.operands import Inputs, Outputs, Spec, Statistics
from jaxnorm._primitives.across import in_two_passes
from jaxnorm._primitives.norm import forward

Tree = TypeVar("Tree")


def run(spec: Spec, inputs: Inputs, devices: Devices) -> Outputs:
    """The forward pass, with statistics over the devices that the sets span."""
    if devices.axis_name is None or spec.given:
        return forward(spec, inputs)
    return in_two_passes(forward, spec, inputs, devices)


def split_into_groups(spec: Spec, arrays: Tree, axis: int, channels: int, groups: int) -> tuple[Spec, Tree]:
    """The channel `axis` is reshaped into (groups, their size), and each set also spans the second of these."""

    def split(value: Array) -> Array:
        halves = (groups, channels // groups) if value.shape[axis] == channels else (1, 1)
        return value.reshape(*value.shape[:axis], *halves, *value.shape[axis + 1 :])

    axes = tuple(sorted([i + (i > axis) for i in spec.axes] + [axis + 1]))
    return spec._replace(axes=axes), jax.tree.map(split, arrays)


def _run_grouped(spec: Spec, inputs: Inputs, devices: Devices, axis: int, groups: int) -> Outputs:
    channels = inputs.x.shape[axis]

    def join(value: Array) -> Array:
        before, after = value.shape[:axis], value.shape[axis + 2 :]
        if value.shape[axis + 1] == 1:  # A statistic is repeated for each channel of its group.
            value = jnp.broadcast_to(
                value, (*before, groups, channels // groups, *after), out_sharding=jax.typeof(value).sharding
            )
        return value.reshape(*before, channels, *after)

    return jax.tree.map(join, run(*split_into_groups(spec, inputs, axis, channels, groups), devices))


class _GroupsOfChannels(NamedTuple):
    """Each channel's set reaches over the other channels of its group, and over the devices."""

    devices: Devices
    axis: int
    groups: int

    def _owns(self, like: Array) -> Array:
        """For each group on a new first axis, which channels it has."""
        channels, shape = like.shape[self.axis], only(like.shape, (self.axis,))
        membership = np.arange(channels) // (channels // self.groups) == np.arange(self.groups)[:, None]
        return jnp.stack([sharding.shard_like(jnp.reshape(row, shape), like) for row in membership])

    def merge(self, own: Statistics) -> Statistics:
        owns = self._owns(own.var)
        by_group = self.devices.merge(pool(jax.tree.map(lambda field: field[None], own), self.axis + 1, owns))
        return jax.tree.map(lambda field: jnp.where(owns, field, 0).sum(0), by_group)

    def sum(self, own: Array) -> Array:
        owns = self._owns(own[0])[:, None]
        by_group = self.devices.sum(jnp.where(owns, own[None], 0).sum(self.axis + 2, keepdims=True))
        return jnp.where(owns, by_group, 0).sum(0)


def _run_by_channel(spec: Spec, inputs: Inputs, devices: Devices, axis: int, groups: int) -> Outputs:
    """Group norm without a reshape of x, which would gather groups that straddle devices."""
    return in_two_passes(forward, spec, inputs, _GroupsOfChannels(devices, axis, groups))


def run_in_groups(spec: Spec, inputs: Inputs, devices: Devices, axis: int, groups: int) -> Outputs:
    """Each set also spans one of `groups` stretches of the channel `axis`. The statistics come by channel."""
    cut = sharding.may_cut_groups(jax.typeof(inputs.x), axis, groups)
    return (_run_by_channel if cut else _run_grouped)(spec, inputs, devices, axis, groups)


def run_in_pieces(run: Callable[[Spec, Inputs], Outputs], spec: Spec, inputs: Inputs, x: Pieces) -> Outputs:
    """`run`, with the digits that rounding took from `inputs.x`. They matter only once a mean is subtracted."""
    if not x.lower or not spec.center or spec.adds_residual or spec.gate_first:
        return run(spec, inputs)
    x, given = jax.tree.map(lambda piece: piece.astype(inputs.x.dtype), x), inputs.statistics
    if given is not None:
        parts = iter((given.mean, given.remainder))
        near = centre(x, lambda _: cast(Array, next(parts))).near
        return run(
            spec,
            inputs._replace(
                x=near,
                statistics=given._replace(
                    mean=_change_of(given.mean), remainder=next(parts, _change_of(given.remainder))
                ),
            ),
        )

    def mean_of(value: Array) -> Array:
        measuring = spec._replace(dtype=None, activation=None, implementation="xla")
        return cast(Array, cast(Statistics, run(measuring, Inputs(value, mask=inputs.mask)).statistics).mean)

    centred = centre(x, mean_of)
    outputs = run(spec, inputs._replace(x=centred.near))
    found = outputs.statistics
    assert found is not None and found.mean is not None and found.remainder is not None
    remainder = centred.second + (found.mean + found.remainder)
    return outputs._replace(statistics=found._replace(mean=centred.first, remainder=remainder))


def _change_of(value: Array | None) -> Array | None:
    """0, with the derivative of a part of the mean that has already been subtracted."""
    return None if value is None else value - jax.lax.stop_gradient(value)
