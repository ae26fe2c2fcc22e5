"""A two-dimensional tile in a warpgroup's registers, and what both GPU kernels do with one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._formula import Operands


class Tile(NamedTuple):
    """A row is spread over `warps` warps of `lanes` lanes, which hold `repeat` vectors of `vector` elements.

    The warpgroup's other warps and lanes take other rows.
    """

    warps: int
    lanes: int
    vector: int
    repeat: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return 128 // (self.warps * self.lanes), self.warps * self.lanes * self.vector * self.repeat

    @property
    def layout(self) -> Any:
        warp = 32 // self.lanes, self.lanes * self.vector
        tiling = plgpu.Tiling(((self.shape[0], self.warps * warp[1]), warp, (self.vector,)))
        full = mosaic.TiledLayout(tiling, (-5, -4), (-3, -2), -1, _check_canonical=False).canonicalize()
        return plgpu.Layout.TILED(full.tiling, full.warp_dims, full.lane_dims, full.vector_dim)

    def load(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.layout, optimized=False).astype(jnp.float32)

    def spread(self, line: Array, axis: int) -> Array:
        """One value for each index on `axis`, repeated along the other axis."""
        return plgpu.layout_cast(lax.broadcast_in_dim(line, self.shape, (axis,)), self.layout)

    def line(self, ref: Any, axis: int) -> Array:
        """One value for each index on `axis`."""
        return plgpu.load(ref, layout=self.layout.reduce(1 - axis), optimized=False)

    def load_line(self, ref: Any, axis: int) -> Array:
        return self.spread(self.line(ref, axis), axis)

    def zeros(self) -> Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), self.layout)

    def positions(self, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def window(self, start: Any, size: int, axis: int) -> tuple[Any, Callable[[Array], Array]]:
        """Where the tile that should begin at `start` does begin, and a filter for what is new in it.

        Mosaic has no masked loads, so the last tile moves back and overlaps the one before it.
        """
        last = size - self.shape[axis]
        if size % self.shape[axis] == 0 or (isinstance(start, int) and start <= last):
            return start, lambda value: value
        moved = min(start, last) if isinstance(start, int) else jnp.minimum(start, last)
        return moved, lambda value: jnp.where(self.positions(axis) >= start - moved, value, 0)


def store(ref: Any, value: Array) -> None:
    if value.size == 1:  # Mosaic stores a lone value only as a scalar
        ref[0] = value.sum()
        return
    plgpu.store(ref, value.astype(ref.dtype), optimized=False)


def launch(body: Callable[..., None], operands: Operands, results: dict[str, Any], **options: Any) -> Operands:
    """Run `body(refs, *scratch)`, where `refs` holds the operands and results by name."""
    names = [*operands, *results]
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=8192)
    out = plgpu.kernel(
        lambda *refs: body(dict(zip(names, refs, strict=False)), *refs[len(names) :]),
        out_type=[jax.ShapeDtypeStruct(*kind) for kind in results.values()],
        compiler_params=parameters,
        **options,
    )(*operands.values())
    return dict(zip(results, out, strict=True))
