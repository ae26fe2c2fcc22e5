"""PyTorch on the cases of the `norms` suite. It has a process of its own, as its waiting threads slow XLA's."""

import statistics
from functools import partial

import torch
import torch.nn.functional as F

from bench import cases
from bench.measure import record
from jaxnorm._timing import race

CUDA = torch.cuda.is_available()


def _forward(case):
    running = [torch.ones(case.channels, device="cuda" if CUDA else "cpu") for _ in range(2)]

    def forward(x, scale, bias):
        if case.norm == "batch":
            y = F.batch_norm(x, *running, scale, bias, not case.inference)
        elif case.norm == "group":
            y = F.group_norm(x, case.groups, scale, bias)
        elif case.norm == "instance":
            y = F.instance_norm(x, weight=scale, bias=bias)
        elif case.norm == "local":
            y = F.local_response_norm(x, 5, alpha=5e-4, k=2.0)
        elif case.norm == "rms":
            y = F.rms_norm(x, scale.shape, scale)
        else:
            y = F.layer_norm(x.movedim(case.axis, -1), scale.shape, scale, bias).movedim(-1, case.axis)
        return getattr(F, case.activation)(y) if case.activation else y

    return forward


def _layouts(case):
    """(dy, x, γ, β) in the case's own memory layout, then in the other one where PyTorch has two."""
    device, dtype = "cuda" if CUDA else "cpu", getattr(torch, case.dtype)
    dy, x, scale, bias = (torch.from_numpy(a).to(device) for a in case.arrays())
    parameters = [p.to(torch.float32 if case.norm == "batch" else dtype).requires_grad_() for p in (scale, bias)]
    image = case.norm not in ("layer", "rms") and x.ndim == 4
    dy, x = (a.to(dtype).movedim(case.axis, 1) if image else a.to(dtype) for a in (dy, x))
    yield dy, x.requires_grad_(), *parameters
    if image:
        other = torch.channels_last if case.first else torch.contiguous_format
        yield (
            dy.contiguous(memory_format=other),
            x.detach().contiguous(memory_format=other).requires_grad_(),
            *parameters,
        )


def _infer(forward, _, *args):
    with torch.no_grad():
        return forward(*args)


def _train(forward, dy, *args):
    y = forward(*args)
    return y, torch.autograd.grad(y, args, dy, allow_unused=True)


def _seconds(run):
    if not CUDA:
        return race({"": run}, 0.3)[""]
    run()
    times = []
    for _ in range(9):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
            torch.cuda.synchronize()
        times.append(sum(event.self_device_time_total for event in profile.key_averages()) / 1e6)
    return statistics.median(times)


def timed(case, compiled):
    """The seconds of "forward" and of "step": eager in its better layout, or compiled in the case's."""
    torch.compiler.reset()
    forward, layouts = _forward(case), list(_layouts(case))
    if compiled:
        forward, layouts = torch.compile(forward, dynamic=False), layouts[:1]
    runs = {"forward": _infer, "step": _train}
    return {what: min(_seconds(partial(run, forward, *args)) for args in layouts) for what, run in runs.items()}


def pytorch(wanted):
    for case in filter(wanted, cases.ACCELERATOR if CUDA else cases.CPU):
        eager, compiled = timed(case, compiled=False), timed(case, compiled=True)
        for what in eager:
            yield record(case, what, {"torch": eager[what], "torch.compile": compiled[what]})
