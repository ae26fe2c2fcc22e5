"""Whole training steps, with jaxnorm's layers, with Flax's, and with no normalization."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxnorm.linen
import jaxnorm.nnx
from bench.measure import compare, on_cpu, record


def norm_factory(library, fused, dtype):
    """A factory of a layer with the activation after it, which is part of the layer only if `fused`."""

    def norm(name, activation=None, **options):
        if fused:
            return getattr(library, name)(dtype=dtype, activation=activation, **options)
        layer = (lambda x: x) if library is None else getattr(library, name)(dtype=dtype, **options)
        return layer if activation is None else lambda x: getattr(nn, activation)(layer(x))

    return norm


def resnet(x, norm, dtype, width):
    x = nn.Conv(width, (3, 3), dtype=dtype)(x)
    for stage in (1, 2):
        x = shortcut = nn.Conv(stage * width, (1, 1), stage, dtype=dtype)(x)
        for activation in ("relu", None):
            x = nn.Conv(stage * width, (3, 3), use_bias=False, dtype=dtype)(x)
            x = norm("BatchNorm", activation, use_running_average=False)(x)
        x = nn.relu(x + shortcut)
    return x.mean((1, 2))


def transformer(x, norm, dtype, width):
    for _ in range(2):
        x += nn.MultiHeadDotProductAttention(width // 64, dtype=dtype)(norm("LayerNorm")(x))
        x += nn.Dense(width, dtype=dtype)(nn.gelu(nn.Dense(4 * width, dtype=dtype)(norm("LayerNorm")(x))))
    return norm("LayerNorm")(x)


def unet_block(x, norm, dtype, width):
    h = x
    for _ in range(2):
        h = nn.Conv(width, (3, 3), dtype=dtype)(norm("GroupNorm", "silu")(h))
    return x + h


def _training_step(body, library, fused, dtype, width, x):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(10)(body(x, norm_factory(library, fused, dtype), dtype, width))

    variables = jax.jit(Model().init)(jax.random.key(0), x)

    def step(variables, x):
        def loss(params):
            y, stats = Model().apply(variables | {"params": params}, x, mutable="batch_stats")
            return jnp.mean((y - 1) ** 2), stats

        gradients, stats = jax.grad(loss, has_aux=True)(variables["params"])
        return jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], gradients), stats

    return step, variables


def models(wanted):
    """One step of gradient descent. "jaxnorm" changes only the import; "fused" also passes `activation`."""
    small = [(resnet, (32, 32, 32, 3), 16), (transformer, (8, 128, 128), 128), (unet_block, (4, 32, 32, 64), 64)]
    large = [
        (resnet, (256, 56, 56, 3), 64),
        (transformer, (16, 1024, 1024), 1024),
        (unet_block, (32, 64, 64, 320), 320),
    ]
    dtype = "float32" if on_cpu() else "bfloat16"
    for body, shape, width in small if on_cpu() else large:
        case = f"{body.__name__} {'×'.join(map(str, shape))}"
        if wanted(case):
            x, steps, states = jax.random.normal(jax.random.key(0), shape, dtype), {}, {}
            for name, library in (
                ("jaxnorm", jaxnorm.linen),
                ("fused", jaxnorm.linen),
                ("flax", nn),
                ("no norm", None),
            ):
                step, states[name] = _training_step(body, library, name == "fused", dtype, width, x)
                steps[name] = lambda states, x, step=step, name=name: step(states[name], x)
            yield record(case, "step", compare(steps, states, x, seconds=4))


def folding(wanted):
    """Inference with the pretrained ResNet-18, which this downloads, after and before `fold`."""
    from bench.resnet18 import ResNet18, download

    for batch in (1, 16):
        if wanted(case := f"resnet18 {batch}×224×224×3"):
            model, x = ResNet18(download()), jax.random.normal(jax.random.key(0), (batch, 224, 224, 3))
            model.eval()
            calls = dict.fromkeys(("jaxnorm", "unfolded"), lambda model, x: model(x))
            yield record(
                case, "inference", compare(calls, model, x, seconds=4, jaxnorm=(jaxnorm.nnx.fold(model, x), x))
            )
