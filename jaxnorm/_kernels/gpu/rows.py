"""The kernels of layer and RMS norm. `block.py` gives the shapes of their operands."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._kernels.gpu.block import Exchange, Rows, row_means, rows_at
from jaxnorm._kernels.gpu.cut import Cut, backward_blocks
from jaxnorm._kernels.gpu.tile import Index, Ref, Tile, Window, store
from jaxnorm._math.elementwise import Element, deviation_of, standardize
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec, Statistics
from jaxnorm._math.statistics import around, reciprocal_std

In = TypeVar("In")
Out = TypeVar("Out")


class _Scratch(NamedTuple):
    exchange: Exchange
    scale_sums: Ref = None  # These two hold each thread's running sums of ∂ℓ/∂γ and ∂ℓ/∂β.
    bias_sums: Ref = None


def _launch(
    body: Callable[[In, Out, _Scratch], None],
    cut: Cut,
    grid: tuple[int, int],
    operands: In,
    results: Out,
    scratch: _Scratch,
) -> Out:
    """Call `body` with references in the place of each array of the three records."""
    tree = jax.tree.structure((operands, results, scratch))
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=8192)
    out = plgpu.kernel(
        lambda *refs: body(*jax.tree.unflatten(tree, refs)),
        out_type=jax.tree.leaves(results),
        scratch_types=jax.tree.leaves(scratch),
        grid=grid,
        grid_names=("table", "block"),
        num_threads=cut.warpgroups,
        thread_name="warpgroup",
        compiler_params=parameters,
    )(*jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(results), out)


def _each_tile(cut: Cut, rows: int, blocks: int, visit: Callable[[Index, Index], None]) -> None:
    """Call `visit(top row, how many came before)` on this block's share of the tiles.

    The last block also takes the tile that overlaps the one before it, so no two blocks write one place.
    """
    block, (share, extra) = lax.axis_index("block"), divmod(rows // cut.height, blocks)
    first = block * share + jnp.minimum(block, extra)
    count = share + (block < extra).astype(jnp.int32)
    if rows % cut.height:
        count += (block == blocks - 1).astype(jnp.int32)
    lax.fori_loop(0, count, lambda i, _: visit((first + i) * cut.height, i), None)


def _standardizer(
    spec: Spec, rows: Rows, refs: Inputs | Saved, statistics: Statistics
) -> Callable[[Window, Array], Element[Array]]:
    assert refs.epsilon is not None
    mean, remainder, rstd = jax.tree.map(
        rows.spread, (statistics.mean, statistics.remainder, reciprocal_std(statistics.var, refs.epsilon[0]))
    )

    def element(chunk: Window, x: Array) -> Element[Array]:
        scale, bias = (None if ref is None else rows.load_parameter(ref, chunk) for ref in (refs.scale, refs.bias))
        return standardize(deviation_of(x, mean, remainder), rstd, scale, bias, None, spec.activation)

    return element


def _measure(spec: Spec, rows: Rows, x: list[Array], tiles_before: Index) -> Statistics:
    """x is in registers, so the pivot can simply be the mean, refined once. That takes three turns."""
    if not spec.center:
        return Statistics(None, None, *row_means(rows, [[tile * tile for tile in x]], tiles_before))
    turn = 3 * tiles_before
    (pivot,) = row_means(rows, [x], turn)
    (correction,) = row_means(rows, [[tile - rows.spread(pivot) for tile in x]], turn + 1)
    pivot += correction
    deviations = [tile - rows.spread(pivot) for tile in x]
    return around(pivot, *row_means(rows, [deviations, [tile * tile for tile in deviations]], turn + 2))


def forward(spec: Spec, inputs: Inputs, cut: Cut) -> Outputs:
    """The statistics are written only for a backward pass."""
    tables, height, _ = inputs.x.shape
    blocks = height // cut.height

    def body(refs: Inputs, out: Outputs, scratch: _Scratch) -> None:
        def visit(top: Index, tiles_before: Index) -> None:
            rows = rows_at(cut, height, top, scratch.exchange)
            x = [rows.load(refs.x, chunk) for chunk in rows.chunks]
            if refs.residual is not None:
                sums = (tile + rows.load(refs.residual, chunk) for chunk, tile in zip(rows.chunks, x, strict=True))
                x = [tile.astype(refs.x.dtype).astype(jnp.float32) for tile in sums]  # The stored sum is normalized.
            statistics = _measure(spec, rows, x, tiles_before)
            element = _standardizer(spec, rows, refs, statistics)
            for chunk, tile in zip(rows.chunks, x, strict=True):
                rows.store(out.y, chunk, element(chunk, tile).output())
                if out.summed is not None:
                    rows.store(out.summed, chunk, tile)
            for ref, value in zip(out.statistics or (), statistics, strict=False):
                if ref is not None and value is not None:
                    rows.store_statistic(ref, value)

        _each_tile(cut, height, blocks, visit)

    by_row: Ref = ShapeDtypeStruct((tables, height), jnp.float32)
    mean = by_row if spec.center else None
    y: Ref = ShapeDtypeStruct(inputs.x.shape, spec.dtype)
    summed: Ref = ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype) if spec.adds_residual else None
    results = Outputs(y, summed, Statistics(mean, mean, by_row) if spec.for_backward else None)
    return _launch(body, cut, (tables, blocks), inputs, results, _Scratch(Exchange.types(cut)))


def backward(spec: Spec, operands: BackwardInputs, cut: Cut) -> InputGradients:
    """Each block sums ∂ℓ/∂γ and ∂ℓ/∂β over its rows in shared memory, and XLA adds up the blocks."""
    saved, tile = operands.saved, Tile(cut.lanes, cut.vector)
    tables, height, width = saved.x.shape
    counts = (len(jax.tree.leaves(group)) for group in (saved.statistics, (saved.scale, saved.bias)))
    blocks = backward_blocks(cut, tables, height, saved.x.dtype.itemsize, *counts)

    def body(refs: BackwardInputs, out: InputGradients, scratch: _Scratch) -> None:
        def own(sums: Ref, number: int) -> Ref:
            return sums.at[lax.axis_index("warpgroup"), number]

        def visit(top: Index, tiles_before: Index) -> None:
            rows = rows_at(cut, height, top, scratch.exchange)
            loaded = [(rows.load(refs.saved.x, chunk), rows.load(refs.dy, chunk)) for chunk in rows.chunks]
            statistics = Statistics._make(
                None if ref is None else rows.load_statistic(ref) for ref in refs.saved.statistics
            )
            element, elements, g = _standardizer(spec, rows, refs.saved, statistics), [], []
            for number, (chunk, (x, dy)) in enumerate(zip(rows.chunks, loaded, strict=True)):
                e = element(chunk, x)
                dz = e.dz(dy)
                for sums, term in ((scratch.scale_sums, dz * e.x_hat), (scratch.bias_sums, dz)):
                    if sums is not None:
                        store(own(sums, number), tile.load(own(sums, number)) + rows.only_new_rows(term))
                elements.append(e)
                g.append(e.dx_hat(dz))
            g_x_hat = [value * e.x_hat for value, e in zip(g, elements, strict=True)]
            means = [
                rows.spread(mean) for mean in row_means(rows, [g_x_hat, g] if spec.center else [g_x_hat], tiles_before)
            ]
            for chunk, e, value in zip(rows.chunks, elements, g, strict=True):
                dx = e.dx(value, means[1] if spec.center else None, means[0])
                rows.store(out.x, chunk, dx if refs.d_summed is None else dx + rows.load(refs.d_summed, chunk))

        pairs: list[tuple[Ref, Ref]] = [(scratch.scale_sums, out.scale), (scratch.bias_sums, out.bias)]
        pairs = [(sums, partial) for sums, partial in pairs if sums is not None]
        for sums, _ in pairs:
            for number in range(cut.chunks):
                store(own(sums, number), tile.zeros())
        _each_tile(cut, height, blocks, visit)
        columns = rows_at(cut, height, 0, scratch.exchange)
        for sums, partial in pairs:
            for number, chunk in enumerate(columns.chunks):
                into = partial.at[lax.axis_index("table"), lax.axis_index("block")]
                columns.store_column_sums(into, chunk, own(sums, number))

    parameters = saved.scale, saved.bias
    partial = jax.tree.map(lambda _: ShapeDtypeStruct((tables, blocks, width), jnp.float32), parameters)
    running = jax.tree.map(lambda _: plgpu.SMEM((cut.warpgroups, cut.chunks, *tile.shape), jnp.float32), parameters)
    dx: Ref = ShapeDtypeStruct(saved.x.shape, saved.x.dtype)
    found = _launch(
        body, cut, (tables, blocks), operands, InputGradients(dx, *partial), _Scratch(Exchange.types(cut), *running)
    )
    return InputGradients(found.x, *jax.tree.map(lambda sums: sums.sum(1), (found.scale, found.bias)))
