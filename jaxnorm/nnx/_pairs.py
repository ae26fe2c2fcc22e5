"""Find the batch norms that alone read a Linear or Conv, by tracing the model's data flow."""

import collections
from collections.abc import Callable
from typing import cast

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from jaxnorm._layers.batch import Mode
from jaxnorm._layers.data_flow import sole_sources
from jaxnorm._layers.folding import NOT_PAIRED, NOT_REACHED, SUBCLASS, NormCall, Pair, in_training, own_function
from jaxnorm.nnx._batch import BatchNorm, mode_of
from jaxnorm.nnx._graph import become, find

Run = Callable[[nnx.Module], object]  # Calls a model on the example.


def _unusual(layer: nnx.Module) -> str | None:
    """Why the layer may not compute the plain formula from its weights."""
    options = vars(layer)
    if type(layer) not in (nnx.BatchNorm, BatchNorm, nnx.Linear, nnx.Conv):
        return SUBCLASS
    if reason := own_function(options, dtypes.promote_dtype):
        return reason
    if isinstance(layer, nnx.BatchNorm):
        stacked = layer.mean.ndim > 1
    else:
        stacked = options["kernel"].ndim > len(options.get("kernel_size", ())) + 2
    return "is stacked for scan or vmap" if stacked else None


def _mark(layer: nnx.Module, real: nnx.Module, name: str, calls: dict[str, NormCall]) -> None:
    """Make `layer` compute with `real`'s variables, and name its output or, for a norm, its input.

    Whatever still reads `layer`'s own variables in the trace is then outside the layer.
    """

    def linear(_: nnx.Module, *args: object, **kwargs: object) -> Array:
        return checkpoint_name(cast(Callable[..., Array], real)(*args, **kwargs), name)

    def norm(
        _: nnx.Module,
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
        **options: object,
    ) -> Array:
        assert isinstance(real, nnx.BatchNorm)
        if mode_of(real, use_running_average) is not Mode.INFER:
            raise in_training(name, "Call model.eval() first.")
        y = cast(Callable[..., Array], real)(checkpoint_name(x, name), True, mask=mask, **options)
        calls[name] = NormCall.of(x, y, real.axis, mask)
        return y

    become(layer, type("Marked", (type(layer),), {"__call__": norm if isinstance(layer, nnx.BatchNorm) else linear}))


def _variables(layer: nnx.Module) -> list[int]:
    return [id(value) for value in vars(layer).values() if isinstance(value, nnx.Variable)]


def _trace(marked: nnx.Module, layers: dict[str, nnx.Module], run: Run) -> tuple[Jaxpr, set[str]]:
    """The model's jaxpr, and which of `layers` have variables that something else holds or reads."""
    variables = find(marked, nnx.Variable)
    owner = {i: name for name, layer in layers.items() for i in _variables(layer)}
    watched = {path: owner[id(variable)] for path, variable in variables.items() if id(variable) in owner}

    def call(arrays: list[Array]) -> object:
        copy = nnx.clone(marked)
        own = find(copy, nnx.Variable)
        for path, array in zip(watched, arrays, strict=True):
            own[path].set_value(array)
        y = run(copy)  # What it stores meanwhile, as by `sow`, is read too.
        return y, [variable for path, variable in find(copy, nnx.Variable).items() if path not in watched]

    jaxpr = jax.make_jaxpr(call)([variables[path][...] for path in watched]).jaxpr
    read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    holders = collections.Counter(i for layer in find(marked, nnx.Module).values() for i in _variables(layer))
    shared = {name for name, used in zip(watched.values(), read, strict=True) if used}
    return jaxpr, shared | {name for name, layer in layers.items() if any(holders[i] > 1 for i in _variables(layer))}


def find_pairs(model: nnx.Module, run: Run) -> tuple[list[Pair], dict[str, str]]:
    """The pairs that can be folded, and for each other batch norm why not."""
    marked, calls = nnx.clone(model), dict[str, NormCall]()
    kinds: tuple[type[nnx.Module], ...] = nnx.BatchNorm, nnx.Linear, nnx.Conv
    layers, real = find(marked, *kinds), find(nnx.clone(model), *kinds)
    unusual = {name: reason for name, layer in layers.items() if (reason := _unusual(layer))}
    wrappers = find(marked, nnx.WeightNorm) | find(marked, nnx.SpectralNorm)
    wrapped = {id(layer) for wrapper in wrappers.values() for layer in find(wrapper, *kinds).values()}
    unusual |= {name: "is inside WeightNorm or SpectralNorm" for name, layer in layers.items() if id(layer) in wrapped}
    plain = {name: layer for name, layer in layers.items() if name not in unusual}
    for name, layer in plain.items():
        _mark(layer, real[name], name, calls)
    jaxpr, shared = _trace(marked, plain, run)
    sources = sole_sources(jaxpr)

    def obstacle(norm: str) -> str | None:
        if norm in unusual:
            return f"it {unusual[norm]}"
        if norm not in calls:
            return NOT_REACHED
        if not isinstance(plain.get(sources.get(norm, "")), nnx.Linear | nnx.Conv):
            others = "".join(f"; {name} {why}" for name, why in unusual.items() if hasattr(real[name], "in_features"))
            return NOT_PAIRED.format(linear="Linear") + others
        if shared & {norm, sources[norm]}:
            return f"its variables or those of {sources[norm]} are also used elsewhere"
        return calls[norm].obstacle

    obstacles = {name: obstacle(name) for name in find(model, nnx.BatchNorm)}
    pairs = [Pair(sources[name], name, calls[name]) for name, reason in obstacles.items() if reason is None]
    return pairs, {name: reason for name, reason in obstacles.items() if reason}
