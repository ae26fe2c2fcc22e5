"""A two-dimensional tile in a warpgroup's registers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._kernels.gpu.cut import WARP_LANES, WARPS

Ref: TypeAlias = Any  # A reference to memory in a Pallas kernel, for which JAX has no public type.
Index = int | Array


class Tile(NamedTuple):
    """Each row lies in `lanes` lanes of one warp, which hold `vector` elements each. So a row's sum needs no memory."""

    lanes: int
    vector: int

    @property
    def shape(self) -> tuple[int, int]:
        return WARPS * WARP_LANES // self.lanes, self.lanes * self.vector

    @property
    def layout(self) -> Ref:
        tiling = plgpu.Tiling((self.shape, (WARP_LANES // self.lanes, self.shape[1]), (self.vector,)))
        full = mosaic.TiledLayout(tiling, (-5,), (-3, -2), -1, _check_canonical=False).canonicalize()
        return plgpu.Layout.TILED(full.tiling, full.warp_dims, full.lane_dims, full.vector_dim)

    def load(self, ref: Ref) -> Array:
        return plgpu.load(ref, layout=self.layout, optimized=False).astype(jnp.float32)

    def load_folded(self, ref: Ref) -> Array:
        """From a flat stretch of memory, one row of the tile after the other."""
        return self.load(ref.reshape(self.shape))

    def store_folded(self, ref: Ref, value: Array) -> None:
        store(ref.reshape(self.shape), value)

    def load_line(self, ref: Ref, axis: int) -> Array:
        """One value for each index on `axis`."""
        return plgpu.load(ref, layout=self.layout.reduce(1 - axis), optimized=False)

    def spread(self, line: Array, axis: int) -> Array:
        """One value for each index on `axis`, repeated along the other axis."""
        return plgpu.layout_cast(lax.broadcast_in_dim(line, self.shape, (axis,)), self.layout)

    def zeros(self) -> Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), self.layout)

    def positions(self, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)


def store(ref: Ref, value: Array) -> None:
    if value.size == 1:  # Mosaic stores a lone value only as a scalar.
        ref[0] = value.sum()
    elif hasattr(plgpu, "store"):  # Where this exists, an assignment refuses rows that are not aligned.
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)
    else:  # JAX 0.11.2
        ref[...] = value.astype(ref.dtype)


class Window(NamedTuple):
    """A stretch that was moved back, where need be, to end within the array."""

    start: Index
    repeated: Index  # This many of its first positions belong to the stretch before it.
    positions: Callable[[], Array]

    @classmethod
    def of(cls, start: Index, size: int, stop: Index, may_overrun: bool, positions: Callable[[], Array]) -> "Window":
        if not may_overrun:
            return cls(start, 0, positions)
        moved = (
            min(start, stop - size)
            if isinstance(start, int) and isinstance(stop, int)
            else jnp.minimum(start, stop - size)
        )
        return cls(moved, start - moved, positions)

    def only_new(self, value: Array) -> Array:
        if isinstance(self.repeated, int) and self.repeated == 0:
            return value
        return jnp.where(self.positions() >= self.repeated, value, 0)
