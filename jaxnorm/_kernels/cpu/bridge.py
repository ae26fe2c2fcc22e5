"""XLA's entry point into the kernels, which shares their work out over XLA's own thread pool.

Numba's `parallel=True` is no option: its spinning threads fight XLA's.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.extending import intrinsic

from jaxnorm._kernels.cpu import abi
from jaxnorm._kernels.cpu.call import advance, inlined, pointer
from jaxnorm._kernels.cpu.plan import Plan
from jaxnorm._kernels.cpu.system import (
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
from jaxnorm._kernels.cpu.vector import I64

# Addresses change between processes, so neither Numba's cache nor XLA's may hold one. Compiled code
# finds them through this symbol: the interface's version, `task`, a countdown of calls that do not yield,
# then (kernel number, address) pairs.
DIRECTORY, FIRST_ENTRY = "jaxnorm_directory", 3
_MOST_BUFFERS = 24

_JOB: Any = np.dtype(
    [
        (name, np.int64)
        for name in ("owners", "workers", "core", "kernel", "scratch", "tickets", "batch", "split", "next", "done")
    ]
    + [("request", abi.SCHEDULE_ARGS), ("call", [(name, np.int64) for name in Plan._fields])]
)
_OWNERS, _WORKERS, _NEXT, _DONE, _REQUEST, _CALL = (
    _JOB.fields[name][1] for name in ("owners", "workers", "next", "done", "request", "call")
)
_JOB_SIZE, _PLAN_SIZE = _JOB.itemsize + 8 * _MOST_BUFFERS, len(Plan._fields)
_SCHEDULE_SIZE, _THREADS_SIZE, _ERROR_SIZE = (s.itemsize for s in (abi.SCHEDULE_ARGS, abi.THREADS_ARGS, abi.ERROR_ARGS))
_VERSION_SIZE = abi.VERSION.itemsize
Job, Frame, Api, Buffer, Array, Extension, Metadata, Error, Threads = map(
    numba.from_dtype,
    (
        _JOB,
        abi.CALL_FRAME,
        abi.API,
        abi.BUFFER,
        abi.ARRAY,
        abi.EXTENSION,
        abi.METADATA,
        abi.ERROR_ARGS,
        abi.THREADS_ARGS,
    ),
)


@intrinsic
def _directory(_: Any) -> Any:
    def emit(_: Any, builder: Any, *__: Any) -> Any:
        return builder.module.globals.get(DIRECTORY) or ir.GlobalVariable(builder.module, I64, DIRECTORY)

    return types.CPointer(int64)(), emit


@inlined
def _error(api: Any, code: int, message: int) -> int:
    address = stack()
    error = pointer(address, Error)
    error.struct_size, error.message, error.errc = _ERROR_SIZE, message, code
    return invoke(api.XLA_FFI_Error_Create, (address,))


def task(tagged: int) -> None:
    """Work on a job until no ticket is left, then give up one share of it. The caller adds 1 to its address.

    A pool thread may start after the call has returned. So the last owner frees the job, and only
    the holder of a ticket touches the buffers.
    """
    address = tagged & -2
    job = pointer(address, Job)
    units, parts, size = job.call.units, job.call.parts, job.call.scratch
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
    if fetch_add(address + _OWNERS, -1) == 1:
        free(address)


@inlined
def _threads(frame: Any) -> int:
    """The size of XLA's pool, which the CPU runtime always has."""
    address = stack()
    request = pointer(address, Threads)
    request.struct_size, request.ctx, request.num_threads = _THREADS_SIZE, frame.ctx, address + _THREADS_SIZE
    invoke(pointer(frame.api, Api).XLA_FFI_ThreadPool_NumThreads, (address,))
    return max(pointer(request.num_threads, int64)[0], 1)


def handler(frame_address: int) -> int:
    """An XLA_FFI_Handler. Its one attribute is the plan. Returns 0 or an XLA_FFI_Error."""
    frame, directory = pointer(frame_address, Frame), _directory()
    if frame.extension_start and pointer(frame.extension_start, Extension).type == abi.METADATA_EXTENSION:
        metadata = pointer(pointer(frame.extension_start, Extension).metadata, Metadata)
        version = metadata.api_version
        version.struct_size, version.extension_start = _VERSION_SIZE, 0
        version.major_version, version.minor_version, metadata.traits = 0, directory[0], 0
        return 0
    api = pointer(frame.api, Api)
    plan = pointer(pointer(pointer(frame.attrs.attrs, int64)[0], Array).data, int64)
    kernel, units, parts, size, most = plan[0], plan[1], plan[2], plan[3], plan[4]
    entry = FIRST_ENTRY
    while directory[entry] != kernel:
        if directory[entry] == 0:
            message = text("jaxnorm: this executable needs a CPU kernel that is not loaded. Lower it in this process.")
            return _error(api, abi.NOT_FOUND, message)
        entry += 2
    threads = min(_threads(frame), units * parts, most) if most > 1 else 1
    # Whole units stay in one core's cache. Too few of them to go round are split, which changes no result.
    split = parts > 1 and threads > 1 and units < 8 * threads and units % threads != 0
    address = malloc(_JOB_SIZE + 64 + size * (units if split else threads))
    if address == 0:
        return _error(api, abi.RESOURCE_EXHAUSTED, text("jaxnorm: no memory for a CPU kernel's scratch space"))

    job, call = pointer(address, Job), pointer(address + _CALL, int64)
    for i in range(_PLAN_SIZE):
        call[i] = plan[i]
    for i in range(frame.args.size):
        call[_PLAN_SIZE + i] = pointer(pointer(frame.args.args, int64)[i], Buffer).data
    for i in range(frame.rets.size):
        call[_PLAN_SIZE + frame.args.size + i] = pointer(pointer(frame.rets.rets, int64)[i], Buffer).data
    if job.call.huge:
        # A large result is fresh memory, whose faults on small pages cost more than the kernel.
        ask_for_huge_pages(call[_PLAN_SIZE + frame.args.size], job.call.huge)
    job.kernel, job.scratch = directory[entry + 1], (address + _JOB_SIZE + 63) & -64
    job.split, job.batch = split, max(units // (16 * threads), 1)
    job.tickets = units * (2 * parts + 1) if split else (units + job.batch - 1) // job.batch
    job.owners, job.workers, job.next, job.done = threads + 1, 0, 0, 0
    job.core = current_core()

    request = job.request
    request.struct_size, request.extension_start = _SCHEDULE_SIZE, 0
    request.ctx, request.task, request.data = frame.ctx, directory[1], address
    for _ in range(threads - 1):
        invoke(api.XLA_FFI_ThreadPool_Schedule, (address + _REQUEST,))
    if threads > 1:
        let_helpers_leave(advance(directory, 2))
    invoke(directory[1], (address + 1,))
    wait(address + _DONE, job.tickets)
    invoke(job.kernel, (address + _CALL, 0, units, 0, 0))
    if fetch_add(address + _OWNERS, -1) == 1:
        free(address)
    return 0
