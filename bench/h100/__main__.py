"""Compile for an H100 without one, and compare the memory traffic with Flax's and with the stored run."""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

STORED = Path(__file__).parents[2] / "docs/results/h100"
SUITES = ["layers", "blocks", "forms", "kernels"]
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.h100", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--cases", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--store", action="store_true", help="replace the stored run, in place of comparing with it")
    args = parser.parse_args()
    if args.store and (args.cases or args.suites != SUITES):
        parser.error("--store needs all cases")
    os.environ.update(_ENVIRONMENT)  # JAX reads these as it is imported.
    from bench.h100 import cases, report, suite

    results = {name: importlib.metadata.version(name) for name in ("jax", "flax")} | {"suites": {}}
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 4), multiprocessing.get_context("spawn")) as pool:
        for name, run, listed in (
            ("layers", suite.default_path, cases.LAYERS),
            ("blocks", suite.default_path, cases.BLOCKS),
            ("forms", suite.default_path, cases.FORMS),
            ("kernels", suite.row_kernels, cases.KERNELS),
        ):
            wanted = [case for case in listed if name in args.suites and re.search(args.cases, str(case))]
            print(f"Compiling {len(wanted)} {name}", file=sys.stderr, flush=True)
            results["suites"][name] = [row for rows in pool.map(run, wanted) for row in rows]
    print(report.markdown(results))

    # Each version of the compiler has a stored run of its own.
    path = STORED / f"jax-{results['jax']}.json"
    if args.store:
        path.write_text(json.dumps(results, ensure_ascii=False).replace('{"case"', '\n{"case"') + "\n", "utf-8")
        path.with_suffix(".md").write_text(report.markdown(results), "utf-8")
    elif not path.exists():
        sys.exit(f"There is no stored run for JAX {results['jax']} to compare with. Make one with --store.")
    elif problems := list(report.problems(results, json.loads(path.read_text("utf-8")))):
        sys.exit("\n".join(["Worse than the stored run:", *problems]))


if __name__ == "__main__":
    main()
