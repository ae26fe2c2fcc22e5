"""How the body of a sweep reads and writes memory."""

from typing import NamedTuple

from llvmlite import ir

from jaxnorm._kernels.cpu.codegen import vector
from jaxnorm._kernels.cpu.codegen.call import CallType
from jaxnorm._kernels.cpu.codegen.vector import I8, I32, I64, LANES, STORED, Llvm, Vector
from jaxnorm._kernels.cpu.plan import ROWS_AHEAD
from jaxnorm._kernels.cpu.variant import Buffers


class Buffer(NamedTuple):
    start: Llvm
    element: Llvm


class Frame:
    """The plan and the buffers of a call, as LLVM values."""

    def __init__(self, builder: Llvm, kind: CallType, call: Llvm, real: Llvm) -> None:
        self.builder, self.variant, self.real = builder, kind.variant, real
        self.plan = kind.plan(builder, call)
        self.row_stride = builder.mul(builder.mul(self.plan.groups, self.plan.width), self.plan.run)
        self.buffers: Buffers[Buffer | None] = Buffers._make(
            None if dtype is None else Buffer(builder.inttoptr(address, STORED[dtype].as_pointer()), STORED[dtype])
            for dtype, address in zip(kind.variant.dtypes, kind.addresses(builder, call), strict=True)
        )

    def row_at(self, turn: Llvm) -> Llvm:
        """The row that a loop visits in this turn. Those of a segment may lie anywhere."""
        if self.buffers.order is None:
            return turn
        return self.builder.zext(self.builder.load(self.pointer(self.buffers.order, turn), typ=I32), I64)

    def scratch(self, start: Llvm) -> Buffer:
        return Buffer(start, self.real)

    def pointer(self, buffer: Buffer, index: Llvm) -> Llvm:
        return self.builder.gep(buffer.start, [index], source_etype=buffer.element)

    def read(self, buffer: Buffer, index: Llvm, by_lane: bool, valid: Vector | None) -> Vector:
        """Adjacent entries from `index` on if `by_lane`, and else that one entry in every lane."""
        b, pointer = self.builder, self.pointer(buffer, index)
        if by_lane:
            return vector.decode(b, vector.load(b, pointer, buffer.element, valid))
        return vector.decode(b, vector.splat(b, b.load(pointer, typ=buffer.element)))


class Channel(NamedTuple):
    """What stays fixed while a loop works on one channel, or on one vector of channels."""

    number: Llvm  # within the tile
    offset: Llvm  # of its first element in x
    mask_offset: Llvm
    table: Llvm  # where the sample's γ starts
    phase: Llvm  # how far into that the row starts, in the rows family
    scale: Vector | None  # These two are loaded if the channel has a single γ and β.
    bias: Vector | None


def present(buffer: Buffer | None) -> Buffer:
    if buffer is None:
        raise TypeError("A CPU kernel uses a buffer that its variant does not have.")
    return buffer


class Cursor:
    """One vector's position in a tile. `valid` marks the lanes that exist, where not all do."""

    def __init__(self, frame: Frame, channel: Channel, row: Llvm, along: Llvm, valid: Vector | None) -> None:
        b = self.builder = frame.builder
        self.frame, self.plan, self.buffers, self.variant = frame, frame.plan, frame.buffers, frame.variant
        self.channel, self.turn, self.row, self.along, self.valid = channel, row, frame.row_at(row), along, valid
        self.offset = b.add(b.add(channel.offset, b.mul(self.row, frame.row_stride)), along)

    def load(self, buffer: Buffer | None) -> Vector:
        """From a buffer of x's shape."""
        return self.frame.read(present(buffer), self.offset, True, self.valid)

    def load_if_present(self, buffer: Buffer | None) -> Vector | None:
        return None if buffer is None else self.load(buffer)

    def is_exact(self, buffer: Buffer | None) -> bool:
        """Whether the call has this buffer, and a value can wait in it without being rounded."""
        return buffer is not None and buffer.element == self.frame.real

    def store(self, buffer: Buffer | None, value: Vector, read_again: bool = False) -> None:
        """To a result of x's shape; past the caches if it is large, unless the kernel also reads it."""
        buffer = present(buffer)
        pointer, stored = self.frame.pointer(buffer, self.offset), vector.encode(value, buffer.element)
        if self.valid is None and not read_again:
            vector.stream(self.builder, pointer, stored, self.plan.streaming)
        else:
            vector.store(self.builder, pointer, stored, self.valid)

    def prefetch(self, distance: Llvm, *buffers: Buffer | None) -> None:
        """Ask for the cache line that lies `distance` elements further on, in those buffers that the call has."""
        b = self.builder
        if self.buffers.order is not None:  # No hardware can foresee a segment's next rows, of the result either.
            later = self.frame.row_at(b.add(self.turn, I64(ROWS_AHEAD)))
            distance = b.mul(b.sub(later, self.row), self.frame.row_stride)
            buffers = (*buffers, self.buffers.y, self.buffers.dx)
        if self.valid is None or self.variant.across:
            for buffer in filter(None, buffers):
                line = b.bitcast(self.frame.pointer(buffer, b.add(self.offset, distance)), I8.as_pointer())
                vector.llvm_call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))

    def mask(self) -> Vector | None:
        if self.buffers.mask is None:
            return None
        b, by_lane = self.builder, self.variant.mask_by_lane
        index = b.add(self.channel.mask_offset, b.mul(self.row, self.plan.mask_row))
        return self.frame.read(self.buffers.mask, b.add(index, self.along) if by_lane else index, by_lane, self.valid)

    def parameters(self) -> tuple[Vector | None, Vector | None]:
        """γ and β."""
        if self.variant.by_channel:
            return self.channel.scale, self.channel.bias
        b, by_lane = self.builder, not self.variant.by_row
        index = b.add(b.add(self.channel.table, self.channel.phase), self.along if by_lane else self.row)
        scale, bias = (
            None if buffer is None else self.frame.read(buffer, index, by_lane, self.valid)
            for buffer in (self.buffers.scale, self.buffers.bias)
        )
        return scale, bias

    def accumulate(self, sums: Llvm, value: Vector) -> None:
        """Add to a parameter's gradient: one entry an element in rows, and one vector a row in planes."""
        b, buffer = self.builder, self.frame.scratch(sums)
        index = b.mul(self.row, I64(LANES)) if self.variant.by_row else b.add(self.channel.phase, self.along)
        # Whole vectors are stored, because the next row's load would stall on a partial store.
        updated = self.frame.read(buffer, index, True, None) + self.inside(value)
        vector.store(b, self.frame.pointer(buffer, index), updated.value, None)

    def scalar(self, buffer: Buffer | None) -> Vector:
        return self.frame.read(present(buffer), I64(0), False, None)

    def _in_tile(self) -> Llvm:
        """This position in a scratch array that holds a tile of rows."""
        return self.builder.add(self.builder.mul(self.channel.number, self.plan.run), self.along)

    def keep(self, array: Llvm, value: Vector) -> None:
        """Store to a scratch array that holds a tile of rows."""
        vector.store(
            self.builder, self.frame.pointer(self.frame.scratch(array), self._in_tile()), value.value, self.valid
        )

    def kept(self, array: Llvm, distance: int = 0) -> Vector:
        """What `keep` stored `distance` channels on, and 0 beyond the row's ends."""
        return self._shifted(self.frame.scratch(array), self._in_tile(), distance)

    def neighbour(self, buffer: Buffer | None, distance: int) -> Vector:
        """What lies `distance` channels on in a buffer of x's shape, and 0 beyond the row's ends."""
        return self._shifted(present(buffer), self.offset, distance)

    def _shifted(self, buffer: Buffer, index: Llvm, distance: int) -> Vector:
        if distance == 0:
            return self.frame.read(buffer, index, True, self.valid)
        b = self.builder
        shift = b.mul(I64(distance), self.plan.neighbour_stride)
        position = b.add(vector.splat(b, b.trunc(b.add(self.along, shift), I32)), vector.lane_numbers())
        within = b.icmp_unsigned("<", position, vector.splat(b, b.trunc(self.plan.run, I32)))
        return self.frame.read(buffer, b.add(index, shift), True, Vector(b, within))

    def inside(self, value: Vector) -> Vector:
        return value if self.valid is None else vector.where(self.valid, value, 0)
