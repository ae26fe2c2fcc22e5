"""What can be checked of the GPU kernels without a card: lowering, values in Pallas's interpreter, and their choice."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from bench.card.cases import ON_A_CARD, has_kernel
from jaxnorm._functions.normalize import Options, Sets, prepare
from jaxnorm._kernels import gpu
from jaxnorm._kernels.backend import Site
from jaxnorm._kernels.gpu import verdicts
from jaxnorm._kernels.gpu.cut import WIDEST, backward_blocks, cut_for
from jaxnorm._math import norm as formulas
from jaxnorm._math.operands import BackwardInputs
from tests.oracle import EPSILON, FIVE, Norm, assert_close, normal, plain, step, true_step

pytestmark = pytest.mark.usefixtures("quick_compiles")

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need JAX 0.11.2")
LAYER, RMS, *_ = FIVE


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def abstract(shape, dtype):
    return [jax.ShapeDtypeStruct(shape, dtype)] * 2 + [jax.ShapeDtypeStruct(shape[-1:], "float32")] * 2


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("case", filter(has_kernel, ON_A_CARD), ids=str)
def test_kernels_lower_for_cuda(case):
    forward = partial(Norm(case.norm), activation=case.activation)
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


@needs_mosaic
@pytest.mark.parametrize("devices", [1, 4])
def test_kernels_lower_on_an_explicit_mesh(devices):
    mesh = jax.make_mesh((devices,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:devices])
    with jax.set_mesh(mesh), jn.use_implementation("gpu"):
        x, scale = jax.device_put(jnp.ones((64, 256)), jax.P("data")), jnp.ones(256)
        assert lowered(partial(step, LAYER), x, x, scale, scale).count("@mosaic_gpu") == 2


@pytest.mark.parametrize("itemsize", [2, 4])
def test_every_width_is_cut_with_little_overlap_and_few_partial_sums(itemsize):
    for width in range(1, WIDEST + 1):
        cut = cut_for(width, itemsize)
        assert width <= cut.columns <= 1.125 * width or (width >= 64 and cut.columns <= 1.2 * width)
        if width >= 64:
            blocks = backward_blocks(cut, 1, 4096, itemsize, statistics=3, parameters=2)
            assert 16 * blocks * width + 24 * 4096 <= 0.09 * (5 * 4096 * width * itemsize)
    assert [cut_for(width, itemsize).columns for width in (1280, 5120)] == [1280, 5120]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("norm", FIVE, ids=str)
def test_auto_takes_the_xla_path_on_accelerators(norm, platform):
    assert "custom_call" not in lowered(partial(step, norm), *abstract((8, 256, 128), "bfloat16"), platform=platform)


def stored_run(card="Some card", revision=verdicts.REVISION, passed=True, **changes):
    kind = verdicts.Kind(True, "bfloat16", "bfloat16", 1024, True, None, False)._asdict()
    trial = {"kind": kind, "training": True, "elements": 4096 * 1024, "right": True, "lead": 1.3}
    run = {"device": card, "revision": revision, "sanitizer": {"passed": passed}, "trials": [trial, trial | changes]}
    return json.dumps(run)


@needs_mosaic
@pytest.mark.parametrize(
    ("run", "call", "kernels"),
    [
        (stored_run(), (LAYER, (4096, 1024), "bfloat16"), 2),
        (stored_run(), (LAYER, (8, 1000, 768), "bfloat16"), 2),
        (stored_run(), (LAYER, (512, 1024), "bfloat16"), 0),
        (stored_run(), (LAYER, (4096, 2048), "bfloat16"), 0),
        (stored_run(), (LAYER, (4096, 1023), "bfloat16"), 0),
        (stored_run(), (LAYER, (4096, 1024), "float32"), 0),
        (stored_run(), (RMS, (4096, 1024), "bfloat16"), 0),
        (stored_run(card="Another card"), (LAYER, (4096, 1024), "bfloat16"), 0),
        (stored_run(revision=0), (LAYER, (4096, 1024), "bfloat16"), 0),
        (stored_run(passed=False), (LAYER, (4096, 1024), "bfloat16"), 0),
        (stored_run(right=False), (LAYER, (4096, 1024), "bfloat16"), 0),
        (stored_run(lead=1.01), (LAYER, (4096, 1024), "bfloat16"), 0),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_auto_takes_a_kernel_only_where_a_stored_run_shows_it_right_and_faster(monkeypatch, run, call, kernels):
    monkeypatch.setattr(verdicts, "card_here", lambda: "Some card")
    monkeypatch.setattr(verdicts, "stored_trials", partial(verdicts.trials_of, run))
    norm, shape, dtype = call
    dy, *args = abstract(shape, dtype)
    assert lowered(partial(step, norm), dy, *args).count("@mosaic_gpu") == kernels
    assert "@mosaic_gpu" not in lowered(lambda *args: norm(*args), *args)  # Inference needs a trial of its own.


def test_the_stored_runs_can_be_read():
    assert verdicts.stored_trials("A card that nobody has") == []


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_other_function_lowers(platform):
    def everything(x):
        stats = jn.moments(x, axis=0).merge(jn.moments(x, axis=0, mask=x > 0))
        fits = [
            getattr(jn.scalers, name)
            for name in (
                "zscore",
                "minmax",
                "meannorm",
                "maxabs",
                "robust",
                "log",
                "clip",
                "whiten",
                "quantile",
                "power",
            )
        ]
        results = [fit(x)(x) for fit in fits] + [jn.normalize(x, axis=(0, 1)), jn.batch_norm(x, stats=stats)]
        results += [
            jn.scalers.running(x[0]).update(x),
            jn.scalers.whiten(x, method="pca"),
            jn.scalers.robust(x).update(x),
        ]
        results += [f(x) for f in (jn.unit_norm, jn.local_response_norm, jn.weight_norm, jn.weight_standardization)]
        results += [jn.add_layer_norm(x, x), jn.add_rms_norm(x, x), jn.backward.normalize(x, x, axis=0)]
        results += [jn.decorrelated_batch_norm(x, method=method) for method in ("zca", "newton")]
        return sum(leaf.sum() for leaf in jax.tree.leaves(results))

    assert "jaxnorm_cpu" not in lowered(jax.grad(everything), jnp.ones((300, 8)), platform=platform)


def test_a_refusal_gives_its_reason():
    with jn.use_implementation("gpu"), pytest.raises(NotImplementedError, match=r"channels last|need JAX"):
        lowered(Norm("group", first=True), jnp.ones((2, 8, 64)), jnp.ones(8))
    with jn.use_implementation("gpu"), pytest.raises(NotImplementedError, match=r"up to 16384|need JAX"):
        lowered(LAYER, jnp.ones((2, 16385)))


@pytest.fixture
def interpret(monkeypatch, capfd):
    """Runs both kernels in the interpreter, whose effects cannot pass through a primitive."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxnorm._kernels.gpu import tile

    # The interpreter cannot reshape a reference, so here the value is reshaped.
    monkeypatch.setattr(tile.Tile, "load_folded", lambda self, ref: ref[...].reshape(self.shape).astype("float32"))
    monkeypatch.setattr(tile.Tile, "store_folded", lambda _, ref, value: tile.store(ref, value.ravel()))

    def run(dy, x, scale, bias, center=True, activation=None, residual=None, d_summed=None):
        with jn.use_implementation("gpu"):
            sets, options = Sets((x.ndim - 1,), None, center), Options(EPSILON, activation=activation)
            spec, inputs = prepare(x, sets, scale, bias if center else None, options, residual)
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
            outputs = gpu.forward(spec._replace(for_backward=True), inputs, Site("cuda")).result
            operands = BackwardInputs(formulas.save(inputs, outputs), dy, d_summed)
            gradients = jax.block_until_ready(gpu.backward(spec, operands, Site("cuda")).result)
        assert "RACE" not in capfd.readouterr().out
        return outputs, gradients

    return run


@needs_mosaic
@pytest.mark.parametrize(
    ("norm", "shape", "dtype", "activation"),
    [
        (LAYER, (11, 64), "float32", None),
        (LAYER, (1, 100), "float32", None),
        (LAYER, (70, 201), "float32", "gelu"),
        (LAYER, (3, 1500), "bfloat16", None),
        (LAYER, (3, 8200), "float32", None),
        (RMS, (9, 384), "float16", None),
        pytest.param(RMS, (45, 2051), "bfloat16", "gelu_exact", marks=pytest.mark.slow),
        pytest.param(LAYER, (2, 16383), "float32", "leaky_relu", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_values_in_the_interpreter(interpret, norm, shape, dtype, activation):
    dy, x, scale, bias = norm.arrays(shape, dtype)
    x += 1e6 * (dtype == "float32")
    outputs, found = interpret(dy, x, scale, bias, norm is LAYER, activation)
    want = true_step(partial(norm.reference, activation=activation), dy, x, scale, bias)
    assert_close((outputs.y, found.x), want[:2], max(1e-5, float(jnp.finfo(dtype).eps) / 2))
    assert_close((found.scale[0], 0 * bias if found.bias is None else found.bias[0]), want[2:])


@needs_mosaic
@pytest.mark.parametrize("width", [41, 1800])
def test_hard_numbers_in_the_interpreter(interpret, width):
    rows = [np.full(width, 1234567.9), np.full(width, -3e30), np.r_[1e4, normal(width - 1)], 1e15 * normal(width)]
    x, ones = jnp.array([*rows, 3e20 * normal(width)], "float32"), jnp.ones(width)
    y = interpret(x * 0, x, ones, 0 * ones)[0].y
    assert not y[:2].any()
    assert_close(y[2:4], plain(np.float64(x[2:4]), axis=-1))
    assert np.isnan(y[4]).all()


@needs_mosaic
def test_residual_and_per_sample_parameters_in_the_interpreter(interpret):
    (dy, d_total, x, residual), (scale, bias) = jnp.asarray(normal(4, 2, 9, 100)), normal(2, 2, 1, 100, seed=1)
    outputs, found = interpret(dy, x, scale, bias, residual=residual, d_summed=d_total)
    want = true_step(lambda x, *p: (plain(x, *p, axis=-1, xp=jnp), x), (dy, d_total), x + residual, scale, bias)
    assert_close([outputs.y, outputs.summed, found.x, found.scale, found.bias], want)
