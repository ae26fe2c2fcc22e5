"""The class behind `to_sklearn`."""

from collections.abc import Callable
from typing import Self, cast

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from jaxnorm.scalers._core.reading import Data, as_frame, is_sparse
from jaxnorm.scalers._core.scaler import Scaler
from jaxnorm.scalers._maxabs import maxabs


class Transformer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    def __init__(self, function: Callable[..., Scaler], **options: object) -> None:
        self.function = function
        self._options = options

    def get_params(self, deep: bool = True) -> dict[str, object]:
        return {"function": self.function, **self._options}

    def set_params(self, **params: object) -> Self:
        """Any option of the function can be set, also one that was left at its default."""
        self.function = cast(Callable[..., Scaler], params.pop("function", self.function))
        self._options = self._options | params
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = self.function is maxabs
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _array(self, x: Data) -> Data:
        """Tables stay as they are, with their names, dates and text."""
        if as_frame(x, "to_sklearn") is not None:
            return x
        sparse = ("csr", "csc") if self.function is maxabs else False
        return check_array(x, sparse, ensure_all_finite="allow-nan", estimator=self)

    def _checked(self, x: Data, reset: bool) -> Data:
        return validate_data(self, self._array(x), reset=reset, skip_check_array=True)

    def fit(self, X: Data, y: object = None) -> Self:
        self.scaler_ = self.function(self._checked(X, reset=True), **self._options)
        return self

    def partial_fit(self, X: Data, y: object = None) -> Self:
        if not hasattr(self, "scaler_"):
            return self.fit(X)
        self.scaler_ = self.scaler_.update(self._checked(X, reset=False))
        return self

    def _applied(self, x: Data, inverse: bool) -> Data:
        if is_sparse(x):
            return self.scaler_.inverse(x) if inverse else self.scaler_(x)
        y = self.scaler_._transform(x, inverse=inverse, final=False)
        return np.asarray(y.values, np.float32 if y.source == np.float32 else np.float64)

    def transform(self, X: Data) -> Data:
        check_is_fitted(self)
        return self._applied(self._checked(X, reset=False), inverse=False)

    def inverse_transform(self, X: Data) -> Data:
        check_is_fitted(self)
        return self._applied(self._array(X), inverse=True)

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        names = tuple(super().get_feature_names_out(input_features))
        return np.asarray(self.scaler_._outputs(names), dtype=object)
