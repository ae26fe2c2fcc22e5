"""From what a norm's calls sent to the host, to the `Finding` about it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Shape
from jaxnorm._functions.explain import explain
from jaxnorm._functions.moments import Moments
from jaxnorm._functions.normalize import Sets
from jaxnorm._layers.advice import Arithmetic, Batches, advised
from jaxnorm._layers.diagnosis import Finding
from jaxnorm._layers.recipe import Recipe, follow


class Site(NamedTuple):
    """What is static about a call."""

    path: str
    kind: str
    is_ours: bool
    cancels: bool  # whether the layer takes its variance as E[x²] − E[x]²
    frozen: bool
    sets: Sets
    shape: Shape
    dtype: np.dtype


class Stored(NamedTuple):
    mean: Array
    var: Array
    scale: Array
    momentum: Array | float


class Sample(NamedTuple):
    """What one call sends."""

    channels: Moments  # over all but the feature axes
    set_size: Array
    offset: Array
    epsilon: Array | float
    stored: Stored | None


def _change(mean: np.ndarray, var: np.ndarray, other: tuple[np.ndarray, np.ndarray], epsilon: float) -> np.ndarray:
    """The mean square by which x̂ moves, if data of this mean and variance is normalized with `other`."""
    gain = np.sqrt((var + epsilon) / (other[1] + epsilon))
    return (gain - 1) ** 2 * var / (var + epsilon) + (mean - other[0]) ** 2 / (other[1] + epsilon)


def _implementation(site: Site) -> str:
    if not site.is_ours:
        return "Flax"
    if site.frozen:
        return "xla"
    norm = functools.partial(follow, Recipe(site.sets, 1e-5, None, None, False), [], dtype=site.dtype)
    return explain(lambda: norm(jnp.zeros(site.shape, site.dtype)))[0].implementation


@np.errstate(all="ignore")
def finding_of(path: str, site: Site, samples: Sequence[Sample]) -> Finding:
    means, variances, counts = (
        np.array([np.ravel(getattr(sample.channels, name)) for sample in samples], float)
        for name in ("mean", "var", "count")
    )
    finite = np.isfinite(means + variances)
    counts, means, variances = (np.where(finite, a, 0) for a in (counts, means, variances))
    shares, epsilon = counts / np.maximum(counts.sum(0), 1), float(samples[0].epsilon)
    mean = (shares * means).sum(0)
    var = (shares * (variances + (means - mean) ** 2)).sum(0)
    dead = (var <= epsilon) & (counts.sum(0) > 1) & (var <= 1e-6 * np.maximum(var.max(), 1e-30))
    finding = Finding(
        path=path,
        kind=site.kind,
        implementation=_implementation(site),
        set_size=round(float(np.mean([sample.set_size for sample in samples]))),
        offset=float(max(sample.offset for sample in samples)),
        channels=len(mean),
        dead_channels=int(dead.sum()),
    )
    arithmetic = Arithmetic(site.sets.center, site.cancels, float(jnp.finfo(site.dtype).eps), bool(finite.all()))
    if (stored := samples[0].stored) is None:
        return advised(finding, arithmetic)

    # A channel counts as much as it does in the output.
    running = np.ravel(stored.mean).astype(float), np.ravel(stored.var).astype(float)
    weights = np.ravel(stored.scale).astype(float) ** 2 * (counts.sum(0) > 0)
    weights = weights / weights.sum() if weights.any() else np.full(len(mean), 1 / len(mean))

    def size(squares: np.ndarray) -> float:
        return math.sqrt(total) if (total := float((squares * weights).sum())) >= 0 else math.inf

    noise = size((shares * _change(means, variances, (mean, var), epsilon)).sum(0))
    finding = dataclasses.replace(
        finding,
        mean_shift=size((running[0] - mean) ** 2 / (var + epsilon)),
        std_ratio=float(np.exp((weights * np.log((running[1] + epsilon) / (var + epsilon))).sum() / 2)),
        staleness=size(_change(mean, var, running, epsilon)),
        output_change=0.0 if site.frozen else size((shares * _change(means, variances, running, epsilon)).sum(0)),
    )
    # So few batches, or rows, could be this far from the population by chance.
    chance = max(noise / math.sqrt(max(len(samples) - 1, 1)), math.sqrt(1.5 / max(counts.sum(0).max(), 1)))
    untouched = bool((running[0] == 0).all() and (running[1] == 1).all())
    return advised(finding, arithmetic, Batches(noise, chance, float(stored.momentum), untouched, site.frozen))
