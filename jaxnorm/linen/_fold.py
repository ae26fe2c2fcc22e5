"""Fold a linen model's inference batch norms into the layers that feed them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast, overload

import jax
from flax import linen, traverse_util
from flax.linen import dtypes
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxnorm._arrays.inputs import Data
from jaxnorm._functions.folding import fold as fold_one
from jaxnorm._layers import folding
from jaxnorm._layers.data_flow import sole_sources
from jaxnorm._layers.folding import Folding, NormCall, OutputOfFoldedLayer, Pair
from jaxnorm._layers.report import Reporter, log, path_name
from jaxnorm._layers.shared import Extras
from jaxnorm.linen._batch import BatchNorm
from jaxnorm.linen._calls import (
    Args,
    Call,
    Kwargs,
    added_options,
    defining_class,
    input_of,
    marked,
    own_arrays,
    uses_running_average,
)
from jaxnorm.linen._rewrite import PASS, M, Rule, Visit, is_frozen, is_under, original_of, rewritten, without_rules

_NORMS, _LINEARS = (linen.BatchNorm, BatchNorm), (linen.Dense, linen.Conv)

# Under new names, no code can take the folded weights for the old ones, nor the old variables for the folded.
_NAMES = {"kernel": "folded_kernel", "bias": "folded_bias"}


def _infers(layer: linen.Module, args: Args, kwargs: Kwargs) -> bool:
    adapts = is_under(layer, "use_batch_statistics")
    return is_frozen(layer) or (not adapts and uses_running_average(layer, args, kwargs))


@dataclasses.dataclass(frozen=True)
class _Fold(Rule):
    tool, precedence, reaches_outside = "fold", 0, False
    pairs: tuple[Pair, ...]

    def _linear(self, visit: Visit, pair: Pair) -> OutputOfFoldedLayer:
        layer, plain = visit.layer, original_of(visit.layer).clone(use_bias=True)
        with without_rules():
            if layer.is_initializing():
                fresh = plain.init(layer.make_rng("params"), *visit.args, **visit.kwargs)["params"]  # type: ignore[arg-type]
                for old, new in _NAMES.items():
                    layer.put_variable("params", new, fresh[old])
            if not layer.has_variable("params", "folded_kernel"):
                raise ValueError(f"fold: the variables of {pair.linear} are not folded. Pass those that fold returned.")
            params: dict[str, Array] = {old: layer.get_variable("params", new) for old, new in _NAMES.items()}
            y = plain.apply({"params": params}, *visit.args, **visit.kwargs)  # type: ignore[arg-type]
        return OutputOfFoldedLayer(cast(Array, y), pair.norm)

    def apply(self, visit: Visit) -> object:
        layer, path = visit.layer, path_name(visit.path)
        for pair in self.pairs:
            if path == pair.linear and defining_class(visit.context, _LINEARS):
                return self._linear(visit, pair)
            if path == pair.norm and defining_class(visit.context, _NORMS):
                x = input_of(visit.args, visit.kwargs)
                infers = layer.is_initializing() or _infers(layer, visit.args, visit.kwargs)
                activation, axis = added_options(layer).activation, vars(layer)["axis"]
                return folding.opened(
                    x,
                    pair.norm,
                    infers=infers,
                    axis=axis,
                    activation=activation,
                    dtype=pair.call.changed_dtype,
                    shortcut=Extras.among(visit.kwargs).shortcut,
                )
        return PASS


class _Traced(NamedTuple):
    calls: dict[str, NormCall]
    epsilons: dict[str, float]
    linears: set[str]
    unusual: dict[str, str]


def _mark(found: _Traced, call: Call, args: Args, kwargs: Kwargs, context: InterceptorContext) -> object:
    """Name the output of each Dense and Conv, and the input of each batch norm."""
    layer, cls = context.module, defining_class(context, (*_NORMS, *_LINEARS))
    if cls is None:
        return call(*args, **kwargs)
    path = path_name(layer.path)
    reason = folding.SUBCLASS if type(layer) is not cls else folding.own_function(vars(layer), dtypes.promote_dtype)
    if reason or not own_arrays(layer, "params", "batch_stats").keys() & {"kernel", "mean"}:
        found.unusual[path] = reason or "is folded already"
        return call(*args, **kwargs)
    if cls in _LINEARS:
        found.linears.add(path)
        return checkpoint_name(call(*args, **kwargs), path)
    if not _infers(layer, args, kwargs):
        raise folding.in_training(path, "Pass what makes the model evaluate, such as train=False.")
    x = cast(Array, args[0] if args else kwargs.pop("x"))
    y = cast(Array, call(checkpoint_name(x, path), *args[1:], **kwargs))
    found.calls[path], found.epsilons[path] = (
        NormCall.of(x, y, vars(layer)["axis"], kwargs.get("mask")),
        vars(layer)["epsilon"],
    )
    return y


def _layer(flat: Mapping[tuple[str, ...], object], path: str) -> dict[str, Array]:
    return {
        key[-1]: linen.unbox(a)
        for key, a in flat.items()
        if path_name(key[1:-1]) == path and key[0] in ("params", "batch_stats")
    }


def _find(
    module: linen.Module, variables: VariableDict, args: Args, kwargs: Kwargs
) -> tuple[dict[Pair, Folding], dict[str, str]]:
    found = _Traced({}, {}, set(), {})
    # What the model stores meanwhile, as by `sow`, counts as read too.
    options = {"mutable": linen.DenyList(["params", "batch_stats"])} | kwargs
    with linen.intercept_methods(functools.partial(_mark, found)), _tracing(object()):
        program = jax.make_jaxpr(lambda: module.apply(marked(variables), *args, **options))()  # type: ignore[arg-type]
    sources, flat = sole_sources(program.jaxpr), traverse_util.flatten_dict(variables)
    foldings, left_alone = {}, {}
    for norm in (path_name(key[1:-1]) for key in flat if key[0] == "batch_stats" and key[-1] == "var"):
        if norm in found.unusual:
            left_alone[norm] = f"it {found.unusual[norm]}"
        elif norm not in found.calls:
            left_alone[norm] = folding.NOT_REACHED
        elif sources.get(norm) not in found.linears:
            others = "".join(f"; {name} {why}" for name, why in found.unusual.items() if "kernel" in _layer(flat, name))
            left_alone[norm] = folding.NOT_PAIRED.format(linear="Dense") + others
        elif obstacle := found.calls[norm].obstacle:
            left_alone[norm] = obstacle
        else:
            linear, pair = _layer(flat, sources[norm]), Pair(sources[norm], norm, found.calls[norm])
            try:
                foldings[pair] = Folding.of(
                    linear["kernel"], linear.get("bias"), _layer(flat, norm), found.epsilons[norm]
                )
            except (KeyError, ValueError):
                left_alone[norm] = (
                    "its variables and those of the layer before it are not stacked alike, on leading axes"
                )
    return foldings, left_alone


# A block that the model jits itself must be traced anew to be marked.
_tracing = jax.make_user_context(None)


def _folded_variables(variables: VariableDict, foldings: Mapping[Pair, Folding]) -> VariableDict:
    flat = traverse_util.flatten_dict(variables)
    for pair, new in foldings.items():
        for key in [key for key in flat if key[0] in ("params", "batch_stats")]:
            if path_name(key[1:-1]) == pair.norm:
                del flat[key]
            elif path_name(key[1:-1]) == pair.linear and key[-1] == "kernel":
                bias = flat.pop((*key[:-1], "bias"), new.bias)
                flat[*key[:-1], _NAMES["kernel"]] = linen.meta.replace_boxed(flat.pop(key), new.kernel)
                flat[*key[:-1], _NAMES["bias"]] = linen.meta.replace_boxed(bias, new.bias)
    return traverse_util.unflatten_dict(flat)


def _fold_model(
    module: M, variables: VariableDict, *example_inputs: object, report: Reporter = log, **kwargs: object
) -> tuple[M, VariableDict]:
    if not example_inputs and not kwargs:
        raise TypeError(
            "fold: pass an example input, as in fold(module, variables, x), so that the data flow can be traced."
        )
    foldings, left_alone = _find(module, variables, example_inputs, kwargs)

    def folded(pairs: Sequence[Pair]) -> tuple[M, VariableDict]:
        return rewritten(module, _Fold(None, tuple(pairs))), _folded_variables(
            variables, {p: foldings[p] for p in pairs}
        )

    def run(model: tuple[M, VariableDict], *args: object, **options: object) -> object:
        # One compiled program costs less than running a whole model an operation at a time.
        return jax.jit(lambda variables: model[0].apply(variables, *args, **options))(model[1])  # type: ignore[arg-type]

    return folding.fold_what_is_safe(foldings, left_alone, folded, run, (example_inputs, kwargs), report)


@overload
def fold(
    module: M, variables: VariableDict, /, *example_inputs: object, report: Reporter = log, **kwargs: object
) -> tuple[M, VariableDict]: ...
@overload
def fold(
    kernel: Data, bias: Data | None, params: Mapping[str, Data], stats: Mapping[str, Data], *, epsilon: float
) -> tuple[Array, Array]: ...
def fold(*args: object, **kwargs: object) -> object:
    """Fold inference batch norms into the Conv or Dense layers that feed them.

    `fold(module, variables, *example_inputs, **kwargs)` returns a new module and its variables, with the checks of
    `jaxnorm.nnx.fold`. `kwargs` go to `apply`, such as `train=False`, apart from `report`. The folded layers hold
    "folded_kernel" and "folded_bias", and their batch norms nothing.

    `fold(kernel, bias, params, stats, epsilon=...)` returns the kernel and bias of a single layer, in at least
    float32. `bias` may be None, and `params` and `stats` are the batch norm's.
    """
    return cast(Call, _fold_model if args and isinstance(args[0], linen.Module) else fold_one)(*args, **kwargs)
