"""What is compiled for the H100: single layers, blocks of models, and the widths of the row kernels."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax

from bench import networks
from bench.cases import BF16, Case
from bench.contenders import Program
from bench.forms import Form
from bench.networks import Layers, Network

F16 = "float16"

LAYERS = [
    # Rows
    Case("layer", (16384, 4096), BF16),
    Case("layer", (12, 1500, 1536), BF16),
    Case("layer", (6144, 12288)),
    Case("layer", (30011, 900), F16),
    Case("layer", (262144, 48), BF16),
    Case("layer", (3072, 2560), BF16),
    Case("layer", (32, 577, 1024), BF16, activation="gelu"),
    Case("layer", (24, 700, 640), BF16, mask="padding"),
    Case("layer", (24, 700, 640), BF16, mask="full"),
    Case("layer", (16, 1024, 2048), BF16, residual=True),
    Case("layer", (768, 40960), BF16),
    Case("layer", (48, 192, 28, 28), BF16, first=True),
    Case("rms", (16384, 4096), BF16),
    Case("rms", (4, 4096, 24, 128), BF16),
    Case("rms", (9000, 3584)),
    Case("rms", (24, 700, 640), BF16, mask="padding"),
    Case("rms", (16, 1024, 2048), BF16, residual=True),
    Case("rms", (48, 192, 28, 28), BF16, first=True),
    # Long sets
    Case("batch", (192, 38, 38, 96), BF16),
    Case("batch", (96, 14, 14, 1024), activation="relu"),
    Case("batch", (96, 128, 40, 40), BF16, first=True),
    Case("batch", (96, 14, 14, 1024), BF16, inference=True),
    Case("batch", (48, 1500, 384), BF16, mask="padding"),
    Case("batch", (48, 1500, 384), BF16, mask="full"),
    Case("group", (16, 48, 48, 640), BF16),
    Case("group", (12, 96, 96, 256), BF16, activation="silu"),
    Case("group", (24, 512, 24, 24), F16, first=True, activation="silu"),
    Case("group", (48, 1500, 384), BF16, mask="padding"),
    Case("instance", (12, 160, 160, 128), BF16),
    Case("instance", (12, 96, 100, 100), first=True),
    Case("instance", (48, 1500, 384), BF16, mask="padding"),
    Case("instance", (48, 1500, 384), BF16, mask="full"),
    Case("local", (128, 27, 27, 256)),
    # Short sets
    Case("batch", (128, 32768), BF16),
    Case("batch", (512, 8192)),
    Case("batch", (32, 65536)),
    Case("group", (512, 4, 4, 256), BF16),
    Case("group", (256, 8, 8, 1280), BF16, activation="silu"),
    Case("group", (16384, 1024), BF16),
    Case("instance", (128, 14, 14, 512), BF16),
    Case("instance", (256, 7, 7, 512), BF16),
]

FORMS = [
    Form("batch + shortcut + relu", (128, 28, 28, 512), BF16),
    Form("rms, gate after", (8, 2048, 4096), BF16),
    Form("rms, gate first", (8, 2048, 4096), BF16),
    Form("grouped rms", (8, 2048, 4096), BF16),
    Form("grouped rms, gate first", (8, 2048, 4096), BF16),
    Form("segment", (500000, 128)),
    Form("renorm", (128, 28, 28, 512), BF16),
    Form("spectral", (3, 3, 1024, 1024)),
]

KERNELS = [
    Case("layer", (131072, 64), BF16),
    Case("layer", (60001, 100)),
    Case("rms", (200000, 128), BF16),
    Case("layer", (16384, 768), BF16),
    Case("layer", (20011, 1001), F16),
    Case("layer", (12000, 1280), BF16),
    Case("layer", (12000, 1280), BF16, activation="gelu"),
    Case("rms", (16384, 2048), BF16, residual=True),
    Case("layer", (8192, 3000)),
    Case("layer", (16384, 4096), BF16),
    Case("rms", (8192, 5120), BF16),
    Case("layer", (5000, 8200), BF16),
    Case("layer", (4096, 12288), BF16, residual=True),
    Case("rms", (3000, 14336), BF16),
    Case("layer", (4096, 16384), BF16),
    Case("layer", (2048, 16384), activation="gelu_exact"),
]


_BLOCKS = {
    "transformer": networks.transformer,
    "Llama": partial(networks.llama, head=128),
    "ResNet": networks.bottleneck,
    "U-Net": networks.unet_block,
}


class Block(NamedTuple):
    """Part of a model in bfloat16. `fused` is as in `Layers`."""

    model: str
    shape: tuple[int, ...]
    fused: bool = False

    def __str__(self):
        return f"{self.model} block {'×'.join(map(str, self.shape))}" + ", fused" * self.fused

    def program(self, library):
        layers = Layers(library, self.fused and library is not nn, BF16)
        model = Network(_BLOCKS[self.model], self.shape, self.shape[-1]).module(layers)

        def forward(trained, fixed):
            return model.apply({"params": trained["params"], **fixed}, trained["x"], mutable="batch_stats")

        x = jax.ShapeDtypeStruct(self.shape, BF16)
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        return Program(forward, {"x": x, "params": variables.pop("params")}, variables)


BLOCKS = [
    Block("transformer", (64, 256, 768)),
    Block("Llama", (32, 256, 2048)),
    Block("ResNet", (128, 28, 28, 512)),
    Block("ResNet", (128, 28, 28, 512), fused=True),
    Block("U-Net", (16, 64, 64, 320)),
    Block("U-Net", (16, 64, 64, 320), fused=True),
]
