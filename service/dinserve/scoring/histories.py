"""A request's histories as the engine takes them: a DIN's attended entries, or an own graph's padded lists."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats
from dinserve.bundle.features import Features, History
from dinserve.bundle.job import COUNT, ENTRY_EXTRAS, POSITION
from dinserve.bundle.layout import Layout
from dinserve.errors import InvalidRequest
from dinserve.request.parsing import Request
from dinserve.request.sent_padding import NO_ID, SentPadding
from dinserve.rows.tables import Rows
from dinserve.scoring.dense import dense_values, sent_time_inputs
from dinserve.scoring.reply_notes import Notes


class PaddingJudge:
    """For a history that a caller seems to have padded."""

    def __init__(self, history: History, features: Features) -> None:
        self.history, names = history, [feature.name for feature in history.features]
        counts_entries = history.times or not set(names).isdisjoint(features.lengths_of.values())
        self._ignores_side = history.attends == "padded" and not features.graph
        self._hides_padding = not counts_entries and (
            features.graph or names[0] in history.masked_by or history.attends == "padded" or history.length_from
        )

    def judge(self, request: Request, padding: SentPadding, rows: Mapping[str, Rows], notes: Notes) -> None:
        """It is refused if it can't be a real id, flagged if it can, and let be if the model takes it for padding."""
        history, name = self.history, self.history.features[0].name
        ids = request.columns[name]
        if padding.filler not in ids:  # It was cut off.
            return
        place = ids.index(padding.filler)
        if (
            self._hides_padding
            and rows[name].numbers[place] == 0
            and request.sent_lengths[history.name] <= history.max_length
            and (padding.side == history.padding or padding.entries == len(ids) or self._ignores_side)
        ):
            return
        if padding.entries > 1 and padding.filler in NO_ID and place in rows[name].absent:
            message = f"padded on the {padding.side} with {padding.entries} of {padding.filler!r}, which is no id"
            raise InvalidRequest(f"{message} of this model; expected only the real entries", f"history.{name}")
        notes.degrade_all(f"padded:{name}")


class PaddedHistory:
    """For a model's own graph, which has the history in its user row."""

    def __init__(self, history: History, layout: Layout, padding: Mapping[str, Floats]) -> None:
        self._history, self._starts = history, {name: span.start for name, span in layout.user.items()}
        self._padding = [padding[feature.table] for feature in history.features]

    def pad(self, row: Floats) -> None:
        """Makes a row of zeros that of a user with no entries."""
        for feature, padding in zip(self._history.features, self._padding, strict=True):
            _put(row, self._starts[feature.name], 0, np.tile(padding, (self._history.max_length, 1)))

    def write(self, request: Request, rows: Mapping[str, Rows], notes: Notes, row: Floats) -> None:
        """Into a row that is already padded."""
        history = self._history
        first = history.first_position(len(rows[history.features[0].name].numbers))
        for feature in history.features:
            found, start = rows[feature.name], self._starts[feature.name]
            _put(row, start, first, found.vectors)
            if feature.numbered:
                _put(row, start + history.max_length * found.vectors.shape[1], first, found.numbers[:, None])
        for each in history.numbers:
            _put(row, self._starts[each.name], first, dense_values(each, request.columns[each.name], notes))
        if history.times:
            for name, values in sent_time_inputs(history.times, request).items():
                _put(row, self._starts[name], first, values[:, None])


def _put(row: Floats, start: int, position: int, entries: NDArray[Any]) -> None:
    """From `position` on, in the padded list that begins at column `start`."""
    start += position * entries.shape[1]
    row[start : start + entries.size] = entries.ravel()


class AttendedHistory:
    """For a DIN, whose masks the server applies."""

    def __init__(self, history: History, features: Features, layout: Layout, padding: Mapping[str, Floats]) -> None:
        self.history = history
        self._names = [feature.name for feature in history.features]
        self._padding = np.concatenate([padding[feature.table] for feature in history.features])
        self._no_age = [0.0] * bool(history.times)
        self._extras = np.ones((history.max_length, ENTRY_EXTRAS), np.float32)
        self._extras[:, POSITION] = np.arange(history.max_length)
        units = [unit for unit in features.attention if unit.history == history.name]
        self._softmax_interests = [layout.candidate[unit.name] for unit in units if unit.softmax]
        self._attends_what_was_sent = history.reads_what_was_sent

    def attended(self, request: Request, rows: Mapping[str, Rows], length: int | None, inputs: Floats) -> Floats:
        """The entries to attend among the first `length` positions. With none, writes the interests."""
        history = self.history
        parts = [rows[name].vectors for name in self._names]
        sent = len(parts[0])
        if history.times:
            parts.append(sent_time_inputs(history.times, request)[history.times.name][:, None])
        first = 0 if self._attends_what_was_sent else history.first_position(sent)
        entries = everything = np.concatenate((*parts, self._extras[first : first + sent]), axis=1)
        if not self._attends_what_was_sent:
            entries = self._masked(everything, rows, first, length)
        if not len(entries):
            total = everything[:, : len(self._padding)].sum(axis=0) + self._padding * (history.max_length - sent)
            for columns in self._softmax_interests:
                inputs[:, columns] = total / history.max_length
        return entries

    def _masked(self, entries: Floats, rows: Mapping[str, Rows], first: int, length: int | None) -> Floats:
        """Those of the entries, which start at position `first`, that are attended, and the padding that is."""
        history, sent = self.history, len(entries)
        read, paddings = history.extent(sent, length)
        entries = entries[:read]
        if history.masked_by:
            real = np.logical_and.reduce([rows[name].numbers[: len(entries)] != 0 for name in history.masked_by])
            entries = entries[real]
        elif paddings:
            padding = np.r_[self._padding, self._no_age, self._extras[0 if first else sent]].astype(np.float32)
            padding[COUNT] = paddings
            entries = np.vstack((entries, padding))
        return entries
