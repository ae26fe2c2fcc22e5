"""How a call is cut into pieces. The cuts depend on the shape alone, so results never depend on threads.

A norm reads x twice: to sum it, and to write the result. It is fast if the second read finds x in a cache.
So the work is cut, from large to small, into

- units, which hold whole sets and need nothing from each other. Threads take them one at a time;
- tiles, which are as many of a unit's groups as are summed and then written in one go;
- parts, which are stretches of a tile's rows. Long sets have several, so that threads can share them;
- blocks, which are the rows of a part that are summed in registers before they move to float64.

Layer norm on 2048 × 768 has 2048 groups, each a run of 768. A tile is 5 of them, which fit the first-level
cache, and a unit is 13 tiles, so there are 32 units. Batch norm on 32 × 28 × 28 × 64 has 25,088 rows of 64
groups. All of it is one tile and one unit, which would occupy one thread, so its rows are cut into 12 parts.
"""

import math
import sys
from typing import NamedTuple

from jaxnorm._arrays.axes import Shape
from jaxnorm._kernels.layout import Family, Layout

LANES = 16
ROWS_AHEAD = 16  # A segment's rows are prefetched this far ahead, so their `order` ends in as many spare entries.
_TILE = 4096  # This many elements stay in the first-level cache between the two passes.
_PART = 1 << 17  # This many stay in the second-level cache.
_SHARE = 1 << 16  # This many pay for waking a thread.
_MAPPED_BYTES = 32 << 20  # From here on, glibc maps every allocation anew.
# A larger result would push the inputs out of the caches, so it is written past them.
_STREAMING_BYTES_FORWARD, _STREAMING_BYTES_BACKWARD = 12 << 20, 4 << 20


class Plan(NamedTuple):
    """The numbers that a kernel reads at run time."""

    # The sizes of the view, as in `layout.py`.
    rows: int
    groups: int
    width: int
    run: int

    # The cuts.
    units: int
    units_per_sample: int
    span: int  # groups in a unit
    tile: int  # groups in a tile
    parts: int
    block: int  # rows in a block
    threads: int  # the most that are worth waking

    # The tables of γ and β.
    features: int  # entries in one
    padded_features: int  # entries in a unit's partial sums of its gradient, which end in a spare vector
    samples_per_table: int

    # Memory.
    pitch: int  # entries in each scratch array that has one for every channel of a tile
    sum_prefetch: int  # how many elements ahead the first pass prefetches
    write_prefetch: int  # and the second
    streaming: int  # whether the large result bypasses the caches
    huge_bytes: int  # how much of each large result to ask huge pages for

    # The mask's strides.
    mask_sample: int
    mask_row: int
    mask_channel: int

    neighbour_stride: int = 0  # elements from one channel to the next, in local response norm
    sets: int = 0  # in all, for the kernels of short sets
    scratch_bytes: int = 0  # for one unit
    kernel: int = 0  # the number under which `build.load` registered it


def fixed(family: Family, plan: Plan) -> Plan:
    """`plan`, with 1 for each number that the family fixes. Kernels get those as constants, which removes loops."""
    if family == "rows":
        return plan._replace(rows=1, width=1, parts=1, block=1)
    if family == "planes":
        return plan._replace(width=1, run=1, parts=1)
    return plan._replace(run=1) if family == "columns" else plan


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _even(whole: int, most: int, multiple: int = 1) -> int:
    """The size of nearly equal pieces of `whole`, which is a `multiple` and about `most` at most."""
    pieces = _ceil(whole, max(most, 1))
    return min(whole, _ceil(_ceil(whole, pieces), multiple) * multiple)


class _Cuts(NamedTuple):
    span: int
    tile: int
    block: int
    sum_prefetch: int
    write_prefetch: int


def _cut_rows(layout: Layout, backward: bool) -> _Cuts:
    samples, _, groups, _, run = layout.view
    tile = _even(groups, min(_TILE // run, 128))
    # Backward, each unit sums ∂ℓ/∂γ apart: over enough rows to make that cheap, and few enough to be accurate.
    rows_per_table = layout.table_length // run
    fewest = min(16 * rows_per_table, _ceil(groups, 2)) if backward else 1
    wanted = max(groups * samples // 32, fewest, 4 * _TILE // run)
    span = _even(groups, min(wanted, 2048 * rows_per_table), multiple=tile)
    return _Cuts(span, tile, block=1, sum_prefetch=0, write_prefetch=tile * run)


def _cut_runs(layout: Layout) -> _Cuts:
    _, rows, groups, width, run = layout.view
    strided = rows > 1 and run < 1024  # Short runs that lie far apart are read many channels wide.
    channels = 4 * _TILE // run if strided else _TILE // (rows * run)
    tile = _even(groups, min(channels, 512) // width)
    return _Cuts(
        tile, tile, block=4 if strided else 1, sum_prefetch=512, write_prefetch=512 if strided else tile * width * run
    )


def _cut_columns(layout: Layout) -> _Cuts:
    _, _, groups, width, _ = layout.view
    tile = _even(groups, 1024 // width, multiple=LANES)
    # More rows in a block would evict each other from the first-level cache where a row's length is a power of two.
    block = 8 if tile * width >= 64 else 32
    ahead = 2048 if tile == groups else block * groups * width
    return _Cuts(tile, tile, block, sum_prefetch=ahead, write_prefetch=ahead)


def plan_for_segments(layout: Layout, segments: int, whole: Plan) -> Plan:
    """Each segment is a sample. `whole` is the plan that takes all rows as one set."""
    rows = layout.view.rows
    # A few long segments are shared among threads in parts. Many short ones would only pay for merging those.
    parts = max(1, min(64, rows * whole.tile // (segments * _PART)))
    units = segments * whole.units_per_sample
    return whole._replace(units=units, samples_per_table=segments, parts=parts, streaming=0)


def plan_for_short_sets(layout: Layout, sets: int, period: int) -> Plan:
    """A sample is `period` sets, after which γ repeats. A batch of samples shares a table for its gradient."""
    elements, samples = math.prod(layout.view), _ceil(sets, period)
    span = _even(period, 4 * _TILE * sets // elements, multiple=LANES)
    batch = _even(samples, min(max(samples // 32, 32), 256))  # A longer one would round too much.
    return plan(layout, backward=False, itemsize=4)._replace(
        groups=period,
        sets=sets,
        span=span,
        samples_per_table=batch,
        units_per_sample=_ceil(period, span),
        units=_ceil(samples, batch) * _ceil(period, span),
        parts=1,
        huge_bytes=0,
    )


def plan(layout: Layout, backward: bool, itemsize: int, mask_shape: Shape | None = None) -> Plan:
    """`itemsize` is that of the large result, and `mask_shape` that of `Layout.mask`."""
    samples, rows, groups, width, run = layout.view
    if layout.family == "rows":
        cuts = _cut_rows(layout, backward)
    else:
        cuts = _cut_runs(layout) if layout.family == "runs" else _cut_columns(layout)
    channels, elements = cuts.tile * width, math.prod(layout.view)
    result_bytes, units_per_sample = elements * itemsize, _ceil(groups, cuts.span)

    if run == 1:
        whole_cache_lines = itemsize > 2 and groups * width % LANES == channels % LANES == 0
    else:
        whole_cache_lines = run * itemsize % 64 == 0
    large = result_bytes >= (_STREAMING_BYTES_BACKWARD if backward else _STREAMING_BYTES_FORWARD)
    mask_samples, mask_rows, mask_channels, mask_run = mask_shape or (1, 1, 1, 1)
    found = Plan(
        rows=rows,
        groups=groups,
        width=width,
        run=run,
        units=samples * units_per_sample,
        units_per_sample=units_per_sample,
        span=cuts.span,
        tile=cuts.tile,
        parts=max(1, min(64, rows, rows * run // 128, rows * channels * run // _PART)),
        block=cuts.block,
        threads=elements // _SHARE,
        features=layout.table_length,
        padded_features=(_ceil(layout.table_length, LANES) + 1) * LANES,
        samples_per_table=samples // layout.table_count,
        pitch=_ceil(channels, LANES) * LANES,
        sum_prefetch=cuts.sum_prefetch,
        write_prefetch=cuts.write_prefetch,
        streaming=int(large and whole_cache_lines),
        huge_bytes=result_bytes if result_bytes >= _MAPPED_BYTES and sys.platform == "linux" else 0,
        mask_sample=mask_rows * mask_channels * mask_run if mask_samples > 1 else 0,
        mask_row=mask_channels * mask_run if mask_rows > 1 else 0,
        mask_channel=mask_run if mask_channels > 1 else 0,
    )
    return fixed(layout.family, found)
