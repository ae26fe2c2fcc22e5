"""The largest error of one set's float32 output against float64, in layer norm and in batch norm."""

import importlib.util

import flax.linen as nn
import numpy as np

import jaxnorm as jn
from bench.measure import record

NOISE = np.random.default_rng(0).normal(size=2**24 + 2**20)
SETS = {
    "N(0, 1)": NOISE[:4096],
    "1e3 + N(0, 1)": 1e3 + NOISE[:4096],
    "1e6 + N(0, 1)": 1e6 + NOISE[:4096],
    "1234567.9, 255 times": np.full(255, 1234567.9),
    "1e4, then N(0, 1)": np.r_[1e4, NOISE[:4095]],
    "1e19 · N(0, 1)": 1e19 * NOISE[:4096],
    "17.8 million of 3 + N(0, 1)": 3 + NOISE,
}
PLAIN = {"epsilon": 1e-5, "use_scale": False, "use_bias": False}


def _norms():
    """Each takes two sets: as rows for layer norm, and as columns for batch norm."""
    layer = {"jaxnorm": lambda x: jn.layer_norm(x, epsilon=1e-5)}
    batch = {"jaxnorm": lambda x: jn.batch_norm(x)[0]}
    for name, options in {"flax": PLAIN, "flax, use_fast_variance=False": PLAIN | {"use_fast_variance": False}}.items():
        layer[name] = lambda x, options=options: nn.LayerNorm(**options).apply({}, x)
        batch[name] = lambda x, options=options: nn.BatchNorm(False, **options).apply({}, x, mutable=True)[0]
    if importlib.util.find_spec("torch"):
        import torch

        layer["torch"] = lambda x: torch.nn.functional.layer_norm(torch.tensor(x), x.shape[1:])
        batch["torch"] = lambda x: torch.nn.functional.batch_norm(torch.tensor(x), None, None, training=True)
    return ("layer norm", 0, layer), ("batch norm", 1, batch)


def accuracy(wanted):
    for case in filter(wanted, SETS):
        values = np.float32(SETS[case])
        exact = np.float64(values) - np.float64(values).mean()
        exact /= np.sqrt(exact.var() + 1e-5)
        for what, axis, norms in _norms():
            x = np.stack([values, values], axis)
            errors = {name: float(abs(np.asarray(norm(x)).take(0, axis) - exact).max()) for name, norm in norms.items()}
            yield record(case, what, errors, "error")
