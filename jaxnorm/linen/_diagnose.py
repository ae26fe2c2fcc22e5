"""Find what is wrong with a linen model's norms."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import cast

import jax
from flax import linen, traverse_util
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict
from jax import Array

from jaxnorm._layers import recalibration
from jaxnorm._layers.diagnosis import Diagnosis
from jaxnorm._layers.examination import Examination, Seen, arrays_in
from jaxnorm._layers.report import path_name
from jaxnorm._layers.shared import Extras
from jaxnorm.linen._calls import (
    OURS,
    Args,
    Call,
    Kwargs,
    added_options,
    defining_class,
    input_of,
    is_lookalike,
    marked,
    own_arrays,
)
from jaxnorm.linen._rewrite import is_frozen, is_under


def _examine(
    examination: Examination, others: list[str], call: Call, args: Args, kwargs: Kwargs, context: InterceptorContext
) -> object:
    layer, cls = context.module, defining_class(context, (*OURS, *OURS.values()))
    if defining_class(context, [linen.Dropout]):
        return args[0] if args else kwargs["inputs"]
    if context.method_name != "__call__" or layer.scope is None or not recalibration.watching.value:
        return call(*args, **kwargs)
    path = path_name(layer.path)
    if cls is None:
        if is_lookalike(layer):
            others.append(path)
        return call(*args, **kwargs)
    arrays = own_arrays(layer, "params", "batch_stats")
    x, extras = input_of(args, kwargs), Extras.among(kwargs)
    seen = Seen(path, cls.__name__, cls not in OURS or is_under(layer, "convert"), layer, arrays, x, extras)
    if cls.__name__ != "BatchNorm":
        return examination.other_norm(seen, cast(Array, call(*args, **kwargs)))
    if "mean" not in arrays:  # It was folded.
        return call(*args, **kwargs)
    frozen_output = cast(Array, call(*args, **kwargs)) if is_frozen(layer) else None
    return examination.batch_norm(seen, added_options(layer), frozen_output)


def diagnose(
    module: linen.Module,
    variables: VariableDict,
    batches: Iterable[object],
    *,
    progress: bool = False,
    **kwargs: object,
) -> Diagnosis:
    """Measure each norm on `batches`, as `jaxnorm.nnx.diagnose` describes. `kwargs` go to `module.apply`."""
    examination = Examination()
    flat = traverse_util.flatten_dict(variables.get("batch_stats", {}))
    paths = [path_name(key[:-1]) for key in flat if key[-1] == "mean"]

    @jax.jit
    def run(variables: VariableDict, *args: object) -> list[Array]:
        with linen.intercept_methods(functools.partial(_examine, examination, paths)):
            return arrays_in(cast(Call, module.apply)(marked(variables), *args, mutable="batch_stats", **kwargs))

    examination.run(functools.partial(run, variables), batches, progress)
    return examination.diagnosis(list(dict.fromkeys(paths)))
