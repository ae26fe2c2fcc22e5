"""The notebooks run with each value that they invite the reader to try, and their solutions pass their checks."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest

PATHS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
INVITATION = re.compile(r"^(\w+) = .*  # Try (.*?)\.(?: .*)?$", re.M)  # as in `m = 8  # Try 2 or 50.`


def cells_of(path):
    return json.loads(path.read_text("utf-8"))["cells"]


def invited_edits(path):
    """How many values the notebook suggests for one setting."""
    sources = ("".join(cell["source"]) for cell in cells_of(path))
    return max((len(values.split(" or ")) for code in sources for _, values in INVITATION.findall(code)), default=1)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_the_stored_run_has_plots_and_no_errors(path):
    outputs = [output for cell in cells_of(path) for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]


@pytest.mark.parametrize(
    ("path", "edit"),
    [pytest.param(path, edit, id=f"{path.stem}-{edit}") for path in PATHS for edit in range(invited_edits(path))],
)
def test_a_reader_can_work_through_it(path, edit, request, monkeypatch):
    if not request.config.getoption("--notebooks"):
        pytest.skip("pass --notebooks")
    import nbformat
    from nbclient import NotebookClient

    notebook, exercises = nbformat.read(path, 4), []
    for cell, following in zip(notebook.cells, notebook.cells[1:], strict=False):
        cell.source = INVITATION.sub(lambda line: f"{line[1]} = {line[2].split(' or ')[edit]}", cell.source)
        if "exercise" in cell.metadata.get("tags", []):
            cell.source = cell.source.replace(" = ...", " = " + following.source.split("`")[1])
            exercises.append(cell)
    monkeypatch.setenv("QUICK", "1")
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    verdicts = ["".join(output.get("text", "") for output in cell.outputs).strip() for cell in exercises]
    assert verdicts in (["Right."] * 2, ["Right."] * 3)


def test_a_wrong_or_missing_answer_is_not_called_right(capsys):
    from notebooks.common import check

    check(..., lambda: True)
    check(3, lambda: False)
    assert capsys.readouterr().out == "Replace ... with your answer.\nNot yet. Try again.\n"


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
