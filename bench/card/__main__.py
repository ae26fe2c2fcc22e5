"""Check jaxnorm's values on this machine's GPU, time it against Flax and PyTorch, and write one JSON file.

It installs nothing and needs no network. A stage that runs out of time is stopped, and keeps what it has.
Without a GPU, it rehearses on a few small cases.
"""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from jaxnorm._kernels.gpu.verdicts import REVISION

ROOT = Path(__file__).parents[2]
CARDS = ROOT / "jaxnorm/_kernels/gpu/cards"
_SANITIZER_TOOLS = ("memcheck", "racecheck")
# Each stage's share of the time. The sanitizer has its share once for each tool.
_SHARES = {"machine": 0.06, "sanitized": 0.09, "jax": 0.56, "pytorch": 0.20}


class Outcome(NamedTuple):
    rows: list[dict]
    problem: str | None


def run_stage(stage, platform, budget, wrapper=(), **environment):
    limit = budget * _SHARES[stage]
    print(f"{' '.join((*wrapper[:3], stage))}: at most {limit:.0f} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        lines, log = Path(folder, "lines"), Path(folder, "log")
        lines.touch()
        command = [*wrapper, sys.executable, "-m", "bench.card.stages", stage, lines, platform]
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment
        with log.open("w") as output:
            child = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            problem = log.read_text(errors="replace")[-2000:] or "it failed" if child.wait(limit) else None
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)  # The sanitizer and PyTorch's compiler have children of their own.
            child.wait()
            problem = f"it was stopped after {limit:.0f} s"
        whole_lines = lines.read_text("utf-8").split("\n")[:-1]
    if problem:
        print(f"  {problem}", flush=True)
    return Outcome([json.loads(line) for line in whole_lines], problem)


def sanitize(platform, budget):
    if shutil.which("compute-sanitizer") is None:
        return {"passed": False, "problems": {"all": "compute-sanitizer is not on the path"}}
    problems = {}
    for tool in _SANITIZER_TOOLS:
        # XLA probes the driver with calls that may fail, and its pool of memory would hide a write past a buffer.
        wrapper = "compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        outcome = run_stage("sanitized", platform, budget, wrapper, XLA_PYTHON_CLIENT_ALLOCATOR="platform")
        if outcome.problem or not outcome.rows:
            problems[tool] = outcome.problem or "no case ran"
    return {"passed": not problems, "problems": problems}


def summary(rows):
    for row in rows:
        times = ", ".join(f"{name} {seconds * 1e6:.0f} µs" for name, seconds in row["seconds"].items())
        errors = ", ".join(f"{name} {error:.0e}" for name, error in row["errors"].items())
        yield f"{row['case']:40} {row['what']:8} {times}; errors: {errors}"
    steps = [row["seconds"] for row in rows if row["what"] == "step"]
    if steps:
        leads = [step["flax"] / min(step["xla"], step.get("kernel", step["xla"])) for step in steps]
        mean = statistics.geometric_mean(leads)
        yield f"The better step is {mean:.2f} times as fast as Flax's in the mean, and {min(leads):.2f} at worst."


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.card", description=__doc__)
    parser.add_argument("--out", type=Path, help="the file to write; by default the card's own, in the package")
    parser.add_argument("--seconds", type=float, default=460, help="the time for all stages together")
    args = parser.parse_args()

    found = run_stage("machine", "unknown", args.seconds)
    if not found.rows:
        sys.exit("JAX could not start.")
    (machine,) = found.rows
    platform = machine["platform"]
    if platform != "gpu" and args.out is None:
        sys.exit(f"JAX found no GPU, only a {platform}. To rehearse on it, name a file with --out.")
    sanitizer = sanitize(platform, args.seconds)
    ours, theirs = run_stage("jax", platform, args.seconds), run_stage("pytorch", platform, args.seconds)

    rows = {(row["case"], row["what"]): row for row in ours.rows}
    for row in theirs.rows:
        rows.get((row["case"], row["what"]), {"seconds": {}})["seconds"].update(row["seconds"])
    trials = [trial for row in ours.rows if (trial := row.pop("trial"))]
    unfinished = {name: stage.problem for name, stage in (("jax", ours), ("pytorch", theirs)) if stage.problem}
    run = machine | {
        "revision": REVISION,
        "sanitizer": sanitizer,
        "unfinished": unfinished,
        "trials": trials,
        "rows": ours.rows,
    }
    path = args.out or CARDS / f"{re.sub(r'[^a-z0-9]+', '-', machine['device'].lower())}.json"
    path.write_text(json.dumps(run, ensure_ascii=False, indent=1) + "\n", "utf-8")
    print(*summary(ours.rows), f"Wrote {path}", sep="\n")
    if not (sanitizer["passed"] and trials and all(trial["right"] for trial in trials)):
        sys.exit("The kernels did not pass every check. The file says where.")


if __name__ == "__main__":
    main()
