"""The item catalogue as a bundle stores it.

One file has a JSON line for each item, with its attributes' values in the description's order. The other is a
vocabulary from each item's id to where its line starts.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np
import orjson

from dinserve.arrays import Ints
from dinserve.bundle.reader import Bundle
from dinserve.kernels.rows import json_array
from dinserve.rows.vocabulary import Id, VocabularyArray, build_vocabulary, find_rows

Entry = list[Any]


def storable(value: Any) -> Any:
    """JSON keys are text, and orjson reads integers past 64 bits as floats. An id's text is the same id."""
    if isinstance(value, dict):
        return {str(key): storable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [each if type(each) is float else storable(each) for each in value]
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


def build_catalogue(entries: Mapping[int | str, Entry]) -> tuple[bytes, VocabularyArray]:
    lines = [orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE) for entry in entries.values()]
    return b"".join(lines), build_vocabulary(dict(zip(entries, accumulate(map(len, lines), initial=0), strict=False)))


class CatalogueFiles:
    def __init__(self, lines: Any, index: Any) -> None:
        """Each is its file's content."""
        self._lines, self._index = np.frombuffer(lines, np.uint8), np.frombuffer(index, np.uint64).reshape(3, -1)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        return cls(bundle.contents("catalogue"), bundle.contents("catalogue_index"))

    def entries(self, ids: Sequence[Id]) -> list[Entry | None]:
        """None for null and for an item that isn't there."""
        return self._starting_at(find_rows(self._index, ids))

    def shared_with(self, other: Self, most: int) -> tuple[list[tuple[Entry | None, Entry | None]], float]:
        """A random sample of the items that both have, and their share of the smaller catalogue."""
        _, *places = np.intersect1d(self._index[0], other._index[0], return_indices=True)
        both = (
            each._starting_at(each._index[2, own[:most]].astype(np.int64))
            for each, own in zip((self, other), places, strict=True)
        )
        return list(zip(*both, strict=True)), len(places[0]) / min(self._index.shape[1], other._index.shape[1])

    def _starting_at(self, starts: Ints) -> list[Entry | None]:
        entries: list[Entry | None] = orjson.loads(json_array(self._lines, starts).data)
        return entries
