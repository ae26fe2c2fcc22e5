"""Trouble with a kernel never stops a program, and the kernels leave the process as they found it."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxnorm as jn

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or sys.platform != "linux", reason="needs Linux, with a CPU as the default device"
)

WORK = """
import jax, numpy as np, jaxnorm as jn
x = np.random.default_rng(0).normal(size=(2048, 256)).astype("float32")
for rows in (2048, 2047):
    want = (x[:rows] - x[:rows].mean(1, keepdims=True)) / x[:rows].std(1, keepdims=True)
    for _ in range(20):
        assert abs(np.asarray(jn.layer_norm(x[:rows])) - want).max() < 1e-4
print(jn.explain(jn.layer_norm, x)[0])
"""
SCALE = "assert abs(np.std(jn.scalers.zscore(x)(x), axis=0) - 1).max() < 1e-4\n"


def run(code, cwd=ROOT, **env):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_without_numba():
    done = run("import sys; sys.modules['numba'] = None" + WORK + SCALE)
    assert "xla (the kernels failed with ModuleNotFoundError" in done.stdout
    assert done.stderr.count("takes the XLA path") == 1


@pytest.mark.slow
def test_a_damaged_cache_is_mended(tmp_path):
    run(WORK + SCALE, NUMBA_CACHE_DIR=str(tmp_path))
    for pattern, size in (("*.nbc", 0), ("*.nbi", 30)):
        files = list(tmp_path.rglob(pattern))
        assert files
        for file in files:
            os.truncate(file, size)
        assert ": cpu" in run(WORK + SCALE, NUMBA_CACHE_DIR=str(tmp_path)).stdout
        assert all(file.stat().st_size > 30 for file in tmp_path.rglob(pattern))
        run(WORK, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_processors_do_not_share_cache_files(tmp_path):
    run(WORK, NUMBA_CACHE_DIR=str(tmp_path))
    first = len(list(tmp_path.rglob("*.nbi")))
    run(WORK, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")
    assert len(list(tmp_path.rglob("*.nbi"))) == 2 * first > 0


@pytest.mark.slow
def test_a_cache_that_cannot_be_written(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert ": cpu" in run(limit + WORK + SCALE, NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1").stdout


@pytest.mark.slow
def test_an_import_from_a_zip(tmp_path):
    shutil.copytree(Path(jn.__file__).parent, tmp_path / "in/jaxnorm", ignore=shutil.ignore_patterns("__pycache__"))
    archive = shutil.make_archive(str(tmp_path / "package"), "zip", tmp_path / "in")
    code = WORK + SCALE + "assert '.zip' in jn.__file__"
    assert ": cpu" in run(code, cwd=tmp_path, PYTHONPATH=archive, XDG_CACHE_HOME=str(tmp_path)).stdout


KILL_ON_SETAFFINITY = """
import ctypes, struct
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 203), (0x06, 0, 0, 0x80000000), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_long
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter names an x86 system call")
def test_a_service_that_forbids_changing_affinity():
    assert ": cpu" in run(KILL_ON_SETAFFINITY + WORK).stdout


HEAP = """
import os
allowed = os.sched_getaffinity(0)
assert all(os.sched_getaffinity(int(thread)) == allowed for thread in os.listdir("/proc/self/task"))

def advised():
    return sum(line.startswith("VmFlags") and " hg" in line for line in open("/proc/self/smaps"))

large = jax.numpy.ones((10_000, 1024)).block_until_ready()
before = advised()
jn.layer_norm(large).block_until_ready()
assert advised() == before
"""


def test_threads_and_the_heap_are_left_as_they_were():
    run(WORK + HEAP, MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_ARENA_MAX="1")


@pytest.mark.parametrize("trial", [pytest.param("guards", marks=pytest.mark.slow), "pool"])
def test_kernels_called_by_hand(trial):
    subprocess.run([sys.executable, "-m", "tests.by_hand", trial], cwd=ROOT, check=True)
