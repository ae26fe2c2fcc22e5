"""Change the norms of a whole model. Each function returns a new model, and leaves its argument as it was."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

from jaxnorm._functions.moments import Moments
from jaxnorm._layers.recalibration import count_batch, each_batch
from jaxnorm._layers.shared import passed_on
from jaxnorm.nnx._batch import BatchNorm, DecorrelatedBatchNorm, store
from jaxnorm.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm

M = TypeVar("M", bound=nnx.Module)
_OURS: dict[type, type] = {
    getattr(nnx, cls.__name__): cls for cls in (BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm)
}


def modules(model: Any, kind: Any) -> dict[Any, Any]:
    """The layers of a kind, each once, by path."""
    return {path: node for path, node in nnx.iter_graph(model) if isinstance(node, kind)}


def become(layer: nnx.Module, cls: type) -> None:
    """Change a layer's class in place, so that all that refer to it follow."""
    object.__setattr__(layer, "__class__", cls)


@functools.cache
def _our_version(cls: type, theirs: type) -> type:
    # A user's subclass keeps its own methods, and its super() becomes our layer.
    return _OURS[theirs] if cls is theirs else type(cls.__name__, (cls, _OURS[theirs]), {})


def _converted(model: M, *kinds: type) -> M:
    model = nnx.clone(model)
    for theirs in kinds:
        for layer in modules(model, theirs).values():
            if not isinstance(layer, _OURS[theirs]):
                become(layer, _our_version(layer.__class__, theirs))
    return model


def convert(model: M) -> M:
    """Swap Flax's normalization layers for jaxnorm's, keeping their options, state and sharding."""
    return _converted(model, *_OURS)


def freeze(model: M) -> M:
    """Make every batch norm use its running statistics for good, through `train()` too. γ and β still learn."""
    model = _converted(model, nnx.BatchNorm)
    for layer in modules(model, (BatchNorm, DecorrelatedBatchNorm)).values():
        layer.frozen = True
    return model


class _Counting(BatchNorm):
    def __call__(self, x, use_running_average=None, *, mask=None):
        x, (_, _, scale, bias) = self._fetch(x, self.mean, self.var, self.scale, self.bias)
        seen = Moments(self.mean[...], self.var[...], self.tally[...])
        y, seen = count_batch(
            x,
            scale,
            bias,
            mask,
            seen=seen,
            axis=self.axis,
            ghost_batch_size=self.ghost_batch_size,
            dtype=self.dtype,
            **passed_on(self),
        )
        store(self.mean, seen.mean), store(self.var, seen.var), store(self.tally, seen.count)
        return y


def recalibrate(model: M, batches: Iterable[Any], *, progress: bool = True, **kwargs: Any) -> M:
    """Replace each BatchNorm's running statistics by the mean and variance of all that it sees in `batches`.

    As in the paper, each batch is normalized by its own statistics meanwhile; all other layers are in
    evaluation mode. A frozen layer keeps its statistics, and so does a channel that sees no finite batch.

    Args:
        batches: Each is the model's argument, or a tuple of its arguments. They may differ in size.
        progress: Whether to show a progress bar.
        kwargs: Passed to every call of the model.
    """
    working = _converted(model, nnx.BatchNorm)
    working.eval()
    layers = {path: layer for path, layer in modules(working, BatchNorm).items() if not layer.frozen}
    if not layers:
        raise ValueError("recalibrate: the model has no BatchNorm that is not frozen.")
    for layer in layers.values():
        become(
            layer, _Counting if type(layer) is BatchNorm else type(type(layer).__name__, (type(layer), _Counting), {})
        )
        layer.tally = layer.mean.replace(
            jnp.zeros_like(layer.mean[...], jnp.promote_types(layer.mean.dtype, "float32"))
        )

    @nnx.jit
    def count(model: Any, *args: Any) -> None:
        model(*args, **kwargs)

    for args in each_batch(batches, progress):
        count(working, *args)
    model = nnx.clone(model)
    for path, layer in modules(model, nnx.BatchNorm).items():
        for name in ("mean", "var") if path in layers else ():
            old, new = getattr(layer, name), getattr(layers[path], name)
            old[...] = jnp.where(layers[path].tally[...] > 0, new[...], old[...]).astype(old.dtype)
    return model
