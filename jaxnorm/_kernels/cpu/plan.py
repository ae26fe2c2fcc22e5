"""How a call is cut into pieces. The cuts depend on the shape alone, so results never depend on threads."""

import math
import sys
from typing import NamedTuple

from jaxnorm._kernels.layout import Layout

LANES = 16
_TILE = 4096  # elements that stay in the first-level cache between the two passes
_PART = 1 << 17  # and in the second
_SHARE = 1 << 16  # elements that pay for waking a thread
_MAPPED_BYTES = 32 << 20  # from here on, glibc maps every allocation anew
_STREAMING_BYTES = {"forward": 12 << 20, "backward": 4 << 20}  # a larger result would push the inputs out of cache


# The numbers of a plan that a family fixes. Kernels get them as constants, which removes whole loops.
ALWAYS_ONE = {
    "rows": ("rows", "width", "parts", "block"),
    "planes": ("width", "run", "parts"),
    "columns": ("run",),
    "runs": (),
}


class Variant(NamedTuple):
    """What a kernel is compiled for. Shapes are not part of it."""

    operation: str
    family: str
    center: bool
    given: bool
    activation: str | None
    mask_by_lane: bool
    buffers: tuple[tuple[str, str], ...]  # the name and dtype of each operand, then of each result
    window: tuple[int, int] = (0, 0)  # the channels below and above that local response norm spans

    @property
    def across(self) -> bool:
        """Whether a vector's lanes are adjacent channels, rather than a stretch of one run."""
        return self.family in ("columns", "planes")

    @property
    def by_channel(self) -> bool:
        """Whether a channel has a single γ and β."""
        return self.family in ("columns", "runs")


class Plan(NamedTuple):
    """The numbers that a kernel reads at run time.

    A unit is `span` groups of one sample, and needs nothing from other units. It is worked through
    in tiles of `tile` groups. A tile's rows are cut into `parts`, which threads can share.
    """

    kernel: int
    units: int
    parts: int
    scratch: int  # bytes for one unit
    threads: int  # the most that are worth waking
    huge: int  # bytes of the first result to ask huge pages for
    rows: int
    groups: int
    width: int
    run: int
    chunks: int  # units in a sample
    span: int
    tile: int
    block: int  # rows that are summed in registers
    pitch: int  # entries in a scratch table
    features: int  # entries in a table of γ
    padded: int  # and in a unit's sums of its gradient, which end in a spare vector
    per_table: int  # samples that share one
    ahead: int  # how many elements ahead the first pass prefetches
    beyond: int  # and the second
    streaming: int  # whether the result bypasses the caches
    mask_sample: int  # the mask's strides
    mask_row: int
    mask_channel: int
    spacing: int = 0  # between the neighbours of local response norm


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of nearly equal pieces of `total`, about `most` at most."""
    return min(total, _ceil(_ceil(total, _ceil(total, max(most, 1))), multiple) * multiple)


def _cut(operation: str, layout: Layout) -> tuple[int, int, int, int, int]:
    """span, tile, block and the two prefetch distances."""
    samples, rows, groups, width, run = layout.view
    if layout.family == "rows":
        tile = _even(groups, min(_TILE // run, 128))
        # Backward, each unit sums ∂ℓ/∂γ apart: over enough rows to make that cheap, and few enough to be accurate.
        period = layout.size(layout.features) // run
        fewest, most = min(16 * period, _ceil(groups, 2)) if operation == "backward" else 1, 2048 * period
        return (
            _even(groups, min(max(groups * samples // 32, fewest, 4 * _TILE // run), most), tile),
            tile,
            1,
            0,
            tile * run,
        )
    if layout.family == "runs":
        strided = rows > 1 and run < 1024  # short runs that lie far apart are read several channels wide
        tile = _even(groups, min(max(_TILE // (rows * run), strided * 1024 // run), 256) // width)
        block = max(1, 512 // run)
        stride = block * groups * width * run
        return tile, tile, block, *((stride, stride) if strided else (512, tile * width * run))
    tile = _even(groups, 1024 // width, LANES)
    block = max(16, min(64, _TILE // (tile * width)))
    return tile, tile, block, block * groups * width, block * groups * width


def plan(operation: str, layout: Layout, itemsize: int, mask_shape: tuple[int, ...] | None) -> Plan:
    """`itemsize` is that of the large result."""
    samples, rows, groups, width, run = layout.view
    size, features = math.prod(layout.view), layout.size(layout.features)
    span, tile, block, ahead, beyond = _cut(operation, layout)
    parts = max(1, min(64, rows, rows * run // 128, rows * tile * width * run // _PART))
    if "parts" in ALWAYS_ONE[layout.family]:
        parts = 1
    chunks, pitch = _ceil(groups, span), _ceil(tile * width, LANES) * LANES
    lane_sums = 2 * LANES * rows if layout.family == "planes" else 0
    by_strips = itemsize > 2 and groups * width % LANES == tile * width % LANES == 0
    whole_cache_lines = by_strips if run == 1 else run * itemsize % 64 == 0
    _, m, c, r = mask_shape = mask_shape or (1, 1, 1, 1)
    return Plan(
        kernel=0,
        units=samples * chunks,
        parts=parts,
        scratch=8 * ((6 * parts + 2) * pitch + lane_sums),
        threads=size // _SHARE,
        huge=size * itemsize * (size * itemsize >= _MAPPED_BYTES and sys.platform == "linux"),
        rows=rows,
        groups=groups,
        width=width,
        run=run,
        chunks=chunks,
        span=span,
        tile=tile,
        block=block,
        pitch=pitch,
        features=features,
        padded=(_ceil(features, LANES) + 1) * LANES,
        per_table=samples // layout.size(layout.tables),
        ahead=ahead,
        beyond=beyond,
        streaming=int(size * itemsize >= _STREAMING_BYTES[operation] and whole_cache_lines),
        mask_sample=m * c * r * (mask_shape[0] > 1),
        mask_row=c * r * (m > 1),
        mask_channel=r * (c > 1),
    )
