"""Two models in the manner of JAX's model libraries. They know nothing of jaxnorm."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util


class ResidualBlock(nn.Module):
    features: int
    stride: int
    conv: Any
    norm: Any

    @nn.compact
    def __call__(self, x):
        y = nn.relu(self.norm(name="bn1")(self.conv(self.features, (3, 3), self.stride, 1, name="conv1")(x)))
        y = self.norm(name="bn2")(self.conv(self.features, (3, 3), 1, 1, name="conv2")(y))
        if self.stride > 1:
            x = self.norm(name="downsample_1")(self.conv(self.features, (1, 1), self.stride, name="downsample_0")(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, train=True):
        conv = partial(nn.Conv, use_bias=False)
        norm = partial(nn.BatchNorm, use_running_average=not train, momentum=0.9, axis_name=self.axis_name)
        x = nn.relu(norm(name="bn1")(conv(64, (7, 7), 2, 3, name="conv1")(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, i in np.ndindex(4, 2):
            x = ResidualBlock(64 << stage, 2 if stage and not i else 1, conv, norm, name=f"layer{stage + 1}_{i}")(x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def resnet_variables(weights):
    """From PyTorch's names and layouts."""
    flat = {}
    for name, array in weights.items():
        *path, last = name.replace(".0.", "_0.").replace(".1.", "_1.").split(".")
        if last.startswith("running_"):
            flat["batch_stats", *path, last.removeprefix("running_")] = array
        elif array.ndim > 1:
            flat["params", *path, "kernel"] = array.transpose(*range(2, array.ndim), 1, 0)
        elif array.ndim:
            flat["params", *path, "scale" if last == "weight" else last] = array
    return traverse_util.unflatten_dict(flat)


class RMSNorm(nnx.Module):
    def __init__(self, weight, eps):
        self.weight, self.eps = nnx.Param(weight), eps

    @jax.named_scope("rms_norm")
    def __call__(self, x):
        dtype, x = x.dtype, x.astype(jnp.float32)
        rms = jnp.sqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + self.eps)
        return self.weight[...] * (x / rms).astype(dtype)


class DecoderLayers(nnx.Module):
    """All layers, stacked for `scan`."""

    def __init__(self, config, weights):
        def stacked(name):
            return jnp.stack([weights[f"model.layers.{i}.{name}.weight"].T for i in range(config["num_hidden_layers"])])

        self.head, self.theta = config["hidden_size"] // config["num_attention_heads"], config["rope_theta"]
        self.q, self.k, self.v, self.o = (nnx.Param(stacked(f"self_attn.{name}_proj")) for name in "qkvo")
        self.gate, self.up, self.down = (nnx.Param(stacked(f"mlp.{name}_proj")) for name in ("gate", "up", "down"))
        self.before_attention = RMSNorm(stacked("input_layernorm"), config["rms_norm_eps"])
        self.before_mlp = RMSNorm(stacked("post_attention_layernorm"), config["rms_norm_eps"])

    def rotated(self, x):
        angles = jnp.arange(x.shape[1])[:, None, None] * self.theta ** -(jnp.arange(0, self.head, 2) / self.head)
        (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def __call__(self, x):
        h = self.before_attention(x)
        q, k, v = ((h @ w[...]).reshape(*x.shape[:2], -1, self.head) for w in (self.q, self.k, self.v))
        mixed = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        x = x + mixed.reshape(x.shape) @ self.o[...]
        h = self.before_mlp(x)
        return x + (nnx.silu(h @ self.gate[...]) * (h @ self.up[...])) @ self.down[...]


class Decoder(nnx.Module):
    def __init__(self, config, weights):
        self.embedding = nnx.Param(jnp.asarray(weights["model.embed_tokens.weight"]))
        self.layers = DecoderLayers(config, weights)
        self.norm = RMSNorm(jnp.asarray(weights["model.norm.weight"]), config["rms_norm_eps"])

    def __call__(self, tokens):
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(self.embedding[...][tokens], self.layers)
        return self.norm(x) @ self.embedding[...].T
