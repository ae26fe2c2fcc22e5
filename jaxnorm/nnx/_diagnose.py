"""Find what is wrong with an nnx model's norms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import cast

from flax import nnx
from jax import Array

from jaxnorm._layers.diagnosis import Diagnosis
from jaxnorm._layers.examination import Examination, Seen, arrays_in
from jaxnorm._layers.shared import Extras
from jaxnorm._layers.takeover import looks_like_a_norm
from jaxnorm.nnx._batch import DecorrelatedBatchNorm
from jaxnorm.nnx._graph import find
from jaxnorm.nnx._interception import Real, added_options, intercepting
from jaxnorm.nnx._norms import Norm
from jaxnorm.nnx._own_classes import TakenOver, array_shapes
from jaxnorm.nnx._subclasses import OURS, flax_base, is_frozen


def _examine(
    examination: Examination, real: Real, layer: nnx.Module, x: Array, *args: object, **kwargs: object
) -> Array | tuple[Array, Array]:
    options, kind = vars(layer), flax_base(real.cls).__name__
    if "diagnosed_as" not in options:  # The model made this layer during the call.
        return real.call(layer, x, *args, **kwargs)
    arrays = {name: a[...] for name, a in options.items() if isinstance(a, nnx.Variable)}
    extras = Extras.among({**kwargs, "mask": args[0]} if args and kind == "RMSNorm" else kwargs)
    seen = Seen(options["diagnosed_as"], kind, issubclass(real.cls, Norm), layer, arrays, x, extras)
    if kind != "BatchNorm":
        return examination.other_norm(seen, real.call(layer, x, *args, **kwargs))
    frozen_output = real.call(layer, x, *args, **kwargs) if is_frozen(layer) else None
    return examination.batch_norm(seen, added_options(real, layer), frozen_output)


def diagnose(model: nnx.Module, batches: Iterable[object], *, progress: bool = False, **kwargs: object) -> Diagnosis:
    """Measure each norm on `batches`, to find why a model is worse in evaluation than in training.

    It takes Flax's layers as well as ours, and leaves the model as it is. Use a few shuffled batches of the
    training data, at the size that you train with. The arguments are as in `recalibrate`.
    """
    working, examination = nnx.clone(model), Examination()
    working.eval()
    others = []
    for path, layer in find(working, nnx.Module).items():
        if isinstance(layer, (*OURS, TakenOver)):
            layer.diagnosed_as = path  # type: ignore[attr-defined]
        elif isinstance(layer, DecorrelatedBatchNorm) or looks_like_a_norm(type(layer), array_shapes(layer)):
            others.append(path)

    @nnx.jit
    def run(model: nnx.Module, *args: object) -> list[Array]:
        with intercepting((*OURS, *OURS.values()), functools.partial(_examine, examination)):
            return arrays_in(cast(Callable[..., object], model)(*args, **kwargs))

    examination.run(functools.partial(run, working), batches, progress)
    return examination.diagnosis([*find(working, *OURS, TakenOver), *others])
