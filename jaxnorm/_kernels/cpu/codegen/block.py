"""How the kernels for short sets read and write memory: 16 sets at a time, with one vector for each member.

In the columns family, the same member of adjacent sets is adjacent in memory. In the rows family a set's
members are, so its vectors are transposed on their way in and out.
"""

import functools
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from jaxnorm._kernels.cpu.codegen import vector
from jaxnorm._kernels.cpu.codegen.call import Call
from jaxnorm._kernels.cpu.codegen.cursor import Buffer, Frame, present
from jaxnorm._kernels.cpu.codegen.vector import I32, I64, LANES, Llvm, Vector


def _picked(vectors: list[Vector], positions: range | list[int]) -> Vector:
    """The lanes at `positions` of the vectors, laid end to end."""
    b, result = vectors[0].builder, vectors[0].value
    held = [position % LANES for position in positions]  # This is where each lane lies in `result` so far.
    for number, other in enumerate(vectors[1:], 1):
        lanes = [LANES + p % LANES if p // LANES == number else own for p, own in zip(positions, held, strict=True)]
        result, held = b.shuffle_vector(result, other.value, ir.VectorType(I32, LANES)(lanes)), list(range(LANES))
    return Vector(b, result)


def _by_member(stored: list[Vector]) -> list[Vector]:
    """From 16 sets, one after the other, to one vector for each member. Halving takes fewer shuffles."""
    count = len(stored)
    if count % 2:
        return stored if count == 1 else [_picked(stored, range(i, count * LANES, count)) for i in range(count)]
    pairs = [stored[i : i + 2] for i in range(0, count, 2)]
    even, odd = (_by_member([_picked(pair, range(start, 2 * LANES, 2)) for pair in pairs]) for start in (0, 1))
    return [member for pair in zip(even, odd, strict=True) for member in pair]


def _by_set(members: list[Vector]) -> list[Vector]:
    """The inverse of `_by_member`."""
    count = len(members)
    if count == 1:
        return members
    if count % 2 == 0 and count > 2:
        pairs = zip(_by_set(members[::2]), _by_set(members[1::2]), strict=True)
        return [half for pair in pairs for half in _by_set(list(pair))]
    positions = [i % count * LANES + i // count for i in range(count * LANES)]
    return [_picked(members, positions[start : start + LANES]) for start in range(0, count * LANES, LANES)]


class Block:
    """The sets of one `sample` from `first` on. If there are fewer than 16, `count` says how many."""

    def __init__(self, frame: Frame, batch: Llvm, sample: Llvm, first: Llvm, count: Llvm | None) -> None:
        b = self.builder = frame.builder
        self.frame, self.plan, self.buffers, self.variant = frame, frame.plan, frame.buffers, frame.variant
        self.batch, self.sample, self.first, self.count = batch, sample, first, count
        self.first_set = b.add(b.mul(sample, frame.plan.groups), first)
        self.valid = self._first_lanes(1, 0)
        # In the columns family a set's members have one γ, and in the rows family one each.
        self.table_rows = 1 if frame.variant.across else frame.variant.set_size

    def _first_lanes(self, per_set: int, skipped: int) -> Vector | None:
        if self.count is None:
            return None
        b = self.builder
        left = b.trunc(b.sub(b.mul(self.count, I64(per_set)), I64(skipped)), I32)
        return Vector(b, b.icmp_signed("<", vector.lane_numbers(), vector.splat(b, left)))

    def _places(self) -> list[tuple[Llvm, Vector | None]]:
        """Where each vector starts in an array of x's shape, and which of its lanes exist."""
        b, size = self.builder, self.variant.set_size
        if self.variant.across:
            top = b.mul(self.sample, I64(size))
            return [(self._in_row(b.add(top, I64(i))), self.valid) for i in range(size)]
        start = b.mul(self.first_set, I64(size))
        return [(b.add(start, I64(i * LANES)), self._first_lanes(size, i * LANES)) for i in range(size)]

    def _in_row(self, row: Llvm) -> Llvm:
        return self.builder.add(self.builder.mul(row, self.plan.groups), self.first)

    def _store(self, buffer: Buffer, index: Llvm, value: Vector, valid: Vector | None) -> None:
        vector.store(self.builder, self.frame.pointer(buffer, index), vector.encode(value, buffer.element), valid)

    def members(self, buffer: Buffer | None) -> list[Vector]:
        stored = [self.frame.read(present(buffer), index, True, valid) for index, valid in self._places()]
        return stored if self.variant.across else _by_member(stored)

    def store_members(self, buffer: Buffer | None, members: list[Vector]) -> None:
        stored = members if self.variant.across else _by_set(members)
        for (index, valid), value in zip(self._places(), stored, strict=True):
            self._store(present(buffer), index, value, valid)

    def statistic(self, buffer: Buffer | None) -> Vector:
        return self.frame.read(present(buffer), self.first_set, True, self.valid)

    def store_statistic(self, buffer: Buffer | None, value: Vector) -> None:
        self._store(present(buffer), self.first_set, value, self.valid)

    def epsilon(self) -> Vector:
        return self.frame.read(present(self.buffers.epsilon), I64(0), False, None)

    def parameter(self, table: Buffer | None) -> list[Vector | None]:
        """γ or β for each member."""
        rows = (self._in_row(I64(i % self.table_rows)) for i in range(self.variant.set_size))
        return [None if table is None else self.frame.read(table, index, True, self.valid) for index in rows]

    def accumulate(self, sums: Buffer, members: list[Vector]) -> None:
        """Add to the batch's table of a parameter's gradient."""
        b = self.builder
        terms = [functools.reduce(operator.add, members)] if self.table_rows == 1 else members
        for row, term in enumerate(terms):
            index = self._in_row(b.add(b.mul(self.batch, I64(self.table_rows)), I64(row)))
            self._store(sums, index, self.frame.read(sums, index, True, self.valid) + term, self.valid)


def on_block(body: Callable[[Block], None]) -> Callable[[Call, int, int, int, int], None]:
    """Let a kernel call `body` as `run(call, batch, sample, first set, sets left)`."""

    def emit(context: Llvm, builder: Llvm, signature: Llvm, args: Llvm) -> Llvm:
        kind, (call, batch, sample, first, left) = signature.args[0], args
        frame = Frame(builder, kind, call, context.get_value_type(kind.real))
        with builder.if_else(builder.icmp_signed(">=", left, I64(LANES)), likely=True) as branches:
            for branch, count in zip(branches, (None, left), strict=True):
                with branch:
                    body(Block(frame, batch, sample, first, count))
        return context.get_dummy_value()

    def run(_: Llvm, call: Llvm, batch: Llvm, sample: Llvm, first: Llvm, left: Llvm) -> Llvm:
        return types.none(call, *[types.int64] * 4), emit

    return intrinsic(run)
