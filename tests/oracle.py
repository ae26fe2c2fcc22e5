"""The five norms written independently of the package, for NumPy in float64 and for `jax.grad`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm as jn

EPSILON = 1e-5
ACTIVATIONS = {name: getattr(jax.nn, name) for name in ("relu", "leaky_relu", "silu", "gelu")}
ACTIVATIONS["gelu_exact"] = functools.partial(jax.nn.gelu, approximate=False)


def affine(y, scale, bias, xp=jnp):
    """The tests run with strict rank promotion, so γ and β are broadcast by hand."""
    scale, bias = (xp.broadcast_to(default if p is None else p, y.shape) for p, default in ((scale, 1), (bias, 0)))
    return y * scale + bias


def plain(x, scale=None, bias=None, *, axis, center=True, epsilon=EPSILON, mask=None, xp=np):
    member = np.ones(x.shape, bool) if mask is None else np.broadcast_to(mask, x.shape)
    count = member.sum(axis, keepdims=True)

    def mean(value):
        return xp.where(member, value, 0).sum(axis, keepdims=True) / np.maximum(count, 1)

    if mask is not None:
        live = member | xp.isfinite(x)
        x = xp.where(live, x, 0)
    deviation = x - mean(x) if center else x
    y = deviation / xp.sqrt(mean(deviation**2) + epsilon)
    if mask is not None:
        y = xp.where(live & (count > 0), y, 0)
    return affine(y, scale, bias, xp)


@dataclasses.dataclass(frozen=True)
class Norm:
    kind: str
    first: bool = False
    groups: int = 2

    def __str__(self):
        return self.kind + "-first" * self.first

    @property
    def axis(self):
        return 1 if self.first else -1

    def __call__(self, x, scale=None, bias=None, **options):
        options = {"epsilon": EPSILON} | options
        if self.kind == "rms":
            return jn.rms_norm(x, scale, axis=self.axis, **options)
        if self.kind == "layer":
            return jn.layer_norm(x, scale, bias, axis=self.axis, **options)
        if self.kind == "batch":
            return jn.batch_norm(x, scale, bias, feature_axis=self.axis, **options)[0]
        if self.kind == "group":
            return jn.group_norm(x, scale, bias, num_groups=self.groups, feature_axis=self.axis, **options)
        return jn.instance_norm(x, scale, bias, feature_axis=self.axis, **options)

    def reference(self, x, scale=None, bias=None, mask=None, activation=None, xp=jnp):
        x = xp.moveaxis(x, self.axis, -1)
        shape, last = x.shape, x.ndim - 1
        if mask is not None:
            mask = np.broadcast_to(np.moveaxis(mask, self.axis, -1), shape)
        axis = {"batch": range(last), "instance": range(1, last), "group": [*range(1, last), -1]}.get(self.kind, [-1])
        if self.kind == "group":
            x = x.reshape(*shape[:-1], self.groups, -1)
            mask = None if mask is None else mask.reshape(x.shape)
        y = plain(x, axis=tuple(axis), center=self.kind != "rms", mask=mask, xp=xp).reshape(shape)
        y = affine(y, scale, None if self.kind == "rms" else bias, xp)
        return xp.moveaxis(ACTIVATIONS[activation](y) if activation else y, -1, self.axis)

    def arrays(self, shape, dtype="float32", seed=0):
        """dy, x, γ and β for a shape that is given channels last."""
        dy, x = (np.moveaxis(a, -1, self.axis) for a in normal(2, *shape, seed=seed))
        scale, bias = normal(2, shape[-1], seed=seed + 1)
        wide = "float64" if dtype == "float64" else "float32"
        return jnp.asarray(dy, dtype), jnp.asarray(2 * x + 1, dtype), jnp.asarray(scale, wide), jnp.asarray(bias, wide)


FIVE = [Norm(kind) for kind in ("layer", "rms", "batch", "group", "instance")]
TEN = FIVE + [Norm(norm.kind, first=True) for norm in FIVE]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def step(forward, dy, *args):
    y, pull_back = jax.vjp(forward, *args)
    return y, *pull_back(dy)


def in_float64(function, *args):
    with jax.enable_x64():
        return jax.device_get(jax.jit(function)(*jax.tree.map(lambda a: np.asarray(a, np.float64), args)))


def true_step(forward, *args):
    return in_float64(functools.partial(step, forward), *args)


def assert_close(got, want, tolerance=1e-5, floor=1e-30):
    """Each array is within `tolerance` of its largest true entry, or of `floor`."""
    for i, (a, b) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        error = np.abs(a - b).max(initial=0) / max(np.abs(b).max(initial=0), floor)
        assert error <= tolerance, f"array {i} is off by {error:.1e}"


def check_step(norm, arrays, tolerance=1e-5, **options):
    """The output and all gradients match float64."""
    got = jax.jit(functools.partial(step, functools.partial(norm, **options)))(*arrays)
    assert_close(got, true_step(functools.partial(norm.reference, **options), *arrays), tolerance)
    return got
