"""The forms that Flax lacks, each against the plain `jax.numpy` that a user would write in its place."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnorm as jn
import jaxnorm.linen
from bench.contenders import Program
from bench.measure import compare, record

GROUPS, GHOST_BATCH, ROWS_IN_A_SEGMENT = 8, 4, 40


def _moments(x, axes):
    """As Flax takes them, which is the fastest plain way."""
    x = x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)


def _batch_norm(x, scale, bias, first_axis=0):
    mean, var = _moments(x, tuple(range(first_axis, x.ndim - 1)))
    return (x - mean) * (lax.rsqrt(var + 1e-5) * scale) + bias


def _rms_norm(x, scale, groups=1):
    parts = x.astype(jnp.float32).reshape(*x.shape[:-1], groups, -1)
    return (parts * lax.rsqrt((parts * parts).mean(-1, keepdims=True) + 1e-6)).reshape(x.shape) * scale


def _silu(gate):
    return jax.nn.silu(gate.astype(jnp.float32))


def _segment_norm(x, scale, bias, ids, segments):
    count = jnp.maximum(jax.ops.segment_sum(jnp.ones((len(x), 1)), ids, segments), 1)
    deviation = x - (jax.ops.segment_sum(x.astype(jnp.float32), ids, segments) / count)[ids]
    return deviation * lax.rsqrt(jax.ops.segment_sum(deviation**2, ids, segments) / count + 1e-6)[ids] * scale + bias


def _renorm(x, scale, bias, running):
    mean, var = _moments(x, tuple(range(x.ndim - 1)))
    std = jnp.sqrt(running.var + 1e-5)
    r, d = jnp.clip(jnp.sqrt(var + 1e-5) / std, 1 / 3, 3), jnp.clip((mean - running.mean) / std, -5, 5)
    return ((x - mean) * lax.rsqrt(var + 1e-5) * lax.stop_gradient(r) + lax.stop_gradient(d)) * scale + bias


def _spectral_norm(kernel, u):
    matrix = kernel.reshape(-1, len(u)).astype(jnp.float32)
    v = (v := matrix @ u) * lax.rsqrt(v @ v + 1e-12)
    u, v = lax.stop_gradient(((u := v @ matrix) * lax.rsqrt(u @ u + 1e-12), v))
    return kernel / (v @ matrix @ u)


class Arguments(NamedTuple):
    x: jax.Array
    other: jax.Array  # the shortcut or the gate
    scale: jax.Array
    bias: jax.Array
    running: jn.Moments
    ids: jax.Array

    @property
    def segments(self):
        return 1 + len(self.ids) // ROWS_IN_A_SEGMENT


def _grouped(a, **options):
    return jn.group_norm(a.x, a.scale, num_groups=GROUPS, axis=-1, center=False, **options)


# For each form, jaxnorm's function and the plain one.
FORMS = {
    "batch + shortcut + relu": (
        lambda a: jn.batch_norm(a.x, a.scale, a.bias, shortcut=a.other, activation="relu")[0],
        lambda a: jax.nn.relu(_batch_norm(a.x, a.scale, a.bias).astype(a.x.dtype) + a.other),
    ),
    "rms, gate after": (
        lambda a: jn.rms_norm(a.x, a.scale, gate=a.other),
        lambda a: _rms_norm(a.x, a.scale) * _silu(a.other),
    ),
    "rms, gate first": (
        lambda a: jn.rms_norm(a.x, a.scale, gate=a.other, gate_first=True),
        lambda a: _rms_norm(a.x * _silu(a.other), a.scale),
    ),
    "grouped rms": (_grouped, lambda a: _rms_norm(a.x, a.scale, GROUPS)),
    "grouped rms, gate first": (
        lambda a: _grouped(a, gate=a.other, gate_first=True),
        lambda a: _rms_norm(a.x * _silu(a.other), a.scale, GROUPS),
    ),
    "segment": (
        lambda a: jn.segment_norm(a.x, a.ids, a.scale, a.bias, num_segments=a.segments),
        lambda a: _segment_norm(a.x, a.scale, a.bias, a.ids, a.segments),
    ),
    "ghost batches": (
        lambda a: jn.batch_norm(a.x, a.scale, a.bias, ghost_batch_size=GHOST_BATCH)[0],
        lambda a: _batch_norm(a.x.reshape(-1, GHOST_BATCH, *a.x.shape[1:]), a.scale, a.bias, 1).reshape(a.x.shape),
    ),
    "renorm": (
        lambda a: jn.batch_norm(a.x, a.scale, a.bias, renorm=True, running=a.running)[0],
        lambda a: _renorm(a.x, a.scale, a.bias, a.running),
    ),
    "spectral": (lambda a: jn.spectral_norm(a.x, a.running.var)[0], lambda a: _spectral_norm(a.x, a.running.var)),
}


class Form(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    sorted_ids: bool = False

    def __str__(self):
        words = [
            self.name,
            "×".join(map(str, self.shape)),
            self.dtype == "bfloat16" and "bf16",
            self.sorted_ids and "sorted",
        ]
        return " ".join(filter(None, words))

    def program(self, library):
        ours, plain = FORMS[self.name]
        function = ours if library is jaxnorm.linen else lambda a: plain(a).astype(self.dtype)
        x, by_channel = jax.ShapeDtypeStruct(self.shape, self.dtype), jax.ShapeDtypeStruct(self.shape[-1:], "float32")
        trained = {"x": x, "other": x if "gate" in self.name or "shortcut" in self.name else None}
        fixed = {"mean": by_channel, "var": by_channel, "ids": jax.ShapeDtypeStruct(self.shape[:1], "int32")}

        def forward(trained, fixed):
            return function(
                Arguments(**trained, running=jn.Moments(fixed["mean"], fixed["var"]), ids=fixed["ids"])
            ), None

        return Program(forward, trained | {"scale": by_channel, "bias": by_channel}, fixed)

    def draw(self, kind, random):
        if kind.dtype == "int32":
            ids = random.integers(1 + kind.size // ROWS_IN_A_SEGMENT, size=kind.shape)
            return jnp.asarray(np.sort(ids) if self.sorted_ids else ids)
        return jnp.asarray(
            random.uniform(0.5, 2, kind.shape) if kind.ndim == 1 else random.normal(size=kind.shape), kind.dtype
        )


CASES = [
    Form("batch + shortcut + relu", (16, 28, 28, 128)),
    Form("batch + shortcut + relu", (40, 17, 17, 200), "bfloat16"),
    Form("rms, gate after", (4, 256, 1536)),
    Form("rms, gate first", (4, 256, 1536)),
    Form("rms, gate first", (3, 700, 1000), "bfloat16"),
    Form("grouped rms", (4, 256, 1536)),
    Form("grouped rms, gate first", (4, 256, 1536)),
    Form("segment", (20000, 64)),
    Form("segment", (20000, 64), sorted_ids=True),
    Form("segment", (3000, 300), sorted_ids=True),
    Form("segment", (100000, 8)),
    Form("ghost batches", (32, 14, 14, 128)),
    Form("ghost batches", (1024, 512)),
    Form("renorm", (32, 14, 14, 128)),
    Form("renorm", (512, 1024)),
    Form("spectral", (3, 3, 256, 256)),
]


def forms(wanted):
    for form in filter(wanted, CASES):
        ours, plain, random = (
            form.program(jaxnorm.linen).passes(),
            form.program(None).passes(),
            np.random.default_rng(0),
        )
        for what, (function, *kinds) in ours.items():
            arrays = jax.tree.map(lambda kind: form.draw(kind, random), kinds)  # noqa: B023
            yield record(form, what, compare({"jaxnorm": function, "jax.numpy": plain[what][0]}, *arrays, seconds=0.5))
