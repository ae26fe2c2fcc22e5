"""Every example in the docstrings, the manual and the notebooks runs."""

import doctest
import gzip
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from docs import make_api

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


def test_the_api_reference_is_current():
    assert make_api.PATH.read_text("utf-8") == make_api.reference(), "run python -m docs.make_api"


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
    run("-m", "bench", "--suites", "norms", "--cases", "^layer (64×256|50021)", "--out", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"results.json", "results.md", "results.png"}


def test_a_folder_of_idx_files(tmp_path, monkeypatch):
    from notebooks.common import digits

    for part, count in (("train", 3), ("t10k", 2)):
        images = np.array([0x803, count, 28, 28], ">u4").tobytes() + bytes([255] * count * 784)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(
            np.array([0x801, count], ">u4").tobytes() + bytes(range(count))
        )
    monkeypatch.setenv("MNIST_DIR", str(tmp_path))
    assert [(x.shape, x.min(), y.tolist()) for x, y in digits()] == [
        ((3, 28, 28, 1), 1, [0, 1, 2]),
        ((2, 28, 28, 1), 1, [0, 1]),
    ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, request, monkeypatch):
    if not request.config.getoption("--notebooks"):
        pytest.skip("pass --notebooks")
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, 4)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
    monkeypatch.setenv("QUICK", "1")
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()


@pytest.mark.slow
def test_pages_on_a_single_device(tmp_path):
    for page in PAGES:
        if code := examples(page):
            run("-c", code + "\nimport jax\nassert jax.local_device_count('cpu') == 1", cwd=tmp_path)
