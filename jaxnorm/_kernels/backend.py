"""What a back end is: the seam between the primitives and the code that runs on a device."""

from typing import Generic, NamedTuple, Protocol, TypeVar

from jax import Array

from jaxnorm._math.local_response import Linearized, Window
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Spec
from jaxnorm._math.segments import SegmentInputs, Segments, SegmentsLinearized

Result = TypeVar("Result")


class Unsupported(Exception):
    """A back end declines a pass. The message is the reason, which `explain` shows."""


class Site(NamedTuple):
    """Where a pass is being compiled."""

    platform: str
    exported: bool = False
    devices: int = 1  # The compiler may split the operands over this many, in a way that is not yet known.

    @property
    def partitioned(self) -> bool:
        return self.devices > 1


class Traced(NamedTuple, Generic[Result]):
    """The results of a pass, and a few words on what computes them."""

    result: Result
    description: str


class Backend(Protocol):
    """An implementation of the passes. A module with these functions is one.

    Each is traced when a primitive is lowered. It returns what the formula of the same name in `_math`
    returns, with the same shapes and dtypes, or raises `Unsupported`. It is never differentiated or mapped.
    """

    def forward(self, spec: Spec, inputs: Inputs, site: Site) -> Traced[Outputs]: ...
    def backward(self, spec: Spec, operands: BackwardInputs, site: Site) -> Traced[InputGradients]: ...
    def segment_forward(self, spec: Segments, at: SegmentInputs, site: Site) -> Traced[Outputs]: ...
    def segment_backward(self, spec: Segments, at: SegmentsLinearized, site: Site) -> Traced[InputGradients]: ...
    def local_response_forward(self, window: Window, x: Array, site: Site) -> Traced[Array]: ...
    def local_response_backward(self, window: Window, at: Linearized, site: Site) -> Traced[Array]: ...
