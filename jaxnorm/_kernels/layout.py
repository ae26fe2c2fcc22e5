"""The five-axis view of an input that kernels see."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxnorm._axes import Axes, Shape, collapsed, others
from jaxnorm._formula import Operands, Spec, unbroadcast

# One letter for each axis of x: k is kept and r is reduced, in capitals where γ or β varies along it.
_SAMPLES = "(?P<samples>(?P<tables>[kK]*?K)??k*)"
_TAIL = "(?P<width>(?:[rR]*R)?)(?P<run>r*)"
_FORMS = tuple(
    re.compile(_SAMPLES + form)
    for form in (
        "(?P<rows>r+)(?P<groups>[kK]+)" + _TAIL,
        "(?P<rows>r+(?=R))?(?P<groups>K*)" + _TAIL,
        "(?P<rows>[rR]+)(?P<groups>k+)",
    )
)
_SHORTEST_RUN = 16


class Layout(NamedTuple):
    """x as (samples, rows, groups, width, run); each field lists the adjacent axes of x that it merges.

    A set spans rows, width and run. A channel is one position on (groups, width).

    | Family | View | γ and β vary along | Serves |
    |---|---|---|---|
    | columns | (N, HW, G, C/G, 1) | channels | batch, group and instance norm, channels last |
    | runs | (N, 1, G, C/G, HW) | channels | the same, channels first |
    | rows | (1, 1, N, 1, C) | the run | layer and RMS norm, channels last |
    | planes | (N, C, HW, 1, 1) | rows | the same, channels first |
    """

    family: str
    shape: Shape
    samples: Axes
    rows: Axes
    groups: Axes
    width: Axes
    run: Axes
    tables: Axes  # the leading sample axes, along which each sample has its own γ and β
    features: Axes  # the other axes along which they vary

    @classmethod
    def of(cls, spec: Spec, types: Operands) -> "Layout":
        """Raises NotImplementedError where x has no such view."""
        shape = types["x"].shape
        if not math.prod(shape):
            raise NotImplementedError("x is empty")
        if "epsilon" in types and types["epsilon"].size > 1:
            raise NotImplementedError("epsilon differs between sets")
        parameters = [types[name].shape for name in ("scale", "bias") if name in types]
        axes = [i for i, size in enumerate(shape) if size > 1]
        varying = tuple(i for i in axes if any(p[i] > 1 for p in parameters))
        word = "".join("krKR"[(i in spec.axes) + 2 * (i in varying)] for i in axes)
        match = next(filter(None, (form.fullmatch(word) for form in _FORMS)), None)
        if match is None:
            raise NotImplementedError(f"no kernel reduces axes {spec.axes} with parameters on axes {varying}")
        samples, tables, rows, groups, width, run = (
            tuple(axes[slice(*match.span(name))]) if name in match.re.groupindex else ()
            for name in ("samples", "tables", "rows", "groups", "width", "run")
        )
        if set(rows) & set(varying):
            return cls("planes", shape, samples, rows, groups, (), (), tables, rows)
        if math.prod(shape[i] for i in run) < _SHORTEST_RUN or not (rows or parameters):
            width, run = width + run, ()
        if rows or run:
            family = "runs" if run else "columns"
            return cls(family, shape, samples, rows, groups, width, run, tables, groups + width)
        return cls("rows", shape, tables, (), samples[len(tables) :] + groups, (), width, tables, groups + width)

    def size(self, axes: Axes) -> int:
        return math.prod(self.shape[i] for i in axes)

    @property
    def view(self) -> Shape:
        return tuple(map(self.size, (self.samples, self.rows, self.groups, self.width, self.run)))

    def _only(self, axes: Iterable[int]) -> Shape:
        return collapsed(self.shape, others(len(self.shape), tuple(axes)))

    def table(self, parameter: Array) -> Array:
        """γ or β as (tables, features)."""
        full = jnp.broadcast_to(parameter, self._only(self.tables + self.features))
        return full.reshape(self.size(self.tables), -1)

    def parameter_gradient(self, table: Array, parameter: Array) -> Array:
        """The gradient of γ or β from the gradient of its table."""
        return unbroadcast(table.reshape(self._only(self.tables + self.features)), parameter)

    def mask(self, mask: Array) -> Array:
        """The mask as (samples, rows, channels, run), with size 1 where it does not vary."""
        parts = (self.samples, self.rows, self.groups + self.width, self.run)
        spanned = [part if any(mask.shape[i] > 1 for i in part) else () for part in parts]
        return jnp.broadcast_to(mask, self._only(sum(spanned, ()))).reshape(*map(self.size, spanned))
