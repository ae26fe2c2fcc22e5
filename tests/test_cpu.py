"""The CPU kernels' bridge to XLA, their threads, their cache and the choice of them."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from jaxnorm._kernels.cpu.ffi import abi
from tests.oracle import Norm, check_step, step

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU")


def header_layout(name):
    """A structure of the header as a NumPy dtype, which follows C's alignment rules."""
    text = re.sub(r"//.*", "", abi.header().read_text())
    fields = []
    for line in re.search(rf"struct {name} {{(.*?)}}", text, re.S)[1].split(";")[:-1]:
        *kind, field = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", line).split()
        if kind[-1].endswith("*") or kind[-1] in ("size_t", "int64_t"):
            fields.append((field, np.int64))
        else:
            fields.append((field, header_layout(kind[-1]) if f"struct {kind[-1]} {{" in text else np.int32))
    return np.dtype(fields, align=True)


def offsets(struct, start=0, path=""):
    for name, (kind, offset) in struct.fields.items():
        if kind.fields:
            yield from offsets(kind, start + offset, f"{path}{name}.")
        elif not name.startswith("unused"):
            yield (path + name).removeprefix("extension_base."), start + offset, kind.itemsize


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("CallFrame", abi.CALL_FRAME),
        ("Api", abi.API),
        ("Buffer", abi.BUFFER),
        ("Array", abi.ARRAY),
        ("Metadata", abi.METADATA),
        ("Metadata_Extension", abi.EXTENSION),
        ("Error_Create_Args", abi.ERROR_ARGS),
        ("Error_Destroy_Args", abi.DESTROY_ARGS),
        ("ThreadPool_Schedule_Args", abi.SCHEDULE_ARGS),
        ("ThreadPool_NumThreads_Args", abi.THREADS_ARGS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_structures_match_the_header_that_jaxlib_ships(name, ours):
    assert abi.installed_version() in abi.TESTED_VERSIONS
    assert set(offsets(ours)) <= set(offsets(header_layout(f"XLA_FFI_{name}")))


def test_an_untested_interface_takes_the_xla_path(monkeypatch):
    monkeypatch.setattr(abi, "installed_version", lambda: (1, 0))
    (choice,) = jn.explain(jn.layer_norm, jnp.ones((3, 5)))
    assert (choice.implementation, "(1, 0)" in choice.reason) == ("xla", True)


def test_kernels_are_the_default_and_a_named_one_runs_or_raises():
    x = jnp.ones((2, 3, 4, 50))
    assert [c.implementation for c in jn.explain(jn.layer_norm, x)] == ["cpu"]
    awkward = partial(jn.normalize, scale=jnp.ones((2, 1, 1, 1)), axis=(0, 2))
    assert "no kernel reduces axes (0, 2)" in jn.explain(awkward, x)[0].reason
    with jn.use_implementation("cpu"), pytest.raises(NotImplementedError, match="no kernel reduces axes"):
        awkward(x)
    with jn.use_implementation("gpu"), pytest.raises(NotImplementedError, match="compiled for cpu"):
        jn.layer_norm(x)


def test_a_kernel_that_is_not_loaded_is_an_error():
    x = jn.layer_norm(jnp.ones((20, 30)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="not loaded"):
        jax.ffi.ffi_call("jaxnorm_cpu", x)(x, plan=np.ones(64, np.int64)).block_until_ready()


def test_the_choice_is_part_of_jits_cache_key():
    jitted, x = jax.jit(lambda x: jn.layer_norm(x)), jnp.ones((20, 30))
    assert "jaxnorm_cpu" in jitted.lower(x).as_text()
    with jn.use_implementation("xla"):
        assert "jaxnorm_cpu" not in jitted.lower(x).as_text()


@pytest.mark.parametrize("shapes", [[(4096, 64)] * 2, [(2, 2048, 64), (2048, 64)], [(8, 512, 64), (8, 1, 64)]], ids=str)
def test_scratch_memory_stays_near_the_inputs_size(shapes):
    x, scale = map(jnp.ones, shapes)
    program = jax.jit(partial(step, partial(jn.normalize, axis=-1))).lower(x, x, scale).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2.5 * x.nbytes


def test_a_sample_does_not_depend_on_its_neighbours():
    norm = Norm("layer")
    _, x, scale, bias = norm.arrays((40, 100))
    with jn.use_implementation("cpu"):
        np.testing.assert_array_equal(norm(x.at[1].add(1e4), scale, bias)[0], norm(x[:1], scale, bias)[0])


@pytest.mark.parametrize(
    ("norm", "shape", "reason"),
    [
        (Norm("layer"), (1, 300), "x is tiny"),
        (Norm("layer"), (256, 256), "for the statistics, and XLA for y"),
        (Norm("batch"), (256, 256), "for the statistics, and XLA for y"),
        (Norm("rms"), (256, 256), "for the statistics, and XLA for y"),
        (Norm("batch"), (40, 100, 3), "so few channels"),
    ],
    ids=str,
)
def test_what_is_left_to_xla_is_as_right_as_the_kernels(norm, shape, reason):
    dy, x, scale, bias = norm.arrays(shape)
    assert reason in jn.explain(norm, x, scale, bias)[0].reason
    check_step(norm, (dy, x + 1e6, scale, bias))
    if norm.kind != "rms":
        assert not norm(jnp.full(shape, 1234567.9), scale).any()


@pytest.mark.slow
@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 15e9, reason="needs 9 GB of memory")
def test_more_than_two_billion_elements():
    rows = 2**21 + 2

    @jax.jit
    def last_rows(row):
        x = jnp.broadcast_to(row, (rows, 1024)).at[-1].multiply(-1)
        return jn.layer_norm(x, jnp.ones(1024), jnp.zeros(1024))[-2:, :2]

    with jn.use_implementation("cpu"):
        np.testing.assert_array_equal(last_rows(jnp.tile(jnp.array([1, 3], "bfloat16"), 512)), [[-1, 1], [1, -1]])


CHILD = """
import os, sys, zlib
if len(sys.argv) > 1:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy as np, jaxnorm
assert not {"flax", "numba"} & set(sys.modules)
x = np.random.default_rng(0).normal(size=(9000, 64)).astype("float32")
with jaxnorm.use_implementation("cpu"):
    print(zlib.crc32(np.asarray(jaxnorm.batch_norm(x, x[0], x[1])[0])), jaxnorm.__file__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="pins a process to one core")
def test_one_core_and_nowhere_to_write_give_the_same_bits(tmp_path):
    copy = tmp_path / "jaxnorm"
    shutil.copytree(Path(jn.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = copy / "_kernels/cpu/__pycache__"
    blocked.touch()  # a file in the folder's place stops root too

    def run(*args, **options):
        return subprocess.check_output([sys.executable, "-c", CHILD, *args], text=True, **options).split()

    env = os.environ | {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": str(blocked)}
    bits, source = run("one core", cwd=tmp_path, env=env)
    assert Path(source).parent == copy
    assert bits == run()[0]
