"""What can be checked of the accelerator paths without one: lowering, and values in Pallas's interpreter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from bench.cases import ACCELERATOR
from jaxnorm import _core, _kernels
from jaxnorm._kernels import gpu
from jaxnorm._primitives import norm as primitives
from tests.oracle import EPSILON, FIVE, Norm, assert_close, normal, plain, step, true_step

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the GPU kernels need JAX 0.12.1")
LAYER, RMS, _, _, INSTANCE = FIVE


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def abstract(shape, dtype):
    return [jax.ShapeDtypeStruct(shape, dtype)] * 2 + [jax.ShapeDtypeStruct(shape[-1:], "float32")] * 2


@needs_mosaic
@pytest.mark.parametrize("case", [case for case in ACCELERATOR if case.norm not in ("batch", "local")], ids=str)
def test_kernels_lower_for_cuda(case):
    forward = partial(Norm(case.norm, groups=case.groups), activation=case.activation)
    with jn.use_implementation("gpu"):
        assert lowered(partial(step, forward), *abstract(case.shape, case.dtype)).count("@mosaic_gpu") == 2


@needs_mosaic
@pytest.mark.parametrize("width", [3, 65, 127, 768, 1025, 8200])
def test_fused_rows_lower_for_cuda(width):
    x, _, bias, _ = abstract((3, 301, width), "bfloat16")
    scale = jax.ShapeDtypeStruct((3, 1, width), "float32")
    with jn.use_implementation("gpu"):
        text = lowered(partial(step, partial(jn.add_layer_norm, activation="gelu")), (x, x), x, x, scale, bias)
    assert text.count("@mosaic_gpu") == 2


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_auto_takes_the_xla_path_on_accelerators(norm, platform):
    assert "custom_call" not in lowered(partial(step, norm), *abstract((8, 256, 128), "bfloat16"), platform=platform)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_other_function_lowers(platform):
    def everything(x):
        stats = jn.moments(x, axis=0).merge(jn.moments(x, axis=0, mask=x > 0))
        fits = [
            getattr(jn.scalers, name)
            for name in ("zscore", "minmax", "meannorm", "maxabs", "robust", "log", "clip", "whiten")
        ]
        results = [fit(x)(x) for fit in fits] + [jn.normalize(x, axis=(0, 1)), jn.batch_norm(x, stats=stats)]
        results += [f(x) for f in (jn.unit_norm, jn.local_response_norm, jn.weight_norm, jn.weight_standardization)]
        results += [jn.add_layer_norm(x, x), jn.add_rms_norm(x, x), jn.backward.normalize(x, x, axis=0)]
        results += [jn.decorrelated_batch_norm(x, method=method) for method in ("zca", "newton")]
        return sum(leaf.sum() for leaf in jax.tree.leaves(results))

    assert "jaxnorm_cpu" not in lowered(jax.grad(everything), jnp.ones((300, 8)), platform=platform)


def test_a_refusal_gives_its_reason():
    with jn.use_implementation("gpu"), pytest.raises(NotImplementedError, match=r"channels last|need JAX"):
        lowered(Norm("group", first=True), jnp.ones((2, 8, 64)), jnp.ones(8))


@pytest.fixture
def interpret(monkeypatch):
    """Runs a norm's two GPU kernels in the interpreter, whose effects cannot pass through a primitive."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def kernel(operation, spec, a):
        return gpu.kernel(operation.name, spec, a, operation.results(spec, a))[0](spec, a)

    def run(function, cotangents, *args):
        calls = []
        monkeypatch.setattr(
            _core, "_forward", lambda *call: calls.append(call) or dict.fromkeys(("y", "total"), call[1]["x"])
        )
        with jax.disable_jit(), _kernels.selected("gpu"):
            function(*args)
        ((spec, a),) = calls
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            out = kernel(primitives.forward, spec, a)
            kept = {name: value for name, value in (a | out).items() if name not in ("y", "total", "residual")}
            kept |= {name: value.reshape(a["x"].shape) for name, value in cotangents.items()}
            return out | kernel(primitives.backward, spec, kept | {"x": out.get("total", a["x"])})

    return run


def flat(arrays):
    return [np.ravel(a) for a in arrays]


@needs_mosaic
@pytest.mark.parametrize(
    ("norm", "shape", "dtype", "activation"),
    [
        (LAYER, (11, 64), "float32", None),
        (LAYER, (1, 100), "float32", None),
        (LAYER, (70, 201), "float32", "gelu"),
        (LAYER, (3, 1500), "bfloat16", None),
        (LAYER, (2, 8200), "float32", None),
        (RMS, (9, 384), "float16", None),
        (Norm("group", groups=16), (2, 301, 160), "float32", "silu"),
        (Norm("group", groups=4), (2, 77, 64), "bfloat16", "relu"),
        (INSTANCE, (2, 600, 32), "float32", None),
    ],
    ids=str,
)
def test_values_in_the_interpreter(interpret, norm, shape, dtype, activation):
    dy, x, scale, bias = norm.arrays(shape, dtype)
    x += 1e6 * (dtype == "float32")
    out = interpret(partial(norm, activation=activation), {"d_y": dy}, x, scale, bias)
    want = true_step(partial(norm.reference, activation=activation), dy, x, scale, bias)
    assert_close(flat([out["y"], out["d_x"]]), flat(want[:2]), max(1e-5, float(jnp.finfo(dtype).eps) / 2))
    assert_close(flat([out["d_scale"], out.get("d_bias", 0 * bias)]), want[2:])


@needs_mosaic
def test_residual_and_per_sample_parameters_in_the_interpreter(interpret):
    (dy, d_total, x, residual), (scale, bias) = jnp.asarray(normal(4, 2, 9, 100)), normal(2, 2, 1, 100, seed=1)
    out = interpret(
        partial(jn.add_layer_norm, epsilon=EPSILON), {"d_y": dy, "d_total": d_total}, x, residual, scale, bias
    )
    want = true_step(lambda x, *p: (plain(x, *p, axis=-1, xp=jnp), x), (dy, d_total), x + residual, scale, bias)
    assert_close([out[name] for name in ("y", "total", "d_x", "d_scale", "d_bias")], want)
