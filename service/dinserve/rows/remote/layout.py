"""The format of what is published: the keys, and pages of records.

A record's page follows from its key alone, and every page is written, even an empty one. So a page that is
missing was lost, and a record that is missing from its page never existed. Pages never change.
"""

import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.bundle.features import IdFeature
from dinserve.bundle.reader import Bundle, Manifest
from dinserve.errors import RemoteError
from dinserve.options import DEFAULT_PREFIX, MIN_ROWS

CATALOGUE = "catalogue"
NO_KEY = np.uint64(2**64 - 1)  # The first word of a null id's key

_RECORDS_PER_PAGE = 8  # Enough to make Redis's overhead per key small beside the rows.
_DIGEST = 16
_CHUNK = 4096  # Pages


@dataclass(frozen=True)
class Keys:
    prefix: str = DEFAULT_PREFIX

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]+", self.prefix, re.ASCII):
            raise RemoteError("a Redis prefix may hold only letters, digits, '.', '-' and '_'")

    @property
    def versions(self) -> str:
        """A hash from each model version to its `Published` record, which names its format version."""
        return f"{self.prefix}:versions"

    @property
    def seen(self) -> str:
        """A hash from a model to the number and token of an update that a server has, and found Redis to lack."""
        return f"{self.prefix}:seen"

    @property
    def update_log(self) -> str:
        return f"{self.prefix}:log"

    def of_version(self, version: str) -> str:
        return f"{self.prefix}:{version}:"

    def pages(self, version: str, store: "Store") -> bytes:
        """Takes the page's number through %."""
        return f"{self.of_version(version)}{store.number}:%d".encode()

    def updates(self, version: str, suffix: str = "") -> str:
        """The braces keep a stream and its draft in one Cluster slot."""
        return f"{self.of_version(version)}{{{version}}}updates{suffix}"

    def vouched(self, version: str) -> str:
        """The run of Redis in which a command last found the version's stream complete."""
        return self.updates(version, "-run")

    def marked(self, version: str) -> str:
        """A string that shows whether Redis has loaded its data from elsewhere since then."""
        return self.updates(version, "-marked")

    def hot(self, store: "Store") -> str:
        """Only a hint for warming caches, and so shared by all versions."""
        return f"{self.prefix}:hot1:{store.name}"


class Store(ABC):
    """A kind of record, of which there are `size`. In an array, a key is a row of `key_words` words."""

    key_words: int
    key_limit: np.uint64
    """No key's first word reaches it."""
    record_type: np.dtype[Any]
    absent: bytes
    """The record of a key that doesn't exist."""

    def __init__(self, name: str, number: int, size: int, table: str | None) -> None:
        self.name, self.number, self.size, self.table = name, number, size, table
        self.page_count = -(-size // _RECORDS_PER_PAGE)

    @abstractmethod
    def pages_of(self, keys: Sequence[Any]) -> list[int]: ...

    @abstractmethod
    def record(self, page: bytes, key: Any) -> bytes | None:
        """None if the page isn't what it should be."""

    @abstractmethod
    def keys_in(self, number: int, page: bytes) -> Sequence[Any]: ...

    @abstractmethod
    def key_array(self, keys: Sequence[Any]) -> NDArray[np.uint64]: ...

    @abstractmethod
    def key_list(self, keys: NDArray[np.uint64]) -> list[Any]: ...

    @abstractmethod
    def pages(self, bundle: Bundle) -> Iterator[bytes]: ...


class NumberedRows(Store):
    """A table by row number. A page is consecutive rows."""

    def __init__(self, number: int, table: str, rows: int, width: int) -> None:
        super().__init__(f"table/{table}", number, rows, table)
        self.key_words, self.key_limit = 1, np.uint64(rows)
        self._row_bytes = 4 * width
        self.record_type, self.absent = np.dtype(f"V{4 * width}"), bytes(4 * width)

    def pages_of(self, keys: Sequence[int]) -> list[int]:
        return [row // _RECORDS_PER_PAGE for row in keys]

    def record(self, page: bytes, key: int) -> bytes | None:
        end = (key % _RECORDS_PER_PAGE + 1) * self._row_bytes
        return page[end - self._row_bytes : end] if end <= len(page) else None

    def keys_in(self, number: int, page: bytes) -> Sequence[int]:
        return range(self.size)[number * _RECORDS_PER_PAGE : (number + 1) * _RECORDS_PER_PAGE]

    def key_array(self, keys: Sequence[int]) -> NDArray[np.uint64]:
        return np.array(keys, np.uint64).reshape(-1, 1)

    def key_list(self, keys: NDArray[np.uint64]) -> list[int]:
        return list(keys.ravel().tolist())

    def pages(self, bundle: Bundle) -> Iterator[bytes]:
        rows, step = bundle.map(self.name), _RECORDS_PER_PAGE * self._row_bytes
        return (rows[start : start + step] for start in range(0, len(rows), step))


class _ByDigest(Store):
    """Records by the digests of a vocabulary, whose sorted order is cut into pages by the first word's value.

    A page is a uint32 count, the digests, count + 1 uint32 bounds of the records in the page, and the records.
    """

    def __init__(self, name: str, number: int, manifest: Manifest, index: str, table: str | None) -> None:
        super().__init__(name, number, manifest.count(index), table)
        self.key_words, self.key_limit = 2, NO_KEY
        self._index = index
        self._page_span = (2**64 - 1) // self.page_count + 1

    def pages_of(self, keys: Sequence[bytes]) -> list[int]:
        return [int.from_bytes(digest[:8], "little") // self._page_span for digest in keys]

    def record(self, page: bytes, key: bytes) -> bytes | None:
        bounds = 4 + _DIGEST * int.from_bytes(page[:4], "little")
        if bounds + 4 > len(page):
            return None
        if (at := page.find(key, 4, bounds)) < 0:
            return self.absent
        start, end = struct.unpack_from("<II", page, bounds + (at - 4) // _DIGEST * 4)
        return page[start:end] if end <= len(page) else None

    def keys_in(self, number: int, page: bytes) -> Sequence[bytes]:
        return [page[4 + _DIGEST * at : 4 + _DIGEST * (at + 1)] for at in range(int.from_bytes(page[:4], "little"))]

    def key_array(self, keys: Sequence[bytes]) -> NDArray[np.uint64]:
        return np.frombuffer(bytearray().join(keys), np.uint64).reshape(-1, 2)

    def key_list(self, keys: NDArray[np.uint64]) -> list[bytes]:
        return list(keys.view(f"V{_DIGEST}").ravel().tolist())

    def pages(self, bundle: Bundle) -> Iterator[bytes]:
        index, records_at = bundle.vocabulary(self._index), self._reader(bundle)
        for first in range(0, self.page_count, _CHUNK):
            numbers = range(first, min(first + _CHUNK, self.page_count) + 1)
            edges = [self._first_of_page(index[0], number) for number in numbers]
            part = index[:, edges[0] : edges[-1]]
            digests, records = part[:2].T.tobytes(), records_at(part[2].tolist())
            for start, end in pairwise(edge - edges[0] for edge in edges):
                count = end - start
                bounds = accumulate(map(len, records[start:end]), initial=8 + (_DIGEST + 4) * count)
                head = struct.pack(
                    f"<I{_DIGEST * count}s{count + 1}I", count, digests[_DIGEST * start : _DIGEST * end], *bounds
                )
                yield head + b"".join(records[start:end])

    def _first_of_page(self, words: NDArray[np.uint64], number: int) -> int:
        lowest = number * self._page_span
        return int(words.searchsorted(np.uint64(lowest))) if lowest < 2**64 else len(words)

    @abstractmethod
    def _reader(self, bundle: Bundle) -> Callable[[list[int]], list[bytes]]:
        """From the vocabulary's third words to the records."""


class VocabularyRows(_ByDigest):
    """A table joined to a vocabulary, so that one trip finds an id's row. A record is an int64 number, then the row."""

    def __init__(self, number: int, manifest: Manifest, table: str, vocabulary: str) -> None:
        super().__init__(f"table/{table}/by/{vocabulary}", number, manifest, f"vocabulary/{vocabulary}", table)
        self.absent = (-1).to_bytes(8, "little", signed=True) + bytes(4 * manifest.features.tables[table].width)
        self.record_type = np.dtype(f"V{len(self.absent)}")

    def _reader(self, bundle: Bundle) -> Callable[[list[int]], list[bytes]]:
        table = bundle.table(str(self.table))
        return lambda numbers: [number.to_bytes(8, "little") + table[number].tobytes() for number in numbers]


class CatalogueEntries(_ByDigest):
    """A record is an item's JSON line."""

    def __init__(self, number: int, manifest: Manifest) -> None:
        super().__init__(CATALOGUE, number, manifest, "catalogue_index", None)
        self.record_type, self.absent = np.dtype(object), b"null"

    def _reader(self, bundle: Bundle) -> Callable[[list[int]], list[bytes]]:
        lines = bundle.map(CATALOGUE)
        return lambda starts: [lines[start : lines.find(b"\n", start)] for start in starts]


def stores_of(manifest: Manifest, tables: Collection[str]) -> dict[str | None, Store]:
    """The store of each feature that reads one of `tables`, and under None the catalogue's."""
    features = manifest.features
    spaces: dict[str, Store] = {}
    stores: dict[str | None, Store] = {None: CatalogueEntries(0, manifest)} if features.catalogue else {}

    def create(feature: IdFeature, number: int) -> Store:
        if feature.coding.kind == "vocabulary":
            return VocabularyRows(number, manifest, feature.table, feature.coding.name)
        table = features.tables[feature.table]
        return NumberedRows(number, feature.table, table.rows, table.width)

    for feature in features.id_features:  # All are numbered, so that the keys don't depend on `tables`.
        store = create(feature, len(spaces) + 1)
        store = spaces.setdefault(store.name, store)
        if feature.table in tables:
            stores[feature.name] = store
    return stores


def large_tables(manifest: Manifest, min_rows: int = MIN_ROWS) -> list[str]:
    return [name for name, table in manifest.features.tables.items() if table.rows > min_rows]
