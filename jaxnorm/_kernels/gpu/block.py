"""The rows that one block works on: several narrow ones, or one wide one. The kernels treat both alike.

Arrays of x's shape are (tables, rows, width), γ and β are (tables, width), and statistics are (tables, rows).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._kernels.gpu.cut import WARPS, Cut
from jaxnorm._kernels.gpu.tile import Index, Ref, Tile, Window, store

_MOST_TERMS = 2


class Exchange(NamedTuple):
    """The shared memory through which the warps of a wide row add up their sums."""

    slots: Ref
    barrier: Ref

    @classmethod
    def types(cls, cut: Cut) -> "Exchange":
        slots = plgpu.SMEM((2, _MOST_TERMS, cut.warpgroups, WARPS), jnp.float32)
        return cls(slots, plgpu.Barrier(num_arrivals=cut.warpgroups))


class NarrowRows:
    """A tile is a chunk of several rows, each within one warp. A value for each row is a line."""

    def __init__(self, cut: Cut, rows: int, top: Index) -> None:
        self.cut, self.tile, self.table = cut, Tile(cut.lanes, cut.vector), lax.axis_index("table")
        self.window = Window.of(top, cut.height, rows, rows % cut.height > 0, lambda: self.tile.positions(0))
        self.rows = pl.ds(self.window.start, cut.height)
        self.chunks = [
            Window.of(i * cut.chunk, cut.chunk, cut.width, True, lambda: self.tile.positions(1))
            for i in range(cut.chunks)
        ]

    def _columns(self, chunk: Window) -> Ref:
        return pl.ds(chunk.start, self.cut.chunk)

    def load(self, ref: Ref, chunk: Window) -> Array:
        return self.tile.load(ref.at[self.table, self.rows, self._columns(chunk)])

    def store(self, ref: Ref, chunk: Window, value: Array) -> None:
        store(ref.at[self.table, self.rows, self._columns(chunk)], value)

    def load_parameter(self, ref: Ref, chunk: Window) -> Array:
        return self.tile.spread(self.tile.load_line(ref.at[self.table, self._columns(chunk)], 1), 1)

    def store_column_sums(self, ref: Ref, chunk: Window, sums: Ref) -> None:
        """`sums` holds a tile. It is read in narrower ones, as Mosaic cannot sum long vectors across warps."""
        narrow = Tile(self.cut.lanes, min(self.cut.vector, 4))
        _, size = narrow.shape
        for left in range(0, self.cut.chunk, size):
            store(ref.at[pl.ds(chunk.start + left, size)], narrow.load(sums.at[:, pl.ds(left, size)]).sum(0))

    def load_statistic(self, ref: Ref) -> Array:
        return self.tile.load_line(ref.at[self.table, self.rows], 0)

    def store_statistic(self, ref: Ref, line: Array) -> None:
        store(ref.at[self.table, self.rows], line)

    def spread(self, line: Array) -> Array:
        return self.tile.spread(line, 0)

    def only_new_rows(self, value: Array) -> Array:
        return self.window.only_new(value)

    def row_sums(self, terms: Sequence[Array], turn: Index) -> list[Array]:
        return [term.sum(1) for term in terms]


class WideRow:
    """A tile is a chunk of one row, folded so that each warp has a quarter. A value for the row is a scalar."""

    def __init__(self, cut: Cut, row: Index, exchange: Exchange) -> None:
        self.cut, self.tile, self.table = cut, Tile(cut.lanes, cut.vector), lax.axis_index("table")
        self.row, self.exchange, self.warpgroup = row, exchange, lax.axis_index("warpgroup")
        left = self.warpgroup * cut.strip
        right, shortest = jnp.minimum(left + cut.strip, cut.width), cut.width - (cut.warpgroups - 1) * cut.strip
        self.chunks = [
            Window.of(left + i * cut.chunk, cut.chunk, right, (i + 1) * cut.chunk > shortest, self._positions)
            for i in range(cut.chunks)
        ]

    def _positions(self) -> Array:
        return self.tile.positions(0) * self.tile.shape[1] + self.tile.positions(1)

    def _columns(self, chunk: Window) -> Ref:
        return pl.ds(chunk.start, self.cut.chunk)

    def load(self, ref: Ref, chunk: Window) -> Array:
        return self.tile.load_folded(ref.at[self.table, self.row, self._columns(chunk)])

    def store(self, ref: Ref, chunk: Window, value: Array) -> None:
        self.tile.store_folded(ref.at[self.table, self.row, self._columns(chunk)], value)

    def load_parameter(self, ref: Ref, chunk: Window) -> Array:
        return self.tile.load_folded(ref.at[self.table, self._columns(chunk)])

    def store_column_sums(self, ref: Ref, chunk: Window, sums: Ref) -> None:
        self.tile.store_folded(ref.at[self._columns(chunk)], self.tile.load(sums))

    def load_statistic(self, ref: Ref) -> Array:
        return ref[self.table, self.row]

    def store_statistic(self, ref: Ref, value: Array) -> None:
        @pl.when(self.warpgroup == 0)
        def _() -> None:
            ref[self.table, self.row] = value

    def spread(self, value: Array) -> Array:
        return value

    def only_new_rows(self, value: Array) -> Array:
        return value

    def row_sums(self, terms: Sequence[Array], turn: Index) -> list[Array]:
        """Every warp publishes its sums, and every thread adds them in the same order.

        Mosaic's own sum across warps would use one scratch space for all warpgroups. `turn` counts the
        block's calls. They alternate between two sets of slots, so that one barrier is enough: nobody can
        be two turns ahead of a warpgroup that is still reading.
        """
        slots = self.exchange.slots.at[turn & 1]
        for i, term in enumerate(terms):
            store(slots.at[i, self.warpgroup], term.sum(1))
        plgpu.barrier_arrive(self.exchange.barrier)
        plgpu.barrier_wait(self.exchange.barrier)
        warps = [(warpgroup, warp) for warpgroup in range(self.cut.warpgroups) for warp in range(WARPS)]
        return [sum((slots[i, *warp] for warp in warps[1:]), slots[i, *warps[0]]) for i in range(len(terms))]


Rows = NarrowRows | WideRow


def rows_at(cut: Cut, rows: int, top: Index, exchange: Exchange) -> Rows:
    """The `cut.height` rows from `top` on, of `rows` in all."""
    return WideRow(cut, top, exchange) if cut.wide else NarrowRows(cut, rows, top)


def row_means(rows: Rows, terms: Sequence[Sequence[Array]], turn: Index) -> list[Array]:
    """The mean over each row of one or two terms, which are given as one tile for each chunk."""
    totals = []
    for tiles in terms:
        first, *rest = (chunk.only_new(tile) for chunk, tile in zip(rows.chunks, tiles, strict=True))
        totals.append(sum(rest, first))
    return [total / rows.cut.width for total in rows.row_sums(totals, turn)]
