"""Looking ids up in embedding tables."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import farmhash
import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Buckets, Features, Hashed, IdFeature, RowNumbers, Table
from dinserve.bundle.job import references
from dinserve.bundle.reader import Bundle
from dinserve.kernels.rows import gather
from dinserve.rows.vocabulary import Id, VocabularyArray, find_rows

_EXACT_IN_FLOAT32 = 2**24


class Rows(NamedTuple):
    """What a list of ids stands for. The request owns these arrays."""

    vectors: Floats  # [ids, width]
    numbers: Ints  # The row that was used, or -1 for zeros.
    absent: Sequence[int]  # The positions of null and unknown ids.
    unavailable: Sequence[int] = ()  # The positions whose rows couldn't be fetched, and are zeros.


def _numbered_rows(ids: Sequence[Any], coding: RowNumbers, size: int) -> Ints:
    try:
        rows = np.frombuffer(array("q", ids), np.int64)
    except (TypeError, OverflowError):
        rows = np.array([-1 if id_ is None or not 0 <= id_ < size else id_ for id_ in ids], np.int64)
    if coding.through_float32 and size > _EXACT_IN_FLOAT32:
        inside = (rows >= 0) & (rows < size)
        rows[inside] = rows[inside].astype(np.float32)
    return rows


def ids_are_numbers(feature: IdFeature, table: Table) -> bool:
    """Whether each id is exactly its row's number."""
    return feature.coding.kind == "rows" and not (feature.coding.through_float32 and table.rows > _EXACT_IN_FLOAT32)


def _hashed_rows(ids: Sequence[Id], coding: Hashed, size: int) -> Ints:
    texts = list(map(str, ids))
    reserved = int(coding.reserve_padding)
    hashes = np.frombuffer(array("Q", map(farmhash.Fingerprint64, texts)), np.uint64)
    rows = (hashes % max((coding.rows or size) - reserved, 1)).astype(np.int64) + reserved
    if reserved and "0" in texts:
        rows[[text == "0" for text in texts]] = 0
    if None in ids:
        rows[[id_ is None for id_ in ids]] = -1
    return rows


def bucket_rows(numbers: Any, buckets: Buckets) -> Ints:
    """-1 for null."""
    numbers = np.asarray(numbers, np.float64)
    return np.where(np.isnan(numbers), -1, np.searchsorted(buckets.boundaries, numbers, "right") + 1)


def row_numbers(ids: Sequence[Id], coding: RowNumbers | Hashed | Buckets, size: int) -> Ints:
    """Those of null and unknown ids lie outside the table."""
    if coding.kind == "buckets":
        return bucket_rows(ids, coding)
    return _numbered_rows(ids, coding, size) if coding.kind == "rows" else _hashed_rows(ids, coding, size)


def number_past_table(id_: Any, feature: IdFeature, size: int) -> int:
    """For an id that has no row, so that a graph can tell it from others. Every server gives it the same one."""
    if feature.coding.kind == "rows" and size <= id_ <= _EXACT_IN_FLOAT32:
        return int(id_)
    return size + int(farmhash.Fingerprint64(str(id_))) % max(_EXACT_IN_FLOAT32 - size, 1)


def special_rows(table: Table, rows: Floats) -> Floats:
    """The padding row, then what stands in for an unknown id. Even a thin bundle has these."""
    return np.stack([rows[0], np.zeros_like(rows[0]) if table.unknown_row is None else rows[table.unknown_row]])


def any_outside(numbers: Ints, size: int) -> bool:
    return bool(np.maximum.reduce(numbers.view(np.uint64), initial=0) >= size)


def with_stand_ins(table: Table, special: Floats, vectors: Floats, numbers: Ints) -> Rows:
    """Completes, in place, a look-up in which some numbers lie outside the table."""
    absent = np.flatnonzero((numbers < 0) | (numbers >= table.rows))
    numbers[absent], vectors[absent] = -1 if table.unknown_row is None else table.unknown_row, special[1]
    return Rows(vectors, numbers, absent.tolist())


class Tables:
    """Tables and vocabularies in memory, or mapped from a bundle."""

    def __init__(
        self, features: Features, tables: Mapping[str, Floats], vocabularies: Mapping[str, VocabularyArray]
    ) -> None:
        self._features = features
        self._tables = tables
        self._vocabularies = vocabularies
        self.special = {name: special_rows(features.tables[name], rows) for name, rows in tables.items()}

    @classmethod
    def open(cls, bundle: Bundle) -> Self:
        """All that the bundle hasn't left out."""
        present = [role.partition("/") for role in bundle.roles]
        return cls(
            bundle.manifest.features,
            {name: bundle.table(name) for kind, _, name in present if kind == "table"},
            {name: bundle.vocabulary(f"{kind}/{name}") for kind, _, name in present if kind == "vocabulary"},
        )

    def __contains__(self, table: str) -> bool:
        return table in self._tables

    def __getitem__(self, table: str) -> Floats:
        return self._tables[table]

    def numbers(self, feature: IdFeature, ids: Sequence[Id]) -> Ints:
        """Those of null and unknown ids lie outside the table."""
        if feature.coding.kind == "vocabulary":
            return find_rows(self._vocabularies[feature.coding.name], ids)
        return row_numbers(ids, feature.coding, len(self._tables[feature.table]))

    def look_up(self, feature: IdFeature, ids: Sequence[Id], by_reference: bool = False) -> Rows:
        return self.rows_at(feature, self.numbers(feature, ids), by_reference)

    def rows_at(self, feature: IdFeature, numbers: Ints, by_reference: bool = False) -> Rows:
        table = self._tables[feature.table]
        if by_reference:
            vectors, outside = references(numbers, table.shape[1]), int(any_outside(numbers, len(table)))
        else:
            vectors, outside = gather(table, numbers)
        if not outside:
            return Rows(vectors, numbers, ())
        return with_stand_ins(self._features.tables[feature.table], self.special[feature.table], vectors, numbers)
