"""What a CPU kernel is compiled for. Shapes are not part of it: they arrive at run time, in the plan."""

from typing import Generic, Literal, NamedTuple, TypeVar

from jaxnorm._kernels.layout import Family
from jaxnorm._math.activations import ActivationName

T = TypeVar("T")


class Buffers(NamedTuple, Generic[T]):
    """Something for each array that a kernel can read or write: the array, its dtype, or a pointer to it."""

    y: T
    dx: T

    x: T
    dy: T
    residual: T
    summed: T
    d_summed: T
    shortcut: T
    d_shortcut: T
    gate: T
    d_gate: T
    mask: T
    epsilon: T
    scale: T
    bias: T

    mean: T
    remainder: T
    var: T
    members: T  # This is the count of each set.

    d_scale: T
    d_bias: T
    scale_sums: T  # These two hold the units' partial sums of d_scale and d_bias.
    bias_sums: T
    sum_g: T  # With given statistics, these two are returned in place of dx.
    sum_g_x_hat: T

    ids: T  # These three are integers, and are there for segments.
    order: T
    starts: T

    alpha: T  # These three are the constants of local response norm.
    beta: T
    k: T


def no_buffers() -> Buffers[T | None]:
    return Buffers._make([None] * len(Buffers._fields))


class Variant(NamedTuple):
    kernel: Literal["forward", "backward", "local_response", "ordering", "short"]
    family: Family
    center: bool = False
    given: bool = False
    activation: ActivationName | None = None
    gate_first: bool = False
    mask_by_lane: bool = False  # Whether the mask differs between the lanes of a vector.
    set_size: int = 0  # The kernels for short sets are compiled for one size.
    window: tuple[int, int] = (0, 0)  # Local response norm spans these many channels below and above.
    operands: Buffers[str | None] = no_buffers()  # These two hold the dtype of each buffer that the call has.
    results: Buffers[str | None] = no_buffers()

    @property
    def dtypes(self) -> Buffers[str | None]:
        return Buffers._make(a or b for a, b in zip(self.operands, self.results, strict=True))

    @property
    def slots(self) -> Buffers[int | None]:
        """Each buffer's position among the call's operands and then its results."""
        order = [i for group in (self.operands, self.results) for i, dtype in enumerate(group) if dtype]
        return Buffers._make(order.index(i) if i in order else None for i in range(len(Buffers._fields)))

    @property
    def across(self) -> bool:
        """Whether a vector's lanes are adjacent channels, rather than a stretch of one run."""
        return self.family in ("columns", "planes")

    @property
    def by_channel(self) -> bool:
        """Whether a channel has a single γ and β."""
        return self.family in ("columns", "runs")

    @property
    def by_row(self) -> bool:
        """Whether a row has a single γ and β."""
        return self.family == "planes"
