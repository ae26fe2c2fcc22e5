"""Ask which implementation a program would get."""

from collections.abc import Callable

import jax
import numpy as np

from jaxnorm._kernels.choose import Choice, recording_choices


def explain(function: Callable[..., object], *args: object, **kwargs: object) -> list[Choice]:
    """The implementation of each distinct normalization in `function(*args, **kwargs)`, without running it.

    `function` may be a norm, a layer, a whole model or a gradient. Arrays among the arguments are traced.

    >>> with jn.use_implementation("xla"):
    ...     print(*jn.explain(jn.layer_norm, jnp.ones((4, 64))))
    forward (4, 64): xla (asked for by name)
    """
    leaves, tree = jax.tree.flatten((function, args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

    def call(arrays: dict[int, jax.Array]) -> object:
        # A layer is rebuilt inside the trace, so that it may update its copy's state.
        function, args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    with recording_choices() as choices:
        jax.jit(call).lower(arrays)
    return list(dict.fromkeys(choices))
