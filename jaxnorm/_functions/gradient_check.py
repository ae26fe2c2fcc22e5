"""Hold a backward pass against two witnesses: `jax.grad` and finite differences."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxnorm._arrays.dtypes import floating
from jaxnorm._arrays.inputs import host_array
from jaxnorm._functions import finite_differences as differences
from jaxnorm._primitives.derivatives import autodiff_only

Leaf = Array | np.ndarray


class Disagreement(NamedTuple):
    """How far each pair of gradients is apart, for one array. A pair is None if one of the two was not taken."""

    backward_to_grad: float | None
    backward_to_differences: float | None
    grad_to_differences: float | None

    @property
    def largest(self) -> float:
        return max((error for error in self if error is not None), default=0.0)

    @property
    def odd_one_out(self) -> str:
        """Which of "backward", "jax.grad" and "finite differences" is left over by the closest pair."""
        errors = [error for error in self if error is not None]
        if len(errors) < len(self):
            return "backward"
        return ("backward", "jax.grad", "finite differences")[int(np.argmin(errors[::-1]))]


class GradientErrors(dict[str, float]):
    """The largest disagreement for each array, by name. `pairs` has each `Disagreement`, and printing shows them."""

    def __init__(self, pairs: Mapping[str, Disagreement]) -> None:
        super().__init__({name: found.largest for name, found in pairs.items()})
        self.pairs = dict(pairs)

    def __str__(self) -> str:
        def line(name: str, found: Disagreement) -> str:
            if found.largest < 1e-3:
                return f"{name}: {found.largest:.1e}"
            rule = found.odd_one_out == "finite differences"
            hint = ": forward has a wrong derivative rule, or stops a gradient" if rule else ""
            return f"{name}: {found.largest:.1e}, and the odd one out is {found.odd_one_out}{hint}"

        return "\n".join(line(name, found) for name, found in self.pairs.items())


@dataclasses.dataclass(frozen=True)
class _Call:
    """`forward` as a function of the arrays that are checked. Booleans, such as masks, are passed on."""

    forward: Callable[..., object]
    tree: PyTreeDef
    leaves: list[Leaf]
    checked: dict[int, str]  # Their names, by position among the leaves.

    @classmethod
    def of(cls, forward: Callable[..., object], args: tuple[object, ...]) -> _Call:
        def is_numbers(node: object) -> bool:
            return type(node) in (list, tuple) and all(isinstance(a, int | float) for a in jax.tree.leaves(node))

        parameters = inspect.signature(forward).parameters.values()
        names = dict(enumerate(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)))
        found, tree = jax.tree.flatten_with_path(args, is_leaf=lambda node: node is not args and is_numbers(node))
        labels = [names.get(path[0].idx, f"arg{path[0].idx}") + jax.tree_util.keystr(path[1:]) for path, _ in found]
        leaves = [
            leaf if isinstance(leaf, Array) else host_array(leaf, f"check_gradients: {label}")
            for label, (_, leaf) in zip(labels, found, strict=True)
        ]
        return cls(forward, tree, leaves, {i: label for i, label in enumerate(labels) if leaves[i].dtype != bool})

    def arguments(self, arrays: Sequence[Leaf]) -> tuple[object, ...]:
        own = dict(zip(self.checked, arrays, strict=True))
        return jax.tree.unflatten(self.tree, [own.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def __call__(self, arrays: Sequence[Leaf]) -> object:
        return self.forward(*self.arguments(arrays))

    def gradients(self, returned: object) -> list[object]:
        """What `backward` gave for each checked array."""
        count = len(self.tree.children())
        is_bare = count == 1 and jax.tree.structure(returned) == self.tree.children()[0]
        given = tuple(returned) if isinstance(returned, tuple | list) and not is_bare else (returned,)
        if len(given) < count:
            raise ValueError(f"check_gradients: backward gave {len(given)} gradients for {count} arguments.")
        try:
            leaves = [
                leaf
                for tree, gradient in zip(self.tree.children(), given, strict=False)
                for leaf in (tree.flatten_up_to(gradient) if tree.num_leaves else ())
            ]
        except ValueError as error:
            raise ValueError(f"check_gradients: backward must mirror each argument's structure. {error}") from None
        for i, name in self.checked.items():
            if leaves[i] is None or np.shape(leaves[i]) != self.leaves[i].shape:
                found = None if leaves[i] is None else f"shape {np.shape(leaves[i])}"
                raise ValueError(
                    f"check_gradients: backward gave {found} for {name}, which has shape {self.leaves[i].shape}."
                )
        return [leaves[i] for i in self.checked]


def _flat(tree: object) -> np.ndarray:
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def _relative(differences: np.ndarray, scale: float) -> float:
    return float(np.nan_to_num(differences.max(initial=0) / scale, nan=np.inf, posinf=np.inf))


class _Loss:
    """The sum of dy · forward, around the point that is checked. Outputs that are not finite there are left out."""

    def __init__(self, forward: Callable[[Sequence[Leaf]], object], arrays: Sequence[Leaf], dy: object) -> None:
        y = forward(arrays)
        self.forward, self.arrays, self.finite = forward, arrays, np.isfinite(_flat(y))
        self.y, self.dy = _flat(y)[self.finite], _flat(dy)[self.finite]
        self.size = float(np.linalg.norm(self.y * self.dy))
        self.epsilon = max(float(jnp.finfo(jnp.result_type(leaf, 1.0)).eps) for leaf in jax.tree.leaves(y))

    def slope(self, index: int, direction: np.ndarray) -> differences.Slope:
        def change(step: float) -> float:
            moved = [a + (step * direction).astype(a.dtype) if i == index else a for i, a in enumerate(self.arrays)]
            return float((_flat(self.forward(moved))[self.finite] - self.y) @ self.dy)

        return differences.slope(change, _largest(_flat(self.arrays[index])) or 1, 16 * self.epsilon * self.size)


def _compare(
    loss: _Loss, index: int, got: np.ndarray, want: np.ndarray | None, others: float, random: np.random.Generator | None
) -> Disagreement:
    """`others` is the largest gradient of any array. Without `random`, no finite differences are taken."""
    probes, slopes = np.zeros((0, got.size)), np.zeros((0, 2))
    if random is not None and got.size:
        favourites = {int(np.argmax(np.abs(a))) for a in ([got] if want is None else [got, want, got - want])}
        found = list(differences.directions(loss.arrays[index].shape, favourites, random))
        probes = np.reshape(found, (len(found), -1)).astype(float)
        lengths = np.linalg.norm(probes, axis=1, keepdims=True)
        probes, slopes = probes / lengths, np.array([loss.slope(index, direction) for direction in found]) / lengths
        # In a mixture, the jumps of several kinks can cancel by chance. They hardly do so in all mixtures.
        is_mixture = lengths[:, 0] > 1
        slopes[is_mixture, 1] = 4 * slopes[is_mixture, 1].max(initial=0)
    value, uncertainty = slopes.T
    scale = max(float((np.abs(value) - uncertainty).max(initial=0)), 0 if want is None else _largest(want))
    # A gradient of zero is a sum whose terms cancel. Its error is judged by the size that such terms have.
    terms = max(others, loss.size / np.sqrt(got.size or 1) / max(_largest(_flat(loss.arrays[index])), 1)) or 1
    if scale <= min(1e3 * loss.epsilon, 1e-5) * terms:
        scale = terms

    def to_differences(gradient: np.ndarray | None) -> float | None:
        if gradient is None or random is None:
            return None
        return _relative(np.abs(probes @ gradient - value) - uncertainty, scale)

    to_grad = None if want is None else _relative(np.abs(got - want), scale)
    return Disagreement(to_grad, to_differences(got), to_differences(want))


def check_gradients(
    forward: Callable[..., object],
    backward: Callable[..., object] | None,
    *args: object,
    seed: int = 0,
    dtype: DTypeLike = jnp.float64,
    finite_differences: bool = True,
) -> GradientErrors:
    """How far `backward(dy, *args)`, `jax.grad` and finite differences of `forward(*args)` are apart, for each array.

    Each error is the largest difference over the largest true entry, and infinite for a NaN. A true
    gradient of zero is judged on the scale of the other gradients and the output. dy is random, since
    the gradient of a normalized output's plain sum is 0 and tests nothing.

    `jax.grad` drops jaxnorm's hand-derived rules here, but follows a `custom_vjp` of your own. Finite
    differences follow no rule. They try up to 19 single entries of each array and 4 mixtures of all entries.

    Args:
        forward: Returns an array, or any pytree of them. If it is written in NumPy, `jax.grad` is left out.
        backward: Returns one gradient for each of `args`, in order. It runs in their dtype. With None,
            `forward`'s own derivative rules are checked.
        args: Arrays, or pytrees of them. None and booleans are passed on and not checked.
        seed: Picks dy and the directions.
        dtype: The precision of both witnesses.
        finite_differences: Pass False if `forward` stops a gradient on purpose.

    >>> print(jn.check_gradients(lambda x: x**3, lambda dy, x: 2 * x**2 * dy, jnp.arange(4.0)))
    x: 3.3e-01, and the odd one out is backward
    """
    if not (backward is None or callable(backward)):
        raise TypeError("check_gradients: backward is not a function. Pass None to check forward's own rules.")
    call, random = _Call.of(forward, args), np.random.default_rng([seed, 1])  # The arguments may come from `seed`.
    given = [call.leaves[i] for i in call.checked]
    arrays: list[Leaf] = [floating(jnp.asarray(a if a.dtype.kind not in "iu" else a.astype(float))) for a in given]
    precise = jnp.dtype(dtype) == np.float64
    with jax.enable_x64(precise), autodiff_only():
        wide: list[Leaf] = [jnp.asarray(a, dtype) for a in arrays]
        try:
            y, pull_back = jax.vjp(call.__call__, wide)
        except (TypeError, ValueError, NotImplementedError):  # If JAX was not the cause, the plain calls below say so.
            pull_back = None
    if pull_back is None and backward is not None:
        if not finite_differences:
            raise ValueError("check_gradients: JAX cannot differentiate forward, so it needs finite_differences.")
        arrays = [np.array(a, float if a.dtype.kind in "iu" else a.dtype) for a in given]
        wide = [a.astype(dtype) for a in arrays]

    def run(arrays: Sequence[Leaf]) -> object:
        return call([a.copy() if isinstance(a, np.ndarray) else a for a in arrays])  # NumPy code may write to them.

    def noise(y: Leaf) -> Leaf:
        values = random.normal(size=np.shape(y))
        return jnp.asarray(values, y.dtype) if isinstance(y, Array) else values.astype(np.result_type(y, 1.0))

    dy = jax.tree.map(noise, run(arrays))
    if backward is None:
        got = jax.vjp(call.__call__, arrays)[1](dy)[0]
    else:
        got = call.gradients(backward(jax.tree.map(lambda a: a.copy(), dy), *call.arguments(arrays)))
    with jax.enable_x64(precise), autodiff_only(), np.errstate(all="ignore"):
        wanted: list[np.ndarray | None] = [None] * len(arrays)
        if pull_back is not None:
            wanted = [_flat(a) for a in pull_back(jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), dy, y))[0]]
        loss = _Loss(run, wide, dy)
        others = max((_largest(a) for a in wanted if a is not None), default=0.0)
        return GradientErrors(
            {
                name: _compare(loss, i, _flat(got[i]), wanted[i], others, random if finite_differences else None)
                for i, name in enumerate(call.checked.values())
            }
        )
