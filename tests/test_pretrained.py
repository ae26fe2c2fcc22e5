"""A real ResNet-18 against PyTorch. It downloads the model, so it runs only with `--pretrained`."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm.nnx


def torch_logits(torch, weights, x, training):
    from bench.resnet18 import BLOCKS

    F = torch.nn.functional

    def conv_and_norm(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        arrays = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *arrays, training)

    x = F.max_pool2d(conv_and_norm(torch.tensor(x).permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name, stride in BLOCKS:
        shortcut = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x
        x = conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        x = (conv_and_norm(x, f"{name}.conv2", f"{name}.bn2", 1) + shortcut).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def test_port_train_and_fold(request):
    if not request.config.getoption("--pretrained"):
        pytest.skip("downloads a model; pass --pretrained")
    import torch
    from sklearn.datasets import load_sample_images

    from bench.resnet18 import BLOCKS, ResNet18, download

    photos = load_sample_images().images
    crops = np.array([photo[100:324, left : left + 224] for left in (100, 200, 300, 400) for photo in photos])
    x = np.float32((crops / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    weights = download()
    model, theirs = ResNet18(weights), {name: torch.tensor(a) for name, a in weights.items()}
    call = nnx.jit(lambda model, x: model(x))

    def error(name, got, want, limit, unit=1):
        difference = (np.abs(np.asarray(got) - want) / unit).max()
        print(f"{name}: {difference:.1e}, with values up to {np.abs(want).max():.0f}")
        assert difference < limit

    model.eval()
    want = torch_logits(torch, theirs, x[:4], False)
    error("logits", call(model, x[:4]), want, 2e-5)
    folded = jaxnorm.nnx.fold(model, x[:1])
    assert not jax.tree.leaves(nnx.state(folded, nnx.BatchStat))
    error("folded logits", call(folded, x[:4]), want, 2e-5)

    model.train()
    for batch in (x[:4], x[4:]):
        call(model, batch)
        torch_logits(torch, theirs, batch, True)
    norms = {"bn1": model.stem}
    for (name, stride), block in zip(BLOCKS, model.blocks.layers, strict=True):
        norms |= {f"{name}.bn1": block.first, f"{name}.bn2": block.second}
        norms |= {f"{name}.downsample.1": block.shortcut} if stride == 2 else {}
    for ours, name in (("mean", "running_mean"), ("var", "running_var")):
        got = np.concatenate([getattr(pair.layers[1], ours)[...] for pair in norms.values()])
        want = np.concatenate([theirs[f"{norm}.{name}"].numpy() for norm in norms])
        # Relative above 1: variances reach the thousands, where float32's own spacing exceeds 1e-4.
        error(name, got, want, 1e-4, unit=np.maximum(abs(want), 1))
