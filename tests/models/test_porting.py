"""`from_torch` and `from_keras`, against the libraries themselves."""

import os

import jax
import numpy as np
import pytest

import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = 3e-3 * normal(5, 4, 3, 6) + 1e-3  # So small that a wrong ε shows.
apis = pytest.mark.parametrize("api", [jaxnorm.nnx, jaxnorm.linen], ids=["nnx", "linen"])


def evaluate(api, kind, method, source, x, **settings):
    options = {"use_running_average": True} if kind == "BatchNorm" else {}
    ported = getattr(getattr(api, kind), method)(source, **settings, **options)
    return ported(x) if api is jaxnorm.nnx else ported[0].apply(ported[1], x)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    with jax.numpy_rank_promotion("allow"):
        yield keras


@apis
@pytest.mark.parametrize(
    ("kind", "make", "settings"),
    [
        ("BatchNorm", lambda nn: nn.BatchNorm2d(6), {}),
        ("BatchNorm", lambda nn: nn.BatchNorm2d(6, eps=1e-3, affine=False), {"eps": 1e-3}),
        ("LayerNorm", lambda nn: nn.LayerNorm(6), {}),
        ("LayerNorm", lambda nn: nn.LayerNorm((3, 6), bias=False), {}),
        ("RMSNorm", lambda nn: nn.RMSNorm(6), {}),
        ("RMSNorm", lambda nn: nn.RMSNorm((3, 6), eps=1e-4, elementwise_affine=False), None),
        ("GroupNorm", lambda nn: nn.GroupNorm(2, 6), {"num_groups": 2}),
        ("InstanceNorm", lambda nn: nn.InstanceNorm2d(6, affine=True), {}),
        ("InstanceNorm", lambda nn: nn.InstanceNorm2d(6), None),
    ],
)
def test_from_torch(torch, api, kind, make, settings):
    layer = make(torch.nn).eval()
    for i, tensor in enumerate(a for a in layer.state_dict().values() if a.ndim):
        tensor.copy_(torch.tensor(abs(normal(*tensor.shape, seed=i))) * (1 if i == 0 and "Batch" not in kind else 1e-4))
    axis = -1 if kind in ("LayerNorm", "RMSNorm") else 1
    want = layer(torch.tensor(X).movedim(-1, axis)).movedim(axis, -1).detach().numpy()
    assert_close(evaluate(api, kind, "from_torch", layer, X), want)
    if settings is not None:
        assert_close(evaluate(api, kind, "from_torch", layer.state_dict(), X, **settings), want)


@apis
@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("BatchNorm", "BatchNormalization", {}),
        ("BatchNorm", "BatchNormalization", {"axis": 1, "scale": False}),
        ("LayerNorm", "LayerNormalization", {"center": False}),
        ("LayerNorm", "LayerNormalization", {"axis": (1, 3), "epsilon": 1e-5}),
        ("RMSNorm", "RMSNormalization", {}),
        ("GroupNorm", "GroupNormalization", {"groups": 3}),
        ("GroupNorm", "GroupNormalization", {"groups": -1, "axis": 1}),
        ("InstanceNorm", "GroupNormalization", {"groups": -1, "center": False, "scale": False}),
    ],
)
def test_from_keras(keras, api, kind, name, settings):
    layer = getattr(keras.layers, name)(**settings)
    layer(X)
    layer.set_weights([abs(normal(*a.shape, seed=i)) * 1e-3 for i, a in enumerate(layer.get_weights())])
    assert_close(evaluate(api, kind, "from_keras", layer, X), want := layer(X))
    if "axis" not in settings and layer.get_weights():
        assert_close(evaluate(api, kind, "from_keras", layer.get_weights(), X, **settings), want)


def test_torch_layers_that_ours_cannot_stand_for(torch):
    class OnePlus(torch.nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) + x

    nn, ours = torch.nn, jaxnorm.nnx
    for cls, source, message in (
        (ours.RMSNorm, OnePlus(6), "a forward of its own"),
        (ours.RMSNorm, nn.LayerNorm(6), "not torch's own layer for RMSNorm"),
        (ours.RMSNorm, nn.LayerNorm(6).state_dict(), "Pass one layer's"),
        (ours.BatchNorm, nn.InstanceNorm1d(6), "not torch's own layer"),
        (ours.BatchNorm, nn.BatchNorm1d(6, track_running_stats=False), "use_batch_statistics"),
        (ours.BatchNorm, nn.BatchNorm1d(6, momentum=None), "cumulative"),
        (ours.InstanceNorm, nn.InstanceNorm1d(6, track_running_stats=True), "running statistics"),
        (ours.GroupNorm, nn.GroupNorm(2, 6).state_dict(), "Pass num_groups"),
        (ours.LayerNorm, {}, "Pass num_features"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            cls.from_torch(source)
    assert ours.BatchNorm.from_torch(nn.BatchNorm1d(6).eval()).use_running_average


@pytest.mark.filterwarnings("ignore")
def test_keras_layers_that_ours_cannot_stand_for(keras):
    def built(layer):
        layer(X)
        return layer

    layers, ours = keras.layers, jaxnorm.nnx
    for cls, source, message in (
        (ours.LayerNorm, layers.LayerNormalization(), "not built"),
        (ours.LayerNorm, built(layers.LayerNormalization(rms_scaling=True)), "rms_scaling"),
        (ours.BatchNorm, built(layers.BatchNormalization(renorm=True)), "renorm"),
        (ours.InstanceNorm, built(layers.GroupNormalization(2)), "no instance norm"),
        (ours.RMSNorm, built(layers.LayerNormalization()), "not keras's own layer"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            cls.from_keras(source)
    with pytest.raises(TypeError, match="momentum is a setting of BatchNorm"):
        ours.LayerNorm.from_keras([np.ones(6)] * 2, momentum=0.9)
