"""Vocabularies as arrays that can be mapped from a file.

One is [3, ids] little-endian uint64: the two words of the XXH3-128 of each id's text, then its row, sorted by
the first word. Two ids with one such hash are too unlikely to guard against: 1e-20 among a billion.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from dinserve.arrays import Ints
from dinserve.errors import ExportError
from dinserve.kernels.rows import search

Id = int | str | None
VocabularyArray = NDArray[np.uint64]


def digests(ids: Iterable[Id]) -> Iterator[bytes]:
    """Null gets the digest of "None", which may be a real id, so callers must set nulls aside."""
    return map(xxh3_128_digest, map(str.encode, map(str, ids)))


def _keys(ids: Iterable[Id]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(digests(ids)), np.uint64)


def build_vocabulary(rows_by_id: Mapping[int | str, int]) -> VocabularyArray:
    if len(set(map(str, rows_by_id))) < len(rows_by_id):
        raise ExportError("a vocabulary holds one id both as an integer and as text")
    keys = _keys(rows_by_id).reshape(-1, 2).T
    vocabulary = np.vstack([keys, np.fromiter(rows_by_id.values(), np.uint64)])
    return np.ascontiguousarray(vocabulary[:, np.argsort(keys[0])])


def find_rows(vocabulary: VocabularyArray, ids: Sequence[Id]) -> Ints:
    """-1 for null and for an id that isn't there."""
    rows = search(vocabulary, _keys(ids))
    if None in ids:
        rows[[id_ is None for id_ in ids]] = -1
    return rows
