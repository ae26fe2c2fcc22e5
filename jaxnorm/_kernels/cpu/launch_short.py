"""Emit the call of a kernel for short sets."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxnorm._arrays.axes import collapsed
from jaxnorm._arrays.dtypes import wide_dtype
from jaxnorm._kernels.cpu.launch import NO_ARRAYS, NO_SHAPES, Arrays, Shapes, call, like
from jaxnorm._kernels.cpu.plan import LANES, Plan, plan_for_short_sets
from jaxnorm._kernels.cpu.variant import Variant
from jaxnorm._kernels.layout import Layout
from jaxnorm._math.operands import BackwardInputs, InputGradients, Inputs, Outputs, Saved, Spec, Statistics


class ShortSets(NamedTuple):
    """A call that these kernels take."""

    layout: Layout
    size: int  # members in a set
    plan: Plan

    @classmethod
    def of(cls, spec: Spec, operands: Inputs | Saved, layout: Layout) -> "ShortSets | None":
        _, rows, groups, width, run = layout.view
        size, sets = rows * width * run, operands.x.size // (rows * width * run)
        extras = spec.given or spec.adds_residual or jax.tree.leaves((operands.mask, operands.shortcut, operands.gate))
        if extras or not 1 < size < LANES or layout.table_count > 1:
            return None
        if layout.family == "columns" and width == 1 and groups >= LANES:
            return cls(layout, size, plan_for_short_sets(layout, sets, period=groups))
        # A table of γ is repeated until it ends with a whole vector of sets. It must stay small beside x.
        period = math.lcm(layout.table_length // size, LANES) if layout.family == "rows" else None
        if period is None or (period > LANES and 8 * period > sets):
            return None
        return cls(layout, size, plan_for_short_sets(layout, sets, period))

    def _table(self, parameter: Array | None) -> Array | None:
        """γ or β with a column for each set of a period."""
        table = self.layout.table(parameter)
        if table is None or self.layout.family == "columns":
            return table
        by_member = table.reshape(-1, self.size).T
        return jnp.tile(by_member, (1, self.plan.groups // by_member.shape[1]))

    def _gradient(self, sums: Array | None, parameter: Array | None) -> Array | None:
        """The gradient of γ or β, from that of each batch's table."""
        if sums is not None and self.layout.family == "rows":
            sums = sums.sum(0).T.reshape(-1, self.layout.table_length)
        return self.layout.parameter_gradient(None if sums is None else sums.sum(0), parameter)

    def _call(self, spec: Spec, operands: Inputs | Saved, more: Arrays, results: Shapes) -> Arrays:
        variant = Variant("short", self.layout.family, spec.center, activation=spec.activation, set_size=self.size)
        scale, bias = self._table(operands.scale), self._table(operands.bias)
        return call(
            variant, self.plan, more._replace(x=operands.x, epsilon=operands.epsilon, scale=scale, bias=bias), results
        )

    def forward(self, spec: Spec, inputs: Inputs) -> Outputs:
        by_set = ShapeDtypeStruct(collapsed(inputs.x.shape, spec.axes), wide_dtype(inputs.x.dtype))
        y, mean = None if spec.dtype is None else like(inputs.x, spec.dtype), by_set if spec.center else None
        out = self._call(spec, inputs, NO_ARRAYS, NO_SHAPES._replace(y=y, mean=mean, remainder=mean, var=by_set))
        assert out.var is not None
        return Outputs(out.y, None, Statistics(out.mean, out.remainder, out.var))

    def backward(self, spec: Spec, operands: BackwardInputs) -> InputGradients:
        saved, (mean, remainder, var, _) = operands.saved, operands.saved.statistics
        batches, rows = self.plan.units // self.plan.units_per_sample, self.size if self.layout.family == "rows" else 1
        sums = ShapeDtypeStruct((batches, rows, self.plan.groups), var.dtype)
        scale_sums, bias_sums = jax.tree.map(lambda _: sums, (saved.scale, saved.bias))
        results = NO_SHAPES._replace(dx=like(saved.x), scale_sums=scale_sums, bias_sums=bias_sums)
        out = self._call(
            spec, saved, NO_ARRAYS._replace(dy=operands.dy, mean=mean, remainder=remainder, var=var), results
        )
        return InputGradients(
            out.dx, self._gradient(out.scale_sums, saved.scale), self._gradient(out.bias_sums, saved.bias)
        )
