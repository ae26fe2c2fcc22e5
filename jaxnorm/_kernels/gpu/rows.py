"""Layer and RMS norm: x is (tables, rows, width), and a block takes a few whole rows at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxnorm._elements import Element
from jaxnorm._formula import Operands, Spec, add, reciprocal_std
from jaxnorm._kernels.gpu.tile import Tile, launch, store
from jaxnorm._moments import around, near_mean

# The widest rows that stay in registers. Wider ones are read again, from the L2 cache.
_HELD = {"forward": 8192, "backward": 4096}
_BACKWARD_BLOCKS = 1056  # eight for each of an H100's multiprocessors; each leaves partial sums of ∂ℓ/∂γ


def tile_for(x: Any) -> Tile:
    width = x.shape[-1]
    vector = math.gcd(width, 16 // x.dtype.itemsize)
    lanes = min(32, 1 << (width // vector).bit_length() - 1)
    warps = 4 if width >= 1024 else 1
    return Tile(warps, lanes, vector, 4 if width > _HELD["backward"] else 1)


class _Rows:
    """The rows that a block is working on, in chunks of one tile."""

    def __init__(self, refs: Operands, spec: Spec, tile: Tile, top: Any, held: bool) -> None:
        self.refs, self.spec, self.tile, self.held = refs, spec, tile, held
        _, rows, self.width = refs["x"].shape
        self.table = lax.axis_index("table")
        top, self.new_rows = tile.window(top, rows, 0)
        self.rows = pl.ds(top, tile.shape[0])
        self.loaded: dict[tuple[str, int], Array] = {}

    def chunk(self, name: str, left: Any) -> Any:
        return self.refs[name].at[self.table, self.rows, pl.ds(left, self.tile.shape[1])]

    def line(self, name: str) -> Any:
        return self.refs[name].at[self.table, self.rows]

    def load(self, name: str, left: Any) -> Array:
        if self.held and (name, left) in self.loaded:
            return self.loaded[name, left]
        value = self.tile.load(self.chunk(name, left))
        if name == "x" and "residual" in self.refs:
            value += self.tile.load(self.chunk("residual", left))
            value = value.astype(self.refs["x"].dtype).astype(jnp.float32)
        if self.held:
            self.loaded[name, left] = value
        return value

    def element(self, left: Any, mean: Any, low: Any, rstd: Array) -> Element:
        columns = pl.ds(left, self.tile.shape[1])
        scale, bias = (
            self.tile.load_line(self.refs[name].at[self.table, columns], 1) if name in self.refs else None
            for name in ("scale", "bias")
        )
        return Element.of(self.load("x", left), mean, low, rstd, scale, bias, None, self.spec.activation)

    def sweep(self, visit: Callable[..., Any], terms: int = 0) -> list[Array]:
        """Call `visit(chunk number, left edge, filter)` on every chunk. Returns the row means of its terms."""
        size = self.tile.shape[1]

        def step(number: Any, sums: list[Array]) -> list[Array]:
            left, new = self.tile.window(number * size, self.width, 1)
            return [total + new(term) for total, term in zip(sums, visit(number, left, new) or (), strict=True)]

        sums, count = [self.tile.zeros()] * terms, pl.cdiv(self.width, size)
        if self.held:
            sums = functools.reduce(lambda sums, number: step(number, sums), range(count), sums)
        else:
            sums = lax.fori_loop(0, count, step, sums)
        return [total.sum(1) / self.width for total in sums]


def _each_tile(refs: Operands, tile: Tile, per_block: int, step: Callable[[Any, Any], Any], carry: Any) -> Any:
    """Call `step(top row, carry)` on the block's tiles.

    The last block also takes what is left, with the overlapping tile, so no two blocks write one place.
    """
    rows, height, block = refs["x"].shape[1], tile.shape[0], lax.axis_index("block")
    first, last = block * per_block, block == rows // height // per_block - 1
    stop = jnp.where(last, pl.cdiv(rows, height), first + per_block)
    return lax.fori_loop(first, stop, lambda number, carry: step(number * height, carry), carry)


def _forward(spec: Spec, tile: Tile, held: bool, refs: Operands, top: Any) -> None:
    rows = _Rows(refs, spec, tile, top, held)
    spread = functools.partial(tile.spread, axis=0)

    def moments_around(pivot: Any, powers: tuple[int, ...]) -> list[Array]:
        def terms(_: Any, left: Any, __: Any) -> list[Array]:
            deviation = rows.load("x", left) - pivot
            return [deviation if power == 1 else deviation * deviation for power in powers]

        return rows.sweep(terms, len(powers))

    if not spec.center:
        stats = {"var": moments_around(0, (2,))[0]}
    else:
        if held:
            (pivot,) = moments_around(0, (1,))
            pivot += moments_around(spread(pivot), (1,))[0]
        else:
            pivot = tile.line(rows.line("pivot"), 0)
        stats = dict(zip(("mean", "low", "var"), around(pivot, *moments_around(spread(pivot), (1, 2))), strict=False))
    for name, value in stats.items():
        store(rows.line(name), value)
    mean, low = (spread(stats[name]) if spec.center else None for name in ("mean", "low"))
    rstd = spread(reciprocal_std(stats["var"], refs["epsilon"][0]))

    def write(_: Any, left: Any, __: Any) -> None:
        if "total" in refs:
            store(rows.chunk("total", left), rows.load("x", left))
        store(rows.chunk("y", left), rows.element(left, mean, low, rstd).output())

    rows.sweep(write)


def forward(spec: Spec, a: Operands) -> Operands:
    x, tile = a["x"], tile_for(a["x"])
    held = x.shape[2] <= _HELD["forward"]
    if spec.center and not held:
        a = a | {"pivot": near_mean(add(x, a["residual"]) if "residual" in a else x, (2,))[..., 0]}
    results = {"y": (x.shape, spec.dtype)} | ({"total": (x.shape, x.dtype)} if "residual" in a else {})
    results |= dict.fromkeys(("mean", "low", "var") if spec.center else ("var",), (x.shape[:2], jnp.float32))

    def body(refs: Operands) -> None:
        _each_tile(refs, tile, 1, lambda top, _: _forward(spec, tile, held, refs, top), None)

    return launch(body, a, results, grid=(x.shape[0], x.shape[1] // tile.shape[0]), grid_names=("table", "block"))


def _backward(spec: Spec, tile: Tile, held: bool, per_block: int, refs: Operands) -> None:
    table, block = lax.axis_index("table"), lax.axis_index("block")
    names = [name for name in ("d_scale", "d_bias") if name in refs]
    chunks = pl.cdiv(refs["x"].shape[2], tile.shape[1])
    # The block's sums for γ and β live in registers, or for wide rows in its own part of the result.
    zeros = {(name, number): tile.zeros() for name in names for number in range(chunks)}

    def flush(sums: dict[Any, Array]) -> None:
        for (name, number), value in sums.items():
            store(refs[name].at[table, block, number], value)

    def step(top: Any, sums: dict[Any, Array]) -> dict[Any, Array]:
        rows, sums = _Rows(refs, spec, tile, top, held), dict(sums)
        mean, low = (tile.load_line(rows.line(name), 0) if spec.center else None for name in ("mean", "low"))
        rstd = tile.spread(reciprocal_std(tile.line(rows.line("var"), 0), refs["epsilon"][0]), 0)

        def gather(number: Any, left: Any, _: Any) -> list[Array]:
            e = rows.element(left, mean, low, rstd)
            dz = e.dz(rows.load("d_y", left))
            for name in names:
                term = rows.new_rows(dz * e.x_hat if name == "d_scale" else dz)
                if held:
                    sums[name, number] += term
                else:
                    own = refs[name].at[table, block, number]
                    store(own, tile.load(own) + term)
            return [e.dx_hat(dz) * e.x_hat, *[e.dx_hat(dz)] * spec.center]

        mean_g_x_hat, *mean_g = (tile.spread(line, 0) for line in rows.sweep(gather, 1 + spec.center))

        def write(_: Any, left: Any, __: Any) -> None:
            e = rows.element(left, mean, low, rstd)
            dx = e.dx(e.dx_hat(e.dz(rows.load("d_y", left))), mean_g[0] if spec.center else None, mean_g_x_hat)
            store(rows.chunk("d_x", left), dx + rows.load("d_total", left) if "d_total" in refs else dx)

        rows.sweep(write)
        return sums

    if not held:
        flush(zeros)
    flush(_each_tile(refs, tile, per_block, step, zeros if held else {}))


def backward(spec: Spec, a: Operands) -> Operands:
    x, tile = a["x"], tile_for(a["x"])
    (tables, rows, width), size = x.shape, tile.shape[1]
    tiles = rows // tile.shape[0]
    per_block = min(tiles, max(4, pl.cdiv(tables * tiles, _BACKWARD_BLOCKS)))
    blocks = tiles // per_block
    partial = (tables, blocks, pl.cdiv(width, size), *tile.shape), jnp.float32
    gradients = [f"d_{name}" for name in ("scale", "bias") if name in a]
    body = functools.partial(_backward, spec, tile, width <= _HELD["backward"], per_block)
    results = {"d_x": (x.shape, x.dtype)} | dict.fromkeys(gradients, partial)
    out = launch(body, a, results, grid=(tables, blocks), grid_names=("table", "block"))
    for name in gradients:  # the last chunk overlaps the one before it, and replaces that stretch
        sums = out[name].sum((1, 3)).reshape(tables, -1)
        out[name] = jnp.concatenate([sums[:, : width - size], sums[:, -size:]], 1)
    return out


def at_any_height(run: Callable[[Spec, Operands], Operands], spec: Spec, a: Operands) -> Operands:
    """Fill up an input of fewer rows than a tile with copies of its last, which get no gradient."""
    rows = a["x"].shape[1]
    missing = tile_for(a["x"]).shape[0] - rows
    if missing <= 0:
        return run(spec, a)

    def padded(name: str, value: Array) -> Array:
        widths = [(0, missing * (axis == 1)) for axis in range(value.ndim)]
        return value if name in ("scale", "bias") else jnp.pad(value, widths, "constant" if name == "d_y" else "edge")

    out = run(spec, {name: padded(name, value) for name, value in a.items()})
    return {name: value if name in ("d_scale", "d_bias") else value[:, :rows] for name, value in out.items()}
