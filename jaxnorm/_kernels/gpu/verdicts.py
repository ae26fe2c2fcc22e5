"""Which calls `auto` gives to the kernels: those that a stored run on the same kind of card shows right and faster.

`python -m bench.card` writes the files in `cards/`.
"""

import functools
import json
from importlib import resources
from typing import NamedTuple

import jax

from jaxnorm._kernels.backend import Unsupported

REVISION = 1  # A change to the kernels raises this, which sets the earlier runs aside.
_MARGIN = 1.03  # A smaller lead may be noise.


class Kind(NamedTuple):
    """Calls of one kind run the same code at about the same efficiency."""

    center: bool
    dtype: str  # of x
    result_dtype: str
    width_class: int  # the width, rounded up to a power of two
    aligned: bool  # whether rows start on multiples of 16 bytes
    activation: str | None
    residual: bool

    @classmethod
    def of(
        cls, center: bool, x: jax.ShapeDtypeStruct, result_dtype: str, activation: str | None, residual: bool
    ) -> "Kind":
        width = x.shape[-1]
        aligned = width * x.dtype.itemsize % 16 == 0
        return cls(center, x.dtype.name, result_dtype, 1 << (width - 1).bit_length(), aligned, activation, residual)


class Trial(NamedTuple):
    """One case of a run, for the forward pass alone or for the training step."""

    kind: Kind
    training: bool
    elements: int
    right: bool
    lead: float  # the better of the XLA path's and Flax's time, over the kernel's

    @property
    def won(self) -> bool:
        return self.right and self.lead >= _MARGIN


def trials_of(text: str, card: str) -> list[Trial]:
    """The trials in a stored run, if it is a whole and clean run of today's kernels on this kind of card."""
    run = json.loads(text)
    if (run["device"], run["revision"], run["sanitizer"]["passed"]) != (card, REVISION, True):
        return []
    return [Trial(**trial | {"kind": Kind(**trial["kind"])}) for trial in run["trials"]]


def card_here() -> str:
    try:
        kinds = {device.device_kind for device in jax.local_devices(backend="cuda")}
    except RuntimeError:  # A program can be lowered for a GPU on a machine without one.
        raise Unsupported("there is no card here that the GPU kernels could have been measured on") from None
    return " and ".join(sorted(kinds))


@functools.cache
def stored_trials(card: str) -> list[Trial]:
    files = (file for file in resources.files(__package__).joinpath("cards").iterdir() if file.name.endswith(".json"))
    return [trial for file in files for trial in trials_of(file.read_text("utf-8"), card)]


def check_proven(kind: Kind, training: bool, elements: int) -> None:
    """Raises `Unsupported` unless the kernel won every trial of this kind, and one at no more than twice this size."""
    card = card_here()
    trials = [trial for trial in stored_trials(card) if (trial.kind, trial.training) == (kind, training)]
    if not any(trial.elements <= 2 * elements for trial in trials):
        raise Unsupported(f"the GPU kernels have not been measured for such a call on the {card}")
    if not all(trial.won for trial in trials):
        raise Unsupported(f"the GPU kernels were not both right and faster for such a call on the {card}")
