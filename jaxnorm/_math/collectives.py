"""Statistics and sums across devices."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.errors import bad_value
from jaxnorm._math.merging import pool
from jaxnorm._math.operands import Statistics

IndexGroups = Sequence[Sequence[int]]


class Devices(NamedTuple):
    """The devices that a set spans: a mapped axis, or each of some groups on it. The default is this one alone."""

    axis_name: Hashable = None
    groups: IndexGroups | None = None

    def _collect(self, own: Array) -> tuple[Array, Array | bool]:
        """Every device's value, stacked, and which of them are in this device's group.

        Each fills its own slot in an array of zeros, so one sum over devices collects them exactly.
        """
        size, me = lax.axis_size(self.axis_name), lax.axis_index(self.axis_name)
        slots = np.arange(size).reshape(size, *(1,) * own.ndim)
        stacked = lax.psum(jnp.where(slots == me, own[None], 0), self.axis_name)
        if self.groups is None:
            return stacked, True
        if sorted(i for group in self.groups for i in group) != list(range(size)):
            raise bad_value(
                f"axis_index_groups={self.groups} must name each index from 0 to {size - 1} "
                f"of axis {self.axis_name!r} exactly once."
            )
        group_of = {i: number for number, group in enumerate(self.groups) for i in group}
        label = jnp.array([group_of[i] for i in range(size)])
        return stacked, label.reshape(slots.shape) == label[me]

    def merge(self, own: Statistics) -> Statistics:
        """Merge each device's counted statistics, with one collective."""
        if self.axis_name is None:
            return own
        fields, tree = jax.tree.flatten(own)
        stacked, peers = self._collect(jnp.stack(jnp.broadcast_arrays(*fields)))
        parts = jax.tree.unflatten(tree, jnp.split(stacked, len(fields), 1))
        return jax.tree.map(lambda field: field[0, 0], pool(parts, 0, peers))

    def sum(self, own: Array) -> Array:
        """`lax.psum`, whose own index groups work neither under `vmap` nor in a checked `shard_map`."""
        if self.axis_name is None:
            return own
        if self.groups is None:
            return lax.psum(own, self.axis_name)
        stacked, peers = self._collect(own)
        return jnp.where(peers, stacked, 0).sum(0)
