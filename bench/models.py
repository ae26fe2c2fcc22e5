"""Whole models with jaxnorm's layers, with Flax's, and with no normalization."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm.linen
import jaxnorm.nnx
from bench import networks
from bench.measure import compare, on_cpu, record
from bench.networks import Layers, Network

# "jaxnorm" changes only the import. "fused" also passes `activation`, `shortcut` and `residual`.
CONTENDERS = {
    "jaxnorm": Layers(jaxnorm.linen),
    "fused": Layers(jaxnorm.linen, fused=True),
    "flax": Layers(nn),
    "no norm": Layers(None),
}
CPU = [
    Network(networks.mlp, (1, 27), 256),
    Network(networks.mlp, (128, 56), 320),
    Network(networks.mlp, (800, 32), 256),
    Network(networks.batch_mlp, (448, 36), 384),
    Network(networks.rnn, (150, 1, 24), 128),
    Network(networks.rnn, (96, 20, 24), 80),
    Network(networks.lstm, (64, 12, 20), 112),
    Network(networks.basic_block, (20, 16, 16, 48), 48, depth=2),
    Network(networks.bottleneck, (10, 14, 14, 256), 256, depth=2),
    Network(networks.transformer, (5, 144, 128), 128),
    Network(networks.llama, (2, 176, 256), 256),
    Network(networks.decode, (1, 1, 320), 320, depth=2),
    Network(networks.unet_block, (4, 20, 20, 128), 128),
]
# An MLP that predicts for a whole table at once. XLA treats these sizes differently, so they are reported apart.
TABLES = [
    Network(block, (rows, 30), width)
    for block in (networks.mlp, networks.rms_mlp)
    for rows, width in ((5000, 192), (10000, 256), (50000, 128), (24000, 384), (6000, 1024))
]
ACCELERATOR = [
    Network(networks.mlp, (4096, 256), 1024),
    Network(networks.lstm, (100, 64, 256), 512),
    Network(networks.basic_block, (256, 56, 56, 64), 64, depth=2),
    Network(networks.bottleneck, (128, 28, 28, 512), 512, depth=2),
    Network(networks.transformer, (16, 1024, 1024), 1024, depth=2),
    Network(networks.llama, (8, 1024, 2048), 2048, depth=2),
    Network(networks.decode, (16, 1, 2048), 2048, depth=4),
    Network(networks.unet_block, (32, 64, 64, 320), 320),
]


def _forward(model):
    return lambda variables, x: model.apply(variables, x, mutable="batch_stats")


def _step(model):
    """The loss's gradients and the new running statistics. The optimizer's work is the same for all, and left out.

    x gets a gradient too, as inside a deeper model. Otherwise "no norm" could skip the first layer's backward pass.
    """

    def loss(params, x, variables):
        y, stats = _forward(model)(variables | {"params": params}, x)
        return jnp.mean((y - 1) ** 2), stats

    return lambda variables, x: jax.grad(loss, (0, 1), has_aux=True)(variables["params"], x, variables)


def programs(network, what, contenders=CONTENDERS):
    """Each contender's function of its variables and x, and those arguments."""
    dtype = "float32" if on_cpu() else "bfloat16"
    x, functions, arguments, drawn = jax.random.normal(jax.random.key(0), network.shape, dtype), {}, {}, {}
    for name, layers in contenders.items():
        model = network.module(layers._replace(dtype=dtype, training=what != "inference"))
        functions[name] = _step(model) if what == "step" else _forward(model)
        arguments[name] = _random_variables(model, x, drawn), x
    return functions, arguments


def _random_variables(model, x, drawn):
    """Contenders share the arrays in `drawn`, since an array's place in memory changes the time by a few percent."""

    def draw(path, kind):
        if path not in drawn:
            noise, name = np.random.default_rng(len(drawn)).normal(size=kind.shape), path[-1].key
            spread = (kind.shape[-1] / kind.size) ** 0.5 if name == "kernel" else 0.1
            drawn[path] = jnp.asarray(spread * noise + (name in ("scale", "var")), kind.dtype)
        return drawn[path]

    return jax.tree.map_with_path(draw, jax.eval_shape(model.init, jax.random.key(0), x))


def passes(network):
    """Only batch norm has an inference pass that differs from its forward pass. Decoding is never trained."""
    if network.block is networks.decode:
        return ["forward"]
    has_batch_norm = network.block in (networks.batch_mlp, networks.basic_block, networks.bottleneck)
    return ["forward", "step"] + ["inference"] * has_batch_norm


def models(wanted):
    for network in filter(wanted, CPU if on_cpu() else ACCELERATOR):
        for what in passes(network):
            functions, arguments = programs(network, what)
            yield record(network, what, compare(functions, seconds=4 if what == "step" else 2, **arguments))


def tables(wanted):
    for network in filter(wanted, TABLES):
        functions, arguments = programs(network, "forward")
        yield record(network, "forward", compare(functions, seconds=2, **arguments))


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
