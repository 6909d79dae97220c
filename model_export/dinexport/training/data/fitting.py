"""Fitting a vocabulary, buckets or a scaling to the training period. The server's own code then applies it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinexport.training.config import Column
from dinexport.training.data.events import Ids, Values
from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Buckets, DenseFeature, Hashed, Scaling, Table, Vocabulary
from dinserve.errors import TrainingError
from dinserve.rows.tables import bucket_rows, row_numbers
from dinserve.rows.vocabulary import build_vocabulary, find_rows
from dinserve.scoring.dense import scaled

_SKEW_FOR_LOG = 3
_CLIP = (-6.0, 6.0)
_EXAMPLES = 20


class FittedTable(NamedTuple):
    """Row 0 is the padding, and the last is for unknown ids and nulls."""

    table: Table
    coding: Vocabulary | Hashed | Buckets
    vocabulary: dict[int | str, int]

    def rows_of(self, values: Values) -> NDArray[np.int32]:
        unknown = self.table.rows - 1
        if not isinstance(values, Ids):
            assert isinstance(self.coding, Buckets)
            return (bucket_rows(values, self.coding) % self.table.rows).astype(np.int32)
        if isinstance(self.coding, Vocabulary):
            rows = find_rows(build_vocabulary(self.vocabulary), values.texts)
        else:
            rows = row_numbers(values.texts, self.coding, self.table.rows)
        by_code = np.r_[np.where(rows < 0, unknown, rows), 0, unknown].astype(np.int32)  # Then PADDING, then NULL
        return np.asarray(by_code[values.codes])


def _table(rows: int, width: int) -> Table:
    return Table(rows=rows + 2, width=width, unknown_row=rows + 1)


def occurrences(codes: NDArray[np.int32], uses: Ints, size: int) -> NDArray[np.float64]:
    """How often each code below `size` is used, given how often each event is."""
    total = np.zeros(size)
    for column in codes.reshape(len(codes), -1).T:
        total += np.bincount(column + 2, uses, size + 2)[2:]
    return total


def fit_vocabulary(name: str, texts: list[str], counts: NDArray[np.float64], min_count: int, width: int) -> FittedTable:
    kept = np.flatnonzero(counts >= min_count)
    if not len(kept):
        raise TrainingError(f"{name} has no value that the training period shows {min_count} or more times")
    examples = tuple(texts[code] for code in kept[np.argsort(-counts[kept], kind="stable")[:_EXAMPLES]])
    rows: dict[int | str, int] = {texts[code]: row for row, code in enumerate(kept.tolist(), 1)}
    return FittedTable(_table(len(kept), width), Vocabulary(name=name, examples=examples), rows)


def fit_buckets(name: str, numbers: NDArray[np.float64], count: int, width: int) -> FittedTable:
    known = _known(name, numbers)
    quantiles = np.quantile(known, np.arange(1, count) / count, method="higher")
    # So that a value which fills several quantiles, such as 0, gets a bucket to itself
    after_lowest = known[known > known.min()].min(initial=np.inf)
    boundaries = np.unique(np.r_[quantiles[quantiles > known.min()], [after_lowest] * int(quantiles[0] == known.min())])
    buckets = Buckets(boundaries=tuple(boundaries[np.isfinite(boundaries)].tolist()))
    return FittedTable(_table(len(buckets.boundaries) + 1, width), buckets, {})


def fit_table(name: str, column: Column, values: Values, uses: Ints, width: int) -> FittedTable:
    if not isinstance(values, Ids):
        return fit_buckets(name, values[uses > 0], column.buckets, width)
    if column.hash:
        return FittedTable(_table(column.hash, width), Hashed(reserve_padding=True, rows=column.hash + 1), {})
    counts = occurrences(values.codes, uses, len(values.texts))
    return fit_vocabulary(name, values.texts, counts, column.min_count, width)


def _known(name: str, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    if not len(known := numbers[~np.isnan(numbers)]):
        raise TrainingError(f"{name} has no value in the training period")
    if np.abs(known).max() > np.finfo(np.float32).max:
        raise TrainingError(f"{name} has a number too large for float32")
    return known


def fit_scaling(numbers: NDArray[np.float64], log: bool | None) -> Scaling:
    """By default, numbers with a long tail get a logarithm."""
    if log is None:
        log = bool(np.mean(((numbers - numbers.mean()) / (numbers.std() or 1)) ** 3) > _SKEW_FOR_LOG)
    logarithm = Scaling(log="signed_log1p" if log else None)
    numbers = scaled(logarithm, numbers)
    return Scaling(log=logarithm.log, subtract=(numbers.mean(),), divide=(numbers.std() or 1,), clip=_CLIP)


def fit_dense(name: str, numbers: NDArray[np.float64], log: bool | None) -> DenseFeature:
    known = _known(name, numbers)
    return DenseFeature(name=name, fill=float(np.median(known)), scaling=fit_scaling(known, log))


def dense_column(feature: DenseFeature, numbers: NDArray[np.float64]) -> Floats:
    assert feature.scaling
    filled = np.where(np.isnan(numbers), feature.fill, numbers)[:, None]
    result: Floats = scaled(feature.scaling, filled).astype(np.float32)
    return result
