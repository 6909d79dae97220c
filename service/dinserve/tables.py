"""Looking ids up in embedding tables."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import farmhash
import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle import Bundle
from dinserve.features import Features, Hashed, IdFeature, RowNumbers, Vocabulary
from dinserve.kernels.rows import gather
from dinserve.vocabulary import Id, VocabularyArray, find_rows

_EXACT_IN_FLOAT32 = 2**24


class Rows(NamedTuple):
    """What a list of ids stands for. The request owns these arrays."""

    vectors: Floats  # [ids, width]
    numbers: Ints  # The row that was used, or -1 for zeros.
    absent: Sequence[int]  # The positions of null and unknown ids.


def _numbered_rows(ids: Sequence[Any], coding: RowNumbers, size: int) -> Ints:
    try:
        rows = np.frombuffer(array("q", ids), np.int64)
    except (TypeError, OverflowError):
        rows = np.array([-1 if id_ is None or not 0 <= id_ < size else id_ for id_ in ids], np.int64)
    if coding.through_float32 and size > _EXACT_IN_FLOAT32:
        inside = (rows >= 0) & (rows < size)
        rows[inside] = rows[inside].astype(np.float32)
    return rows


def _hashed_rows(ids: Sequence[Id], coding: Hashed, size: int) -> Ints:
    texts = list(map(str, ids))
    reserved = int(coding.reserve_padding)
    hashes = np.frombuffer(array("Q", map(farmhash.Fingerprint64, texts)), np.uint64)
    rows = (hashes % max(size - reserved, 1)).astype(np.int64) + reserved
    if reserved and "0" in texts:
        rows[[text == "0" for text in texts]] = 0
    if None in ids:
        rows[[id_ is None for id_ in ids]] = -1
    return rows


class Tables:
    """A model's tables and vocabularies, in memory or mapped from its bundle."""

    def __init__(
        self, features: Features, tables: Mapping[str, Floats], vocabularies: Mapping[str, VocabularyArray]
    ) -> None:
        self._features = features
        self._tables = tables
        self._vocabularies = vocabularies

    @classmethod
    def open(cls, bundle: Bundle) -> Self:
        features = bundle.manifest.features
        names = {each.coding.name for each in features.id_features if isinstance(each.coding, Vocabulary)}
        vocabularies = {
            name: np.frombuffer(bundle.map(f"vocabulary/{name}"), np.uint64).reshape(3, -1) for name in names
        }
        return cls(features, {name: bundle.table(name) for name in features.tables}, vocabularies)

    def padding(self, feature: IdFeature) -> Floats:
        return np.array(self._tables[feature.table][0])

    def look_up(self, feature: IdFeature, ids: Sequence[Id]) -> Rows:
        table, coding = self._tables[feature.table], feature.coding
        if coding.kind == "rows":
            numbers = _numbered_rows(ids, coding, len(table))
        elif coding.kind == "hash":
            numbers = _hashed_rows(ids, coding, len(table))
        else:
            numbers = find_rows(self._vocabularies[coding.name], ids)
        vectors, outside = gather(table, numbers)
        if not outside:
            return Rows(vectors, numbers, ())
        absent = np.flatnonzero((numbers < 0) | (numbers >= len(table)))
        unknown_row = self._features.tables[feature.table].unknown_row
        if unknown_row is None:
            numbers[absent] = -1
        else:
            numbers[absent], vectors[absent] = unknown_row, table[unknown_row]
        return Rows(vectors, numbers, absent.tolist())
