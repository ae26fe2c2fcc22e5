"""Our scalers inside scikit-learn, which is imported only when this is called."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxnorm.scalers._core.scaler import Scaler

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator


def to_sklearn(fit: Callable[..., Scaler], /, **options: object) -> BaseEstimator:
    """An unfitted scikit-learn transformer that calls `fit(x, **options)`, for a `Pipeline` or a grid search.

    The options are its parameters. It returns NumPy arrays, in float64 unless the input is float32.
    Once it is fitted, its attribute `scaler_` is the `Scaler`, ready for `jit`.

    >>> print(scalers.to_sklearn(scalers.minmax, feature_range=(-1, 1)).fit_transform([[1], [3]]).ravel())
    [-1.  1.]
    """
    from jaxnorm.scalers._core.estimator import Transformer

    if isinstance(fit, Scaler) or not callable(fit):
        raise TypeError("to_sklearn: pass the function that fits, as in to_sklearn(scalers.zscore).")
    try:
        inspect.signature(fit).bind(None, **options)
    except TypeError as error:
        raise TypeError(
            f"to_sklearn: {getattr(fit, '__name__', fit)} cannot be called with these options: {error}."
        ) from None
    return Transformer(fit, **options)
