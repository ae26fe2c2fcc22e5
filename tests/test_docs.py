"""Every example in the docstrings and the manual runs."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [
    path.relative_to(ROOT) for path in sorted(ROOT.glob("jaxnorm/**/*.py")) if ">>>" in path.read_text("utf-8")
]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=str)
def test_docstrings(path):
    module = importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
    with np.printoptions(precision=4):
        result = doctest.testmod(module, globs={"jn": jn, "jnp": jnp, "np": np, "scalers": jn.scalers})
    assert result.attempted
    assert not result.failed


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {"__name__": "example"})


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def run(*args, cwd=ROOT):
    return subprocess.check_output([sys.executable, *args], cwd=cwd, text=True)


def test_the_self_check(tmp_path):
    rows = run("-m", "jaxnorm", cwd=tmp_path).splitlines()[2:]
    assert len(rows) == 5
    assert all(float(re.search(r"\de-\d+|\d\.\de-\d+", row)[0]) < 1e-5 for row in rows)


@pytest.mark.slow
def test_the_demo_learns():
    accuracies = [float(a) for a in re.findall(r"([\d.]+)%", run("docs/demo.py", "--epochs", "2"))]
    assert len(accuracies) == 5
    assert min(accuracies) > 80


def test_the_benchmark_writes_its_results(tmp_path):
    run("-m", "bench", "--suites", "norms", "floor", "--cases", "^layer (9001×97|50021)", "--out", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.md", "results.png"}


@pytest.mark.slow
def test_pages_on_a_single_device(tmp_path):
    code = "\n".join(f"exec({examples(page)!r}, {{'__name__': 'example'}})" for page in PAGES)
    setup = "import jax\njax.config.update('jax_disable_most_optimizations', True)\n"
    run("-c", setup + code + "\nassert jax.local_device_count('cpu') == 1", cwd=tmp_path)
