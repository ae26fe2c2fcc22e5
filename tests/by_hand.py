"""Call the CPU kernels without XLA. Run as a program, since a stray access kills the process.

"guards" puts each buffer against a page that cannot be touched. "pool" plays a thread pool that fails.
"""

import ctypes
import functools
import mmap
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm as jn
from jaxnorm._kernels.cpu import build
from jaxnorm._kernels.cpu.ffi import abi
from jaxnorm._kernels.cpu.plan import Plan
from tests.oracle import FIVE, Norm, assert_close, normal, step

WORD = ctypes.c_int64


def guarded(shape, dtype, at_end):
    """An array whose last byte, or first, is next to a forbidden page."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(WORD(memory.ctypes.data + start), WORD(page), 0) == 0
    start = page + (inner - size if at_end else 0)
    return memory[start : start + size].view(dtype).reshape(shape)


def between_guards(plan, operands, shapes):
    (loaded,) = (kernel for kernel in build._loaded.values() if kernel.number == plan.kernel)
    kernel = ctypes.CFUNCTYPE(None, *[WORD] * 5)(loaded.code.address)
    for at_end in (False, True):
        buffers = [guarded(a.shape, a.dtype, at_end) for a in (*operands, *shapes)]
        for buffer, operand in zip(buffers, operands, strict=False):
            buffer[...] = operand
        scratch = guarded((plan.scratch_bytes,), np.uint8, at_end)
        call = np.array([*plan, *(buffer.ctypes.data for buffer in buffers)], np.int64)
        for unit in range(plan.units):
            kernel(call.ctypes.data, scratch.ctypes.data, unit, 0, 2 * plan.parts + 1)
        kernel(call.ctypes.data, 0, plan.units, 0, 0)
    return [buffer.copy() for buffer in buffers[len(operands) :]]


def with_a_failing_pool(counting_fails, errors, plan, operands, shapes):
    """`errors` gets a 1 for each error that the pool makes, and a -1 for each that the handler frees."""
    alive = []

    def address(array):
        alive.append(array)
        return array.ctypes.data

    def record(dtype, **fields):
        made = np.zeros((), dtype)
        for name, value in fields.items():
            made[name] = value
        return made

    def function(body):
        alive.append(ctypes.CFUNCTYPE(WORD, WORD)(body))
        return ctypes.cast(alive[-1], ctypes.c_void_p).value

    def fail(_):
        errors.append(1)
        return 1234

    def count(request):
        WORD.from_address(WORD.from_address(request + abi.THREADS_ARGS.fields["num_threads"][1]).value).value = 4
        return 0

    def table(arrays):
        return address(np.array([address(record(abi.BUFFER, data=address(a))) for a in arrays]))

    api = record(
        abi.API,
        XLA_FFI_ThreadPool_NumThreads=function(fail if counting_fails else count),
        XLA_FFI_ThreadPool_Schedule=function(fail),
        XLA_FFI_Error_Destroy=function(lambda _: errors.append(-1) or 0),
    )
    results, frame = [np.zeros(a.shape, a.dtype) for a in shapes], record(abi.CALL_FRAME, api=address(api))
    frame["args"]["size"], frame["args"]["args"] = len(operands), table(operands)
    frame["rets"]["size"], frame["rets"]["rets"] = len(results), table(results)
    frame["attrs"]["attrs"] = address(np.array([address(record(abi.ARRAY, data=address(np.array(plan))))]))
    assert build._connect()[1].ctypes(address(frame)) == 0
    return results


def compare(run, cases):
    """Each case gives the XLA path's results when `run` stands in for XLA's call of the kernels."""
    calls = []

    def ffi_call(_, shapes):
        def call(*operands, plan):
            def on_host(*operands):
                calls.append(plan)
                return run(Plan(*map(int, plan)), [np.array(a) for a in operands], shapes)

            return jax.pure_callback(on_host, shapes, *operands)

        return call

    jax.ffi.ffi_call = ffi_call
    for forward, arrays in cases:
        before, results = len(calls), []
        for name in ("cpu", "xla"):
            with jn.use_implementation(name):
                results.append(jax.block_until_ready(jax.jit(functools.partial(step, forward))(*arrays)))
        assert len(calls) == before + 2
        assert_close(*results, 1e-3 if arrays[0].dtype == "float32" else 5e-2, floor=1)


def awkward_cases():
    for norm in (*FIVE, Norm("batch", first=True), Norm("layer", first=True), Norm("group", first=True)):
        for shape in [(1, 3, 2), (3, 5, 18), (2, 33, 50), (5, 1031, 34)]:
            yield norm, norm.arrays(shape)
    for norm in (Norm("layer"), Norm("batch")):
        for shape in [(3, 5, 7), (2, 67, 33)]:
            mask = normal(*shape) > -0.5
            yield functools.partial(norm, mask=mask, activation="silu"), norm.arrays(shape, "bfloat16")
    for shape in [(1, 1), (3, 7), (5, 3, 37)]:
        for axis in (1, -1):
            yield functools.partial(jn.local_response_norm, feature_axis=axis), jnp.asarray(normal(2, *shape))


if __name__ == "__main__":
    if sys.argv[1] == "guards":
        compare(between_guards, awkward_cases())
    else:
        for counting_fails in (False, True):
            errors, norm = [], Norm("layer")
            run = functools.partial(with_a_failing_pool, counting_fails, errors)
            compare(run, [(norm, norm.arrays((1024 + counting_fails, 512)))])
            assert errors
            assert sum(errors) == 0
