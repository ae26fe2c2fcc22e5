"""Measure a model's norms as it runs.

Each call sends a few numbers for each channel to the host. Unlike a variable, that works under any of a
model's own transformations. `linen.scan` refuses side effects, so the callback passes for pure, and stays in the
program because the layer's output adds its result, which is 0.

Batch norms use their batch's statistics meanwhile, as in training, so a layer
is never blamed for what the layers before it did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axes, others, size_of
from jaxnorm._arrays.checks import Checks
from jaxnorm._arrays.compiled import read_number
from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.moments import Moments, moments
from jaxnorm._functions.normalize import Sets
from jaxnorm._layers import recalibration
from jaxnorm._layers.diagnosis import Diagnosis
from jaxnorm._layers.findings import Sample, Site, Stored, finding_of
from jaxnorm._layers.recalibration import AddedOptions, FlaxBatchNorm
from jaxnorm._layers.recipe import Recipe
from jaxnorm._layers.shared import Extras, FlaxLayer

# A block that the model jits itself holds its callbacks, so it must be traced anew for each examination.
_examining = jax.make_user_context(None)


class Seen(NamedTuple):
    """One call of a norm, in either API."""

    path: str
    kind: str  # the name of Flax's class
    is_ours: bool
    layer: object
    arrays: Mapping[str, Array]  # its variables, under Flax's names
    x: Array
    extras: Extras


def _normalized(seen: Seen) -> Array:
    """x, after what the call does to it before the norm."""
    residual, gate = (None if a is None else jnp.asarray(a) for a in (seen.extras.residual, seen.extras.gate))
    x = seen.x if residual is None else seen.x + residual
    return x * jax.nn.silu(gate) if gate is not None and getattr(seen.layer, "gate_first", False) else x


def _sets_of(seen: Seen) -> tuple[Sets, Axes]:
    """The sets, and the feature axes."""
    check, option = Checks(seen.x.shape), functools.partial(getattr, seen.layer)
    if seen.kind in ("LayerNorm", "RMSNorm"):
        return Sets(check.axes(option("reduction_axes")), None, seen.kind == "LayerNorm"), check.axes(
            option("feature_axes")
        )
    if seen.kind == "InstanceNorm":
        features = check.axes(option("feature_axes"))
        return Sets(others(check.rank, (0, *features)), None), features
    features = check.axes(option("feature_axis", -1) if seen.is_ours else -1)
    reduced = others(check.rank, (0,)) if option("reduction_axes") is None else check.axes(option("reduction_axes"))
    groups = option("num_groups") or size_of(check.shape, features) // option("group_size")
    center = option("center", True) if seen.is_ours else True
    return Sets(tuple(i for i in reduced if i not in features), features, center, groups), features


def _of_sets(x: Array, mask: Data | None, sets: Sets) -> Moments:
    if sets.groups is None or sets.features is None:
        return moments(x, axis=sets.axes, mask=mask)
    (axis,) = sets.features
    shape = (*x.shape[:axis], sets.groups, -1, *x.shape[axis + 1 :])
    mask = None if mask is None else jnp.broadcast_to(jnp.asarray(mask), x.shape).reshape(shape)
    return moments(x.reshape(shape), axis=[axis + 1, *(i + (i > axis) for i in sets.axes)], mask=mask)


def _size_and_offset(sets: Moments, epsilon: Array | float) -> tuple[Array, Array]:
    """The mean size of the sets that have members, and their largest mean in deviations."""
    assert sets.count is not None
    varies = sets.usable & (sets.var > epsilon)
    offset = jnp.where(varies, abs(sets.mean) / jnp.sqrt(jnp.where(varies, sets.var, 1)), 0).max(initial=0)
    return sets.count.sum() / jnp.maximum((sets.count > 0).sum(), 1), offset


def noted(path: str, layer: object, recipe: Recipe, x: Array, y: Array) -> Array:
    """The output of a user's own class that `convert` took over. Its call is sent if it is being examined."""
    if _examining.value is None:
        return y
    features = recipe.scale.axes if recipe.scale else recipe.sets.features or (x.ndim - 1,)
    seen = Seen(path, type(layer).__name__, True, layer, {}, x, Extras())
    return _examining.value._stateless(seen, y, recipe.sets, features, recipe.epsilon)


def arrays_in(outputs: object) -> list[Array]:
    """What a traced model must return, so that none of its layers is dropped as unused."""
    return [leaf for leaf in jax.tree.leaves(outputs) if isinstance(leaf, Array)]


class Examination:
    def __init__(self) -> None:
        self._calls: list[tuple[Site, Sample]] = []

    def run(self, model: Callable[..., list[Array]], batches: Iterable[object], progress: bool) -> None:
        with _examining(self):
            recalibration.for_each_batch(
                "diagnose", lambda *args: jax.block_until_ready(model(*args)), batches, progress
            )

    def _sent(self, seen: Seen, y: Array, sets: Sets, frozen: bool, sample: Sample) -> Array:
        cancels = not seen.is_ours and sets.center and getattr(seen.layer, "use_fast_variance", True)
        dtype = np.dtype(seen.x.dtype if jnp.issubdtype(seen.x.dtype, jnp.floating) else np.float32)
        site = Site(seen.path, seen.kind, seen.is_ours, cancels, frozen, sets, seen.x.shape, dtype)

        def receive(sample: Sample) -> np.ndarray:
            self._calls.append((site, jax.tree.map(np.array, sample)))
            return np.zeros((), y.dtype)

        sample = jax.lax.stop_gradient(sample)
        return y + jax.pure_callback(receive, jax.ShapeDtypeStruct((), y.dtype), sample, vmap_method="sequential")

    def batch_norm(self, seen: Seen, added: AddedOptions, frozen_output: Array | None) -> Array:
        """The output with the batch's own statistics, unless the layer is frozen."""
        layer, arrays = cast(FlaxBatchNorm, seen.layer), seen.arrays
        scale, tally = arrays.get("scale"), recalibration.empty_tally(arrays["mean"])
        counted = recalibration.count_batch(layer, added, seen.x, scale, arrays.get("bias"), seen.extras, tally)
        axes = others(seen.x.ndim, Checks(seen.x.shape).axes(layer.axis))
        own, epsilon = moments(seen.x, axis=axes, mask=seen.extras.mask), read_number(layer.epsilon, "epsilon")
        momentum = read_number(layer.momentum, "momentum")
        stored = Stored(
            arrays["mean"], arrays["var"], jnp.ones_like(counted.mean) if scale is None else scale, momentum
        )
        # The tally spans the devices that the layer does, but leaves out what is not finite.
        pooled = recalibration.moments_in(counted.tally)
        channels = Moments(pooled.mean + 0 * own.var.reshape(pooled.mean.shape), pooled.var, pooled.count)
        sample = Sample(channels, *_size_and_offset(pooled, epsilon), epsilon, stored)
        y = counted.y if frozen_output is None else frozen_output
        return self._sent(seen, y, Sets(axes, None), frozen_output is not None, sample)

    def _stateless(self, seen: Seen, y: Array, sets: Sets, features: Axes, epsilon: float | Array) -> Array:
        channels = moments(seen.x, axis=others(seen.x.ndim, features), mask=seen.extras.mask)
        found = _size_and_offset(_of_sets(seen.x, seen.extras.mask, sets), epsilon)
        return self._sent(seen, y, sets, False, Sample(channels, *found, epsilon, None))

    def other_norm(self, seen: Seen, result: Array | tuple[Array, Array]) -> Array | tuple[Array, Array]:
        """With a residual, the layer's `result` is y and the sum."""
        if isinstance(result, tuple):
            return cast(Array, self.other_norm(seen, result[0])), result[1]
        epsilon = read_number(cast(FlaxLayer, seen.layer).epsilon, "epsilon")
        return self._stateless(seen._replace(x=_normalized(seen)), result, *_sets_of(seen), epsilon)

    def diagnosis(self, paths: Sequence[str]) -> Diagnosis:
        """`paths` are those of the norms that the model is known to have."""
        # Layers that are stacked for `scan` share a path, and differ in their stored statistics.
        layers: dict[str, dict[object, list[tuple[Site, Sample]]]] = {}
        for site, sample in self._calls:
            stored = sample.channels.mean.shape if sample.stored is None else np.stack(sample.stored[:2]).tobytes()
            layers.setdefault(site.path, {}).setdefault(stored, []).append((site, sample))
        findings = [
            finding_of(path if len(stack) == 1 else f"{path}[{i}]", calls[0][0], [sample for _, sample in calls])
            for path, stack in layers.items()
            for i, calls in enumerate(stack.values())
        ]
        if not findings:
            fix = f" To examine those at {', '.join(paths[:4])}, first name their classes to convert." if paths else ""
            raise ValueError(f"diagnose: the batches reached no norm of Flax's or ours.{fix}")
        findings.sort(key=lambda finding: (-finding.severity, -(finding.output_change or 0)))
        return Diagnosis(tuple(findings), tuple(path for path in paths if path not in layers))
