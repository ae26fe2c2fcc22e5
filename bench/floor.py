"""The floor: the least time in which this device can move a pass's bytes, with no arithmetic and no dispatch.

On a CPU it is the best time ever seen of three loops on all cores, over memory that is already mapped and as
warm as the caches allow. One writes through the caches, one writes past them, and one only reads as much.
It has a process of its own, as Numba's waiting threads slow XLA's.
"""

import functools
import time

import jax.numpy as jnp
import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from bench import cases
from bench.measure import compare, on_cpu, record
from jaxnorm._kernels.cpu.codegen import vector

LINE = 64  # bytes


@intrinsic
def _add_lines(_, out, a, b, count, streaming):
    """out = a + b, for `count` cache lines at these addresses."""

    def emit(context, builder, _, args):
        with cgutils.for_range(builder, args[3]) as loop:
            offset = builder.mul(loop.index, vector.I64(LINE))
            out, a, b = (builder.inttoptr(builder.add(start, offset), vector.F32.as_pointer()) for start in args[:3])
            total = builder.fadd(*(vector.load(builder, source, vector.F32, None) for source in (a, b)))
            vector.stream(builder, out, total, args[4])
        return context.get_dummy_value()

    return numba.none(*[numba.int64] * 5), emit


@numba.njit(parallel=True)
def _write(arrays, threads, is_step, streaming):
    share = arrays.shape[1] // threads
    for thread in numba.prange(threads):
        x, y, dy, dx = (
            arrays[0, thread * share :].ctypes.data,
            arrays[1, thread * share :].ctypes.data,
            arrays[2, thread * share :].ctypes.data,
            arrays[3, thread * share :].ctypes.data,
        )
        _add_lines(y, x, x, share, streaming)
        if is_step:
            _add_lines(dx, x, dy, share, streaming)


@numba.njit(parallel=True)
def _read(arrays, threads, is_step):
    share, total = arrays.shape[1] // threads, 0.0
    for thread in numba.prange(threads):
        for line in range(thread * share, (thread + 1) * share):
            total += arrays[0, line, 0] + arrays[1, line, 0]
        for line in range(thread * share, (thread + 1) * share * is_step):
            total += arrays[0, line, 0] + arrays[2, line, 0] + arrays[3, line, 0]
    return total


def _best(run, seconds=0.05):
    run()
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _on_cpu(size, is_step):
    lines, threads = (
        size // LINE | 1,
        numba.get_num_threads(),
    )  # An odd length keeps the arrays in different cache sets.
    memory = np.ones((4 * lines + 1) * LINE // 4, np.float32)
    start = -memory.ctypes.data % LINE // 4
    arguments = memory[start : start + lines * LINE].reshape(4, lines, LINE // 4), threads, is_step
    writes = [functools.partial(_write, *arguments, streaming) for streaming in (0, 1)]
    return min(map(_best, [functools.partial(_read, *arguments), *writes]))


@functools.cache
def _peak_bandwidth():
    """Bytes a second on an accelerator, in the better of a copy and a sum of 1 GB."""
    x = jnp.ones(2**28, jnp.float32)
    times = compare({"copy": lambda x: x + 1, "sum": jnp.sum}, x)
    return max(2 * x.nbytes / times["copy"], x.nbytes / times["sum"])


def seconds(case, what):
    return _on_cpu(case.bytes, what == "step") if on_cpu() else case.floor(what) / _peak_bandwidth()


def floor(wanted):
    """A smaller input's time goes into the call, and not into its bytes."""
    for case in filter(wanted, cases.CPU if on_cpu() else cases.ACCELERATOR):
        for what in ("forward", "step") if case.bytes >= cases.LARGE else ():
            yield record(case, what, {"floor": seconds(case, what)})
