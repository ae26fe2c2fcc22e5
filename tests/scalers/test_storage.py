"""Files, and what earlier versions stored."""

import json
import os
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm import scalers
from tests.oracle import assert_close
from tests.scalers.cases import X
from tests.scalers.format_1.write import FITS, TABLE, leaves, stored_forms

pytestmark = pytest.mark.usefixtures("quick_compiles")

OLD = Path(__file__).with_name("format_1")


@pytest.mark.parametrize("name", FITS)
def test_format_1_opens(name):
    with np.load(OLD / "checkpoints.npz") as file:
        stored = {key.removeprefix(f"{name}/"): file[key] for key in file if key.startswith(f"{name}/")}
    want, new, blank = stored.pop("output"), 1.5 * TABLE, FITS[name](TABLE.to_numpy()[:5] + 1).blank()

    # A checkpoint restores only into a template with the same names, shapes and dtypes.
    template = stored_forms(blank) | {"bare": blank.compact()}
    assert {k: (a.shape, a.dtype) for k, a in leaves(template).items()} == {
        k: (a.shape, a.dtype) for k, a in stored.items()
    }
    restored = jax.tree.unflatten(jax.tree.structure(template), [stored[key] for key in leaves(template)])
    layer = jaxnorm.nnx.Scale(blank)
    nnx.update(layer, restored["nnx"])
    assert_close(
        (layer(new), jaxnorm.linen.Scale(blank).apply({"scalers": restored["linen"]}, new)), (want, want), 1e-6
    )

    pickled = pickle.loads((OLD / "scalers.pickle").read_bytes())[name]
    for scaler in (scalers.load(OLD / f"{name}.npz"), restored["bare"], pickled):
        assert_close(scaler(new), want, 1e-6)
        with pytest.raises(ValueError, match="another order"):
            scaler(new[["c", "b", "a"]])
        if name not in ("robust", "clip_quantiles", "chain"):
            assert_close(scaler.update(new)(new), FITS[name](pd.concat([TABLE, new]))(new))


def test_a_long_chain_of_format_1():
    """It holds clip, log, five affine scalers, then Cholesky whitening, which undoes those."""
    table = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [2.0, 1, 6, 3]})
    logs = np.log(table.to_numpy())
    want = np.linalg.solve(np.linalg.cholesky(np.cov(logs.T, bias=True)), (logs - logs.mean(0)).T).T
    assert_close(scalers.load(OLD / "every-kind-in-a-chain.npz")(table), want)


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    scalers.save(scalers.zscore(X), link)
    assert (link.is_symlink(), stat.S_IMODE(file.stat().st_mode)) == (True, 0o600)
    assert scalers.load(file).kind == "zscore"


def test_threads_that_save_to_one_file(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: scalers.save(scalers.robust(X + i), tmp_path / "file"), range(40)))
    assert (scalers.load(tmp_path / "file").kind, os.listdir(tmp_path)) == ("robust", ["file"])


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    def fail(file, **_):
        file.write(b"half")
        raise OSError("The disk is full.")

    scalers.save(scalers.zscore(X), tmp_path / "file")
    monkeypatch.setattr(np, "savez_compressed", fail)
    with pytest.raises(OSError, match="full"):
        scalers.save(scalers.minmax(X), tmp_path / "file")
    assert (scalers.load(tmp_path / "file").kind, os.listdir(tmp_path)) == ("zscore", ["file"])


@pytest.mark.parametrize(
    "header",
    [
        {"name": "weights"},
        [1],
        "text",
        {"format": "csv", "steps": []},
        {"format": 1, "steps": 3},
        {"format": 1, "steps": []},
    ],
)
def test_a_foreign_file(header, tmp_path):
    np.savez(tmp_path / "file.npz", header=json.dumps(header), a=X)
    with pytest.raises(ValueError, match="not a whole file"):
        scalers.load(tmp_path / "file.npz")


def test_files_that_are_cut_short_or_too_new(tmp_path):
    with np.load(OLD / "zscore.npz") as file:
        arrays = dict(file)
    np.savez(tmp_path / "new.npz", **arrays | {"header": json.dumps({"format": 99, "steps": []})})
    np.savez(tmp_path / "partial.npz", **{name: a for name, a in arrays.items() if name != "zscore0_std"})
    (tmp_path / "cut.npz").write_bytes((OLD / "zscore.npz").read_bytes()[:900])
    for path in (tmp_path / "partial.npz", tmp_path / "cut.npz", __file__):
        with pytest.raises(ValueError, match="not a whole file"):
            scalers.load(path)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        scalers.load(tmp_path / "new.npz")
