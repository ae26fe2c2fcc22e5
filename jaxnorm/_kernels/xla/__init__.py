"""The XLA path: the formulas, arranged for what each platform's compiler makes of them. It declines nothing.

All arrangements give the same values up to rounding, and any of them can run on any platform.
"""

import functools

from jax import Array, lax

from jaxnorm._kernels.backend import Site, Traced
from jaxnorm._kernels.xla import cpu, cpu_table, general, gpu, gpu_rows
from jaxnorm._kernels.xla.general import Strategy
from jaxnorm._math import local_response, segments
from jaxnorm._math.activations import ACTIVATIONS
from jaxnorm._math.local_response import Linearized, Window
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Spec
from jaxnorm._math.segments import SegmentInputs, Segments, SegmentsLinearized
from jaxnorm._math.sums import sum_each

_DESCRIPTION = "the formula"


def _is_gpu(site: Site) -> bool:
    return site.platform in ("cuda", "rocm")


def _strategy(spec: Spec, site: Site) -> Strategy:
    if _is_gpu(site):
        return gpu.strategy(site.partitioned, spec.activation is not None)
    if site.platform == "cpu":
        return cpu.strategy(site.devices, spec.activation is not None and ACTIVATIONS[spec.activation].costly)
    measure = functools.partial(general.measure, partitioned=site.partitioned)
    return Strategy(measure, by_channel=gpu.stored_sums, by_parameter=sum_each, partitioned=site.partitioned)


def forward(spec: Spec, inputs: Inputs, site: Site) -> Traced[Outputs]:
    if site.platform == "cpu" and cpu_table.applies(spec, inputs):
        return Traced(cpu_table.forward(spec, inputs), _DESCRIPTION)
    arrangement = gpu_rows if _is_gpu(site) and gpu_rows.applies(spec, inputs, site.partitioned) else general
    return Traced(arrangement.forward(spec, inputs, _strategy(spec, site)), _DESCRIPTION)


def backward(spec: Spec, operands: BackwardInputs, site: Site) -> Traced[InputGradients]:
    arrangement = gpu_rows if _is_gpu(site) and gpu_rows.applies(spec, operands.saved, site.partitioned) else general
    found = arrangement.backward(spec, operands, _strategy(spec, site))
    if site.platform == "cpu" and found.x is not None and cpu.is_tiny(found.x, spec.axes):
        found = found._replace(x=cpu.computed_once(found.x))
    return Traced(found, _DESCRIPTION)


def segment_forward(spec: Segments, at: SegmentInputs, site: Site) -> Traced[Outputs]:
    return Traced(segments.forward(spec, at), _DESCRIPTION)


def segment_backward(spec: Segments, at: SegmentsLinearized, site: Site) -> Traced[InputGradients]:
    return Traced(segments.backward(spec, at), _DESCRIPTION)


def local_response_forward(window: Window, x: Array, site: Site) -> Traced[Array]:
    return Traced(local_response.forward(window, x), _DESCRIPTION)


def local_response_backward(window: Window, at: Linearized, site: Site) -> Traced[Array]:
    if not _is_gpu(site):
        return Traced(local_response.backward(window, at), _DESCRIPTION)
    # A GPU does better to compute s^−β anew in each pass, and to store only the pressures.
    at = lax.optimization_barrier(at)
    at, pressures = lax.optimization_barrier((at, local_response.pressures_at(window, at)))
    return Traced(local_response.finish_backward(window, at, pressures), _DESCRIPTION)
