"""`python -m jaxnorm`: each norm's implementation, gradient error and speed on this device."""

import functools
import sys

import flax.linen
import jax

import jaxnorm as jn
import jaxnorm.linen
from jaxnorm._commands.contenders import Case, arrays, layer_options, linen_forward
from jaxnorm._timing import race, training_step

_TOKENS, _IMAGES = (16, 128, 768), (16, 32, 32, 128)
_TOLERANCE = 1e-4
_CASES = [
    Case("batch", _IMAGES),
    Case("layer", _TOKENS),
    Case("rms", _TOKENS),
    Case("group", _IMAGES),
    Case("instance", _IMAGES),
]


def _report(case: Case) -> bool:
    """Print one row, and say whether the gradients are right."""
    (dy, *args), name, shape = arrays(case), layer_options(case, ours=True)[0], case.shape
    forward = linen_forward(case._replace(dtype=None), jaxnorm.linen)  # type: ignore[arg-type]  # The reference is wider.
    ours, theirs = jax.jit(training_step(forward)), jax.jit(training_step(linen_forward(case, flax.linen)))
    used = "+".join(sorted({choice.implementation for choice in jn.explain(training_step(forward), dy, *args)}))
    reference = "float32" if jax.default_backend() == "tpu" else "float64"
    # Finite differences call the layer a thousand times, so they get a corner of the input.
    corner = args[0][(slice(4),) * (len(shape) - 1)]
    checks = [
        jn.check_gradients(forward, lambda *a: ours(*a)[1], *args, dtype=reference, finite_differences=False),
        jn.check_gradients(jax.jit(forward), None, corner, *args[1:], dtype=reference),
    ]
    worst = max(checks, key=lambda errors: max(errors.values()))
    error = max(worst.values())
    times = race({"ours": functools.partial(ours, dy, *args), "flax": functools.partial(theirs, dy, *args)})
    speed = f"{times['ours'] * 1e3:.2f} ms, {times['flax'] / times['ours']:.1f}x Flax"
    print(f"{name:14}{shape!s:20}{used:16}{error:<16.1e}{speed}", flush=True)
    if error > _TOLERANCE:
        print(worst, flush=True)
    return error <= _TOLERANCE


def self_check() -> None:
    print(f"jaxnorm on {jax.devices()[0].device_kind}, JAX {jax.__version__}, Flax {flax.__version__}")
    print(f"{'norm':14}{'float32 input':20}{'implementation':16}{'gradient error':16}forward + backward", flush=True)
    failed = [f"{case.norm} norm" for case in _CASES if not _report(case)]
    if failed:
        sys.exit(f"The gradient error is above {_TOLERANCE} for {', '.join(failed)}.")
