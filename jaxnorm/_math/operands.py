"""The records that travel from the public functions through the primitives to the kernels.

Every array in them has x's rank, with size 1 on the axes along which it does not vary. None stands for
an absent array, and the records are pytrees, so a primitive's operands are simply their leaves.
"""

from typing import Literal, NamedTuple

import numpy as np
from jax import Array

from jaxnorm._arrays.axes import Axes
from jaxnorm._math.activations import ActivationName

Implementation = Literal["auto", "xla", "cpu", "gpu"]


class Spec(NamedTuple):
    """The static part of a normalization."""

    axes: Axes  # Each set spans these.
    center: bool = True
    activation: ActivationName | None = None
    dtype: np.dtype | None = None  # y has this dtype. With None there is no y, only the statistics.
    given: bool = False  # The statistics are inputs, as in inference, and do not depend on x.
    adds_residual: bool = False
    implementation: Implementation = "auto"
    for_backward: bool = False  # A backward pass is likely to follow. This hint changes at most the rounding.
    gate_first: bool = False  # There is a gate, and it multiplies x instead of y.


class Statistics(NamedTuple):
    """What a normalization keeps of each set.

    The true mean is `mean + remainder`: one float alone would leave an error of 0.03 at a mean of 1e6.
    A set that is not centred has neither, and its `var` is the mean square.
    """

    mean: Array | None
    remainder: Array | None
    var: Array
    count: Array | None = None  # type: ignore[assignment]  # It is None where every position is a member.


class Inputs(NamedTuple):
    """The operands of the forward pass."""

    x: Array
    epsilon: Array | None = None  # A pass that gives only the statistics has none.
    scale: Array | None = None
    bias: Array | None = None
    mask: Array | None = None
    residual: Array | None = None
    statistics: Statistics | None = None
    # A factor on σ² + ε that always equals 1, so kernels ignore it. It is there for its gradient, which stands
    # in for that of a given σ² and, unlike that, does not underflow where x is large.
    stretch: Array | None = None
    shortcut: Array | None = None  # These two have x's shape.
    gate: Array | None = None


class Outputs(NamedTuple):
    """The results of the forward pass."""

    y: Array | None
    summed: Array | None  # x + residual
    statistics: Statistics | None  # They are a result only if they were not given.


class Saved(NamedTuple):
    """All that applying the statistics needs, which is also what the backward pass keeps.

    After a residual was added, `x` is the sum.
    """

    x: Array
    epsilon: Array | None
    scale: Array | None
    bias: Array | None
    mask: Array | None
    statistics: Statistics
    stretch: Array | None = None
    shortcut: Array | None = None
    gate: Array | None = None


class BackwardInputs(NamedTuple):
    """The operands of the backward pass."""

    saved: Saved
    dy: Array
    d_summed: Array | None = None


class InputGradients(NamedTuple):
    """A gradient, or a tangent, for each input. Only given statistics have one."""

    x: Array | None
    scale: Array | None = None
    bias: Array | None = None
    mean: Array | None = None
    var: Array | None = None
    stretch: Array | None = None
    shortcut: Array | None = None
    gate: Array | None = None


class OutputGradients(NamedTuple):
    """A gradient, or a tangent, for each output."""

    y: Array | None = None
    summed: Array | None = None
    mean: Array | None = None
    var: Array | None = None
