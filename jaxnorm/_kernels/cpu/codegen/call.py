"""Numba's view of one kernel call, which in memory is the plan's numbers and then the address of each buffer."""

from collections.abc import Callable
from typing import Literal, Protocol, TypeVar, cast

from numba import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_jitable, register_model

from jaxnorm._kernels.cpu.codegen.vector import I64, Llvm
from jaxnorm._kernels.cpu.plan import Plan, fixed
from jaxnorm._kernels.cpu.variant import Buffers, Variant

F = TypeVar("F", bound=Callable[..., object])

# Kernels allocate nothing and raise nothing.
OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False}


def inlined(function: F) -> F:
    """Let kernels call `function`."""
    return register_jitable(forceinline=True, **OPTIONS)(function)


class Floats(Protocol):
    """A pointer, in a kernel."""

    def __getitem__(self, index: int) -> float: ...
    def __setitem__(self, index: int, value: float) -> None: ...


class Call(Protocol):
    """What a kernel can read of its call. Any other name is an error, for the type checker and for Numba."""

    plan: Plan
    at: Buffers[Floats]  # These point to floats of the working type, or to integers.
    has: Buffers[bool]  # These and the variant's flags are constants, so LLVM drops the branches that they rule out.
    variant: Variant
    real: type[float]  # This is the working type.


Part = Literal["call", "plan", "at", "has", "variant"]


class CallType(types.Type):
    """Numba's type of a `Call`, or of one of its records. The value is always the call's address."""

    def __init__(self, variant: Variant, part: Part = "call") -> None:
        self.variant, self.part = variant, part
        self.real = types.float64 if variant.dtypes.x == "float64" else types.float32
        super().__init__(f"{part}{tuple(variant)}")

    def element(self, buffer: str) -> Llvm:
        return types.int32 if buffer in ("ids", "order", "starts") else self.real

    def plan(self, builder: Llvm, call: Llvm) -> Plan:
        """The plan, with LLVM values for its numbers."""
        loaded = Plan._make(_word(builder, call, i) for i in range(len(Plan._fields)))
        return Plan._make(I64(n) if isinstance(n, int) else n for n in fixed(self.variant.family, loaded))

    def addresses(self, builder: Llvm, call: Llvm) -> Buffers[Llvm | None]:
        first = len(Plan._fields)
        return Buffers._make(
            None if slot is None else _word(builder, call, first + slot) for slot in self.variant.slots
        )


def _word(builder: Llvm, call: Llvm, index: int) -> Llvm:
    word = builder.load(builder.gep(call, [I64(index)], source_etype=I64), typ=I64)
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


@register_model(CallType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Llvm, kind: CallType) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    key = CallType

    def generic_resolve(self, kind: CallType, name: str) -> Llvm:
        """The type of an attribute. None makes Numba refuse the kernel."""
        match kind.part:
            case "call" if name == "real":
                return types.NumberClass(kind.real)
            case "call" if name in ("plan", "at", "has", "variant"):
                return CallType(kind.variant, cast(Part, name))
            case "plan" if name in Plan._fields:
                return types.int64
            case "at" if name in Buffers._fields:
                return types.CPointer(kind.element(name))
            case "has" if name in Buffers._fields:
                return types.boolean
            case "variant" if isinstance(getattr(kind.variant, name, None), bool):
                return types.boolean
        return None


@lower_getattr_generic(CallType)
def _attribute(context: Llvm, builder: Llvm, kind: CallType, call: Llvm, name: str) -> Llvm:
    match kind.part:
        case "call":
            return context.get_dummy_value() if name == "real" else call
        case "plan":
            index = Plan._fields.index(name)
            is_fixed = fixed(kind.variant.family, Plan._make([0] * len(Plan._fields)))[index]
            return I64(1) if is_fixed else _word(builder, call, index)
        case "at":
            # Numba also compiles the branches that `call.has` rules out, so an absent buffer needs some address.
            slot = getattr(kind.variant.slots, name)
            address = I64(0) if slot is None else _word(builder, call, len(Plan._fields) + slot)
            return builder.inttoptr(address, context.get_value_type(kind.element(name)).as_pointer())
        case "has":
            return context.get_constant(types.boolean, getattr(kind.variant.dtypes, name) is not None)
        case "variant":
            return context.get_constant(types.boolean, getattr(kind.variant, name))


@intrinsic
def pointer(_: Llvm, address: Llvm, element: Llvm) -> Llvm:
    """An integer address as a pointer to `element`, which is a number class or a record."""
    target = element.instance_type
    result = target if isinstance(target, types.Record) else types.CPointer(target)

    def emit(context: Llvm, builder: Llvm, _: Llvm, args: Llvm) -> Llvm:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def advance(_: Llvm, start: Llvm, count: Llvm) -> Llvm:
    """A pointer moved on by `count` elements."""

    def emit(context: Llvm, builder: Llvm, _: Llvm, args: Llvm) -> Llvm:
        return builder.gep(args[0], [args[1]], source_etype=context.get_data_type(start.dtype))

    return start(start, types.int64), emit
