"""Looking up all of a request's single ids in one call, which writes their rows straight into its job.

A ranker has tens of such features, and a look-up and a copy for each would cost more than its network does.
"""

from array import array
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.features import Features
from dinserve.bundle.layout import Layout
from dinserve.kernels.rows import gather_into
from dinserve.rows.row_source import Source
from dinserve.rows.tables import Rows, ids_are_numbers


class DirectRows:
    def __init__(self, features: Features, source: Source) -> None:
        layout, self._tables = Layout.of(features), source.tables
        self._features = [
            each
            for each in features.inputs
            if each.kind == "id"
            and source.reads_from_files(each)
            and not (each.numbered or features.tables[each.table].max_pooled)
        ]
        self._names = [(each.name, ids_are_numbers(each, features.tables[each.table]), each) for each in self._features]
        places, columns = [], layout.candidate | layout.user
        for each in self._features:
            table = self._tables[each.table]  # `_tables` keeps it at this address.
            places.append((table.ctypes.data, *table.shape, each.name in layout.user, columns[each.name].start))
        self._places = np.array(places, np.int64).reshape(-1, 5)

    def write(self, ids: dict[str, list[Any]], inputs: Floats, user: Floats) -> dict[str, Rows]:
        """Takes its features out of `ids`, and returns the look-ups of those that it couldn't write.

        Those have an id that is null or unknown, or are the user's and have several ids.
        """
        if not self._features:
            return {}
        numbers, ends = array("q"), array("q")
        for name, are_numbers, feature in self._names:
            column = ids.pop(name)
            try:
                if are_numbers:
                    numbers.fromlist(column)
            except (TypeError, OverflowError):
                are_numbers = False
            if not are_numbers:
                numbers.frombytes(self._tables.numbers(feature, column).tobytes())
            ends.append(len(numbers))
        all_numbers = np.frombuffer(numbers, np.int64)
        rows = {}
        for index in gather_into(self._places, all_numbers, np.frombuffer(ends, np.int64), inputs, user).tolist():
            feature, start = self._features[index], ends[index - 1] if index else 0
            rows[feature.name] = self._tables.rows_at(feature, all_numbers[start : ends[index]])
        return rows
