"""The vector loops: `sweep` turns a function of one vector into a Numba intrinsic over a tile."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxnorm._kernels.cpu import vector
from jaxnorm._kernels.cpu.plan import Plan
from jaxnorm._kernels.cpu.vector import F64, I8, I32, I64, LANES, STORED, Vector

_LONGEST_SUM = 4096  # elements of a run that are added in the working type before they move to float64


class Cursor:
    """One vector's position in a tile, from which a loop body reads and writes by operand name."""

    def __init__(self, loops: "_Loops", row: Any, along: Any, valid: Vector | None) -> None:
        b = self.builder = loops.builder
        self.loops, self.valid, self.variant = loops, valid, loops.kind.variant
        self.row, self.along = row, along
        self.offset = b.add(b.add(loops.offset, b.mul(row, loops.stride)), along)

    def has(self, name: str) -> bool:
        return name in self.loops.kind.dtypes

    def dtype(self, name: str) -> str | None:
        return self.loops.kind.dtypes.get(name)

    def _read(self, name: str, index: Any, by_lane: bool) -> Vector:
        return self.loops.read(*self.loops.buffer(name, index), by_lane, self.valid)

    def load(self, name: str) -> Vector:
        """From an operand of x's shape."""
        return self._read(name, self.offset, True)

    def store(self, name: str, value: Vector, read_again: bool = False) -> None:
        """To a result of x's shape; past the caches if it is large, unless the kernel also reads it."""
        pointer, element = self.loops.buffer(name, self.offset)
        stored = vector.encode(value, element)
        if self.valid is None and not read_again:
            vector.stream(self.builder, pointer, stored, self.loops.word("streaming"))
        else:
            vector.store(self.builder, pointer, stored, self.valid)

    def prefetch(self, name: str, distance: str) -> None:
        """Ask for the cache line that lies the plan's `distance` further on."""
        b = self.builder
        if self.has(name) and (self.valid is None or self.variant.across):
            index = b.add(self.offset, self.loops.word(distance))
            line = b.bitcast(self.loops.buffer(name, index)[0], I8.as_pointer())
            vector.llvm_call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))

    def mask(self) -> Vector | None:
        if not self.has("mask"):
            return None
        b, by_lane = self.builder, self.variant.mask_by_lane
        index = b.add(self.loops.mask_offset, b.mul(self.row, self.loops.word("mask_row")))
        return self._read("mask", b.add(index, self.along) if by_lane else index, by_lane)

    def parameter(self, name: str) -> Vector | None:
        if not self.has(name):
            return None
        if self.variant.by_channel:
            return self.loops.parameters[name]
        by_lane = self.variant.family == "rows"
        return self._read(name, self.builder.add(self.loops.feature, self.along if by_lane else self.row), by_lane)

    def accumulate(self, sums: Any, value: Vector) -> None:
        """Add to a parameter's gradient: one entry an element in rows, one vector a row in planes."""
        b, rows = self.builder, self.variant.family == "rows"
        index = b.add(self.loops.phase, self.along) if rows else b.mul(self.row, I64(LANES))
        pointer = b.gep(sums, [index], source_etype=value.element)
        # Whole vectors, because the next row's load would stall on a partial store.
        total = self.loops.read(pointer, value.element, True, None) + self.inside(value)
        vector.store(b, pointer, total.value, None)

    def scalar(self, name: str) -> Vector:
        return self._read(name, I64(0), False)

    def _in_tile(self, start: Any) -> Any:
        """This position in a scratch array that holds a tile of rows."""
        b = self.builder
        return b.gep(
            start, [b.add(b.mul(self.loops.channel, self.loops.run), self.along)], source_etype=self.loops.real
        )

    def keep(self, start: Any, value: Vector) -> None:
        vector.store(self.builder, self._in_tile(start), value.value, self.valid)

    def neighbour(self, source: Any, distance: int) -> Vector:
        """What lies `distance` channels on in an operand or a scratch array; 0 beyond the row's ends."""
        b, named = self.builder, isinstance(source, str)
        pointer, element = self.loops.buffer(source, self.offset) if named else (self._in_tile(source), self.loops.real)
        if distance == 0:
            return self.loops.read(pointer, element, True, self.valid)
        shift = b.mul(I64(distance), self.loops.word("spacing"))
        position = b.add(vector.splat(b, b.trunc(b.add(self.along, shift), I32)), vector.lane_numbers())
        within = b.icmp_unsigned("<", position, vector.splat(b, b.trunc(self.loops.run, I32)))
        return self.loops.read(b.gep(pointer, [shift], source_etype=element), element, True, Vector(b, within))

    def inside(self, value: Vector) -> Vector:
        return value if self.valid is None else vector.where(self.valid, value, 0)


class _Loops:
    """Emits the loops over blocks of rows, then channels, then the rows and the run of each."""

    def __init__(self, context: Any, builder: Any, kinds: Sequence[Any], args: Sequence[Any], body: Any) -> None:
        self.builder, self.body, self.kind, self.call = builder, body, kinds[0], args[0]
        self.real = context.get_value_type(self.kind.real)
        self.place, self.tables, self.totals, self.extras = (cgutils.unpack_tuple(builder, a) for a in args[1:])
        # Loaded here once, where LLVM would load them again under every branch.
        self.words = {name: self.kind.word(builder, self.call, name) for name in (*Plan._fields, *self.kind.dtypes)}
        self.run = self.word("run")
        self.channels = builder.mul(self.word("groups"), self.word("width"))
        self.stride = builder.mul(self.channels, self.run)
        # Where the sample's γ starts, and how far into it the next row starts.
        self.table = builder.mul(builder.udiv(self.place[0], self.word("per_table")), self.word("features"))
        self.next_phase = cgutils.alloca_once_value(
            builder, builder.urem(builder.mul(self.place[1], self.run), self.word("features"))
        )

    def word(self, name: str) -> Any:
        return self.words[name]

    def buffer(self, name: str, index: Any) -> tuple[Any, Any]:
        element = STORED[self.kind.dtypes[name]]
        start = self.builder.inttoptr(self.word(name), element.as_pointer())
        return self.builder.gep(start, [index], source_etype=element), element

    def read(self, pointer: Any, element: Any, by_lane: bool, valid: Vector | None) -> Vector:
        b = self.builder
        if by_lane:
            return vector.decode(b, vector.load(b, pointer, element, valid))
        return vector.decode(b, vector.splat(b, b.load(pointer, typ=element)))

    def _min(self, a: Any, c: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", a, c), a, c)

    @contextlib.contextmanager
    def _range(self, start: Any, stop: Any, step: Any) -> Iterator[Any]:
        """A loop over a range that is not empty."""
        b = self.builder
        before, body = b.block, b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        index = b.phi(I64)
        index.add_incoming(start, before)
        yield index
        following, after = b.add(index, step), b.append_basic_block()
        index.add_incoming(following, b.block)
        b.cbranch(b.icmp_signed("<", following, stop), body, after)
        b.position_at_end(after)

    @contextlib.contextmanager
    def _partial(self, start: Any, stop: Any) -> Iterator[Vector]:
        """The lanes of the last, partial vector, if there is one."""
        b = self.builder
        with b.if_then(b.icmp_signed("<", start, stop)):
            yield Vector(
                b,
                b.icmp_signed("<", vector.lane_numbers(), vector.splat(b, b.trunc(b.and_(stop, I64(LANES - 1)), I32))),
            )

    def emit(self) -> None:
        b = self.builder
        _, _, count, first_row, last_row = self.place
        with self._range(first_row, last_row, self.word("block")) as top:
            self.rows = top, self._min(b.add(top, self.word("block")), last_row)
            if self.kind.variant.across:
                whole = b.and_(count, I64(-LANES))
                with b.if_then(b.icmp_signed(">", whole, I64(0))), self._range(I64(0), whole, I64(LANES)) as channel:
                    self._strip(channel, None)
                with self._partial(whole, count) as valid:
                    self._strip(whole, valid)
            else:
                with self._range(I64(0), count, I64(1)) as channel:
                    self._runs(channel)

    def _enter(self, channel: Any, valid: Vector | None) -> None:
        """Load what stays fixed for one channel, or one vector of channels."""
        b, variant, word = self.builder, self.kind.variant, self.word
        sample, first = self.place[:2]
        self.channel, index = channel, b.add(first, channel)
        self.offset = b.add(b.mul(b.mul(sample, word("rows")), self.stride), b.mul(index, self.run))
        self.mask_offset = b.add(b.mul(sample, word("mask_sample")), b.mul(index, word("mask_channel")))
        self.feature = self.table
        if variant.family == "rows":
            self.phase = b.load(self.next_phase)
            self.feature, following = b.add(self.table, self.phase), b.add(self.phase, self.run)
            b.store(b.select(b.icmp_signed("<", following, word("features")), following, I64(0)), self.next_phase)
        self.parameters = {
            name: self.read(*self.buffer(name, b.add(self.feature, index)), variant.across, valid)
            for name in ("scale", "bias")
            if variant.by_channel and name in self.kind.dtypes
        }
        entries = (b.gep(table, [channel], source_etype=self.real) for table in self.tables)
        self.values = [self.read(entry, self.real, variant.across, None) for entry in entries]

    def _accumulators(self) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, vector.constant(self.real, 0)) for _ in self.totals]

    def _visit(self, sums: list[Any], row: Any, along: Any, valid: Vector | None) -> None:
        b, at = self.builder, Cursor(self, row, along, valid)
        terms = self.body(at, *self.values, *self.extras) or ()
        self.summed = [i for i, term in enumerate(terms) if term is not None]
        for i in self.summed:
            term = terms[i] if self.kind.variant.across else at.inside(terms[i])
            b.store((Vector(b, b.load(sums[i])) + term).value, sums[i])

    def _flush(self, *sets: list[Any]) -> None:
        """Add the registers' sums to the channels' float64 totals."""
        b = self.builder
        for i in self.summed:
            first, *rest = (Vector(b, b.load(sums[i])) for sums in sets)
            value, total = sum(rest, first), b.gep(self.totals[i], [self.channel], source_etype=F64)
            if self.kind.variant.across:
                wide = b.fpext(value.value, vector.lanes_of(F64))
                vector.store(b, total, b.fadd(vector.load(b, total, F64, None), wide), None)
            else:
                b.store(b.fadd(b.load(total, typ=F64), value.sum()), total)

    def _strip(self, channel: Any, valid: Vector | None) -> None:
        self._enter(channel, valid)
        sums = self._accumulators()
        with self._range(*self.rows, I64(1)) as row:
            self._visit(sums, row, I64(0), valid)
        self._flush(sums)

    def _runs(self, channel: Any) -> None:
        b = self.builder
        self._enter(channel, None)
        with self._range(I64(0), self.run, I64(_LONGEST_SUM if self.totals else 2**62)) as start:
            stop = self._min(b.add(start, I64(_LONGEST_SUM)), self.run) if self.totals else self.run
            paired = b.and_(stop, I64(-2 * LANES))
            even, odd = self._accumulators(), self._accumulators()  # two chains hide an addition's latency
            with self._range(*self.rows, I64(1)) as row:
                with b.if_then(b.icmp_signed("<", start, paired)), self._range(start, paired, I64(2 * LANES)) as along:
                    self._visit(even, row, along, None)
                    self._visit(odd, row, b.add(along, I64(LANES)), None)
                whole = b.and_(stop, I64(-LANES))
                with b.if_then(b.icmp_signed("<", paired, whole)):
                    self._visit(even, row, paired, None)
                with self._partial(whole, stop) as valid:
                    self._visit(odd, row, whole, valid)
            self._flush(even, odd)


def sweep(needs: str) -> Callable[[Callable[..., Any]], Any]:
    """Make `body(cursor, *table entries, *extras)` a loop; a variant without the buffer `needs` gets none.

    A kernel calls it as `loop(call, (sample, first channel, channels, first row, last row), tables,
    totals, extras)`. Each term that the body returns is summed by channel into one of `totals`.
    """

    def decorate(body: Callable[..., Any]) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            if needs in signature.args[0].dtypes:
                _Loops(context, builder, signature.args, args, body).emit()
            return context.get_dummy_value()

        def loop(_: Any, call: Any, place: Any, tables: Any, totals: Any, extras: Any) -> Any:
            return types.none(call, types.UniTuple(types.int64, 5), tables, totals, extras), emit

        return intrinsic(loop)

    return decorate
