"""How the row kernels spread a row over threads, and the rows over blocks. It needs no Pallas.

A thread holds its share of a row in registers, so x is read once. A row of up to 1,280 elements fits
one warp, and a warpgroup then works on 4 or more rows at a time. A wider row is spread over up to four
warpgroups. Width 768 in bfloat16 is 3 chunks of 32 lanes with 8 elements each. Width 16,384 is 4
warpgroups with 4 chunks of 128 threads.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxnorm._kernels.backend import Unsupported

WARPS, WARP_LANES = 4, 32  # A warpgroup has this many warps, and a warp this many lanes.
WIDEST = 16384
_MOST_BLOCKS = 16 * 132  # This many fill an H100's multiprocessors, even where a tile is small.
_SPARE_TRAFFIC = 0.085  # Statistics and partial sums may add this share to a step's least traffic.


class Cut(NamedTuple):
    width: int
    lanes: int  # of one warp, on one row
    vector: int  # elements that a thread loads at once
    warpgroups: int = 1
    wide: bool = False  # whether all warps of the block work on the same row

    @property
    def height(self) -> int:
        """The rows that a block works on at a time."""
        return 1 if self.wide else WARPS * WARP_LANES // self.lanes

    @property
    def chunk(self) -> int:
        """The columns that one load of a warpgroup covers."""
        return self.lanes * self.vector * (WARPS if self.wide else 1)

    @property
    def strip(self) -> int:
        """The columns of one warpgroup. The last one may have a few less."""
        return math.ceil(self.width / self.warpgroups / self.vector) * self.vector

    @property
    def chunks(self) -> int:
        return math.ceil(self.strip / self.chunk)

    @property
    def held(self) -> int:
        """The elements of x in one thread."""
        return self.chunks * self.vector

    @property
    def columns(self) -> int:
        """The columns that are worked on. Mosaic has no masked loads, so a last chunk overlaps the one before it."""
        return self.warpgroups * self.chunks * self.chunk


def _candidates(width: int, itemsize: int) -> Iterator[Cut]:
    for vector in (n for n in (8, 4, 2, 1) if width % n == 0 and n * itemsize <= 16):
        yield from (Cut(width, lanes, vector) for lanes in (32, 16, 8, 4, 2, 1))
        yield from (Cut(width, WARP_LANES, vector, warpgroups, wide=True) for warpgroups in (1, 2, 3, 4))


def _fits(cut: Cut) -> bool:
    """With four warpgroups a thread has only 128 registers."""
    last_strip = cut.width - (cut.warpgroups - 1) * cut.strip
    return cut.chunk <= last_strip and cut.held <= (32 if cut.warpgroups == 4 else 40)


def cut_for(width: int, itemsize: int) -> Cut:
    if width > WIDEST:
        raise Unsupported(f"the GPU kernels take rows of up to {WIDEST} elements, which stay in registers")

    def cost(cut: Cut) -> tuple[float, ...]:
        """In this order: little overlap, whole cache lines, wide loads, no barriers, and few registers."""
        adjacent_bytes = min(cut.chunk * itemsize, 128)
        return max(cut.columns / width, 1.125), -adjacent_bytes, -cut.vector, cut.wide, max(cut.held, 24), cut.columns

    return min(filter(_fits, _candidates(width, itemsize)), key=cost)


def backward_blocks(cut: Cut, tables: int, rows: int, itemsize: int, statistics: int, parameters: int) -> int:
    """The blocks for each table of γ. Each leaves partial sums of ∂ℓ/∂γ and ∂ℓ/∂β, so more blocks move more bytes.

    `statistics` and `parameters` count the float32 arrays of each kind. Both are written once and read once.
    """
    spare = _SPARE_TRAFFIC * 5 * cut.width * itemsize - 8 * statistics  # per row
    affordable = rows * max(spare, 0.01 * cut.width) / (8 * cut.width * parameters) if parameters else rows
    return max(1, min(int(affordable), rows // cut.height, math.ceil(_MOST_BLOCKS / tables)))
