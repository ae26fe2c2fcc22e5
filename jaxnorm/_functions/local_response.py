"""Local response norm."""

from __future__ import annotations

from jax import Array

from jaxnorm._arrays import sharding
from jaxnorm._arrays.checks import REAL, WHOLE, Checks, numeric
from jaxnorm._arrays.compiled import compiled
from jaxnorm._arrays.dtypes import floating
from jaxnorm._arrays.errors import bad_value
from jaxnorm._arrays.inputs import Data
from jaxnorm._kernels.choose import selected
from jaxnorm._math.local_response import Window
from jaxnorm._primitives.local_response import forward


def window_of(x: Array, size: int | tuple[int, int], alpha: float, beta: float, k: float, feature_axis: int) -> Window:
    axis = Checks.of(x).one_axis(feature_axis, "feature_axis")
    sides = (size // 2, (size - 1) // 2) if isinstance(size, WHOLE) else size
    if not (isinstance(sides, tuple) and len(sides) == 2 and all(isinstance(n, WHOLE) and n >= 0 for n in sides)):
        raise bad_value(f"size is {size!r}. Pass a positive integer, or the channels (below, above).")
    if not all(isinstance(value, REAL) and value >= 0 for value in (alpha, beta, k)) or x.dtype.kind == "c":
        raise bad_value(f"alpha={alpha}, beta={beta} and k={k} must be static and 0 or more, and x real.")
    below, above = (min(int(n), max(x.shape[axis] - 1, 0)) for n in sides)
    return Window((axis,), below, above, float(alpha), float(beta), float(k), selected.value)


@compiled
def local_response_norm(
    x: Data,
    *,
    size: int | tuple[int, int] = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    feature_axis: int = -1,
) -> Array:
    """y = x / (k + α Σ x²)^β, with the sum over a window of `size` channels around each.

    An even window has its extra channel below; `size=(below, above)` sets both sides. α is AlexNet's
    and TensorFlow's: for PyTorch's and ONNX's, pass `alpha / size`. Krizhevsky et al. 2012, section 3.3.

    >>> print(jn.local_response_norm([3.0, 4.0], size=3, alpha=1, beta=0.5, k=0).round(3))
    [0.6 0.8]
    """
    x = floating(numeric(x, "x"))
    window = window_of(x, size, alpha, beta, k, feature_axis)
    return sharding.shard_like(forward(window, sharding.whole_on(x, window.axes[0])), x)
