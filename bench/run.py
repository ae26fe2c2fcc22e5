"""Time jaxnorm against its peers on the default device, and write results.json, results.md and results.png."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import report

SUITES = {
    "models": "models",
    "tables": "models",
    "norms": "norms",
    "pytorch": "pytorch",
    "floor": "floor",
    "forms": "forms",
    "interfaces": "norms",
    "transformed": "norms",
    "features": "features",
    "scale_layers": "features",
    "accuracy": "accuracy",
    "sharded": "norms",
    "formula": "norms",
    "whitening": "norms",
    "folding": "models",
    "costs": "norms",
    "startup": "startup",
    "scalers": "scalers",
}
# With these, glibc no longer maps a large result anew, which takes its page faults out of all times.
REUSE_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}


def run_suite(name, pattern):
    suite, rows = getattr(importlib.import_module(f"bench.{SUITES[name]}"), name), []
    for row in suite(lambda case: re.search(pattern, str(case))):
        print(" ", report.line(row), flush=True)
        rows.append(row)
    return rows


def machine():
    import jax

    device = jax.devices()[0].device_kind
    if device == "cpu":
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        device = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    packages = [name for name in ("jax", "flax", "numba", "torch") if importlib.util.find_spec(name)]
    return {"device": device, "python": platform.python_version()} | {
        p: importlib.metadata.version(p) for p in packages
    }


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=[s for s in SUITES if s != "folding"])
    parser.add_argument("--cases", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--out", type=Path, default=Path("bench/out"))
    parser.add_argument("--reuse-memory", action="store_true", help="set the allocator to keep what is freed")
    args = parser.parse_args()
    os.environ.update(REUSE_MEMORY if args.reuse_memory else {})
    args.out.mkdir(parents=True, exist_ok=True)

    suites = {}
    results = {"machine": in_new_process(machine), "suites": suites}
    results["machine"]["allocator"] = "set to reuse memory" if args.reuse_memory else "the default"
    for number, name in enumerate(sorted(args.suites, key=list(SUITES).index), 1):
        print(f"[{number}/{len(args.suites)}] {name}", flush=True)
        if name == "pytorch" and not importlib.util.find_spec("torch"):
            print('  skipped: PyTorch is missing; pip install ".[torch]"')
            continue
        rows = in_new_process(run_suite, name, args.cases)
        if name in ("pytorch", "floor") and "norms" in suites:
            theirs = {(row["case"], row["what"]): row["values"] for row in rows}
            for row in suites["norms"]:
                row["values"] |= theirs.get((row["case"], row["what"]), {})
        elif rows:
            suites[name] = rows
        (args.out / "results.json").write_text(
            json.dumps(results, ensure_ascii=False).replace('{"case"', '\n{"case"'), "utf-8"
        )
        (args.out / "results.md").write_text(report.markdown(results), "utf-8")
    if "norms" in suites:
        report.plot(results, args.out / "results.png")
    print(f"Wrote {args.out}/results.*")
