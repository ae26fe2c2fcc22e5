"""Compile one case, and record what it costs. This runs in a worker process."""

import contextlib
import os
import re
import sys
import tempfile

import flax.linen
import jax.numpy as jnp

import jaxnorm.linen
from bench.cases import Case
from bench.contenders import layer_program, with_implementation
from bench.h100.compiler import Cost, compile_for_card
from jaxnorm._kernels.gpu.cut import cut_for


def _program(case, library):
    return layer_program(case, library) if isinstance(case, Case) else case.program(library)


def default_path(case):
    """The forward pass and the step, with jaxnorm's defaults and with Flax. A form's peer is plain `jax.numpy`."""
    ours, theirs = _program(case, jaxnorm.linen).passes(), _program(case, flax.linen).passes()
    return [
        {
            "case": str(case),
            "what": what,
            "floor": case.floor(what) if isinstance(case, Case) else None,
            "jaxnorm": Cost.of(compile_for_card(*ours[what]))._asdict(),
            "flax": Cost.of(compile_for_card(*theirs[what]))._asdict(),
        }
        for what in ours
    ]


@contextlib.contextmanager
def _captured():
    """Collects what compiled code prints, which does not pass through `sys.stdout`."""
    sys.stdout.flush()
    printed, kept = [], [os.dup(1), os.dup(2)]
    with tempfile.TemporaryFile("w+") as file:
        for number in (1, 2):
            os.dup2(file.fileno(), number)
        try:
            yield printed
        finally:
            for number, original in zip((1, 2), kept, strict=True):
                os.dup2(original, number)
                os.close(original)
            file.seek(0)
            printed.append(file.read())


def row_kernels(case):
    """The step with the kernels, and what `ptxas` says of the forward and the backward one."""
    step, *args = layer_program(case, jaxnorm.linen).passes()["step"]
    with _captured() as printed:
        compiled = compile_for_card(with_implementation("gpu", step), *args)
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", printed[0])]
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", printed[0])]
    if len(registers) != 2 or len(spills) != 2:
        raise RuntimeError(f"{case}: expected the reports of two kernels from ptxas, but got:\n{printed[0]}")
    cut = cut_for(case.channels, jnp.dtype(case.dtype).itemsize)
    facts = {"registers": max(registers), "spilled": sum(spills), "columns": cut.columns / cut.width}
    return [
        {
            "case": str(case),
            "what": "step",
            "floor": case.floor("step"),
            "jaxnorm": Cost.of(compiled)._asdict(),
            **facts,
        }
    ]
