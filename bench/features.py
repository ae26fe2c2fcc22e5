"""The remaining functions, each against the plain `jax.numpy` that a user would write in its place."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from bench.cases import three_sizes
from bench.measure import compare, record
from jaxnorm._timing import race, training_step

AXES = (0, 1)


def _standardize(x, axis=AXES):
    return jax.nn.standardize(x, axis, epsilon=1e-5)


def _rms(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def fit_and_apply(fit):
    return lambda x: fit(x)(x)


def _robust(x):
    low, median, high = jnp.nanpercentile(x, jnp.array([25, 50, 75]), AXES)
    return (x - median) / (high - low)


TRAINED = {
    "moments": (lambda x: ((m := jn.moments(x, axis=AXES)).mean, m.var), lambda x: (x.mean(AXES), x.var(AXES))),
    "normalize, axes 0 and 2": (partial(jn.normalize, axis=(0, 2)), partial(_standardize, axis=(0, 2))),
    "add_rms_norm": (lambda x: jn.add_rms_norm(x, x[::-1]), lambda x: (_rms(x + x[::-1]), x + x[::-1])),
    "layer_norm, adaLN": (
        lambda x: jn.layer_norm(x, x[:, :1], x[:, 1:2]),
        lambda x: _standardize(x, -1) * x[:, :1] + x[:, 1:2],
    ),
    "unit_norm": (jn.unit_norm, lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)),
    "weight_standardization": (jn.weight_standardization, _standardize),
    "weight_norm": (jn.weight_norm, lambda x: x * jax.lax.rsqrt(jnp.sum(x * x, AXES) + 1e-12)),
}
FITTED = {
    "zscore": (fit_and_apply(jn.scalers.zscore), lambda x: (x - jnp.nanmean(x, AXES)) / jnp.nanstd(x, AXES)),
    "minmax": (
        fit_and_apply(jn.scalers.minmax),
        lambda x: (x - (low := jnp.nanmin(x, AXES))) / (jnp.nanmax(x, AXES) - low),
    ),
    "robust": (fit_and_apply(jn.scalers.robust), _robust),
}


def features(wanted):
    for shape in three_sizes((20, 150, 200)):
        x = jax.random.normal(jax.random.key(0), shape)
        for name, pair in (TRAINED | FITTED).items():
            if wanted(case := f"{name} {'×'.join(map(str, shape))}"):
                functions = dict(zip(("jaxnorm", "jax.numpy"), pair, strict=True))
                yield record(case, "eager forward", race({k: partial(f, x) for k, f in functions.items()}, 0.2, 3))
                if name in FITTED:
                    yield record(
                        case, "jit forward", race({k: partial(jax.jit(f), x) for k, f in functions.items()}, 0.3, 3)
                    )
                else:
                    steps = {k: training_step(f) for k, f in functions.items()}
                    yield record(case, "jit step", compare(steps, pair[0](x), x, seconds=0.3))


class _PlainNnx(nnx.Module):
    def __init__(self, mean, std):
        self.mean, self.std = nnx.Variable(mean), nnx.Variable(std)

    def __call__(self, x):
        return (x - self.mean[...]) / self.std[...]


class _PlainLinen(nn.Module):
    def __call__(self, x):
        return (x - self.get_variable("scalers", "mean")) / self.get_variable("scalers", "std")


def scale_layers(wanted):
    """A `Scale` layer with a z-score, against a layer that holds a mean and a deviation."""
    for shape in (1, 17), (256, 48), (20000, 200):
        if not wanted(case := f"Scale {'×'.join(map(str, shape))}"):
            continue
        x, data = (jax.random.normal(jax.random.key(0), (rows, shape[1])) for rows in (shape[0], 500))
        scaler, plain = jn.scalers.zscore(data), {"mean": data.mean(0), "std": data.std(0)}
        modules = {"jaxnorm": jaxnorm.linen.Scale(scaler), "jax.numpy": _PlainLinen()}
        variables = {"jaxnorm": modules["jaxnorm"].init(jax.random.key(0), x), "jax.numpy": {"scalers": plain}}
        layers = {"jaxnorm": jaxnorm.nnx.Scale(scaler), "jax.numpy": _PlainNnx(**plain)}
        for what, calls in {
            "nnx, eager": {name: partial(layer, x) for name, layer in layers.items()},
            "nnx, jit": {name: partial(nnx.jit(type(layer).__call__), layer, x) for name, layer in layers.items()},
            "linen, eager": {name: partial(module.apply, variables[name], x) for name, module in modules.items()},
            "linen, jit": {
                name: partial(jax.jit(module.apply), variables[name], x) for name, module in modules.items()
            },
        }.items():
            yield record(case, what, race(calls, 0.3))
