"""Time one norm against Flax's on JAX's default device, forward and with its backward pass."""

import argparse
import functools
import importlib.util
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import flax.linen
import jax

import jaxnorm
import jaxnorm.linen
from jaxnorm._commands.contenders import Case, arrays, linen_forward
from jaxnorm._functions.benchmark import in_words
from jaxnorm._math.activations import ACTIVATIONS
from jaxnorm._timing import race_jitted, training_step

_PASSES = ("forward", "forward + backward")


class Sweep(NamedTuple):
    axis: int
    sizes: tuple[int, ...]


class Row(NamedTuple):
    shape: tuple[int, ...]
    passes: str
    implementation: str
    jaxnorm: float  # seconds
    flax: float


def _sizes(text: str) -> tuple[int, ...]:
    if not all(part.isdecimal() and int(part) > 0 for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes, such as 8,2048,4096")
    return tuple(map(int, text.split(",")))


def _sweep(text: str) -> Sweep:
    axis, _, sizes = text.partition("=")
    if not axis.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} does not start with an axis, as 1=256,1024,4096 does")
    return Sweep(int(axis), _sizes(sizes))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("norm", choices=["batch", "layer", "rms", "group", "instance"])
    parser.add_argument("--shape", type=_sizes, required=True, help="the input's shape, such as 8,2048,4096")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--sweep", type=_sweep, metavar="AXIS=SIZES", help="try sizes on one axis, as in 1=256,1024")
    parser.add_argument("--channels-first", action="store_true", help="the channels are on axis 1, and not last")
    parser.add_argument("--activation", choices=list(ACTIVATIONS), help="it follows the norm, and ours fuses it")
    parser.add_argument("--groups", type=int, default=32, help="for group norm (default: 32)")
    parser.add_argument("--inference", action="store_true", help="for batch norm: use the running statistics")
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each row (default: 1)")
    parser.add_argument("--out", type=Path, default=Path("jaxnorm-bench"), help="the files are OUT.json and OUT.png")


def _cases(arguments: argparse.Namespace) -> list[Case]:
    shape, sweep = arguments.shape, arguments.sweep
    if sweep is not None and sweep.axis >= len(shape):
        raise ValueError(f"--sweep names axis {sweep.axis}, but the shape has {len(shape)} axes.")
    if len(shape) < 2:
        raise ValueError("--shape needs a batch axis and the channels, such as 1,4096.")
    if arguments.inference and arguments.norm != "batch":
        raise ValueError("--inference is for batch norm. The other norms have one mode.")
    shapes = [shape] if sweep is None else [(*shape[: sweep.axis], n, *shape[sweep.axis + 1 :]) for n in sweep.sizes]
    options = arguments.dtype, arguments.channels_first, arguments.activation, arguments.inference, arguments.groups
    cases = [Case(arguments.norm, shape, *options) for shape in shapes]
    for case in cases:  # A shape that the norm refuses should not cost the rows before it.
        channels = jax.ShapeDtypeStruct((case.channels,), "float32")
        jax.eval_shape(
            linen_forward(case, jaxnorm.linen), jax.ShapeDtypeStruct(case.shape, case.dtype), channels, channels
        )
    return cases


def _rows(case: Case, seconds: float) -> Iterator[Row]:
    dy, *args = arrays(case)
    forwards = {"jaxnorm": linen_forward(case, jaxnorm.linen), "flax": linen_forward(case, flax.linen)}
    steps = {name: training_step(forward) for name, forward in forwards.items()}
    for passes, inputs in zip(_PASSES, (args, [dy, *args]), strict=True):
        functions = forwards if passes == "forward" else steps
        used = "+".join(sorted({choice.implementation for choice in jaxnorm.explain(functions["jaxnorm"], *inputs)}))
        jitted = {name: functools.partial(jax.jit(function), *inputs) for name, function in functions.items()}
        yield Row(case.shape, passes, used, **race_jitted(jitted, seconds))


def _plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    figure.suptitle(title)
    for passes, axes in zip(_PASSES, figure.subplots(1, 2), strict=True):
        own = [row for row in rows if row.passes == passes]
        for offset, name, times in (
            (-0.2, "jaxnorm", [row.jaxnorm for row in own]),
            (0.2, "Flax", [row.flax for row in own]),
        ):
            axes.bar(
                [i + offset for i in range(len(own))], [1e3 * time for time in times], 0.4, label=name, log=len(own) > 1
            )
        labels = ["×".join(map(str, row.shape)) + f"\n{row.flax / row.jaxnorm:.1f}× Flax" for row in own]
        axes.set_xticks(range(len(own)), labels, fontsize=8)
        axes.set(title=passes, ylabel="milliseconds")
        axes.legend()
    figure.savefig(path)


def run(arguments: argparse.Namespace) -> None:
    cases, device, rows = _cases(arguments), jax.devices()[0].device_kind, []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    print(title := f"{arguments.norm} norm, {arguments.dtype}, on {device}")
    print(f"{'shape':22}{'passes':20}{'runs on':10}{'jaxnorm':>10}{'Flax':>10}{'speed-up':>10}", flush=True)
    for row in (row for case in cases for row in _rows(case, arguments.seconds)):
        times = f"{in_words(row.jaxnorm):>10}{in_words(row.flax):>10}{row.flax / row.jaxnorm:>9.2f}×"
        print(f"{row.shape!s:22}{row.passes:20}{row.implementation:10}{times}", flush=True)
        rows.append(row)
    versions = {library.__name__: library.__version__ for library in (jaxnorm, jax, flax)}
    options = {name: a for name, a in vars(arguments).items() if name not in ("command", "out")}
    results = {"device": device, "versions": versions, "options": options, "seconds": [row._asdict() for row in rows]}
    Path(f"{arguments.out}.json").write_text(json.dumps(results, indent=1), "utf-8")
    if importlib.util.find_spec("matplotlib") is None:
        print(f"Wrote {arguments.out}.json. For a plot, install Matplotlib.")
    else:
        _plot(rows, title, Path(f"{arguments.out}.png"))
        print(f"Wrote {arguments.out}.json and {arguments.out}.png.")
