"""Judge what was measured at a norm, and say what to do about it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxnorm._layers.diagnosis import Finding

# Changes of the output, in its own deviations.
_STALE, _NOISY, _ROUNDED = 0.3, 0.45, 0.05
_FLOAT32 = 2.0**-23


class Arithmetic(NamedTuple):
    centers: bool
    cancels: bool  # whether the layer takes its variance as E[x²] − E[x]²
    rounding: float  # the ε of the input's dtype
    finite: bool  # whether the input always was


class Batches(NamedTuple):
    noise: float  # the change of the output from one batch's statistics to those of all
    chance: float  # the staleness that so little data could show by chance
    momentum: float
    untouched: bool  # whether the stored statistics still have their initial values
    frozen: bool


def _of_batch_norm(finding: Finding, batches: Batches) -> Iterator[tuple[float, str]]:
    staleness = finding.staleness or 0
    if not math.isfinite(staleness):
        yield math.inf, "Its stored statistics are NaN or infinite. Run recalibrate."
    elif batches.frozen:
        return
    elif batches.untouched:
        fix = "Keep the state that training returns, and run recalibrate."
        yield staleness / _STALE, f"Its stored statistics were never updated. {fix}"
    else:
        steps = f"about {1 / (1 - batches.momentum):.0f} steps" if batches.momentum < 1 else "for ever"
        lag = f" With momentum {batches.momentum:.6g} they lag {steps} behind the weights, so train with 0.9."
        other = " Dropout before it, averaged weights or a shift in the data can cause this."
        cause = lag if batches.momentum > 0.95 else other
        real = math.sqrt(max(staleness**2 - 2 * batches.chance**2, 0))
        yield real / _STALE, f"Its stored statistics do not fit these batches. Run recalibrate.{cause}"
    if not batches.frozen:
        fix = "Shuffle the data and use larger batches or axis_name, or use GroupNorm or renorm=True."
        yield batches.noise / _NOISY, f"Its batches differ too much for any stored statistics to stand for them. {fix}"


def _faults(finding: Finding, arithmetic: Arithmetic, batches: Batches | None) -> Iterator[tuple[float, str]]:
    """Each possible fault's size, where 1 is the limit, and its advice."""
    if not arithmetic.finite:
        yield math.inf, "Its input holds NaN or infinity. Look at the data and the layers before it, or pass a mask."
    if batches is not None:
        yield from _of_batch_norm(finding, batches)
    if arithmetic.cancels:
        error = finding.offset**2 * _FLOAT32
        yield error / _ROUNDED, "Its mean is so large that Flax's variance cancels. Use convert, or centre the input."
    error = finding.offset * arithmetic.rounding
    yield (
        error / _ROUNDED / 4,
        "Its mean is so large that its input's dtype rounds the signal. Use a wider dtype before it.",
    )
    if finding.set_size <= (2 if arithmetic.centers else 1):
        yield 2, "Its sets are so small that its output is at most a sign. Normalize over more values."
    advice = "Most of its channels are constant. Look for dead units before it, and lower the learning rate."
    yield finding.dead_channels / finding.channels / 0.5, advice


def advised(finding: Finding, arithmetic: Arithmetic, batches: Batches | None = None) -> Finding:
    faults = sorted(_faults(finding, arithmetic, batches), reverse=True)
    advice = " ".join(text for size, text in faults if size > 1)
    return dataclasses.replace(finding, severity=faults[0][0], advice=advice or None)
