"""Group and instance norm, channels last: x is (samples, rows, channels).

A block owns a slab: all rows of a few whole groups of one sample. It sums the slab and at once reads it
again, so the second read comes from the L2 cache where the slabs in flight fit there. No block waits
for another, and every sum has a fixed order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._elements import Element
from jaxnorm._formula import Operands, Spec, reciprocal_std
from jaxnorm._kernels.gpu.tile import Tile, launch, store
from jaxnorm._moments import around, near_mean

_WARPGROUPS = 4
_UNROLL = 4  # tiles that each warpgroup has in flight
_MOST_COLUMNS_PER_THREAD = 20
MOST_ROWS = 1 << 18  # beyond this a thread's float32 sums would be too long


def tile_for(x: Any, width: int) -> Tile:
    """A tile of whole groups of `width` channels: with well-formed loads, and then as narrow as can be."""
    _, rows, channels = x.shape
    tiles = [
        Tile(1, lanes, vector, columns // (lanes * vector))
        for columns in range(width, min(channels, 32 * _MOST_COLUMNS_PER_THREAD) + 1, width)
        for lanes in (1, 2, 4, 8, 16, 32)
        for vector in (1, 2, 4)  # Mosaic cannot sum longer vectors across warps
        if channels % columns == columns % (lanes * vector) == 0
        and columns // lanes <= _MOST_COLUMNS_PER_THREAD
        and 128 // lanes <= rows
    ]
    if not tiles:
        raise NotImplementedError(f"no tile fits {rows} rows of {channels} channels in groups of {width}")

    def merit(tile: Tile) -> tuple[int, ...]:
        load = tile.vector * x.dtype.itemsize
        return min(tile.lanes * load, 32), min(load, 4), -max(tile.shape[1] * x.dtype.itemsize, 64), load, -tile.repeat

    return max(tiles, key=merit)


class _Slab:
    def __init__(self, spec: Spec, tile: Tile, width: int, refs: Operands, *scratch: Any) -> None:
        self.spec, self.tile, self.width, self.refs = spec, tile, width, refs
        self.partial_sums, self.published, self.barriers = scratch
        self.sample, self.warpgroup = lax.axis_index("sample"), lax.axis_index("warpgroup")
        self.columns = pl.ds(lax.axis_index("slab") * tile.shape[1], tile.shape[1])
        self.size = refs["x"].shape[1] * width

    def line(self, name: str) -> Any:
        """The slab's part of a (samples, channels) array."""
        return self.refs[name].at[self.sample, self.columns]

    def channel(self, name: str) -> Any:
        return self.tile.load_line(self.line(name), 1) if name in self.refs else None

    def sweep(self, inputs: Sequence[str], visit: Callable[..., Any], output: str | None = None) -> list[Array]:
        """Call `visit` on tiles of the `inputs`; store what it returns in `output`, or else sum its two terms."""
        height, rows = self.tile.shape[0], self.refs["x"].shape[1]
        tiles = rows // height

        def step(first: Any, sums: list[Array], count: int) -> list[Array]:
            windows = [self.tile.window((first + i * _WARPGROUPS) * height, rows, 0) for i in range(count)]
            places = [(self.sample, pl.ds(top, height), self.columns) for top, _ in windows]
            loaded = [[self.tile.load(self.refs[name].at[place]) for name in inputs] for place in places]
            for (_, new), place, values in zip(windows, places, loaded, strict=True):
                if output:
                    store(self.refs[output].at[place], visit(*values))
                else:
                    sums = [total + new(term) for total, term in zip(sums, visit(*values), strict=True)]
            return sums

        stride, sums = _WARPGROUPS * _UNROLL, [] if output else [self.tile.zeros()] * 2
        whole = tiles // stride
        if whole:
            sums = lax.fori_loop(0, whole, lambda i, sums: step(i * stride + self.warpgroup, sums, _UNROLL), sums)
        first = whole * stride + self.warpgroup
        left = lax.div(tiles - first + _WARPGROUPS - 1, _WARPGROUPS)
        if rows % height:  # the overlapping tile goes to the owner of the one before it, so no two write one place
            left += (self.warpgroup == (tiles - 1) % _WARPGROUPS).astype(jnp.int32)
        return lax.fori_loop(0, left, lambda i, sums: step(jnp.minimum(first + i * _WARPGROUPS, tiles), sums, 1), sums)

    def group_means(self, sums: Array) -> Array:
        """From a tile of partial sums, the mean over each channel's group."""
        pooled, column = sums, self.tile.positions(1)
        if self.width > 1:
            for start in range(0, self.tile.shape[1], self.width):
                inside = (column >= start) & (column < start + self.width)
                pooled = jnp.where(inside, self.tile.spread(jnp.where(inside, sums, 0).sum(1), 0), pooled)
        return pooled.sum(0) / self.size

    def share(self, sums: list[Array], conclude: Callable[..., Sequence[Array]], count: int) -> list[Array]:
        """Give every warpgroup the `count` values a channel that `conclude` makes of all their sums.

        One warpgroup concludes, because Mosaic's sums across warps use scratch memory that all would share.
        """
        for i, value in enumerate(sums):
            store(self.partial_sums.at[i, self.warpgroup], value)
        plgpu.barrier_arrive_and_wait(self.barriers.at[0])

        @pl.when(self.warpgroup == 0)
        def _() -> None:
            totals = (sum(self.tile.load(self.partial_sums.at[i, j]) for j in range(_WARPGROUPS)) for i in range(2))
            for i, line in enumerate(conclude(*totals)):
                store(self.published.at[i], line)

        plgpu.barrier_arrive_and_wait(self.barriers.at[1])
        return [self.tile.load_line(self.published.at[i], 1) for i in range(count)]

    def elements(self, mean: Any, low: Any, var: Any) -> Callable[[Array], Element]:
        rstd, scale, bias = reciprocal_std(var, self.refs["epsilon"][0]), self.channel("scale"), self.channel("bias")
        return lambda x: Element.of(x, mean, low, rstd, scale, bias, None, self.spec.activation)


def _forward(slab: _Slab) -> None:
    pivot = slab.channel("pivot")

    def conclude(shifts: Array, squares: Array) -> Sequence[Array]:
        stats = around(slab.tile.line(slab.line("pivot"), 1), slab.group_means(shifts), slab.group_means(squares))[:3]
        for name, line in zip(("mean", "low", "var"), stats, strict=True):
            store(slab.line(name), line)
        return stats

    sums = slab.sweep(["x"], lambda x: (x - pivot, (x - pivot) ** 2))
    element = slab.elements(*slab.share(sums, conclude, 3))
    slab.sweep(["x"], lambda x: element(x).output(), "y")


def _backward(slab: _Slab) -> None:
    element = slab.elements(*map(slab.channel, ("mean", "low", "var")))

    def terms(x: Array, dy: Array) -> tuple[Array, Array]:
        e = element(x)
        dz = e.dz(dy)
        return dz, dz * e.x_hat

    def conclude(sum_dz: Array, sum_dz_x_hat: Array) -> Sequence[Array]:
        for name, sums in (("d_bias", sum_dz), ("d_scale", sum_dz_x_hat)):
            if name in slab.refs:
                store(slab.line(name), sums.sum(0))
        scale = slab.channel("scale") if "scale" in slab.refs else 1
        return [slab.group_means(sums * scale) for sums in (sum_dz, sum_dz_x_hat)]

    means = slab.share(slab.sweep(["x", "d_y"], terms), conclude, 2)

    def dx(x: Array, dy: Array) -> Array:
        e = element(x)
        return e.dx(e.dx_hat(e.dz(dy)), *means)

    slab.sweep(["x", "d_y"], dx, "d_x")


def _launch(
    body: Callable[[_Slab], None], spec: Spec, tile: Tile, width: int, a: Operands, results: Operands
) -> Operands:
    """Operands with one value a group or a table are widened to (samples, channels) first."""
    samples, _, channels = a["x"].shape
    a = {
        name: jnp.repeat(jnp.repeat(v, samples // len(v), 0), channels // v.shape[1], 1) if v.ndim == 2 else v
        for name, v in a.items()
    }
    return launch(
        lambda refs, *scratch: body(_Slab(spec, tile, width, refs, *scratch)),
        a,
        results,
        grid=(samples, channels // tile.shape[1]),
        grid_names=("sample", "slab"),
        num_threads=_WARPGROUPS,
        thread_name="warpgroup",
        scratch_types=(
            plgpu.SMEM((2, _WARPGROUPS, *tile.shape), jnp.float32),
            plgpu.SMEM((3, tile.shape[1]), jnp.float32),
            plgpu.Barrier(num_arrivals=_WARPGROUPS, num_barriers=2),
        ),
    )


def forward(spec: Spec, a: Operands, tile: Tile, width: int) -> Operands:
    x = a["x"]
    pivot = near_mean(x.reshape(*x.shape[:2], -1, width), (1, 3))[:, 0, :, 0]
    stats = dict.fromkeys(("mean", "low", "var"), (x.shape[::2], jnp.float32))
    out = _launch(_forward, spec, tile, width, a | {"pivot": pivot}, {"y": (x.shape, spec.dtype)} | stats)
    return out | {name: out[name][:, ::width] for name in stats}


def backward(spec: Spec, a: Operands, tile: Tile, width: int) -> Operands:
    x, names = a["x"], [name for name in ("scale", "bias") if name in a]
    results = {"d_x": (x.shape, x.dtype)} | {f"d_{name}": (x.shape[::2], jnp.float32) for name in names}
    out = _launch(_backward, spec, tile, width, a, results)
    return out | {f"d_{name}": out[f"d_{name}"].reshape(len(a[name]), -1, x.shape[2]).sum(1) for name in names}
