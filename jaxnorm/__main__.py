"""`python -m jaxnorm`: each norm's implementation, gradient error and speed on this device."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

import flax.linen
import jax
import numpy as np

import jaxnorm as jn
import jaxnorm.linen
from jaxnorm._timing import race, training_step

_TOKENS, _IMAGES = (16, 128, 768), (16, 32, 32, 128)
_TOLERANCE = 1e-4
_LAYERS = {
    "BatchNorm": _IMAGES,
    "LayerNorm": _TOKENS,
    "RMSNorm": _TOKENS,
    "GroupNorm": _IMAGES,
    "InstanceNorm": _IMAGES,
}


def _forward(library: ModuleType, name: str) -> Callable[..., jax.Array]:
    layer = getattr(library, name)(**({"use_running_average": False} if name == "BatchNorm" else {}))

    def forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return layer.apply({"params": {"scale": scale, "bias": bias}}, x, mutable="batch_stats")[0]

    return forward


def _report(name: str, shape: tuple[int, ...]) -> bool:
    """Print one row, and say whether the gradients are right."""
    random = np.random.default_rng(0)
    dy, *args = (jax.device_put(random.standard_normal(s, np.float32)) for s in (shape, shape, shape[-1], shape[-1]))
    forward = _forward(jaxnorm.linen, name)
    ours, theirs = jax.jit(training_step(forward)), jax.jit(training_step(_forward(flax.linen, name)))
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


def main() -> None:
    print(f"jaxnorm on {jax.devices()[0].device_kind}, JAX {jax.__version__}, Flax {flax.__version__}")
    print(f"{'norm':14}{'float32 input':20}{'implementation':16}{'gradient error':16}forward + backward", flush=True)
    failed = [name for name, shape in _LAYERS.items() if not _report(name, shape)]
    if failed:
        sys.exit(f"The gradient error is above {_TOLERANCE} for {', '.join(failed)}.")


if __name__ == "__main__":
    main()
