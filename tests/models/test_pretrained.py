"""Real weights against PyTorch. These download their models, so they run only with `--pretrained`."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm as jn
import jaxnorm.linen
import jaxnorm.nnx
from tests.models import library_models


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


@pytest.fixture
def torch(request):
    if not request.config.getoption("--pretrained"):
        pytest.skip("downloads a model; pass --pretrained")
    import torch

    with jax.numpy_rank_promotion("allow"):
        yield torch


def photos():
    from sklearn.datasets import load_sample_images

    images = load_sample_images().images
    crops = np.array([photo[100:324, left : left + 224] for left in (100, 200, 300, 400) for photo in images])
    return np.float32((crops / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def error(name, got, want, limit, unit=1):
    difference = (np.abs(np.asarray(got) - want) / unit).max()
    print(f"{name}: {difference:.1e}, with values up to {np.abs(want).max():.0f}")
    assert difference < limit


def test_port_train_and_fold(torch):
    from bench.resnet18 import BLOCKS, ResNet18, download

    x = photos()
    weights = download()
    model, theirs = ResNet18(weights), {name: torch.tensor(a) for name, a in weights.items()}
    call = nnx.jit(lambda model, x: model(x))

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


def test_a_linen_resnet_is_converted_recalibrated_and_folded(torch):
    from bench.resnet18 import download

    weights, x, reports = download(), photos()[:4], []
    theirs, variables = {name: torch.tensor(a) for name, a in weights.items()}, library_models.resnet_variables(weights)
    model = jaxnorm.linen.convert(library_models.ResNet(axis_name="batch"), report=reports.append)

    def logits(model, variables):
        return jax.jit(model.apply, static_argnames="train")(variables, x, train=False)

    error("converted", logits(model, variables), torch_logits(torch, theirs, x, False), 2e-5)
    # With the statistics of this one batch, evaluation gives what PyTorch gives in training.
    want = torch_logits(torch, theirs, x, True)
    variables = jaxnorm.linen.recalibrate(model, variables, [x], progress=False, report=reports.append)
    error("recalibrated", logits(model, variables), want, 5e-4)
    folded, variables = jaxnorm.linen.fold(model, variables, x[:1], train=False, report=reports.append)
    error("folded", logits(folded, variables), want, 5e-4)
    assert {report.tool: len(report.changed) for report in reports} == {"convert": 20, "recalibrate": 20, "fold": 20}
    assert list(variables) == ["params"]


def torch_decoder_logits(torch, weights, config, tokens):
    F, width, head = torch.nn.functional, config["hidden_size"], config["hidden_size"] // config["num_attention_heads"]
    angles = torch.outer(torch.arange(tokens.shape[1]), config["rope_theta"] ** -(torch.arange(0, head, 2) / head))

    def rotated(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def norm(x, name):
        return F.rms_norm(x, (width,), weights[f"{name}.weight"], config["rms_norm_eps"])

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"])

    x = weights["model.embed_tokens.weight"][torch.tensor(tokens)]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{n}_proj").unflatten(-1, (-1, head)).transpose(1, 2) for n in "qkv")
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        x = x + linear(
            F.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj"
        )
    return linear(norm(x, "model.norm"), "model.embed_tokens").numpy()


def test_a_decoder_with_its_own_rms_norm(torch):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config, file = (
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in ("config.json", "model.safetensors")
    )
    config, weights = json.loads(Path(config).read_text()), {name: a.float() for name, a in load_file(file).items()}
    tokens = np.tile(np.random.default_rng(0).integers(1000, 9000, (2, 12)), 3)
    want = torch_decoder_logits(torch, weights, config, tokens)
    assert (want.argmax(-1)[:, -13:-1] == tokens[:, -12:]).mean() > 0.9  # The model works: it continues the repetition.

    original, reports = library_models.Decoder(config, {name: a.numpy() for name, a in weights.items()}), []
    model = jaxnorm.nnx.convert(original, classes=[library_models.RMSNorm], report=reports.append)
    assert len(reports[0].changed) == 3  # Two of them are stacked for all 30 layers.
    assert jn.explain(model, tokens)
    for name, candidate in (("original", original), ("converted", model)):
        error(name, nnx.jit(lambda model: model(tokens))(candidate), want, 1e-3)
