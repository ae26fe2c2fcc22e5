"""The count of memory traffic, its comparison with a stored run, and the command for a card. None needs CUDA."""

import copy
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.h100 import cases, report
from bench.h100.compiler import kernels
from jaxnorm._kernels.gpu import verdicts

ROOT = Path(__file__).parents[1]
STORED = [json.loads(path.read_text("utf-8")) for path in sorted(ROOT.glob("docs/results/h100/*.json"))]

PROGRAM = """
%sample (p: bf16[64,128]) -> f32[2,128] {
  %p = bf16[64,128]{1,0} parameter(0)
  %wide = f32[64,128]{1,0} convert(%p)
  ROOT %rows = f32[2,128]{1,0} slice(%wide), slice={[0:2], [0:128]}
}

%scale (p: bf16[64,128], m: pred[64]) -> (bf16[64,128], c64[64]) {
  %p = bf16[64,128]{1,0} parameter(0)
  %m = pred[64]{0} parameter(1)
  %twice = bf16[64,128]{1,0} add(%p, %p)
  %z = c64[64]{0} convert(%m)
  ROOT %both = (bf16[64,128]{1,0}, c64[64]{0}) tuple(%twice, %z)
}

ENTRY %main (x: bf16[64,128], mask: pred[64]) -> bf16[64,128] {
  %x = bf16[64,128]{1,0} parameter(0)
  %mask = pred[64]{0} parameter(1)
  %first = f32[2,128]{1,0} fusion(%x), kind=kLoop, calls=%sample
  %second = (bf16[64,128]{1,0}, c64[64]{0}) fusion(%x, %mask), kind=kLoop, calls=%scale
  ROOT %y = bf16[64,128]{1,0} get-tuple-element(%second), index=0
}
"""


def test_traffic_is_operands_and_results_and_only_the_picked_part_of_a_slice():
    moved = {line.name: size for line, size in kernels(PROGRAM)}
    assert moved == {"first": 2 * 128 * (2 + 4), "second": 2 * 64 * 128 * 2 + 64 + 64 * 8}
    with pytest.raises(ValueError, match="while"):
        list(kernels(PROGRAM.replace("get-tuple-element", "while")))


@pytest.mark.parametrize("stored", STORED, ids=lambda run: run["jax"])
def test_a_case_that_gets_worse_is_reported(stored):
    assert list(report.problems(stored, stored)) == []
    worse = copy.deepcopy(stored)
    worse["suites"]["layers"][0]["jaxnorm"]["traffic"] *= 1.02
    worse["suites"]["blocks"][0]["jaxnorm"]["kernels"] += 1
    worse["suites"]["kernels"][0]["spilled"] = 8
    worse["suites"]["layers"][1]["case"] = "a new one"
    found = "\n".join(report.problems(worse, stored))
    assert [found.count(words) for words in ("traffic rose", "kernels rose", "spill 8", "no stored")] == [1] * 4


def test_every_case_is_stored_for_both_versions():
    listed = {str(case) for case in cases.LAYERS + cases.BLOCKS + cases.FORMS + cases.KERNELS}
    assert [{row["case"] for rows in run["suites"].values() for row in rows} for run in STORED] == [listed] * 2


def rehearse(folder, sanitizer_exit, *args):
    """Run the command with a stand-in for the sanitizer, which notes its tool and runs the program."""
    stand_in = folder / "compute-sanitizer"
    stand_in.write_text(f'#!/bin/sh\necho "$2" >> {folder}/tools\nshift 6\n"$@" && exit {sanitizer_exit}\n')
    stand_in.chmod(0o755)
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "bench.card", *args]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer_exit", [0, 1])
def test_the_command_for_a_card_on_a_cpu(tmp_path, sanitizer_exit):
    done = rehearse(tmp_path, sanitizer_exit, "--out", tmp_path / "run.json")
    assert done.returncode == sanitizer_exit, done.stdout + done.stderr
    assert (tmp_path / "tools").read_text().split() == ["memcheck", "racecheck"]
    text = (tmp_path / "run.json").read_text("utf-8")
    run = json.loads(text)
    assert "jax" not in run["unfinished"]
    assert len(run["rows"]) == 6
    timed = {"xla", "kernel", "flax", "floor"} | ({"torch"} if importlib.util.find_spec("torch") else set())
    assert set(run["rows"][0]["seconds"]) == timed
    assert run["rows"][0]["errors"]["flax"] > 1e-3 > 1e-5 > run["rows"][0]["errors"]["xla"]
    assert [trial.right for trial in verdicts.trials_of(text, "cpu")] == [True] * (0 if sanitizer_exit else 4)


def test_the_command_stores_nothing_without_a_card(tmp_path):
    done = rehearse(tmp_path, 0)
    assert (done.returncode, "found no GPU" in done.stderr) == (1, True)


def test_the_command_stops_a_stage_that_runs_out_of_time(tmp_path):
    done = rehearse(tmp_path, 0, "--seconds", "0.1")
    assert (done.returncode, "was stopped" in done.stdout) == (1, True)
