"""The package's shape, and the three ways to extend it, tried from the outside."""

import ast
import dataclasses
import importlib.metadata
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numba
import pytest

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm._kernels import choose, xla
from jaxnorm._kernels.backend import Traced, Unsupported
from jaxnorm._kernels.cpu.codegen import vector
from jaxnorm._kernels.cpu.codegen.call import OPTIONS, CallType
from jaxnorm._kernels.cpu.variant import Variant
from jaxnorm._kernels.layout import Family
from jaxnorm._math.lanes import Functions, Lanes
from jaxnorm._primitives.derivatives import with_derivative
from tests.oracle import assert_close, normal, plain, step

PACKAGE = Path(jn.__file__).parent
X = jnp.asarray(normal(3, 37))
LEVELS = [
    {"_arrays", "_numba", "_timing"},
    {"_math"},
    {"_kernels"},
    {"_primitives"},
    {"_functions"},
    {"scalers", "backward"},
    {"_layers"},
    {"nnx", "linen"},
    {"_commands"},
    {"__init__", "__main__"},
]


def test_imports_run_one_way():
    level = {name: i for i, names in enumerate(LEVELS) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxnorm"):
                for name in node.names:
                    other = f"{node.module}.{name.name}".split(".")[1]
                    assert other == own or level[other] < level[own], f"{path} imports {other}"


def test_the_version_is_the_installed_one():
    assert jn.__version__ == importlib.metadata.version("jaxnorm")


# Flax's options that our linen layers act on, or that have no effect by design. They inherit any new one unread.
HANDLED = {
    *("use_running_average", "axis", "momentum", "epsilon", "dtype", "param_dtype", "use_bias", "use_scale"),
    *("bias_init", "scale_init", "axis_name", "axis_index_groups", "reduction_axes", "feature_axes", "num_groups"),
    *("group_size", "use_fast_variance", "force_float32_reductions", "parent", "name"),
}


@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"])
def test_flax_has_no_option_that_we_do_not_handle(name):
    assert {field.name for field in dataclasses.fields(getattr(flax.linen, name))} <= HANDLED
    for method in ("__init__", "__call__"):
        theirs, ours = (
            inspect.signature(getattr(getattr(library, name), method)).parameters for library in (flax.nnx, jaxnorm.nnx)
        )
        assert list(theirs) == list(ours)[: len(theirs)]
        for option, parameter in theirs.items():
            if isinstance(parameter.default, int | float | None):
                assert ours[option].default == parameter.default


def test_a_new_back_end(monkeypatch):
    class Marking:
        def forward(self, spec, inputs, site):
            outputs = xla.forward(spec, inputs, site).result
            return Traced(outputs._replace(y=outputs.y + 100), "adds 100")

        def backward(self, spec, operands, site):
            raise Unsupported("it has no backward pass")

    monkeypatch.setitem(choose.KERNELS, jax.default_backend().replace("gpu", "cuda"), choose.Kernels("toy", Marking))
    x = X[:, :31]  # No other test has this shape, so jit's cache neither hides the back end nor keeps it.
    y, dx = step(lambda x: plain(x, axis=-1, xp=jnp), x, x[::-1])
    assert_close(step(jn.layer_norm, x, x[::-1]), (y + 100, dx))
    choices = jn.explain(lambda x: step(jn.layer_norm, x, x), x)
    assert [(c.implementation, c.reason) for c in choices] == [("toy", "adds 100"), ("xla", "it has no backward pass")]


SOFTSIGN = """
def _softsign(z):
    size = 1 + abs(z)
    return z / size, 1 / (size * size)

ACTIVATIONS["softsign"] = Activation(_softsign, costly=False)
"""
TRY_SOFTSIGN = """
import jax, numpy as np, jaxnorm as jn
x = np.random.default_rng(0).normal(size=(3, 37)).astype("float32")
for name in ("xla", "cpu"):
    with jn.use_implementation(name):
        assert abs(jn.layer_norm(x, activation="softsign") - jax.nn.soft_sign(jn.layer_norm(x))).max() < 1e-6
        assert jn.check_gradients(lambda x: jn.layer_norm(x, activation="softsign"), None, x)["x"] < 1e-5
"""


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is not a CPU")
def test_a_new_activation_takes_one_file(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "jaxnorm", ignore=shutil.ignore_patterns("__pycache__"))
    file = tmp_path / "jaxnorm/_math/activations.py"
    file.write_text(file.read_text("utf-8") + SOFTSIGN, "utf-8")
    subprocess.run([sys.executable, "-c", TRY_SOFTSIGN], cwd=tmp_path, check=True)


def test_the_kernels_vectors_support_all_that_a_formula_may_use():
    def members(protocol):
        return {name for name, value in vars(protocol).items() if getattr(value, "__module__", "") == Lanes.__module__}

    assert "__rsub__" in members(Lanes) <= set(vars(vector.Vector))
    assert "where" in members(Functions) <= set(vars(vector))


def test_a_new_norm_is_not_checked_against_its_own_rule():
    def max_norm(x):
        return x / jnp.abs(x).max()

    def forgets_the_maximum(primals, tangents):
        return max_norm(*primals), tangents[0] / jnp.abs(primals[0]).max()

    wrong = jn.check_gradients(with_derivative(max_norm, forgets_the_maximum), None, X).pairs["arg0"]
    assert (wrong.odd_one_out, wrong.largest > 0.1) == ("backward", True)
    right = with_derivative(max_norm, lambda primals, tangents: jax.jvp(max_norm, primals, tangents))
    assert jn.check_gradients(right, None, X)["arg0"] < 1e-5


def test_a_misspelt_field_of_a_kernel_does_not_compile():
    variant = Variant("forward", next(iter(Family)))
    compile_kernel = numba.cfunc(numba.int64(CallType(variant)), **OPTIONS)
    compile_kernel(lambda call: call.plan.rows)
    with pytest.raises(numba.TypingError, match="rowz"):
        compile_kernel(lambda call: call.plan.rowz)
