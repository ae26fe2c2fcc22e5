"""Fold inference batch norms into the layers that feed them, by tracing the model's data flow."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxnorm._arrays.dtypes import widen
from jaxnorm._functions import folding
from jaxnorm._layers.batch import Mode
from jaxnorm._math.activations import activate
from jaxnorm.nnx._batch import BatchNorm, mode_of
from jaxnorm.nnx._surgery import M, become, modules


class Folded(nnx.Module):
    """Stands where a batch norm was: takes its arguments, and keeps only its activation and dtype."""

    def __init__(self, activation: str | None, dtype: Any) -> None:
        self.activation, self.dtype = activation, dtype

    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Any = None) -> Array:
        y = x if self.activation is None else activate(widen(x), self.activation)
        return y.astype(self.dtype or x.dtype)


def _is_candidate(layer: Any) -> bool:
    """Not a subclass, which may do anything with its weights, and not stacked for `scan` or `vmap`."""
    if type(layer) in (nnx.BatchNorm, BatchNorm):
        return layer.mean.ndim == 1
    if type(layer) is nnx.Linear:
        return layer.kernel.ndim == 2
    return type(layer) is nnx.Conv and layer.kernel.ndim == len(layer.kernel_size) + 2


def _mark(layer: Any, real: Any, name: str, dtypes: dict[str, Any]) -> None:
    """Make `layer` compute with `real`'s variables, and name its output or, for a norm, its input.

    Whatever still reads `layer`'s own variables in the trace is then outside the layer.
    """

    def linear(_: Any, *args: Any, **kwargs: Any) -> Array:
        return checkpoint_name(real(*args, **kwargs), name)

    def norm(_: Any, x: Array, use_running_average: bool | None = None, *, mask: Any = None) -> Array:
        if mode_of(real, use_running_average) is not Mode.INFER:
            raise ValueError(f"fold: the batch norm at {name} is in training mode. Call model.eval() first.")
        y = real(checkpoint_name(x, name), True, mask=mask)
        if mask is None and real.axis in (-1, x.ndim - 1):
            dtypes[name] = None if y.dtype == x.dtype else y.dtype
        return y

    become(layer, type("Marked", (type(layer),), {"__call__": norm if isinstance(layer, nnx.BatchNorm) else linear}))


def _all_jaxprs(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from _all_jaxprs(inner)


def _sole_readers(top: Any) -> Iterator[tuple[str, str]]:
    """The pairs of names, each used once, where the second alone reads the first."""
    jaxprs = list(_all_jaxprs(top))
    marks = [[e for e in jaxpr.eqns if e.primitive.name == "name"] for jaxpr in jaxprs]
    calls = collections.Counter(e.params["name"] for own in marks for e in own)
    for jaxpr, own in zip(jaxprs, marks, strict=True):
        inputs = [*jaxpr.outvars, *(v for e in jaxpr.eqns for v in e.invars)]
        reads = collections.Counter(v for v in inputs if isinstance(v, Var))
        once = [e for e in own if calls[e.params["name"]] == 1 and isinstance(e.invars[0], Var)]
        sources = {e.outvars[0]: e.params["name"] for e in once if reads[e.outvars[0]] == 1}
        yield from ((sources[e.invars[0]], e.params["name"]) for e in once if e.invars[0] in sources)


def _candidates(model: Any) -> dict[str, Any]:
    found = modules(model, (nnx.BatchNorm, nnx.Linear, nnx.Conv))
    return {"/" + "/".join(map(str, path)): layer for path, layer in found.items() if _is_candidate(layer)}


def _variables(layer: Any) -> list[int]:
    return [id(value) for value in vars(layer).values() if isinstance(value, nnx.Variable)]


def _pairs(model: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, str, Any]]:
    """The name of a linear layer and of its norm, and the norm's dtype where that differs from its input's."""
    marked, real, dtypes = nnx.clone(model), _candidates(nnx.clone(model)), dict[str, Any]()
    layers = _candidates(marked)
    for name, layer in layers.items():
        _mark(layer, real[name], name, dtypes)
    variables = modules(marked, nnx.Variable)
    owner = {i: name for name, layer in layers.items() for i in _variables(layer)}
    watched = {path: owner[id(variable)] for path, variable in variables.items() if id(variable) in owner}

    def run(arrays: list[Array]) -> Any:
        copy = nnx.clone(marked)
        own = modules(copy, nnx.Variable)
        for path, array in zip(watched, arrays, strict=True):
            own[path].set_value(array)
        y = copy(*args, **kwargs)  # what it stores meanwhile, as by `sow`, is read too
        return y, [variable for path, variable in modules(copy, nnx.Variable).items() if path not in watched]

    jaxpr = jax.make_jaxpr(run)([variables[path][...] for path in watched]).jaxpr
    read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    holders = collections.Counter(i for layer in modules(marked, nnx.Module).values() for i in _variables(layer))
    shared = {name for name, used in zip(watched.values(), read, strict=True) if used}
    shared |= {name for name, layer in layers.items() if any(holders[i] > 1 for i in _variables(layer))}
    for linear, norm in _sole_readers(jaxpr):
        if norm in dtypes and hasattr(real.get(linear), "kernel") and not shared & {linear, norm}:
            yield linear, norm, dtypes[norm]


def fold(model: M, *example_inputs: Any, **kwargs: Any) -> M:
    """A copy of `model` with each inference batch norm folded into the Conv or Linear that feeds it.

    The pairs are found by tracing `model(*example_inputs, **kwargs)`. A pair stays as it is if anything
    else reads the output between them, or if either layer or its variables are also used elsewhere.
    """
    if not example_inputs and not kwargs:
        raise TypeError("fold: pass an example input, as in fold(model, x), so that the data flow can be traced.")
    pairs, model = list(_pairs(model, example_inputs, kwargs)), nnx.clone(model)
    layers = _candidates(model)
    for linear, norm, dtype in ((layers[a], layers[b], dtype) for a, b, dtype in pairs):
        own = {name: variable[...] for name, variable in vars(norm).items() if isinstance(variable, nnx.Variable)}
        kernel, bias = folding.fold(
            linear.kernel[...], None if linear.bias is None else linear.bias[...], own, own, epsilon=norm.epsilon
        )
        linear.kernel[...] = kernel
        linear.bias, linear.use_bias = (
            nnx.data(nnx.Param(bias) if linear.bias is None else linear.bias.replace(bias)),
            True,
        )
        replacement = Folded(getattr(norm, "activation", None), dtype)
        vars(norm).clear()
        become(norm, Folded)
        vars(norm).update(vars(replacement))
    return model
