"""The routines of `rows` for NumPy data. They work in float64, a chunk at a time, and never call JAX."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxnorm._math.merging import recentred
from jaxnorm.scalers._core.chunks import (
    CACHED,
    LARGE,
    aligned,
    as_rows,
    from_rows,
    in_parallel,
    inner_loops,
    plain,
    slices,
    with_blas,
)
from jaxnorm.scalers._core.lookup import collapsed_if_equal
from jaxnorm.scalers._core.precise import SHRINK, Parts, Precise, Real, split, value
from jaxnorm.scalers._core.reading import Reading
from jaxnorm.scalers._core.rows import HUGE, Line, Ranks, rounding_of
from jaxnorm.scalers._core.summaries import Covariance, Extremes, Moments
from jaxnorm.scalers._core.table import Table

_UNWEIGHTED = plain(np.zeros(0))


class _Scan(NamedTuple):
    """Each column's sums around an origin, which is one of its values, and its two extremes in their own dtype."""

    origin: np.ndarray
    members: np.ndarray
    shifts: np.ndarray
    squares: np.ndarray
    extremes: np.ndarray

    @classmethod
    def of(cls, chunk: np.ndarray, weights: np.ndarray, with_sums: bool) -> "_Scan":
        chunk = plain(chunk)
        sums, extremes = np.zeros((4, chunk.shape[1])), np.zeros((2, chunk.shape[1]), chunk.dtype)
        inner_loops().scan(chunk, weights, with_sums, sums, extremes)
        return cls(sums[0], sums[1], sums[2], sums[3], extremes)

    @classmethod
    def joined(cls, scans: Sequence["_Scan"]) -> "_Scan":
        if len(scans) == 1:
            return scans[0]
        origins, members, shifts, squares, extremes = map(np.stack, zip(*scans, strict=True))
        first, columns = (members > 0).argmax(0), np.arange(origins.shape[1])
        origin = origins[first, columns]
        shifts, squares = recentred(members, shifts, squares, origins - origin)
        extremes = np.where(members[:, None] > 0, extremes, extremes[first, :, columns].T)
        extremes = np.stack([extremes[:, 0].min(0), extremes[:, 1].max(0)])
        return cls(origin, members.sum(0), shifts.sum(0), squares.sum(0), extremes)


def _terms(center: Precise, factor: Real | float) -> np.ndarray:
    """What the loop `affine` takes: the center as two floats, and the factor."""
    pieces, terms = center.reshape(3, -1), np.empty((3, center.size // 3))
    terms[0], terms[1], terms[2] = pieces[0], value(pieces[1:]), np.ravel(factor)
    return terms


def _centred(chunk: np.ndarray, terms: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    out = np.empty(chunk.shape, dtype)
    inner_loops().affine(plain(chunk), terms, 0.0, -np.inf, np.inf, out)
    return out


def _without_gaps(chunk: np.ndarray, table: Table) -> tuple[np.ndarray, np.ndarray | None]:
    """A chunk in float64 and in the table's shape, with 1 for NaN, and where that was."""
    chunk = chunk.astype(np.float64, order="C").reshape(-1, *table.shape)
    gaps = np.isnan(chunk)
    return (np.where(gaps, 1, chunk), gaps) if gaps.any() else (chunk, None)


class HostSample:
    def __init__(self, kind: str, table: Table, reading: Reading, weights: Real | None = None) -> None:
        x = np.asarray(reading.values)
        axes = table.reduced(x.ndim)
        self.kind, self.table, self._source = kind, table, reading.source
        self._x, self._weights = as_rows(x, axes), None
        self.rows = len(self._x)
        if weights is not None:
            shape = [size if i in axes else 1 for i, size in enumerate(x.shape)]
            self._weights = np.broadcast_to(weights, shape).astype(np.float64).ravel()

    @property
    def rounding(self) -> tuple[float, float]:
        return rounding_of(self._source), 1e-13

    def _check(self, extremes: np.ndarray) -> None:
        self.table.check_finite(self.kind, extremes)

    def _scan(self, with_sums: bool, keep: Callable[[np.ndarray], np.ndarray] | None = None) -> _Scan:
        def of_chunk(part: slice) -> _Scan:
            chunk = self._x[part] if keep is None else keep(self._x[part])
            return _Scan.of(chunk, _UNWEIGHTED if self._weights is None else plain(self._weights[part]), with_sums)

        found = _Scan.joined(list(in_parallel(of_chunk, slices(self._x, LARGE))))
        self._check(found.extremes)
        return found

    def _precise(self, numbers: np.ndarray, remainders: np.ndarray | float = 0) -> np.ndarray:
        """Rows with a value for each feature, as one precise number each."""
        return np.asarray(split(numbers, remainders)).swapaxes(0, 1).reshape(len(numbers), 3, *self.table.shape)

    def _moments(self, scan: _Scan) -> Moments:
        divisor = scan.members + (scan.members == 0)
        numbers, remainders = np.zeros((2, 3, len(divisor)))
        remainders[1] = shift = scan.shifts / divisor
        numbers[:] = scan.members, scan.origin, np.sqrt(abs(scan.squares / divisor - shift * shift))
        return Moments(*self._precise(numbers, remainders))

    def extremes(self) -> Extremes:
        scan = self._scan(with_sums=False)
        if scan.extremes.dtype.kind == "f":  # One call costs less than two.
            return Extremes(*self._precise(np.concatenate([scan.members[None], scan.extremes])))
        return Extremes(*self._precise(scan.members[None]), *self._precise(scan.extremes))

    def moments(self) -> Moments:
        return self._moments(self._scan(with_sums=True))

    def moments_of_finite_rows(self, earlier: Moments) -> Moments:
        def finite(chunk: np.ndarray) -> np.ndarray:
            fine = abs(chunk) < np.float64(HUGE) if self._source.itemsize <= 4 else np.isfinite(chunk)
            return chunk if fine.all() else chunk[fine.all(1)]

        found = self._moments(self._scan(with_sums=True, keep=finite))
        return found._replace(count=found.count.reshape(3, -1)[:, 0])

    def _near_the_mean(self) -> np.ndarray:
        """The mean of a few rows without gaps, which is near enough to sum around."""
        for start in range(0, self.rows, 64):
            rows = self._x[start : start + 64].astype(np.float64)
            if len(rows := rows[np.isfinite(rows).all(1)]):
                return rows.sum(0) / len(rows)
        return np.zeros(self._x.shape[1])

    def covariance(self) -> Covariance:
        size, origin = self._x.shape[1], self._near_the_mean()
        terms = np.array([origin, np.zeros(size), np.ones(size)])

        def products(part: slice) -> tuple[int, np.ndarray, np.ndarray]:
            deviations = _centred(self._x[part], terms, np.float64)
            sums = np.ones(len(deviations)) @ deviations
            if not np.isfinite(sums).all():
                self._check(_Scan.of(self._x[part], _UNWEIGHTED, with_sums=False).extremes)
                deviations = deviations[~np.isnan(deviations).any(1)]
                sums = deviations.sum(0)
            return len(deviations), sums, np.dot(deviations.T, deviations)

        count, sums, squares = 0, np.zeros(size), np.zeros((size, size))
        for rows, more_sums, more_squares in with_blas(products, self._x):
            count, sums, squares = count + rows, sums + more_sums, squares + more_squares
        shift = sums / max(count, 1)
        covariance = squares / max(count, 1) - np.outer(shift, shift)
        self._check(np.array([origin, covariance.diagonal()]))
        return Covariance(split(float(count)), self._precise(origin[None], shift)[0], split(covariance))

    def order_statistics(self, *wanted: Ranks) -> tuple[Precise, list[Precise]]:
        def of_block(start: int) -> list[np.ndarray]:
            block = self._x[:, start : start + width]
            columns = np.zeros((block.shape[1], max(len(block), 1)), plain(block[:0]).dtype)
            for top in range(0, len(block), 2048):  # A transpose is fast only a cache-sized piece at a time.
                columns[:, top : top + 2048] = block[top : top + 2048].T
            columns.sort()  # NaN goes last.
            count = np.full(len(columns), float(len(block)))
            for j in np.flatnonzero(np.isnan(columns[:, -1])):
                count[j] = np.searchsorted(columns[j], np.nan)
            columns[count == 0] = 0
            last, starts = np.maximum(count - 1, 0), np.arange(len(columns)) * columns.shape[1]
            alike = collapsed_if_equal(count)
            ranks = [
                np.stack([0 * last, last]),
                *(ranks_of(alike).clip(0, np.maximum(alike - 1, 0)) for ranks_of in wanted),
            ]
            return [count[None], *(columns.take(rank.astype(np.intp) + starts) for rank in ranks)]

        width = max(8, LARGE // max(self.rows, 1))
        blocks = in_parallel(of_block, range(0, self._x.shape[1], width))
        count, extremes, *found = map(np.hstack, zip(*blocks, strict=True))
        self._check(extremes)
        return self._precise(count)[0], [split(a).reshape(3, len(a), *self.table.shape) for a in found]

    def sums(self, terms: Callable[[Parts], Sequence[Real]]) -> list[Real]:
        def of_chunk(part: slice) -> np.ndarray:
            chunk, gaps = _without_gaps(self._x[part], self.table)
            return np.stack([(term if gaps is None else np.where(gaps, 0, term)).sum(0) for term in terms((chunk,))])

        return list(sum(in_parallel(of_chunk, slices(self._x, CACHED)), np.zeros(())))


class HostBatch:
    def __init__(self, table: Table, reading: Reading, dtype: np.dtype, final: bool) -> None:
        self.reading, self.final, self._table = reading, final, table
        self._axes = table.reduced(reading.values.ndim)
        self._x = as_rows(np.asarray(reading.values), self._axes)
        self._out = aligned(self._x.shape, dtype)

    def _result(self) -> Reading:
        values = from_rows(self._out, self.reading.values.shape, self._axes)
        return Reading(values, self.reading.source, self.reading.names, computed=True)

    def affine(self, line: Line) -> Reading:
        terms, loop = _terms(line.center, float(line.width) * SHRINK / line.spread), inner_loops().affine
        shift, lowest, highest = float(line.shift), float(line.lowest), float(line.highest)

        def write(part: slice) -> None:
            loop(plain(self._x[part]), terms, shift, lowest, highest, self._out[part])

        list(in_parallel(write, slices(self._x, LARGE)))
        return self._result()

    def mix(self, center: Precise, matrix: Real, *, inverse: bool, cancels: Real | bool = False) -> Reading:
        working = np.dtype(np.float64) if cancels else self._out.dtype
        terms, factors = _terms(center, 1), np.asarray(matrix, working)

        def write(part: slice) -> None:
            if inverse:
                self._out[part] = self._x[part].astype(working) @ factors + terms[1] + terms[0]
            else:
                np.matmul(_centred(self._x[part], terms, working), factors, out=self._out[part])

        with np.errstate(all="ignore"):
            list(with_blas(write, self._x))
        return self._result()

    def map(self, function: Callable[[Parts], Parts]) -> Reading:
        def write(part: slice) -> None:
            chunk, gaps = _without_gaps(self._x[part], self._table)
            (y,) = function((chunk,))
            self._out[part] = (y if gaps is None else np.where(gaps, np.nan, y)).reshape(self._out[part].shape)

        with np.errstate(all="ignore"):
            list(in_parallel(write, slices(self._x, CACHED)))
        return self._result()
