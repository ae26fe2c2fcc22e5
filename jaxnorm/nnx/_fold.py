"""Fold inference batch norms into the layers that feed them, and check the result."""

from collections.abc import Callable, Iterable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxnorm._functions import folding
from jaxnorm._layers.report import Report, Reporter, log
from jaxnorm.nnx._batch import BatchNorm
from jaxnorm.nnx._folded import Folded, FoldedConv, FoldedLinear
from jaxnorm.nnx._graph import M, become, find
from jaxnorm.nnx._pairs import Pair, find_pairs

_TOLERANCE = 1e-3  # Of the largest output, in float32. Half precision gets a few of its own roundings.


def _weights(linear: nnx.Module, norm: nnx.Module) -> tuple[Array, Array]:
    """The folded kernel and bias, in the layer's dtype."""
    kernel, bias = vars(linear)["kernel"][...], vars(linear)["bias"]
    own = {name: variable[...] for name, variable in vars(norm).items() if isinstance(variable, nnx.Variable)}
    folded = folding.fold(kernel, None if bias is None else bias[...], own, own, epsilon=vars(norm)["epsilon"])
    return folded[0].astype(kernel.dtype), folded[1].astype(kernel.dtype)


def _rounding(pair: Pair, layers: dict[str, nnx.Module]) -> float:
    return max(float(jnp.finfo(d).eps) for d in (pair.call.input_dtype, vars(layers[pair.linear])["kernel"].dtype))


def _loses_precision(pair: Pair, layers: dict[str, nnx.Module]) -> bool:
    """The folded weights are rounded before the mean cancels, so their error grows with the mean over σ."""
    linear, norm, rounding = layers[pair.linear], cast(nnx.BatchNorm, layers[pair.norm]), _rounding(pair, layers)
    offset = np.abs(np.asarray(norm.mean[...], float)) / np.sqrt(np.asarray(norm.var[...], float) + norm.epsilon)
    overflows = not all(jnp.isfinite(a.astype(pair.call.input_dtype)).all() for a in _weights(linear, norm))
    return overflows or rounding * offset.max() > max(4 * rounding, _TOLERANCE)


def _with_pairs_folded(model: M, pairs: Iterable[Pair]) -> M:
    model = nnx.clone(model)
    layers = find(model, nnx.Module)
    for pair in pairs:
        linear, norm = cast(nnx.Linear, layers[pair.linear]), cast(nnx.BatchNorm, layers[pair.norm])
        kernel, bias = _weights(linear, norm)
        linear.kernel[...] = kernel
        linear.bias = nnx.data(nnx.Param(bias) if linear.bias is None else cast(nnx.Param, linear.bias.replace(bias)))
        linear.use_bias, vars(linear)["pair"] = True, pair.norm
        become(linear, FoldedConv if isinstance(linear, nnx.Conv) else FoldedLinear)

        stand_in = Folded()
        stand_in.pair, stand_in.axis, stand_in.use_running_average = pair.norm, norm.axis, norm.use_running_average
        stand_in.activation = norm.activation if isinstance(norm, BatchNorm) else None
        stand_in.frozen = isinstance(norm, BatchNorm) and norm.frozen
        stand_in.dtype = None if pair.call.output_dtype == pair.call.input_dtype else pair.call.output_dtype
        vars(norm).clear()
        vars(norm).update(vars(stand_in))
        become(norm, Folded)
    return model


def _with_noise(value: object) -> object:
    """An example such as zeros could hide a difference, so floating inputs are also tried with noise."""
    if isinstance(value, Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating):
        return value + np.random.default_rng(0).uniform(0.5, 1.5, value.shape).astype(value.dtype)
    return value


def _agree(got: list[np.ndarray], want: list[np.ndarray], tolerance: float) -> bool:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        size = np.abs(b).max(initial=0, where=np.isfinite(b))
        return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=tolerance * size, equal_nan=True)

    return len(got) == len(want) and all(map(close, got, want))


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
    imprecise = [pair for pair in pairs if _loses_precision(pair, layers)]
    left_alone |= {pair.norm: "the folded weights would lose too much in their dtype" for pair in imprecise}
    pairs = [pair for pair in pairs if pair not in imprecise]
    tolerance = max([_TOLERANCE, *(8 * _rounding(pair, layers) for pair in pairs)])

    def outputs(candidate: nnx.Module) -> list[np.ndarray]:
        found = []
        for args, options in ((example_inputs, kwargs), jax.tree.map(_with_noise, (example_inputs, kwargs))):
            with jax.default_matmul_precision("highest"):
                y = cast(Callable[..., object], nnx.clone(candidate))(*args, **options)
            found += [np.asarray(leaf).astype(complex) for leaf in jax.tree.leaves(y)]
        return found

    want = outputs(model) if pairs else []

    def keeps_the_function(chosen: list[Pair]) -> bool:
        try:
            return _agree(outputs(_with_pairs_folded(model, chosen)), want, tolerance)
        except (TypeError, ValueError):  # The model hands the layer's output to something else, such as vmap.
            return False

    if pairs and not keeps_the_function(pairs):
        candidates, pairs = pairs, []
        for pair in candidates:
            if keeps_the_function([*pairs, pair]):
                pairs.append(pair)
            else:
                left_alone[pair.norm] = "the folded model did not reproduce the original's output"
    report(Report("fold", [pair.norm for pair in pairs], left_alone))
    return _with_pairs_folded(model, pairs)
