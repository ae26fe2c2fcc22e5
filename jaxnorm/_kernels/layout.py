"""The five-axis view of an input that kernels see.

A kernel does not know about ranks. It sees x as (samples, rows, groups, width, run), in which a set
spans rows, width and run, and a channel is one position on (groups, width). Each of the five merges
adjacent axes of x, so the view moves no data.

Take group norm on channels last. x arrives as (N, H, W, G, C/G); a set spans H, W and C/G; γ varies along
G and C/G. Going from the left, N is kept, so it is the samples. H and W are reduced, so they are the rows.
G is kept again, so it is the groups. C/G is reduced and γ varies along it, so it is the width. The view is
(N, H·W, G, C/G, 1). With channels first, (N, G, C/G, H, W) has no rows, and H and W become the run.

| Family | View | γ and β vary along | Serves |
|---|---|---|---|
| columns | (N, HW, G, C/G, 1) | channels | batch, group and instance norm, channels last |
| runs | (N, 1, G, C/G, HW) | channels | the same, channels first |
| rows | (1, 1, N, 1, C) | the run | layer and RMS norm, channels last |
| planes | (N, C, HW, 1, 1) | rows | the same, channels first |
"""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays.axes import Axes, Shape, only, size_of
from jaxnorm._kernels.backend import Unsupported
from jaxnorm._math.operands import Inputs, Saved, Spec
from jaxnorm._math.sums import unbroadcast

Family = Literal["columns", "runs", "rows", "planes"]
_SHORTEST_RUN = 16  # A shorter one would leave most of a vector empty, and counts as width.


class View(NamedTuple):
    """The sizes of the five axes."""

    samples: int
    rows: int
    groups: int
    width: int
    run: int


class _Parts(NamedTuple):
    """The axes of x that each of the five merges."""

    samples: Axes
    rows: Axes
    groups: Axes
    width: Axes
    run: Axes


def _split(axes: Axes, belongs: Callable[[int], bool]) -> tuple[Axes, Axes]:
    """The leading axes that belong, and the rest."""
    head = tuple(itertools.takewhile(belongs, axes))
    return head, axes[len(head) :]


def _through_last(axes: Axes, varying: Axes) -> Axes:
    """The axes up to the last one along which a parameter varies."""
    return tuple(i for i in axes if any(j >= i for j in axes if j in varying))


def _cut(axes: Axes, reduced: Axes, varying: Axes) -> _Parts | None:
    """Cut the axes into stretches that are kept, reduced, kept and reduced. None means that they have no such form."""
    samples, rest = _split(axes, lambda i: i not in reduced)
    rows, rest = _split(rest, lambda i: i in reduced)
    groups, rest = _split(rest, lambda i: i not in reduced)
    last, rest = _split(rest, lambda i: i in reduced)
    if rest:
        return None
    if not groups:  # All reduced axes come last.
        trailing, _ = _split(samples[::-1], lambda i: i in varying)
        if trailing:  # The last kept axes have parameters of their own, which makes them groups.
            samples, rows, groups, last = samples[: -len(trailing)], (), trailing[::-1], rows
        elif set(rows) & set(varying):
            rows, last = _split(rows, lambda i: i not in varying)
        else:
            rows, last = (), rows
    if set(rows) & set(varying) and (last or set(groups) & set(varying)):
        return None
    width = _through_last(last, varying)
    return _Parts(samples, rows, groups, width, last[len(width) :])


class Layout(NamedTuple):
    """How one x is viewed. Axes of size 1 are left out."""

    family: Family
    shape: Shape
    parts: _Parts
    tables: Axes  # Along these leading axes, each sample has its own table of γ and β.
    features: Axes  # Along these, γ and β vary within a table.

    @classmethod
    def of(cls, spec: Spec, operands: Inputs | Saved) -> "Layout":
        """Raises `Unsupported` where x has no such view."""
        shape = operands.x.shape
        if not math.prod(shape):
            raise Unsupported("x is empty")
        if operands.epsilon is not None and operands.epsilon.size > 1:
            raise Unsupported("epsilon differs between sets")
        parameters = [p.shape for p in (operands.scale, operands.bias) if p is not None]
        axes = tuple(i for i, size in enumerate(shape) if size > 1)
        varying = tuple(i for i in axes if any(p[i] > 1 for p in parameters))
        parts = _cut(axes, spec.axes, varying)
        if parts is None:
            raise Unsupported(f"no kernel reduces axes {spec.axes} with parameters on axes {varying}")
        tables = _through_last(parts.samples, varying)
        if set(parts.rows) & set(varying):
            return cls("planes", shape, parts, tables, parts.rows)
        if size_of(shape, parts.run) < _SHORTEST_RUN or not (parts.rows or parameters):
            parts = parts._replace(width=parts.width + parts.run, run=())
        channels = parts.groups + parts.width
        if parts.rows or parts.run:
            return cls("runs" if parts.run else "columns", shape, parts, tables, channels)
        as_rows = _Parts(tables, (), parts.samples[len(tables) :] + parts.groups, (), parts.width)
        return cls("rows", shape, as_rows, tables, channels)

    @classmethod
    def of_rows(cls, count: int, length: int) -> "Layout":
        """Plain rows, with no parameters."""
        return cls("rows", (count, length), _Parts((), (), (0,), (), (1,)), (), (1,))

    @classmethod
    def of_columns(cls, rows: int, channels: int) -> "Layout":
        """Plain columns, each with its own parameters."""
        return cls("columns", (rows, channels), _Parts((), (0,), (1,), (), ()), (), (1,))

    @property
    def view(self) -> View:
        return View(*(size_of(self.shape, axes) for axes in self.parts))

    @property
    def table_count(self) -> int:
        return size_of(self.shape, self.tables)

    @property
    def table_length(self) -> int:
        return size_of(self.shape, self.features)

    def table(self, parameter: Array | None) -> Array | None:
        """γ or β as (tables, features)."""
        if parameter is None:
            return None
        return jnp.broadcast_to(parameter, only(self.shape, self.tables + self.features)).reshape(self.table_count, -1)

    def parameter_gradient(self, table: Array | None, parameter: Array | None) -> Array | None:
        """The gradient of γ or β, from the gradient of its table."""
        if table is None or parameter is None:
            return None
        return unbroadcast(table.reshape(only(self.shape, self.tables + self.features)), parameter)

    def mask(self, mask: Array | None) -> Array | None:
        """The mask as (samples, rows, channels, run), with size 1 where it does not vary."""
        if mask is None:
            return None
        samples, rows, groups, width, run = self.parts
        spanned = [
            axes if any(mask.shape[i] > 1 for i in axes) else () for axes in (samples, rows, groups + width, run)
        ]
        whole = jnp.broadcast_to(mask, only(self.shape, sum(spanned, ())))
        return whole.reshape([size_of(self.shape, axes) for axes in spanned])
