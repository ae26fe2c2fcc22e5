"""Run XLA's real H100 compiler without a card, and count what the compiled program moves.

Traffic is the bytes of every kernel's operands and results. Of an operand that a kernel only slices or
gathers from, the picked elements count. This is a model: it knows neither the L2 cache, nor a slow
kernel, nor a second read inside one kernel.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies

# The figures of an H100 SXM with 80 GB, in the text form of XLA's GpuTargetConfigProto.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84942979072,
    "memory_bandwidth": 3352320000000,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in _DEVICE.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }'
)

_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_PICKING = {"gather", "slice", "dynamic-slice"}
_REARRANGING = {"bitcast", "convert", "reshape", "transpose"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@functools.cache
def card():
    """A device that can be compiled for, but not run on. It needs JAX's CUDA plugin, and no driver."""
    return topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1").devices[0]


def compile_for_card(function, *args):
    """`args` are arrays or their shapes, in any pytree."""
    sharding = jax.sharding.make_single_device_sharding(card())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return jax.jit(function).lower(*shapes).compile()


class Instruction(NamedTuple):
    """One line of a compiled program's text."""

    name: str
    result: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self):
        return re.findall(r"%([^\s,]+)", self.arguments)

    def _arrays(self):
        """The elements of each array in the result, and the bytes of one element."""
        for bits, sizes in _ARRAY.findall(self.result):
            yield math.prod(int(size) for size in sizes.split(",") if size), int(bits or 8) / 8

    @property
    def elements(self):
        return sum(count for count, _ in self._arrays())

    @property
    def bytes(self):
        return sum(count * size for count, size in self._arrays())


def _share_read(body, number):
    """The share of its parameter `number` that a fused computation reads."""
    (parameter,) = (line for line in body if line.opcode == "parameter" and line.arguments == str(number))
    views, picked = {parameter.name}, 0
    for line in body:
        if views.isdisjoint(line.operands):
            continue
        if line.opcode in _PICKING and views.isdisjoint(line.operands[1:]):
            picked += line.elements
        elif line.opcode in _REARRANGING and line is not body[-1]:
            views.add(line.name)
        else:
            return 1
    return min(picked / max(parameter.elements, 1), 1)


def kernels(text):
    """Each kernel of a compiled program's text, with the bytes that it moves."""
    bodies = {
        "entry" if entry else name: [Instruction(*line) for line in _INSTRUCTION.findall(body)]
        for entry, name, body in _COMPUTATION.findall(text)
    }
    sizes = {line.name: line.bytes for line in bodies["entry"]}
    for line in bodies["entry"]:
        if line.opcode in ("while", "conditional", "call"):
            raise ValueError(f"The traffic of a {line.opcode} instruction depends on the data, and is not counted.")
        if line.opcode in _NO_KERNEL:
            continue
        if line.opcode == "fusion":
            body = bodies[re.search(r"calls=%([^\s,]+)", line.attributes)[1]]
            read = sum(sizes[name] * _share_read(body, number) for number, name in enumerate(line.operands))
        else:
            read = line.bytes if line.opcode in _PICKING else sum(sizes[name] for name in line.operands)
        yield line, round(read + line.bytes)


class Cost(NamedTuple):
    """What one compiled program needs. Traffic and temporary memory are in bytes."""

    kernels: int
    traffic: int
    temporary: int

    @classmethod
    def of(cls, compiled):
        moved = [size for _, size in kernels(compiled.as_text())]
        return cls(len(moved), sum(moved), compiled.memory_analysis().temp_size_in_bytes)
