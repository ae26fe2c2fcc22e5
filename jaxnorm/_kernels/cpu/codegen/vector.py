"""A SIMD vector for Numba intrinsics: arithmetic on it emits LLVM instructions.

This module is the vector's array namespace, and the two support all of `_math/lanes.py`.
The lane count is the same on every machine, and so is the order of every sum.
"""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from jaxnorm._kernels.cpu.plan import LANES

Llvm: TypeAlias = Any  # A value, type or builder of llvmlite or Numba, which have no annotations.

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
STORED = {"float64": F64, "float32": F32, "float16": ir.HalfType(), "bfloat16": I16, "bool": I8, "int32": I32}


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def has_feature(name: str) -> bool:
    """Whether Numba compiles for a processor with this instruction set."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def lanes_of(element: Llvm) -> Llvm:
    return ir.VectorType(element, LANES)


def constant(element: Llvm, value: float) -> Llvm:
    return lanes_of(element)([element(value)] * LANES)


def lane_numbers() -> Llvm:
    return lanes_of(I32)([I32(i) for i in range(LANES)])


def llvm_call(builder: Llvm, name: str, result: Llvm, *args: Llvm, **options: Llvm) -> Llvm:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **options)


def _operator(instruction: str, swap: bool = False) -> Callable[["Vector", "Vector | float"], "Vector"]:
    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        operands = [self.value, self.like(other).value][:: -1 if swap else 1]
        if instruction in ("<", "<=", ">", ">="):
            return Vector(self.builder, self.builder.fcmp_ordered(instruction, *operands))
        flags = ["contract"] if instruction.startswith("f") else []
        return Vector(self.builder, getattr(self.builder, instruction)(*operands, flags=flags))

    return apply


class Vector:
    """`LANES` floats or booleans."""

    def __init__(self, builder: Llvm, value: Llvm) -> None:
        self.builder, self.value, self.element = builder, value, value.type.element

    __add__ = __radd__ = _operator("fadd")
    __mul__ = __rmul__ = _operator("fmul")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swap=True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    __and__, __or__ = _operator("and_"), _operator("or_")

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def __invert__(self) -> "Vector":
        return Vector(self.builder, self.builder.not_(self.value))

    def __abs__(self) -> "Vector":
        return _intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A kernel's vector has no single truth value. Use `where` in place of `if`.")

    def __array_namespace__(self) -> ModuleType:
        return sys.modules[__name__]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype({F32: np.float32, F64: np.float64}.get(self.element, np.bool_))

    def like(self, other: "Vector | float") -> "Vector":
        return other if isinstance(other, Vector) else Vector(self.builder, constant(self.element, other))

    def sum(self) -> Llvm:
        """The lanes' sum as a float64 scalar, added in halves."""
        b, value, count = self.builder, self.value, LANES
        while count > 1:
            count //= 2
            halves = (ir.VectorType(I32, count)([I32(start + i) for i in range(count)]) for start in (0, count))
            value = b.fadd(*(b.shuffle_vector(value, value, half) for half in halves))
        return b.fpext(b.extract_element(value, I32(0)), F64)


def splat(builder: Llvm, scalar: Llvm) -> Llvm:
    first = builder.insert_element(lanes_of(scalar.type)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, constant(I32, 0))


def _intrinsic(name: str, a: Vector) -> Vector:
    return Vector(
        a.builder, llvm_call(a.builder, f"llvm.{name}.v{LANES}{a.element.intrinsic_name}", a.value.type, a.value)
    )


def sqrt(a: Vector) -> Vector:
    return _intrinsic("sqrt", a)


def where(condition: Vector, a: Vector | float, b: Vector | float) -> Vector:
    like = next(value for value in (a, b) if isinstance(value, Vector)).like
    return Vector(condition.builder, condition.builder.select(condition.value, like(a).value, like(b).value))


def ones_like(a: Vector) -> Vector:
    return a.like(1)


def isfinite(a: Vector) -> Vector:
    return a * 0 < 1  # NaN for an infinity


def _polynomial(terms: list[Llvm], x: Vector) -> Vector:
    """By Estrin's scheme, whose chain of dependent steps is short."""
    while len(terms) > 1:
        terms, x = [terms[i] + x * terms[i + 1] for i in range(0, len(terms) - 1, 2)] + terms[len(terms) & -2 :], x * x
    return terms[0]


def exp(a: Vector) -> Vector:
    """eᵃ where that is finite, as 2ⁿ · eʳ with |r| ≤ ln(2) / 2."""
    bits, fraction, lowest, degree = (I32, 23, -87, 6) if a.element == F32 else (I64, 52, -708, 13)
    b, rounder = a.builder, 1.5 * 2**fraction
    rounded = a * (1 / math.log(2)) + rounder  # n lands in the low bits
    n = rounded - rounder
    r = (a - n * 0.693359375) - n * -2.1219444005469058e-4  # ln 2 in two parts; the first product is exact
    series = _polynomial([1 / math.factorial(power) for power in range(degree + 1)], r)
    exponent = b.shl(b.bitcast(rounded.value, lanes_of(bits)), constant(bits, fraction))
    scaled = b.bitcast(b.add(b.bitcast(series.value, lanes_of(bits)), exponent), a.value.type)
    return where(a < lowest, 0, Vector(b, scaled))


def log(a: Vector) -> Vector:
    """ln a for a finite, normal a > 0: with a = 2ⁿ · m and m near 1, n ln 2 + 2 artanh((m − 1) / (m + 1))."""
    bits, fraction, terms = (I32, 23, 5) if a.element == F32 else (I64, 52, 11)
    b, integers = a.builder, lanes_of(bits)
    raw = b.bitcast(a.value, integers)
    n = b.ashr(b.sub(raw, b.bitcast(a.like(math.sqrt(0.5)).value, integers)), constant(bits, fraction))
    m = Vector(b, b.bitcast(b.sub(raw, b.shl(n, constant(bits, fraction))), a.value.type))
    t = (m - 1) / (m + 1)
    series = _polynomial([2 / (2 * i + 1) for i in range(terms)], t * t)
    return Vector(b, b.sitofp(n, a.value.type)) * math.log(2) + t * series


def decode(b: Llvm, stored: Llvm) -> Vector:
    """Stored lanes as the type that arithmetic runs in."""
    element = stored.type.element
    if element == I8:
        return Vector(b, b.icmp_unsigned("!=", stored, constant(I8, 0)))
    if element == I16:
        return Vector(b, b.bitcast(b.shl(b.zext(stored, lanes_of(I32)), constant(I32, 16)), lanes_of(F32)))
    return Vector(b, stored if element in (F32, F64) else b.fpext(stored, lanes_of(F32)))


def encode(a: Vector, element: Llvm) -> Llvm:
    """`a` rounded to the stored type, ties to even."""
    b = a.builder
    if element != I16:
        return b.fptrunc(a.value, lanes_of(element))
    if has_feature("avx512bf16"):
        return b.bitcast(b.fptrunc(a.value, lanes_of(_BFloat())), lanes_of(I16))
    bits, sixteen = b.bitcast(a.value, lanes_of(I32)), constant(I32, 16)
    odd = b.and_(b.lshr(bits, sixteen), constant(I32, 1))
    rounded = b.add(b.add(bits, constant(I32, 0x7FFF)), odd)
    rounded = b.select(b.fcmp_unordered("uno", a.value, a.value), constant(I32, 0x7FC00000), rounded)
    return b.trunc(b.lshr(rounded, sixteen), lanes_of(I16))


def _masked(action: str, element: Llvm) -> str:
    return f"llvm.masked.{action}.v{LANES}{'f16' if element == STORED['float16'] else element.intrinsic_name}.p0"


def load(b: Llvm, pointer: Llvm, element: Llvm, valid: Vector | None) -> Llvm:
    """The lanes at `pointer`. Those that are not `valid` are not touched, and read as 0."""
    if valid is None:
        return b.load(pointer, typ=lanes_of(element), align=1)
    return llvm_call(b, _masked("load", element), lanes_of(element), pointer, I32(1), valid.value, constant(element, 0))


def _store_in_pieces(b: Llvm, pointer: Llvm, value: Llvm, valid: Vector) -> None:
    """16, 8, 4, 2 and 1 lanes, as far as each is needed. Before AVX-512, a masked store is many times slower on AMD."""
    element, count = value.type.element, b.zext(b.ctpop(b.bitcast(valid.value, I16)), I64)
    staged = cgutils.alloca_once(b, value.type)
    b.store(value, staged)
    for size in (16, 8, 4, 2, 1):
        with b.if_then(b.icmp_unsigned("!=", b.and_(count, I64(size)), I64(0))):
            piece, start = ir.VectorType(element, size), b.and_(count, I64(-2 * size))
            source, target = (
                b.bitcast(
                    b.gep(b.bitcast(whole, element.as_pointer()), [start], source_etype=element), piece.as_pointer()
                )
                for whole in (staged, pointer)
            )
            b.store(b.load(source, typ=piece, align=1), target, align=1)


def store(b: Llvm, pointer: Llvm, value: Llvm, valid: Vector | None) -> None:
    """The `valid` lanes must be the first ones."""
    pointer = b.bitcast(pointer, value.type.as_pointer())
    if valid is None:
        b.store(value, pointer, align=1)
    elif has_feature("avx512bw"):
        llvm_call(b, _masked("store", value.type.element), ir.VoidType(), value, pointer, I32(1), valid.value)
    else:
        _store_in_pieces(b, pointer, value, valid)


def stream(b: Llvm, pointer: Llvm, value: Llvm, wanted: Llvm) -> None:
    """Store past the caches if `wanted` is 1 and the address allows it, which saves reading the line first."""
    size = LANES * {F64: 8, F32: 4}.get(value.type.element, 2)
    blocked = b.or_(b.and_(b.ptrtoint(pointer, I64), I64(size - 1)), b.xor(wanted, I64(1)))
    with b.if_else(b.icmp_unsigned("==", blocked, I64(0))) as (direct, cached):
        with direct:
            written = b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=size)
            written.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
        with cached:
            store(b, pointer, value, None)
