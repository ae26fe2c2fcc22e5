"""Sums, members and values by segment, for rows whose ids come in any order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._arrays.axes import is_static
from jaxnorm._math.collectives import Devices
from jaxnorm._math.pivot import GOLDEN, sampled_numbers
from jaxnorm._math.sums import inside, rounded

_CHAIN = 256  # A scatter adds one row after the other. A longer chain than this would round too much.


class Rows(NamedTuple):
    """Moves values between the rows and their segments."""

    ids: Array  # Each lies in range(size).
    size: int
    devices: Devices

    def spread(self, by_segment: Array) -> Array:
        return by_segment.at[self.ids].get(mode="promise_in_bounds")

    def _added(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.ids, self.size, mode="promise_in_bounds")

    def _added_in_chains(self, values: Array) -> Array:
        """A long segment's rows are dealt out over several slots, and those are added up around their mean."""
        slots = self._added(jnp.ones_like(self.ids)) // _CHAIN + 1
        total, starts = self.size + self.ids.size // _CHAIN, jnp.cumsum(slots) - slots
        turn = (lax.iota(jnp.uint32, self.ids.size) * np.uint32(GOLDEN) >> 8).astype(jnp.int32)
        partial = self._replace(ids=self.spread(starts) + turn % self.spread(slots), size=total)._added(values)
        # The unused slots at the end hold 0, and count as the last segment's.
        owners = self._replace(ids=jnp.repeat(jnp.arange(self.size), slots, total_repeat_length=total))
        count = owners._added(jnp.ones((total, 1, 1), values.dtype))
        mean = owners._added(partial) / count
        # Without the barrier, XLA would start the second sum from the first, and round each term to its size.
        return mean * count + lax.optimization_barrier(owners._added(partial - owners.spread(mean)))

    def counts(self, mask: Array) -> Array:
        return self.devices.sum(self._added(mask.astype(jnp.int32)))

    def sums(self, terms: list[Array]) -> list[Array]:
        """The terms have shape (rows, channels), and are summed in one pass."""
        is_long = not is_static(self.ids.shape, (0,)) or self.ids.size > _CHAIN
        add = self._added_in_chains if is_long else self._added
        return list(jnp.unstack(self.devices.sum(add(jnp.stack(terms, 1))), axis=1))

    def typical_member(self, x: Array, mask: Array) -> Array:
        """The median of three members of each set, or the mean of that over the devices. An empty set gets 0."""
        highest = jax.vmap(lambda ranks: jax.ops.segment_max(ranks, self.ids, self.size, mode="promise_in_bounds"))
        picks = sampled_numbers(lax.broadcasted_iota(jnp.uint32, mask.shape, 0), mask, 3, highest).astype(jnp.int32)
        padded = lax.stop_gradient(x) if x.shape[0] != 0 else jnp.zeros((1, x.shape[1]), x.dtype)
        a, b, c = jnp.take_along_axis(padded[None], picks, 1, mode="clip")
        present = self._added(mask.astype(jnp.int32)) > 0
        median = inside(jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c)), present)
        if self.devices.axis_name is None:
            return median
        return rounded(self.devices.sum(median) / jnp.maximum(self.devices.sum(present.astype(x.dtype)), 1))
