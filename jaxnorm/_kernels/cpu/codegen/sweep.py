"""The vector loops: `sweep` turns a function of one vector into a Numba intrinsic over a tile."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxnorm._kernels.cpu.codegen import vector
from jaxnorm._kernels.cpu.codegen.call import Call, CallType
from jaxnorm._kernels.cpu.codegen.cursor import Channel, Cursor, Frame
from jaxnorm._kernels.cpu.codegen.vector import F64, I32, I64, LANES, Llvm, Vector
from jaxnorm._kernels.cpu.variant import Buffers

_LONGEST_SUM = 4096  # This many elements of a run are added in the working type before they move to float64.

Body = Callable[..., Sequence[Vector | None] | None]
Record = tuple[object, ...] | None


class Place(NamedTuple):
    """The stretch of one sample that a sweep covers."""

    sample: int
    first_channel: int
    channels: int
    top: int  # the first row
    bottom: int  # the row after the last


class _Loops:
    """Emits the loops over blocks of rows, then channels, then the rows and the run of each."""

    def __init__(self, context: Llvm, builder: Llvm, kinds: Sequence[Llvm], args: Sequence[Llvm], body: Body) -> None:
        def record(kind: Llvm, value: Llvm) -> Llvm:
            return None if kind == types.none else kind.instance_class(*cgutils.unpack_tuple(builder, value))

        kind: CallType = kinds[0]
        self.builder, self.body, self.variant = builder, body, kind.variant
        self.place, self.per_channel, self.totals, self.arrays = map(record, kinds[1:], args[1:])
        # The frame loads the call's words once, where LLVM would load them again under every branch.
        self.frame = Frame(builder, kind, args[0], context.get_value_type(kind.real))
        plan = self.plan = self.frame.plan
        # The sample's table of γ starts here, and in the rows family the next row starts `phase` entries into it.
        self.table = builder.mul(builder.udiv(self.place.sample, plan.samples_per_table), plan.features)
        first_phase = builder.urem(builder.mul(self.place.first_channel, plan.run), plan.features)
        self.next_phase = cgutils.alloca_once_value(builder, first_phase)

    def _min(self, a: Llvm, b: Llvm) -> Llvm:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    @contextlib.contextmanager
    def _range(self, start: Llvm, stop: Llvm, step: Llvm) -> Iterator[Llvm]:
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
    def _partial(self, start: Llvm, stop: Llvm) -> Iterator[Vector]:
        """The lanes of the last, partial vector, if there is one."""
        b = self.builder
        with b.if_then(b.icmp_signed("<", start, stop)):
            left = vector.splat(b, b.trunc(b.and_(stop, I64(LANES - 1)), I32))
            yield Vector(b, b.icmp_signed("<", vector.lane_numbers(), left))

    def emit(self) -> None:
        b, count = self.builder, self.place.channels
        has_rows = b.icmp_signed("<", self.place.top, self.place.bottom)  # A segment may be empty.
        with b.if_then(has_rows), self._range(self.place.top, self.place.bottom, self.plan.block) as top:
            self.rows = top, self._min(b.add(top, self.plan.block), self.place.bottom)
            if self.variant.across:
                whole = b.and_(count, I64(-LANES))
                with b.if_then(b.icmp_signed(">", whole, I64(0))), self._range(I64(0), whole, I64(LANES)) as number:
                    self._strip(number, None)
                with self._partial(whole, count) as valid:
                    self._strip(whole, valid)
            else:
                with self._range(I64(0), count, I64(1)) as number:
                    self._runs(number)

    def _enter(self, number: Llvm, valid: Vector | None) -> None:
        """Load what stays fixed for one channel of the tile, or for one vector of channels."""
        b, plan, frame, across = self.builder, self.plan, self.frame, self.variant.across
        sample, index = self.place.sample, b.add(self.place.first_channel, number)
        phase = I64(0)
        if self.variant.family == "rows":
            phase = b.load(self.next_phase)
            following = b.add(phase, plan.run)
            b.store(b.select(b.icmp_signed("<", following, plan.features), following, I64(0)), self.next_phase)
        scale, bias = (
            frame.read(buffer, b.add(self.table, index), across, valid) if buffer and self.variant.by_channel else None
            for buffer in (frame.buffers.scale, frame.buffers.bias)
        )
        self.channel = Channel(
            number=number,
            offset=b.add(b.mul(b.mul(sample, plan.rows), frame.row_stride), b.mul(index, plan.run)),
            mask_offset=b.add(b.mul(sample, plan.mask_sample), b.mul(index, plan.mask_channel)),
            table=self.table,
            phase=phase,
            scale=scale,
            bias=bias,
        )
        self.records = [] if self.arrays is None else [self.arrays]
        if self.per_channel is not None:
            values = (frame.read(frame.scratch(start), number, across, None) for start in self.per_channel)
            self.records.insert(0, self.per_channel._make(values))

    def _accumulators(self) -> list[Llvm]:
        zero = vector.constant(self.frame.real, 0)
        return [cgutils.alloca_once_value(self.builder, zero) for _ in self.totals or ()]

    def _visit(self, sums: list[Llvm], row: Llvm, along: Llvm, valid: Vector | None) -> None:
        b, at = self.builder, Cursor(self.frame, self.channel, row, along, valid)
        terms = {i: term for i, term in enumerate(self.body(at, *self.records) or ()) if term is not None}
        self.in_use = list(terms)
        for i, term in terms.items():
            b.store((Vector(b, b.load(sums[i])) + (term if self.variant.across else at.inside(term))).value, sums[i])

    def _flush(self, *chains: list[Llvm]) -> None:
        """Add the registers' sums to the channels' float64 totals."""
        b = self.builder
        for i in self.in_use:
            first, *rest = (Vector(b, b.load(sums[i])) for sums in chains)
            value, total = sum(rest, first), b.gep(self.totals[i], [self.channel.number], source_etype=F64)
            if self.variant.across:
                wide = b.fpext(value.value, vector.lanes_of(F64))
                vector.store(b, total, b.fadd(vector.load(b, total, F64, None), wide), None)
            else:
                b.store(b.fadd(b.load(total, typ=F64), value.sum()), total)

    def _strip(self, number: Llvm, valid: Vector | None) -> None:
        self._enter(number, valid)
        sums = self._accumulators()
        with self._range(*self.rows, I64(1)) as row:
            self._visit(sums, row, I64(0), valid)
        self._flush(sums)

    def _runs(self, number: Llvm) -> None:
        b, run = self.builder, self.plan.run
        self._enter(number, None)
        with self._range(I64(0), run, I64(_LONGEST_SUM if self.totals else 2**62)) as start:
            stop = self._min(b.add(start, I64(_LONGEST_SUM)), run) if self.totals else run
            paired = b.and_(stop, I64(-2 * LANES))
            even, odd = self._accumulators(), self._accumulators()  # Two chains hide an addition's latency.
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


def sweep(
    needs: Callable[[Buffers[str | None]], str | None],
) -> Callable[[Body], Callable[[Call, Place, Record, Record, Record], None]]:
    """Make `body` a loop. A variant that lacks the buffer which `needs` picks gets no loop.

    A kernel calls it as `loop(call, place, per_channel, totals, arrays)`. The last three are records of
    pointers into scratch memory, or None. `body` gets the cursor; then `per_channel` with the current
    channel's entries as vectors; then `arrays` as it is. It returns a record like `totals`, and each
    of its terms is summed by channel into the field of the same name.
    """

    def decorate(body: Body) -> Callable[[Call, Place, Record, Record, Record], None]:
        def emit(context: Llvm, builder: Llvm, signature: Llvm, args: Llvm) -> Llvm:
            if needs(signature.args[0].variant.dtypes):
                _Loops(context, builder, signature.args, args, body).emit()
            return context.get_dummy_value()

        def loop(_: Llvm, call: Llvm, place: Llvm, per_channel: Llvm, totals: Llvm, arrays: Llvm) -> Llvm:
            return types.none(call, place, per_channel, totals, arrays), emit

        return intrinsic(loop)

    return decorate
