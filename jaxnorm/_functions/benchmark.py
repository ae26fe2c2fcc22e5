"""Time a user's own functions or models against each other."""

from __future__ import annotations

import functools
import html
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._timing import race, race_jitted


def in_words(seconds: float) -> str:
    unit, name = (1, "s") if seconds >= 0.9995 else (1e-3, "ms") if seconds >= 0.9995e-3 else (1e-6, "µs")
    return f"{seconds / unit:.3g} {name}"


class Timings(dict[str, float]):
    """Each function's median time in seconds. It prints as a table, with each one's speed over the first's."""

    def _rows(self) -> list[tuple[str, str, str]]:
        first = next(iter(self.values()))
        return [
            ("", "time", "speed"),
            *((str(name), in_words(time), f"{first / time:.2f}×") for name, time in self.items()),
        ]

    def __repr__(self) -> str:
        width = max(len(name) for name, *_ in self._rows())
        return "\n".join(f"{name:{width}}{time:>11}{speed:>9}" for name, time, speed in self._rows())

    def _repr_html_(self) -> str:
        rows = ("".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in self._rows())
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _jitted(function: Callable[..., object], args: tuple[object, ...], backward: bool) -> functools.partial[object]:
    """The function's own arrays are arguments too. As constants, XLA would compute with them beforehand."""
    if isinstance(function, functools.partial):
        function = jax.tree_util.Partial(function.func, *function.args, **function.keywords)
    leaves, tree = jax.tree.flatten((function, args))
    arrays = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, Array | np.ndarray)}
    floats = {i: a for i, a in arrays.items() if _is_float(a)}
    others = {i: a for i, a in arrays.items() if i not in floats}

    def forward(floats: dict[int, Array], others: dict[int, Array]) -> tuple[list[Array], list[Array]]:
        """The floating outputs, and all else that was computed, such as a model's new running statistics."""
        given = [floats.get(i, others.get(i, leaf)) for i, leaf in enumerate(leaves)]
        own, own_args = jax.tree.unflatten(tree, given)
        outputs, old = jax.tree.leaves(own(*own_args)), {id(leaf) for leaf in given}
        rest = [a for a in outputs if not _is_float(a)] + [
            a for a in jax.tree.leaves((own, own_args)) if id(a) not in old
        ]
        return [a for a in outputs if _is_float(a)], [a for a in rest if isinstance(a, Array)]

    if not backward:
        return functools.partial(jax.jit(forward), floats, others)

    def step(floats: dict[int, Array], others: dict[int, Array], dy: list[Array]) -> object:
        y, pull_back, rest = jax.vjp(lambda floats: forward(floats, others), floats, has_aux=True)
        return y, rest, pull_back(dy)

    dy, _ = jax.jit(forward)(floats, others)
    if not (dy and floats):
        raise ValueError("benchmark: backward=True needs a floating input or parameter, and a floating output.")
    return functools.partial(jax.jit(step), floats, others, dy)


def benchmark(
    functions: Mapping[str, Callable[..., object]],
    *args: object,
    backward: bool = False,
    jit: bool = True,
    seconds: float = 2.0,
) -> Timings:
    """Time each of `functions` on `args`, fairly.

    Each is compiled and warmed up first. They then run in turn, in changing order, so that a busy machine slows all
    alike. On a GPU, a jitted function gets the device's own time.

    Args:
        functions: By name. An nnx model counts as a function, and is left as it was. For a linen model, pass
            `functools.partial(module.apply, variables)`.
        backward: Whether to add the gradients of all floating inputs and parameters, as a training step does.
        jit: With False, the functions are called just as they are.
        seconds: About how long to keep timing. Each function runs at least 9 times.

    >>> times = jn.benchmark({"layer": jn.layer_norm, "rms": jn.rms_norm}, jnp.ones((64, 256)), seconds=0.01)
    >>> list(times)
    ['layer', 'rms']
    """
    if not isinstance(functions, Mapping) or not functions or not all(map(callable, functions.values())):
        raise TypeError("benchmark: pass a dictionary of functions, such as {'before': model, 'after': converted}.")
    if jit:
        return Timings(race_jitted({name: _jitted(f, args, backward) for name, f in functions.items()}, seconds))
    if backward:
        raise ValueError("benchmark: backward=True needs jit. To time an eager gradient, pass jax.grad(function).")
    return Timings(race({name: functools.partial(f, *args) for name, f in functions.items()}, seconds))
