"""Fold inference batch norms into the layers that feed them, and check the result."""

import functools
from collections.abc import Callable, Iterable
from typing import cast

from flax import nnx

from jaxnorm._layers.folding import Folding, Pair, fold_what_is_safe
from jaxnorm._layers.report import Reporter, log
from jaxnorm.nnx._batch import BatchNorm
from jaxnorm.nnx._folded import Folded, FoldedConv, FoldedLinear
from jaxnorm.nnx._graph import M, become, find
from jaxnorm.nnx._pairs import find_pairs


def _folding(linear: nnx.Module, norm: nnx.Module) -> Folding:
    kernel, bias, epsilon = vars(linear)["kernel"][...], vars(linear)["bias"], vars(norm)["epsilon"]
    own = {name: variable[...] for name, variable in vars(norm).items() if isinstance(variable, nnx.Variable)}
    return Folding.of(kernel, None if bias is None else bias[...], own, epsilon)


def _with_pairs_folded(model: M, pairs: Iterable[Pair]) -> M:
    model = nnx.clone(model)
    layers = find(model, nnx.Module)
    for pair in pairs:
        linear, norm = cast(nnx.Linear, layers[pair.linear]), cast(nnx.BatchNorm, layers[pair.norm])
        kernel, bias, *_ = _folding(linear, norm)
        linear.kernel[...] = kernel
        linear.bias = nnx.data(nnx.Param(bias) if linear.bias is None else cast(nnx.Param, linear.bias.replace(bias)))
        linear.use_bias, vars(linear)["pair"] = True, pair.norm
        become(linear, FoldedConv if isinstance(linear, nnx.Conv) else FoldedLinear)

        stand_in = Folded()
        stand_in.pair, stand_in.axis, stand_in.use_running_average = pair.norm, norm.axis, norm.use_running_average
        stand_in.activation = norm.activation if isinstance(norm, BatchNorm) else None
        stand_in.frozen = isinstance(norm, BatchNorm) and norm.frozen
        stand_in.dtype = pair.call.changed_dtype
        vars(norm).clear()
        vars(norm).update(vars(stand_in))
        become(norm, Folded)
    return model


def fold(model: M, *example_inputs: object, report: Reporter = log, **kwargs: object) -> M:
    """A copy of `model` with each inference batch norm folded into the Conv or Linear that feeds it.

    The pairs are found by tracing `model(*example_inputs, **kwargs)`. A pair stays as it is if anything
    else reads the output between them, if either layer or its variables are also used elsewhere, or if
    the folded model's output differs from the original's. In the result, a path that the example did
    not take raises an error where it would see a difference.
    """
    if not example_inputs and not kwargs:
        raise TypeError("fold: pass an example input, as in fold(model, x), so that the data flow can be traced.")
    pairs, left_alone = find_pairs(model, lambda copy: cast(Callable[..., object], copy)(*example_inputs, **kwargs))
    layers = find(model, nnx.Module)
    foldings = {pair: _folding(layers[pair.linear], layers[pair.norm]) for pair in pairs}

    def run(candidate: nnx.Module, *args: object, **options: object) -> object:
        return cast(Callable[..., object], nnx.clone(candidate))(*args, **options)

    folded = functools.partial(_with_pairs_folded, model)
    return fold_what_is_safe(foldings, left_alone, folded, run, (example_inputs, kwargs), report)
