"""Whole models, written once for Flax's norms, for jaxnorm's, and for no norm at all."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp


class Layers(NamedTuple):
    """Makes a model's layers. Only `fused` norms take over the activation, the shortcut and the residual."""

    library: ModuleType | None  # With None there is no norm.
    fused: bool = False
    dtype: str = "float32"
    training: bool = True

    def norm(self, name, x, activation=None, shortcut=None):
        options = {"dtype": self.dtype} | ({"use_running_average": not self.training} if name == "BatchNorm" else {})
        if self.fused:
            return getattr(self.library, name)(activation=activation, **options)(x, shortcut=shortcut)
        y = x if self.library is None else getattr(self.library, name)(**options)(x)
        y = y if shortcut is None else y + shortcut
        return y if activation is None else getattr(nn, activation)(y)

    def add_and_norm(self, name, x, residual):
        """The norm of the sum, and the sum."""
        if self.fused:
            return getattr(self.library, name)(dtype=self.dtype)(x, residual=residual)
        summed = x + residual
        return self.norm(name, summed), summed

    def dense(self, x, features, use_bias=False):
        return nn.Dense(features, use_bias, self.dtype)(x)

    def conv(self, x, features, size, use_bias=False):
        return nn.Conv(features, (size, size), use_bias=use_bias, dtype=self.dtype)(x)


def mlp(layers, x, width, norm="LayerNorm"):
    """An actor or a critic in reinforcement learning."""
    for _ in range(3):
        x = layers.norm(norm, layers.dense(x, width, use_bias=True), "relu")
    return layers.dense(x, 8, use_bias=True)


def batch_mlp(layers, x, width):
    return mlp(layers, x, width, "BatchNorm")


def rms_mlp(layers, x, width):
    return mlp(layers, x, width, "RMSNorm")


def _scanned(cell, state, x):
    """The outputs of `cell(state, input) -> (state, output)` over x of shape (time, batch, features)."""

    class Cell(nn.Module):
        @nn.compact
        def __call__(self, state, x):
            return cell(state, x)

    return nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()(state, x)[1]


def rnn(layers, x, width):
    def cell(hidden, x):
        hidden = jnp.tanh(layers.norm("LayerNorm", layers.dense(x, width) + layers.dense(hidden, width)))
        return hidden, hidden

    return _scanned(cell, jnp.zeros((x.shape[1], width), x.dtype), x)


def lstm(layers, x, width):
    """A layer-normalized LSTM, after Ba et al. 2016."""

    def cell(state, x):
        memory, hidden = state
        gates = layers.norm("LayerNorm", layers.dense(jnp.concatenate([x, hidden], -1), 4 * width))
        write, forget, read, new = jnp.split(gates, 4, -1)
        memory = nn.sigmoid(forget) * memory + nn.sigmoid(write) * jnp.tanh(new)
        hidden = nn.sigmoid(read) * jnp.tanh(layers.norm("LayerNorm", memory))
        return (memory, hidden), hidden

    return _scanned(cell, (jnp.zeros((x.shape[1], width), x.dtype),) * 2, x)


def basic_block(layers, x, width):
    h = layers.norm("BatchNorm", layers.conv(x, width, 3), "relu")
    return layers.norm("BatchNorm", layers.conv(h, width, 3), "relu", shortcut=x)


def bottleneck(layers, x, width):
    h = layers.norm("BatchNorm", layers.conv(x, width // 4, 1), "relu")
    h = layers.norm("BatchNorm", layers.conv(h, width // 4, 3), "relu")
    return layers.norm("BatchNorm", layers.conv(h, width, 1), "relu", shortcut=x)


def transformer(layers, x, width):
    x += nn.MultiHeadDotProductAttention(width // 64, dtype=layers.dtype)(layers.norm("LayerNorm", x))
    hidden = nn.gelu(layers.dense(layers.norm("LayerNorm", x), 4 * width, use_bias=True))
    return x + layers.dense(hidden, width, use_bias=True)


def llama(layers, x, width, cached=0, head=64):
    """A Llama block with QK-norm. It also attends to `cached` earlier tokens."""
    h = layers.norm("RMSNorm", x)
    q, k, v = (layers.dense(h, width).reshape(*x.shape[:2], -1, head) for _ in range(3))
    q, k = layers.norm("RMSNorm", q), layers.norm("RMSNorm", k)
    if cached:
        k, v = (jnp.concatenate([_Cache(cached)(new), new], 1) for new in (k, v))
    attended = nn.dot_product_attention(q, k, v, dtype=layers.dtype).reshape(x.shape)
    h, x = layers.add_and_norm("RMSNorm", layers.dense(attended, width), x)
    return x + layers.dense(nn.silu(layers.dense(h, 3 * width)) * layers.dense(h, 3 * width), width)


class _Cache(nn.Module):
    length: int

    @nn.compact
    def __call__(self, new):
        return self.param("earlier", nn.initializers.normal(1), (len(new), self.length, *new.shape[2:]), new.dtype)


def decode(layers, x, width):
    return llama(layers, x, width, cached=127)


def unet_block(layers, x, width):
    h = x
    for _ in range(2):
        h = layers.conv(layers.norm("GroupNorm", h, "silu"), width, 3, use_bias=True)
    return x + h


class Network(NamedTuple):
    """`depth` blocks of one kind, on an input of `shape`."""

    block: Callable
    shape: tuple[int, ...]
    width: int
    depth: int = 1

    def __str__(self):
        return f"{self.block.__name__} {'×'.join(map(str, self.shape))}, width {self.width}"

    def module(self, layers):
        block, _, width, depth = self

        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                for _ in range(depth):
                    x = block(layers, x, width)
                return x

        return Model()
