"""Fitting a vocabulary, buckets or a scaling to the training period. The server's own code then applies it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinexport.training.config import Column
from dinexport.training.data.events import Ids, Values
from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Buckets, DenseFeature, Frozen, Hashed, Scaling, Table, Vocabulary
from dinserve.errors import TrainingError
from dinserve.rows.tables import bucket_rows, row_numbers
from dinserve.rows.vocabulary import build_vocabulary, find_rows
from dinserve.scoring.dense import scaled

_SKEW_FOR_LOG = 3
_CLIP = (-6.0, 6.0)
_EXAMPLES = 20
_LEAST_COSINE = 0.9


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


def grown(earlier: NDArray[Any], rows: int) -> NDArray[Any]:
    """A value for each row of a table that now has `rows`. New ids get zeros, and the unknown row stays last."""
    return np.insert(earlier, [len(earlier) - 1] * (rows - len(earlier)), 0, axis=0)


def _buckets(name: str, numbers: NDArray[np.float64], count: int) -> Buckets:
    known = _known(name, numbers)
    quantiles = np.quantile(known, np.arange(1, count) / count, method="higher")
    # So that a value which fills several quantiles, such as 0, gets a bucket to itself
    after_lowest = known[known > known.min()].min(initial=np.inf)
    boundaries = np.unique(np.r_[quantiles[quantiles > known.min()], [after_lowest] * int(quantiles[0] == known.min())])
    return Buckets(boundaries=tuple(boundaries[np.isfinite(boundaries)].tolist()))


def _known(name: str, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    if not len(known := numbers[~np.isnan(numbers)]):
        raise TrainingError(f"{name} has no value in the training period")
    if np.abs(known).max() > np.finfo(np.float32).max:
        raise TrainingError(f"{name} has a number too large for float32")
    return known


def _scaling(numbers: NDArray[np.float64], log: bool | None) -> Scaling:
    """By default, numbers with a long tail get a logarithm."""
    if log is None:
        log = bool(np.mean(((numbers - numbers.mean()) / (numbers.std() or 1)) ** 3) > _SKEW_FOR_LOG)
    logarithm = Scaling(log="signed_log1p" if log else None)
    numbers = scaled(logarithm, numbers)
    return Scaling(log=logarithm.log, subtract=(numbers.mean(),), divide=(numbers.std() or 1,), clip=_CLIP)


def _dense(name: str, numbers: NDArray[np.float64], log: bool | None) -> DenseFeature:
    known = _known(name, numbers)
    return DenseFeature(name=name, fill=float(np.median(known)), scaling=_scaling(known, log))


def dense_column(feature: DenseFeature, numbers: NDArray[np.float64]) -> Floats:
    assert feature.scaling
    filled = np.where(np.isnan(numbers), feature.fill, numbers)[:, None]
    result: Floats = scaled(feature.scaling, filled).astype(np.float32)
    return result


@dataclass
class Fits:
    """All that a run took from its data besides the weights, by name."""

    vocabularies: dict[str, dict[int | str, int]] = field(default_factory=dict)
    waiting: dict[str, dict[str, float]] = field(default_factory=dict)
    """By vocabulary, how often each id has been used that is still short of `min_count`."""
    fixed: dict[str, str] = field(default_factory=dict)
    """Buckets and scalings, as JSON."""
    counts: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    """By table, how often each row has been used."""
    vectors: dict[str, Floats] = field(default_factory=dict)
    """By pretrained table, its rows as the files had them."""

    def new_ids(self, earlier: "Fits") -> dict[str, int]:
        return {name: len(each) - len(earlier.vocabularies[name]) for name, each in self.vocabularies.items()}


class Fitter:
    """Makes `fits`. Given an earlier run's, its vocabularies and counts grow, and everything else stays."""

    def __init__(self, earlier: Fits | None = None) -> None:
        self._earlier, self.fits = earlier or Fits(), Fits()

    def table(self, name: str, column: Column, values: Values, uses: Ints, width: int) -> FittedTable:
        """`uses` says how often training uses each event."""
        if not isinstance(values, Ids):
            buckets = self.buckets(name, values[uses > 0], column.buckets)
            return FittedTable(_table(len(buckets.boundaries) + 1, width), buckets, {})
        if column.hash:
            return FittedTable(_table(column.hash, width), Hashed(reserve_padding=True, rows=column.hash + 1), {})
        counts = occurrences(values.codes, uses, len(values.texts))
        return self._vocabulary(name, values.texts, counts, column.min_count, width)

    def counts(self, name: str, rows: NDArray[np.int32], uses: Ints, size: int) -> Floats:
        """How often each row of a table has been used, given each event's rows. Earlier runs count too."""
        counts = occurrences(rows, uses, size)
        if name in self._earlier.counts:
            counts += grown(self._earlier.counts[name], size)
        self.fits.counts[name] = counts
        return counts.astype(np.float32)

    def vectors(self, name: str, ids: list[str], vectors: Floats) -> tuple[FittedTable, Floats]:
        """A pretrained table and its rows. An id that the file no longer has keeps its vector."""
        fitted = self._vocabulary(name, ids, np.ones(len(ids)), 1, vectors.shape[1])
        places = np.array([fitted.vocabulary[each] for each in ids])
        rows = np.zeros((fitted.table.rows, fitted.table.width), np.float32)
        if (earlier := self._earlier.vectors.get(name)) is not None:
            rows = grown(earlier, fitted.table.rows)
            if rows.shape[1] != vectors.shape[1] or not _point_alike(rows[places], vectors):
                raise TrainingError(
                    "item_vectors: the file's vectors are unlike those that the earlier run had for the same items, "
                    "so its model can't read them: train without --from"
                )
        rows[places] = vectors
        self.fits.vectors[name] = rows
        return fitted, rows

    def buckets(self, name: str, numbers: NDArray[np.float64], count: int) -> Buckets:
        return self._once(Buckets, name, lambda: _buckets(name, numbers, count))

    def dense(self, name: str, numbers: NDArray[np.float64], log: bool | None) -> DenseFeature:
        return self._once(DenseFeature, name, lambda: _dense(name, numbers, log))

    def scaling(self, name: str, numbers: NDArray[np.float64], log: bool | None) -> Scaling:
        return self._once(Scaling, name, lambda: _scaling(numbers, log))

    def _once[T: Frozen](self, kind: type[T], name: str, fit: Callable[[], T]) -> T:
        stored = self._earlier.fixed.get(key := f"{kind.__name__} {name}")
        fitted = kind.model_validate_json(stored) if stored else fit()
        self.fits.fixed[key] = fitted.model_dump_json()
        return fitted

    def _vocabulary(
        self, name: str, texts: list[str], counts: NDArray[np.float64], min_count: int, width: int
    ) -> FittedTable:
        rows, waiting = dict(self._earlier.vocabularies.get(name, {})), dict(self._earlier.waiting.get(name, {}))
        used = np.flatnonzero(counts)
        for code, count in zip(used.tolist(), counts[used].tolist(), strict=True):
            if (text := texts[code]) not in rows:
                if (total := count + waiting.pop(text, 0)) >= min_count:
                    rows[text] = len(rows) + 1
                else:
                    waiting[text] = total
        if not rows:
            raise TrainingError(f"{name} has no value that the training period shows {min_count} or more times")
        commonest = (texts[code] for code in used[np.argsort(-counts[used], kind="stable")])
        examples = tuple(islice((text for text in commonest if text in rows), _EXAMPLES)) or (next(iter(rows)),)
        self.fits.vocabularies[name], self.fits.waiting[name] = rows, waiting
        return FittedTable(_table(len(rows), width), Vocabulary(name=name, examples=examples), rows)


def _point_alike(before: Floats, now: Floats) -> bool:
    """Vectors that were trained afresh are in another space. Zeros, which new ids had, say nothing."""
    sizes = np.linalg.norm(before, axis=1) * np.linalg.norm(now, axis=1)
    cosines = (before * now).sum(1)[sizes > 0] / sizes[sizes > 0]
    return not len(cosines) or bool(cosines.mean() >= _LEAST_COSINE)
