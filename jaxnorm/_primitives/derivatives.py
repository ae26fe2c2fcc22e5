"""The one switch that turns every hand-derived rule off, so that `jax.grad` can serve as their reference.

`Operation` and `with_derivative` are the two ways to attach such a rule, and both obey it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array

P = ParamSpec("P")

_autodiff_only = jax.make_user_context(False)


def autodiff_only() -> contextlib.AbstractContextManager[None]:
    """In this block, JAX differentiates the forward formulas itself."""
    return _autodiff_only(True)


def rules_apply(operands: object) -> bool:
    """Whether to use the hand-derived rules. They are for real numbers, whose gradients are whole on each device."""

    def is_unusual(operand: Array) -> bool:
        kind = jax.typeof(operand)
        partial_sums = kind.sharding.spec.reduced or kind.sharding.spec.unreduced
        return jnp.iscomplexobj(operand) or bool(partial_sums or kind.manual_axis_type.reduced)

    return not _autodiff_only.value and not any(
        is_unusual(a) for a in jax.tree.leaves(operands) if isinstance(a, Array)
    )


def with_derivative(
    formula: Callable[P, Array], jvp: Callable[..., Any], static: tuple[int, ...] = ()
) -> Callable[P, Array]:
    """`formula` with a rule as for `jax.custom_jvp`. `static` lists the positions of arguments that are not arrays."""
    custom = jax.custom_jvp(formula, nondiff_argnums=static)
    custom.defjvp(jvp)

    def call(*args: P.args, **kwargs: P.kwargs) -> Array:
        return custom(*args, **kwargs) if rules_apply(args) else formula(*args, **kwargs)

    return call
