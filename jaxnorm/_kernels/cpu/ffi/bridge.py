"""XLA's entry point into the kernels, which shares their work out over XLA's own thread pool.

Numba's `parallel=True` is no option: its spinning threads fight XLA's. So the handler describes the call
in a job, asks the pool for helpers, and works on the job itself. Every thread draws numbered tickets
until none is left, so the call ends even if no helper ever comes.
"""

import numba
import numpy as np
from llvmlite import ir
from numba import int64
from numba.extending import intrinsic

from jaxnorm._kernels.cpu.codegen.call import inlined, pointer
from jaxnorm._kernels.cpu.codegen.vector import I64, Llvm
from jaxnorm._kernels.cpu.ffi import abi
from jaxnorm._kernels.cpu.ffi.system import (
    ask_for_huge_pages,
    current_core,
    fetch_add,
    free,
    invoke,
    leave,
    let_helpers_leave,
    load,
    malloc,
    stack,
    text,
    wait,
)
from jaxnorm._kernels.cpu.plan import Plan
from jaxnorm._kernels.cpu.variant import Buffers

# Addresses change between processes, so neither Numba's cache nor XLA's may hold one. Compiled code
# finds them in the directory, through a symbol.
DIRECTORY_SYMBOL = "jaxnorm_directory"
_MOST_KERNELS = 1 << 17  # There are fewer variants than this.
DIRECTORY = np.dtype(
    [
        ("minor_version", np.int64),  # of the foreign function interface
        ("task", np.int64),  # the address of `task`
        ("calls_without_yield", np.int64),
        ("numbers", np.int64, _MOST_KERNELS),
        ("addresses", np.int64, _MOST_KERNELS),
    ]
)

_PLAN = np.dtype([(name, np.int64) for name in Plan._fields])
_JOB = np.dtype(
    [
        ("owners", np.int64),  # threads that may still touch the job
        ("workers", np.int64),  # threads that have started on it
        ("core", np.int64),  # where the caller runs
        ("kernel", np.int64),
        ("scratch", np.int64),
        ("tickets", np.int64),
        ("batch", np.int64),  # units on a ticket
        ("split", np.int64),  # whether a ticket is instead one step of one unit
        ("next", np.int64),  # the next ticket
        ("done", np.int64),  # finished tickets
        ("request", abi.SCHEDULE_ARGS),
        # These two are the `Call` that a kernel sees.
        ("plan", _PLAN),
        ("buffers", np.int64, len(Buffers._fields)),
    ]
)


def _offset(field: str) -> int:
    assert _JOB.fields is not None
    return _JOB.fields[field][1]


_OWNERS, _WORKERS, _NEXT, _DONE = _offset("owners"), _offset("workers"), _offset("next"), _offset("done")
_REQUEST, _CALL, _JOB_SIZE, _PLAN_WORDS = _offset("request"), _offset("plan"), _JOB.itemsize, len(Plan._fields)
_SCHEDULE_SIZE, _THREADS_SIZE = abi.SCHEDULE_ARGS.itemsize, abi.THREADS_ARGS.itemsize
_ERROR_SIZE, _VERSION_SIZE = abi.ERROR_ARGS.itemsize, abi.VERSION.itemsize
_DESTROY_SIZE, _CACHE_LINE = abi.DESTROY_ARGS.itemsize, 64

Directory = numba.from_dtype(DIRECTORY)
Job = numba.from_dtype(_JOB)
PlanRecord = numba.from_dtype(_PLAN)
Frame = numba.from_dtype(abi.CALL_FRAME)
Api = numba.from_dtype(abi.API)
Buffer = numba.from_dtype(abi.BUFFER)
Array = numba.from_dtype(abi.ARRAY)
Extension = numba.from_dtype(abi.EXTENSION)
Metadata = numba.from_dtype(abi.METADATA)
Error = numba.from_dtype(abi.ERROR_ARGS)
Destroy = numba.from_dtype(abi.DESTROY_ARGS)
Threads = numba.from_dtype(abi.THREADS_ARGS)


@intrinsic
def _directory_address(_: Llvm) -> Llvm:
    def emit(_: Llvm, builder: Llvm, *__: Llvm) -> Llvm:
        symbol = builder.module.globals.get(DIRECTORY_SYMBOL) or ir.GlobalVariable(
            builder.module, I64, DIRECTORY_SYMBOL
        )
        return builder.ptrtoint(symbol, I64)

    return int64(), emit


@inlined
def _error(api: Llvm, code: int, message: int) -> int:
    address = stack()
    error = pointer(address, Error)
    error.struct_size, error.message, error.errc = _ERROR_SIZE, message, code
    return invoke(api.XLA_FFI_Error_Create, (address,))


@inlined
def _failed(api: Llvm, error: int) -> bool:
    """Whether a call into XLA returned an error, which is then freed. The job needs no helpers, and goes on."""
    if error:
        address = stack()
        request = pointer(address, Destroy)
        request.struct_size, request.error = _DESTROY_SIZE, error
        invoke(api.XLA_FFI_Error_Destroy, (address,))
    return error != 0


@inlined
def _release(job_address: int) -> None:
    if fetch_add(job_address + _OWNERS, -1) == 1:
        free(job_address)


def task(tagged: int) -> None:
    """Work on a job until no ticket is left, then give up one share of it. The caller adds 1 to its address.

    A pool thread may start after the call has returned. So the last owner frees the job, and only
    the holder of a ticket touches the buffers.
    """
    address = tagged & -2
    job = pointer(address, Job)
    units, parts, size = job.plan.units, job.plan.parts, job.plan.scratch_bytes
    if address == tagged and load(address + _NEXT) < job.tickets:
        leave(job.core)
    worker = fetch_add(address + _WORKERS, 1)
    own = job.scratch + size * worker
    ticket = fetch_add(address + _NEXT, 1)
    while ticket < job.tickets:
        if job.split:
            # Tickets go step by step through all units. A ticket waits only for earlier ones,
            # which running threads hold, so a busy pool cannot deadlock the call.
            step, unit = ticket // units, ticket % units
            wait(address + _DONE, units * (0 if step < parts else min(step, parts + 1)))
            invoke(job.kernel, (address + _CALL, job.scratch + size * unit, unit, step, step + 1))
        else:
            for unit in range(ticket * job.batch, min((ticket + 1) * job.batch, units)):
                invoke(job.kernel, (address + _CALL, own, unit, 0, 2 * parts + 1))
        fetch_add(address + _DONE, 1)
        ticket = fetch_add(address + _NEXT, 1)
    _release(address)


@inlined
def _pool_size(frame: Llvm) -> int:
    address = stack()
    request = pointer(address, Threads)
    request.struct_size, request.ctx, request.num_threads = _THREADS_SIZE, frame.ctx, address + _THREADS_SIZE
    api = pointer(frame.api, Api)
    if _failed(api, invoke(api.XLA_FFI_ThreadPool_NumThreads, (address,))):
        return 1
    return max(pointer(request.num_threads, int64)[0], 1)


@inlined
def _describe_handler(extension: Llvm, directory: Llvm) -> None:
    """Answer XLA's question for the version of the interface that the handler speaks."""
    metadata = pointer(extension.metadata, Metadata)
    version = metadata.api_version
    version.struct_size, version.extension_start = _VERSION_SIZE, 0
    version.major_version, version.minor_version, metadata.traits = 0, directory.minor_version, 0


@inlined
def _find(directory: Llvm, number: int) -> int:
    """A kernel's address, or 0 if this process has not loaded it."""
    entry = 0
    while directory.numbers[entry] != number and directory.numbers[entry] != 0:
        entry += 1
    return directory.addresses[entry] if directory.numbers[entry] else 0


@inlined
def _copy_call(frame: Llvm, plan_address: int, job_address: int) -> None:
    job = pointer(job_address, Job)
    for i in range(_PLAN_WORDS):
        pointer(job_address + _CALL, int64)[i] = pointer(plan_address, int64)[i]
    for i in range(frame.args.size):
        job.buffers[i] = pointer(pointer(frame.args.args, int64)[i], Buffer).data
    for i in range(frame.rets.size):
        job.buffers[frame.args.size + i] = pointer(pointer(frame.rets.rets, int64)[i], Buffer).data


def handler(frame_address: int) -> int:
    """An XLA_FFI_Handler. Its one attribute is the plan. Returns 0 or an XLA_FFI_Error."""
    frame, directory = pointer(frame_address, Frame), pointer(_directory_address(), Directory)
    if frame.extension_start and pointer(frame.extension_start, Extension).type == abi.METADATA_EXTENSION:
        _describe_handler(pointer(frame.extension_start, Extension), directory)
        return 0
    api, plan_address = pointer(frame.api, Api), pointer(pointer(frame.attrs.attrs, int64)[0], Array).data
    plan = pointer(plan_address, PlanRecord)
    kernel, units, parts = _find(directory, plan.kernel), plan.units, plan.parts
    if kernel == 0:
        message = text("jaxnorm: this executable needs a CPU kernel that is not loaded. Lower it in this process.")
        return _error(api, abi.NOT_FOUND, message)
    threads = min(_pool_size(frame), units * parts, plan.threads) if plan.threads > 1 else 1
    # Whole units stay in one core's cache. Too few of them to go round are split, which changes no result.
    split = parts > 1 and threads > 1 and units < 8 * threads and units % threads != 0
    address = malloc(_JOB_SIZE + _CACHE_LINE + plan.scratch_bytes * (units if split else threads))
    if address == 0:
        return _error(api, abi.RESOURCE_EXHAUSTED, text("jaxnorm: no memory for a CPU kernel's scratch space"))

    job = pointer(address, Job)
    _copy_call(frame, plan_address, address)
    if plan.huge_bytes:
        # A large result is fresh memory, whose faults on small pages cost more than the kernel.
        for i in range(frame.rets.size):
            ask_for_huge_pages(job.buffers[frame.args.size + i], plan.huge_bytes)
    job.kernel, job.scratch = kernel, (address + _JOB_SIZE + _CACHE_LINE - 1) & -_CACHE_LINE
    job.split, job.batch = split, max(units // (16 * threads), 1)
    job.tickets = units * (2 * parts + 1) if split else (units + job.batch - 1) // job.batch
    job.owners, job.workers, job.next, job.done = threads + 1, 0, 0, 0
    job.core = current_core()

    request = job.request
    request.struct_size, request.extension_start = _SCHEDULE_SIZE, 0
    request.ctx, request.task, request.data = frame.ctx, directory.task, address
    for _ in range(threads - 1):
        if _failed(api, invoke(api.XLA_FFI_ThreadPool_Schedule, (address + _REQUEST,))):
            _release(address)  # This is the share of the helper that will not come.
    if threads > 1:
        directory.calls_without_yield = let_helpers_leave(directory.calls_without_yield)
    invoke(directory.task, (address + 1,))
    wait(address + _DONE, job.tickets)
    invoke(job.kernel, (address + _CALL, 0, units, 0, 0))  # The unit after the last does the closing work.
    _release(address)
    return 0
