"""Turning a request's ids and numbers into the engine's jobs, by the feature description's rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Features, History, IdFeature, MultiIdFeature
from dinserve.bundle.job import COUNT, ENTRY_EXTRAS, POSITION, Job
from dinserve.errors import InvalidRequest
from dinserve.request.parsing import Request
from dinserve.request.sent_padding import NO_ID, SentPadding
from dinserve.rows.tables import Rows
from dinserve.rows.vocabulary import Id
from dinserve.scoring.dense import ages, dense_values
from dinserve.scoring.derived_inputs import check_same_length, lengths_by_candidate
from dinserve.scoring.oddities import range_checks
from dinserve.scoring.pooling import list_lengths, pooled_rows
from dinserve.scoring.reply_notes import Notes


@dataclass(slots=True)
class Assembled:
    jobs: list[Job]
    order: Ints | None = None
    """The request's position of each of the jobs' candidates. None if it is the order sent."""


def ids_of(feature: IdFeature, request: Request) -> list[Id]:
    column = request.columns[feature.name]
    return list(chain.from_iterable(filter(None, column))) if feature.kind != "id" else column


class _HistoryRules:
    def __init__(self, history: History, features: Features, padding: Mapping[str, Floats]) -> None:
        self.history = history
        self._names = [feature.name for feature in history.features]
        self._padding = np.concatenate([padding[feature.table] for feature in history.features])
        self._no_age = [0.0] * bool(history.times)
        self._extras = np.ones((history.max_length, ENTRY_EXTRAS), np.float32)
        self._extras[:, POSITION] = np.arange(history.max_length)
        units = [unit for unit in features.attention if unit.history == history.name]
        self._softmax_interests = [features.columns[unit.name] for unit in units if unit.softmax]
        self._attends_what_was_sent = history.reads_what_was_sent
        counts_entries = history.times or not set(self._names).isdisjoint(features.lengths_of.values())
        self._hides_padding = not counts_entries and (
            self._names[0] in history.masked_by or history.attends == "padded" or history.length_from
        )

    def judge_padding(self, request: Request, padding: SentPadding, rows: Mapping[str, Rows], notes: Notes) -> None:
        """It is refused if it can't be a real id, flagged if it can, and let be if the model takes it for padding."""
        history, name = self.history, self._names[0]
        ids = request.columns[name]
        if padding.filler not in ids:  # It was cut off.
            return
        place = ids.index(padding.filler)
        if (
            self._hides_padding
            and rows[name].numbers[place] == 0
            and request.sent_lengths[history.name] <= history.max_length
            and (padding.side == history.padding or padding.entries == len(ids) or history.attends == "padded")
        ):
            return
        if padding.entries > 1 and padding.filler in NO_ID and place in rows[name].absent:
            message = f"padded on the {padding.side} with {padding.entries} of {padding.filler!r}, which is no id"
            raise InvalidRequest(f"{message} of this model; expected only the real entries", f"history.{name}")
        notes.degrade_all(f"padded:{name}")

    def attended(self, request: Request, rows: Mapping[str, Rows], length: int | None, inputs: Floats) -> Floats:
        """The entries to attend among the first `length` positions. With none, writes the interests."""
        history = self.history
        parts = [rows[name].vectors for name in self._names]
        sent = len(parts[0])
        if history.times:
            parts.append(ages(history.times, request))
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


class Assembler:
    def __init__(self, features: Features, padding: Mapping[str, Floats]) -> None:
        """`padding` is each table's row 0."""
        self._features = features
        self._padding = padding
        self._inputs = [(feature, features.columns[feature.name]) for feature in features.inputs]
        self._histories = [_HistoryRules(history, features, padding) for history in features.histories]
        self._length_features = [each.length_from for each in features.histories if each.length_from]
        self._maps = [each.name for each in features.inputs if each.kind == "map"]
        self._range_checks = range_checks(features)
        self._max_pooled = [
            (each.name, span) for each in features.id_features for span in features.tables[each.table].max_pooled
        ]

    def __call__(self, request: Request, rows: Mapping[str, Rows], notes: Notes) -> Assembled:
        """`rows` has the look-up of `ids_of` each id feature."""
        for group in self._features.equally_long:
            check_same_length(self._features, request, group)
        for feature in self._features.id_features:
            if (found := rows[feature.name]).absent or found.unavailable:
                _note_stand_ins(notes, feature, request, found)
        for name, (start, stop) in self._max_pooled:
            empty = np.flatnonzero(~rows[name].vectors[:, start:stop].any(axis=1)).tolist()
            notes.degrade("empty", name, set(empty).difference(rows[name].absent))
        for name in self._maps:
            notes.degrade("null", name, [place for place, each in enumerate(request.columns[name]) if each is None])
        for label in request.doubts:
            notes.degrade_all(label)
        for check in self._range_checks:
            check.note(request, notes)
        if request.padded:
            for rules in self._histories:
                if padding := request.padded.get(rules.history.name):
                    rules.judge_padding(request, padding, rows, notes)

        inputs = np.zeros((request.count, self._features.input_width), np.float32)
        for each, columns in self._inputs:
            if each.kind == "id":
                inputs[:, columns] = rows[each.name].vectors
            elif each.kind == "dense":
                inputs[:, columns] = dense_values(each, request.columns[each.name], notes)
            elif isinstance(each, MultiIdFeature):
                inputs[:, columns] = pooled_rows(each, request, rows[each.name], self._padding[each.table], notes)
        if self._length_features:
            return self._split_by_length(request, rows, inputs)
        return Assembled(
            [Job(inputs, tuple([rules.attended(request, rows, None, inputs) for rules in self._histories]))]
        )

    def _split_by_length(self, request: Request, rows: Mapping[str, Rows], inputs: Floats) -> Assembled:
        """Where a candidate's own list says how much history it attends, equal lengths make one job."""
        lengths = [lengths_by_candidate(self._features, request, name) for name in self._length_features]
        groups: dict[tuple[int, ...], list[int]] = {}
        for position, key in enumerate(zip(*lengths, strict=True)):
            groups.setdefault(key, []).append(position)
        jobs = []
        for key, positions in groups.items():
            part, by_name = inputs[positions], dict(zip(self._length_features, key, strict=True))
            histories = [
                rules.attended(request, rows, by_name.get(rules.history.length_from or ""), part)
                for rules in self._histories
            ]
            jobs.append(Job(part, tuple(histories)))
        return Assembled(jobs, np.fromiter(chain.from_iterable(groups.values()), np.int64))


def _note_stand_ins(notes: Notes, feature: IdFeature, request: Request, found: Rows) -> None:
    ids = ids_of(feature, request)
    notes.add_unknown(feature.name, [ids[position] for position in found.absent])
    nulls = [position for position in found.absent if ids[position] is None]
    for reason, positions in (("null", nulls), ("unavailable", found.unavailable)):
        if positions and feature.kind != "id":
            positions = np.searchsorted(
                list_lengths(request.columns[feature.name]).cumsum(), positions, "right"
            ).tolist()
        notes.degrade(reason, feature.name, positions)
