"""The item catalogue as a bundle stores it.

One file has a JSON line for each item, with its attributes' values in the description's order. The other is a
vocabulary from each item's id to where its line starts.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import orjson

from dinserve.bundle import Bundle
from dinserve.kernels.rows import json_array
from dinserve.vocabulary import Id, VocabularyArray, build_vocabulary, find_rows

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
    def __init__(self, bundle: Bundle) -> None:
        self._lines = np.frombuffer(bundle.map("catalogue"), np.uint8)
        self._index = bundle.vocabulary("catalogue_index")

    def entries(self, ids: Sequence[Id]) -> list[Entry | None]:
        """None for null and for an item that isn't there."""
        entries: list[Entry | None] = orjson.loads(json_array(self._lines, find_rows(self._index, ids)).data)
        return entries
