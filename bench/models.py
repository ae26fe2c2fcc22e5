"""Whole training steps, with jaxnorm's layers, with Flax's, and with no normalization."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxnorm.linen
from bench.measure import compare, on_cpu, record


def _norms(library, dtype):
    """A layer factory. Only the import differs, so the activations stay outside the layers."""

    def norm(name, **options):
        return (lambda x: x) if library is None else getattr(library, name)(dtype=dtype, **options)

    return norm


def resnet(x, norm, dtype, width):
    x = nn.Conv(width, (3, 3), dtype=dtype)(x)
    for stage in (1, 2):
        x = shortcut = nn.Conv(stage * width, (1, 1), stage, dtype=dtype)(x)
        for last in (False, True):
            x = norm("BatchNorm", use_running_average=False)(nn.Conv(stage * width, (3, 3), use_bias=False, dtype=dtype)(x))
            x = nn.relu(x + shortcut if last else x)
    return x.mean((1, 2))


def transformer(x, norm, dtype, width):
    for _ in range(2):
        x += nn.MultiHeadDotProductAttention(width // 64, dtype=dtype)(norm("LayerNorm")(x))
        x += nn.Dense(width, dtype=dtype)(nn.gelu(nn.Dense(4 * width, dtype=dtype)(norm("LayerNorm")(x))))
    return norm("LayerNorm")(x)


def unet_block(x, norm, dtype, width):
    h = x
    for _ in range(2):
        h = nn.Conv(width, (3, 3), dtype=dtype)(nn.silu(norm("GroupNorm")(h)))
    return x + h


def _training_step(body, library, dtype, width, x):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(10)(body(x, _norms(library, dtype), dtype, width))

    variables = jax.jit(Model().init)(jax.random.key(0), x)

    def step(variables, x):
        def loss(params):
            y, stats = Model().apply(variables | {"params": params}, x, mutable="batch_stats")
            return jnp.mean((y - 1) ** 2), stats

        gradients, stats = jax.grad(loss, has_aux=True)(variables["params"])
        return jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], gradients), stats

    return step, variables


def models(wanted):
    """One step of gradient descent."""
    small = [(resnet, (32, 32, 32, 3), 16), (transformer, (8, 128, 128), 128), (unet_block, (4, 32, 32, 64), 64)]
    large = [(resnet, (256, 56, 56, 3), 64), (transformer, (16, 1024, 1024), 1024), (unet_block, (32, 64, 64, 320), 320)]
    dtype = "float32" if on_cpu() else "bfloat16"
    for body, shape, width in small if on_cpu() else large:
        case = f"{body.__name__} {'×'.join(map(str, shape))}"
        if wanted(case):
            x, steps, states = jax.random.normal(jax.random.key(0), shape, dtype), {}, {}
            for name, library in (("jaxnorm", jaxnorm.linen), ("flax", nn), ("no norm", None)):
                step, states[name] = _training_step(body, library, dtype, width, x)
                steps[name] = lambda states, x, step=step, name=name: step(states[name], x)
            yield record(case, "step", compare(steps, states, x, seconds=4))
