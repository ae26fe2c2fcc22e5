"""Values that come with labels, such as a pandas Series or a dictionary, are matched by them and not by position."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxnorm._arrays.axes import Shape
from jaxnorm.scalers._core.precise import Real, is_concrete
from jaxnorm.scalers._core.reading import BUILT_IN, Data, as_frame, numbers, read
from jaxnorm.scalers._core.table import Names, Table, fingerprints


def _index_of(x: object) -> Sequence[object] | None:
    if isinstance(x, BUILT_IN):
        return None
    from jaxnorm.scalers._core import frames

    return frames.index_of(x)


def _only_counts(labels: Sequence[object]) -> bool:
    """Whether the labels are 0, 1, 2 and so on, as in a Series that was given none."""
    return all(str(label) == str(i) for i, label in enumerate(labels))


def labels_of(x: object, caller: str) -> Names:
    """The labels of a dictionary or a Series. Other data has none."""
    index = x if isinstance(x, Mapping) else None if as_frame(x, caller) is not None else _index_of(x)
    return None if index is None else tuple(map(str, index))


def names_from(x: object, caller: str) -> Names:
    labels = labels_of(x, caller)
    return None if labels is None or _only_counts(labels) else labels


def in_fitted_order(x: Data, fitted: np.ndarray, table: Table, caller: str) -> Real:
    """One value for each feature, or a dictionary of columns, in the order of the `fitted` fingerprints."""
    values, labels = read(x, caller).values, labels_of(x, caller)
    if labels is None or not (fitted > 0).any():
        return values
    given = fingerprints(labels).tolist()
    if given == fitted.tolist():
        return values
    if sorted(given) == sorted(fitted.tolist()) and len(set(given)) == len(given):
        position = {mark: i for i, mark in enumerate(given)}
        return values[..., np.array([position[mark] for mark in fitted.tolist()])]
    if _only_counts(labels):
        return values
    wanted = f"the columns {list(table.names)}" if table.names else "the fitted columns"
    raise ValueError(f"{caller}: the labels {list(labels)} are not {wanted}. Pass one value for each of those.")


def _by_row_label(weights: Data, x: object, name: str) -> Real:
    values, labels, wanted = numbers(weights, name), _index_of(weights), _index_of(x)
    if labels is None or wanted is None or labels.equals(wanted):  # type: ignore[attr-defined]
        return values
    if labels.is_unique and (positions := labels.get_indexer(wanted)).min(initial=0) >= 0:  # type: ignore[attr-defined]
        return values[positions]
    if _only_counts(labels):
        return values
    raise ValueError(f"{name} lacks some of x's row labels, or repeats them. To match by position, pass .to_numpy().")


def read_weights(weights: Data | None, x: object, shape: Shape, table: Table, caller: str) -> Real | None:
    """The weights of the rows of x, at x's rank."""
    if weights is None:
        return None
    values, axes = _by_row_label(weights, x, f"{caller}: weights"), table.reduced(len(shape))
    given = values.shape
    if values.ndim == 1:
        values = values.reshape([-1 if i == axes[0] else 1 for i in range(len(shape))])
    sizes = [{1, size} if i in axes else {1} for i, size in enumerate(shape)]
    if values.ndim != len(shape) or not all(map(set.__contains__, sizes, values.shape)):
        raise ValueError(f"{caller}: weights has shape {given} and x has shape {shape}. Pass one weight a row.")
    if is_concrete(values) and not (np.all(np.isfinite(values)) and np.all(np.asarray(values) >= 0)):
        raise ValueError(f"{caller}: a weight is negative or not finite. Use 0 to leave a row out.")
    return values.astype(float)
