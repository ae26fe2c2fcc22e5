"""Hold a hand-written backward pass against `jax.grad`."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnorm._arrays.dtypes import floating
from jaxnorm._arrays.inputs import Data, as_array
from jaxnorm._primitives.derivatives import autodiff_only


def _names(function: Callable[..., object], count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"arg{i}" for i in range(count)]


def _error(name: str, got: object, want: np.ndarray) -> float:
    if got is None or np.shape(got) != want.shape:
        found = None if got is None else f"shape {np.shape(got)}"
        raise ValueError(f"check_gradients: backward gave {found} for {name}, which has shape {want.shape}.")
    error = np.abs(np.asarray(got, np.float64) - want).max(initial=0) / (np.abs(want).max(initial=0) or 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def check_gradients(
    forward: Callable[..., object],
    backward: Callable[..., object],
    *args: Data | None,
    seed: int = 0,
    dtype: DTypeLike = jnp.float64,
) -> dict[str, float]:
    """The error of `backward(dy, *args)` against `jax.grad` of `forward(*args)`, by argument name.

    Each error is the largest difference over the largest true entry, and infinite for a NaN.
    dy is random, since the gradient of a normalized output's plain sum is 0 and tests nothing.
    Inside the reference, jaxnorm's functions drop their hand-derived rules, so no formula checks itself.

    Args:
        forward: Returns an array, or any pytree of them.
        backward: Returns one gradient for each of `args`, in order. It runs in their dtype.
        args: Arrays. A None is passed on and not checked.
        seed: Picks dy.
        dtype: The precision of the reference.

    >>> errors = jn.check_gradients(lambda x: x**3, lambda dy, x: 2 * x**2 * dy, jnp.arange(4.0))
    >>> round(errors["x"], 3)
    0.333
    """
    arrays = [None if a is None else floating(jnp.asarray(as_array(a, "check_gradients: an argument"))) for a in args]
    random = np.random.default_rng([seed, 1])  # not the stream that the arguments may come from
    dy = jax.tree.map(lambda y: jnp.asarray(random.normal(size=y.shape), y.dtype), jax.eval_shape(forward, *arrays))
    got = backward(dy, *arrays)
    got = got if isinstance(got, tuple | list) else [got]
    if len(got) < len(args):
        raise ValueError(f"check_gradients: backward gave {len(got)} gradients for {len(args)} arguments.")

    def loss(*arrays: jax.Array) -> jax.Array:
        products = jax.tree.map(lambda y, weight: jnp.sum(y * weight.astype(dtype)), forward(*arrays), dy)
        return sum(jax.tree.leaves(products))

    with jax.enable_x64(jnp.dtype(dtype) == np.float64), autodiff_only():
        want = jax.grad(lambda arrays: loss(*arrays))(jax.tree.map(lambda a: a.astype(dtype), arrays))
    return {
        name: _error(name, mine, np.asarray(true, np.float64))
        for name, mine, true in zip(_names(forward, len(args)), got, want, strict=False)
        if true is not None
    }
