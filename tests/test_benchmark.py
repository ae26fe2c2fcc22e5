"""`jaxnorm.benchmark` and `python -m jaxnorm bench`. No test depends on a time."""

import json
import sys
from functools import partial

import flax.linen as nn
import jax
import pytest
from flax import nnx

import jaxnorm as jn
from jaxnorm.__main__ import main
from jaxnorm._functions import benchmark
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(8, 4)


def test_models_are_timed_whole_and_left_as_they_were(monkeypatch):
    def record(contenders, seconds):
        results.update({name: run() for name, run in contenders.items()})
        return {name: 1e-3 / (i + 1) for i, name in enumerate(contenders)}

    results, model, module = {}, nnx.BatchNorm(4, momentum=0, rngs=nnx.Rngs(0)), nn.Dense(2)
    monkeypatch.setattr(benchmark, "race_jitted", record)
    linen = partial(module.apply, module.init(jax.random.key(0), X))
    times = jn.benchmark({"nnx": model, "linen": linen}, X, backward=True)
    assert repr(times).splitlines()[-1].split() == ["linen", "500", "µs", "2.00×"]
    assert not model.mean[...].any()
    _, statistics, _ = results["nnx"]
    assert_close(statistics, [X.mean(0), X.var(0)])
    assert sorted(a.shape for a in jax.tree.leaves(results["linen"][2])) == [(2,), (4, 2), (8, 4)]


def test_without_jit_a_function_runs_as_it_is():
    calls = []
    assert jn.benchmark({"append": calls.append}, "text", jit=False, seconds=0)["append"] > 0
    assert calls == ["text"] * 10
    with pytest.raises(TypeError, match="a dictionary of functions"):
        jn.benchmark([calls.append])


def command(monkeypatch, text):
    monkeypatch.setattr(sys, "argv", ["jaxnorm", *text.split()])
    main()


def test_a_sweep_writes_its_results(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    command(monkeypatch, "bench rms --shape 2,3,16 --dtype bfloat16 --sweep 1=1,4 --seconds 0 --out new/run")
    rows = json.loads((tmp_path / "new/run.json").read_text())["seconds"]
    assert [(row["shape"][1], row["passes"].count("backward")) for row in rows] == [(1, 0), (1, 1), (4, 0), (4, 1)]
    assert (tmp_path / "new/run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--help", "bench"),
        ("bench --help", "--sweep"),
        ("bench rms --shape 8x4", "not a list of sizes"),
        ("bench rms --shape 8,4 --sweep 2=1", "names axis 2"),
        ("bench group --shape 8,64 --sweep 1=64,50", "32 groups do not divide"),
    ],
)
def test_help_and_errors(monkeypatch, capsys, text, message):
    with pytest.raises(SystemExit):
        command(monkeypatch, text)
    assert message in "".join(capsys.readouterr())
