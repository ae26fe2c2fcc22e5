"""Numba's view of one kernel call: the plan's numbers, then the address of each buffer."""

from typing import Any

from numba import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_jitable, register_model

from jaxnorm._kernels.cpu.plan import ALWAYS_ONE, Plan, Variant
from jaxnorm._kernels.cpu.vector import I64

# Kernels allocate nothing and raise nothing.
OPTIONS = {"error_model": "numpy", "_nrt": False, "boundscheck": False}
inlined = register_jitable(forceinline=True, **OPTIONS)


class Call(types.Type):
    """In a kernel, `call.rows` is a number of the plan, `call.mean` a pointer to floats of the
    working type, and `call.center` or `call.has_mask` a constant, whose dead branch LLVM drops."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.dtypes = variant, dict(variant.buffers)
        self.real = types.float64 if self.dtypes["x"] == "float64" else types.float32
        super().__init__(f"Call{tuple(variant)}")

    def flag(self, name: str) -> bool | None:
        if name.startswith(("has_", "is_")):
            return name[4:] in self.dtypes or name[3:] == self.variant.family
        return getattr(self.variant, name) if name in ("center", "given", "by_channel") else None

    def word(self, builder: Any, call: Any, name: str) -> Any:
        """A number of the plan, or a buffer's address, which is 0 for an absent one."""
        names = (*Plan._fields, *self.dtypes)
        if name in ALWAYS_ONE[self.variant.family]:
            return I64(1)
        if name not in names:
            return I64(0)
        word = builder.load(builder.gep(call, [I64(names.index(name))], source_etype=I64), typ=I64)
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
        return word


@register_model(Call)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Call) -> None:
        super().__init__(manager, kind, I64.as_pointer())


@infer_getattr
class _Attributes(AttributeTemplate):
    key = Call

    def generic_resolve(self, kind: Call, name: str) -> Any:
        if name in Plan._fields:
            return types.int64
        if name == "real":
            return types.NumberClass(kind.real)
        return types.CPointer(kind.real) if kind.flag(name) is None else types.boolean


@lower_getattr_generic(Call)
def _attribute(context: Any, builder: Any, kind: Call, call: Any, name: str) -> Any:
    if name in Plan._fields:
        return kind.word(builder, call, name)
    if name == "real":
        return context.get_dummy_value()
    if kind.flag(name) is not None:
        return context.get_constant(types.boolean, kind.flag(name))
    return builder.inttoptr(kind.word(builder, call, name), context.get_value_type(kind.real).as_pointer())


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """An integer address as a pointer to `element`, which is a number class or a record."""
    target = element.instance_type
    result = target if isinstance(target, types.Record) else types.CPointer(target)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def advance(_: Any, start: Any, count: Any) -> Any:
    """A pointer moved on by `count` elements."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]], source_etype=context.get_data_type(start.dtype))

    return start(start, types.int64), emit
