"""What the bridge needs from the processor and the operating system, callable from compiled code."""

import mmap
import sys

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from jaxnorm._kernels.cpu.codegen.call import inlined, pointer
from jaxnorm._kernels.cpu.codegen.vector import I64, Llvm

malloc = types.ExternalFunction("malloc", int64(int64))
free = types.ExternalFunction("free", types.void(int64))
_madvise = types.ExternalFunction("madvise", types.int32(int64, int64, types.int32))
_LINUX = sys.platform == "linux"
_getcpu = types.ExternalFunction("sched_getcpu", types.int32())
_getaffinity, _setaffinity = (
    types.ExternalFunction(f"sched_{verb}affinity", types.int32(types.int32, int64, int64)) for verb in ("get", "set")
)
_clock = types.ExternalFunction("clock_gettime", types.int32(types.int32, int64))
_prctl = types.ExternalFunction("prctl", types.int32(types.int32))
_PAGE, _HUGE_PAGE = mmap.PAGESIZE, 2 << 20
_MADV_HUGEPAGE, _CLOCK_MONOTONIC, _PR_GET_SECCOMP = 14, 1, 21
_MASK_WORDS = 16  # An affinity mask of this many words fills what `stack` gives.
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))
_yield = types.ExternalFunction("sched_yield", types.int32())


@intrinsic
def invoke(_: Llvm, function: Llvm, args: Llvm) -> Llvm:
    def emit(_: Llvm, builder: Llvm, __: Llvm, values: Llvm) -> Llvm:
        words = cgutils.unpack_tuple(builder, values[1])
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(I64, [I64] * len(words)).as_pointer()), words)

    return int64(int64, types.UniTuple(int64, len(args))), emit


@intrinsic
def fetch_add(_: Llvm, address: Llvm, amount: Llvm) -> Llvm:
    def emit(_: Llvm, builder: Llvm, __: Llvm, values: Llvm) -> Llvm:
        return builder.atomic_rmw("add", builder.inttoptr(values[0], I64.as_pointer()), values[1], "acq_rel")

    return int64(int64, int64), emit


@intrinsic
def load(_: Llvm, address: Llvm) -> Llvm:
    def emit(_: Llvm, builder: Llvm, __: Llvm, values: Llvm) -> Llvm:
        return builder.load_atomic(builder.inttoptr(values[0], I64.as_pointer()), "acquire", 8)

    return int64(int64), emit


@intrinsic
def stack(_: Llvm) -> Llvm:
    """The address of 128 zeroed bytes on the stack."""

    def emit(_: Llvm, builder: Llvm, *__: Llvm) -> Llvm:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(I64, 16), zfill=True), I64)

    return int64(), emit


@intrinsic
def text(_: Llvm, message: Llvm) -> Llvm:
    """The address of a constant string."""

    def emit(context: Llvm, builder: Llvm, *_: Llvm) -> Llvm:
        return builder.ptrtoint(context.insert_const_string(builder.module, message.literal_value), I64)

    return (int64(message), emit) if isinstance(message, types.StringLiteral) else None


@inlined
def wait(counter: int, count: int) -> None:
    """Spin for about as long as a ticket takes, then sleep. On a busy machine, a yield would cost a time slice."""
    spins = 0
    while load(counter) < count:
        spins += 1
        if spins > 500_000:
            _usleep(20)


@inlined
def _same_cores(a: int, b: int) -> bool:
    same = True
    for word in range(_MASK_WORDS):
        same &= pointer(a, int64)[word] == pointer(b, int64)[word]
    return same


@inlined
def leave(core: int) -> None:
    """Move this thread off `core`, if it is there, and leave its affinity as it was.

    A thread under a seccomp filter stays, as the filter may kill the process for changing an affinity.
    """
    if not (_LINUX and 0 <= core < 64 * _MASK_WORDS and _getcpu() == core and _prctl(_PR_GET_SECCOMP) == 0):
        return
    size, original, changed = 8 * _MASK_WORDS, stack(), stack()
    if _getaffinity(0, size, original) != 0:
        return
    words = pointer(changed, int64)
    for word in range(_MASK_WORDS):
        words[word] = pointer(original, int64)[word]
    words[core // 64] &= ~(1 << core % 64)
    if _setaffinity(0, size, changed) != 0:
        return
    # Linux remembers the mask that a thread asked for. Asking for every core lets it follow a cpuset
    # that grows later. Only a thread that had been limited to fewer than its cpuset asks for those again.
    for word in range(_MASK_WORDS):
        words[word] = -1
    _setaffinity(0, size, changed)
    if _getaffinity(0, size, changed) != 0 or not _same_cores(original, changed):
        _setaffinity(0, size, original)


@inlined
def _nanoseconds() -> int:
    address = stack()
    _clock(_CLOCK_MONOTONIC, address)
    return pointer(address, int64)[0] * 10**9 + pointer(address, int64)[1]


@inlined
def let_helpers_leave(calls_without_yield: int) -> int:
    """Linux often wakes a helper on the caller's core, where it must run once to move away.

    If another program takes the core instead, the machine is busy, and the next calls keep theirs.
    Returns how many calls are to do so.
    """
    if calls_without_yield > 0 or not _LINUX:
        return max(calls_without_yield - 1, 0)
    before = _nanoseconds()
    _yield()
    return 100 if _nanoseconds() - before > 500_000 else 0


@inlined
def _is_a_mapping_of_its_own(address: int, size: int) -> bool:
    """Whether glibc mapped this block apart, so that freeing it also ends any advice about its pages.

    The two words before such a block hold its distance from the start of the mapping, and its length
    with the flag 2. They are read only where they lie on the block's own first page.
    """
    if address % _PAGE < 16:
        return False
    header = pointer(address - 16, int64)
    before, length = header[0], header[1]
    return length & 7 == 2 and before == address % _PAGE - 16 and length > size and (before + length - 2) % _PAGE == 0


@inlined
def ask_for_huge_pages(address: int, size: int) -> None:
    if _is_a_mapping_of_its_own(address, size):
        start = (address + _HUGE_PAGE - 1) & -_HUGE_PAGE
        _madvise(start, ((address + size) & -_HUGE_PAGE) - start, _MADV_HUGEPAGE)


@inlined
def current_core() -> int:
    return _getcpu() if _LINUX else -1
