"""The pretrained timm/resnet18.a1_in1k in nnx, for the benchmarks and the tests."""

from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxnorm.nnx

BLOCKS = [(f"layer{stage}.{i}", 2 if stage > 1 and i == 0 else 1) for stage in (1, 2, 3, 4) for i in (0, 1)]


def download():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def _conv_and_norm(weights, conv, norm, stride):
    kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
    size, _, inputs, outputs = kernel.shape
    layer = nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = kernel
    state = {name.removeprefix(f"{norm}."): a for name, a in weights.items() if name.startswith(f"{norm}.")}
    return nnx.Sequential(layer, jaxnorm.nnx.BatchNorm.from_torch(state))


class Block(nnx.Module):
    def __init__(self, weights, name, stride):
        self.first = _conv_and_norm(weights, f"{name}.conv1", f"{name}.bn1", stride)
        self.second = _conv_and_norm(weights, f"{name}.conv2", f"{name}.bn2", 1)
        self.shortcut = (
            _conv_and_norm(weights, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else nnx.identity
        )

    def __call__(self, x):
        return nnx.relu(self.second(nnx.relu(self.first(x))) + self.shortcut(x))


class ResNet18(nnx.Module):
    def __init__(self, weights):
        self.stem = _conv_and_norm(weights, "conv1", "bn1", 2)
        self.blocks = nnx.Sequential(*(Block(weights, *block) for block in BLOCKS))
        self.head = nnx.Linear(512, 1000, rngs=nnx.Rngs(0))
        self.head.kernel[...], self.head.bias[...] = weights["fc.weight"].T, weights["fc.bias"]

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.head(self.blocks(x).mean((1, 2)))
