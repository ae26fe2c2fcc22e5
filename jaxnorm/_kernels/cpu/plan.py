"""How a call is cut into pieces. The cuts depend on the shape alone, so results never depend on threads."""

import os
from typing import NamedTuple

from jaxnorm._kernels.layout import Layout

LANES = 16 
T = lambda k, d: int(os.environ.get(k, d))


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
    mask_sample: int = 0  # the mask's strides
    mask_row: int = 0
    mask_channel: int = 0


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of nearly equal pieces of `total`, about `most` at most."""
    return min(total, _ceil(_ceil(total, _ceil(total, max(most, 1))), multiple) * multiple)


def plan(layout: Layout, itemsize: int, mask_shape: tuple[int, ...] | None) -> Plan:
    samples, rows, groups, width, run = layout.view
    channels, family = groups * width, layout.family
    if family == "rows":
        tile = _even(groups, min(T("RT", 4096) // run, 128))
        # Long enough to make the partial sums of ∂ℓ/∂γ small, short enough to keep them accurate.
        span = _even(groups, min(max(groups * samples // 32, 16, 16384 // run), 2048 * layout.size(layout.features) // run), tile)
        block, ahead, beyond = 1, T("RA", 0), tile * run
    elif family == "runs":
        span = tile = _even(groups, min(max(T("UT", 4096) // (rows * run), 256 // run if rows > 1 else 0), 256) // width)
        block = max(1, 1024 // run)
        ahead, beyond = T("UA", 512), tile * width * run
    else:
        span = tile = _even(groups, T("CT", 1024) // width, LANES)
        block = max(T("CB", 16), min(64, T("CE", 4096) // (tile * width)))
        ahead = beyond = block * channels
    parts = 1
    if family in ("columns", "runs"):
        parts = max(1, min(64, rows * run // 128, rows, rows * tile * width * run // T("PS", 131072)))
    chunks, pitch = _ceil(groups, span), _ceil(tile * width, LANES) * LANES
    lane_sums = 2 * LANES * rows if family == "planes" else 0
    size = samples * rows * channels * run
    whole_lines = (itemsize > 2 and channels % LANES == tile * width % LANES == 0) if run == 1 else run % (2 * LANES) == 0
    strides = [0, 0, 0]
    if mask_shape:
        _, m, c, r = mask_shape
        strides = [stride * (size > 1) for size, stride in zip(mask_shape, (m * c * r, c * r, r), strict=False)]
    return Plan(
        0,
        samples * chunks,
        parts,
        8 * ((6 * parts + 2) * pitch + lane_sums),
        size // T("SH", 1 << 16),
        rows,
        groups,
        width,
        run,
        chunks,
        span,
        tile,
        block,
        pitch,
        layout.size(layout.features),
        (_ceil(layout.size(layout.features), LANES) + 1) * LANES,
        samples // layout.size(layout.tables),
        ahead,
        beyond,
        int(size * itemsize >= T("ST", 8 << 20) and whole_lines),
        *strides,
    )
