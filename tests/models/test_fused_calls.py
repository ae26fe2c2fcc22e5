"""The tools for whole models keep a call's shortcut, residual and gate."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxnorm.linen
import jaxnorm.nnx
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")
BATCHES = list(3 + 2 * normal(2, 32, 4))


def run(x, dense, first, last, second, fused):
    if fused:
        y, summed = last(first(dense(x), shortcut=x), residual=x, gate=x)
    else:
        summed = jax.nn.relu(first(dense(x)) + x) + x
        y = last(summed * jax.nn.silu(x))
    return second(y + summed)


class Nnx(nnx.Module):
    def __init__(self, fused):
        rngs, self.fused = nnx.Rngs(0), fused
        self.dense, self.last = nnx.Linear(4, 4, rngs=rngs), jaxnorm.nnx.LayerNorm(4, gate_first=True, rngs=rngs)
        self.first = jaxnorm.nnx.BatchNorm(4, activation="relu" if fused else None, rngs=rngs)
        self.second = jaxnorm.nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, x):
        return run(x, self.dense, self.first, self.last, self.second, self.fused)


class Linen(nn.Module):
    fused: bool

    @nn.compact
    def __call__(self, x):
        first = jaxnorm.linen.BatchNorm(True, activation="relu" if self.fused else None)
        last, second = jaxnorm.linen.LayerNorm(gate_first=True), jaxnorm.linen.BatchNorm(True)
        return run(x, nn.Dense(4), first, last, second, self.fused)


def with_nnx(fused):
    tools, x, reports = jaxnorm.nnx, BATCHES[0], []
    model = tools.recalibrate(Nnx(fused), BATCHES, progress=False)
    model.eval()
    models = model, tools.freeze(model), tools.use_batch_statistics(model), tools.fold(model, x, report=reports.append)
    return [each(x) for each in models], tools.diagnose(model, BATCHES), reports[0]


def with_linen(fused):
    tools, x, reports, module = jaxnorm.linen, BATCHES[0], [], Linen(fused)
    variables = tools.recalibrate(module, module.init(jax.random.key(0), x), BATCHES, progress=False)
    models = [(each, variables) for each in (module, tools.freeze(module), tools.use_batch_statistics(module))]
    models.append(tools.fold(module, variables, x, report=reports.append))
    return [each.apply(own, x) for each, own in models], tools.diagnose(module, variables, BATCHES), reports[0]


@pytest.mark.parametrize("tools", [with_nnx, with_linen])
def test_a_fused_model_is_treated_as_the_plain_one(tools):
    (got, diagnosis, folding), (want, plain_diagnosis, _) = tools(fused=True), tools(fused=False)
    assert_close(got, want, 2e-5)
    assert len(folding.changed) == 1
    offsets = [sorted((f.path, f.offset) for f in each.findings) for each in (diagnosis, plain_diagnosis)]
    np.testing.assert_allclose(*([offset for _, offset in each] for each in offsets), rtol=1e-4)
