"""Turning a request's ids and numbers into the engine's jobs, by the feature description's rules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Feature, Features, IdFeature, MultiIdFeature
from dinserve.bundle.job import NO_USER, Job
from dinserve.bundle.layout import Layout
from dinserve.request.parsing import Request
from dinserve.rows.tables import Rows
from dinserve.rows.vocabulary import Id
from dinserve.scoring.dense import dense_values
from dinserve.scoring.derived_inputs import check_same_length, lengths_by_candidate
from dinserve.scoring.histories import AttendedHistory, PaddedHistory, PaddingJudge
from dinserve.scoring.oddities import range_checks
from dinserve.scoring.pooling import list_lengths, padded_lists, pooled_rows
from dinserve.scoring.reply_notes import Notes


@dataclass(slots=True)
class Assembled:
    jobs: list[Job]
    order: Ints | None = None
    """The request's position of each of the jobs' candidates. None if it is the order sent."""


def ids_of(feature: Feature, request: Request) -> list[Id]:
    column = request.columns[feature.name]
    return list(chain.from_iterable(filter(None, column))) if feature.kind != "id" else column


class _Side:
    """The inputs of one kind of row, each with its columns."""

    def __init__(self, features: Features, columns: Mapping[str, slice]) -> None:
        placed: list[tuple[Feature, slice]] = [
            (each, columns[each.name]) for each in features.inputs if each.name in columns
        ]
        self._ids = {each[0].name: each for each in placed if isinstance(each[0], IdFeature)}
        self._numbers = [each for each in placed if each[0].kind == "dense"]

    def to_write(self, rows: Mapping[str, Rows]) -> list[tuple[Feature, slice]]:
        return [self._ids[name] for name in rows if name in self._ids] + self._numbers


class Assembler:
    def __init__(self, features: Features, padding: Mapping[str, Floats]) -> None:
        """`padding` is each table's row 0."""
        self._features = features
        self._padding = padding
        layout, histories = Layout.of(features), features.histories
        self._input_width = layout.input_width
        self._inputs, self._user_inputs = _Side(features, layout.candidate), _Side(features, layout.user)
        self._judges = [PaddingJudge(each, features) for each in histories]
        self._attended = [AttendedHistory(each, features, layout, padding) for each in histories if not features.graph]
        self._padded = [PaddedHistory(each, layout, padding) for each in histories if features.graph]
        self._blank_user = np.zeros((1, layout.user_width), np.float32)
        for history in self._padded:
            history.pad(self._blank_user[0])
        self._length_features = [each.history.length_from for each in self._attended if each.history.length_from]
        self._needs_one_user = bool(features.graph and features.graph.units)
        self._maps = [each.name for each in features.inputs if each.kind == "map"]
        self._range_checks = range_checks(features)
        self._max_pooled = [
            (each.name, span) for each in features.id_features for span in features.tables[each.table].max_pooled
        ]

    def blank(self, candidates: int) -> tuple[Floats, Floats]:
        """A request's `inputs` and `user`, before any of its values are in them."""
        user = self._blank_user.copy() if self._blank_user.size else NO_USER
        return np.zeros((candidates, self._input_width), np.float32), user

    def __call__(
        self, request: Request, rows: Mapping[str, Rows], notes: Notes, inputs: Floats, user: Floats
    ) -> Assembled:
        """`rows` has the look-up of `ids_of` each id feature, but for those that are already in the two arrays."""
        for group in self._features.equally_long:
            check_same_length(self._features, request, group)
        for name, found in rows.items():
            if found.absent or found.unavailable:
                _note_stand_ins(notes, self._features.by_name[name], request, found)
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
            for judge in self._judges:
                if padding := request.padded.get(judge.history.name):
                    judge.judge(request, padding, rows, notes)

        for each, columns in self._inputs.to_write(rows):
            inputs[:, columns] = self._values(each, request, rows, notes)
        if user.size:
            user = self._user(request, rows, notes, user)
        if self._length_features:
            return self._split_by_length(request, rows, Job(inputs, (), user))
        if len(user) > 1 and self._needs_one_user:
            groups = _groups(map(np.ndarray.tobytes, user))
            return _in_groups([Job(inputs[places], (), user[places[:1]]) for places in groups.values()], groups)
        histories = tuple([each.attended(request, rows, None, inputs) for each in self._attended])
        return Assembled([Job(inputs, histories, user)])

    def _values(self, feature: Feature, request: Request, rows: Mapping[str, Rows], notes: Notes) -> Floats:
        """A row for each candidate, or one for all."""
        if feature.kind == "id":
            found = rows[feature.name]
            if feature.numbered:
                return np.concatenate((found.vectors, found.numbers[:, None]), axis=1, dtype=np.float32)
            return found.vectors
        if feature.kind == "dense":
            return dense_values(feature, request.columns[feature.name], notes)
        assert isinstance(feature, MultiIdFeature)
        found, padding = rows[feature.name], self._padding[feature.table]
        if feature.pooling == "none":
            is_counted = feature.name in self._features.lengths_of.values()
            return padded_lists(feature, request, found, padding, is_counted, notes)
        return pooled_rows(feature, request, found, padding, notes)

    def _user(self, request: Request, rows: Mapping[str, Rows], notes: Notes, user: Floats) -> Floats:
        """One row, unless the candidates' differ."""
        for history in self._padded:
            history.write(request, rows, notes, user[0])
        for each, columns in self._user_inputs.to_write(rows):
            values = self._values(each, request, rows, notes)
            if len(values) > len(user):
                if (values == values[0]).all():
                    values = values[0]
                else:
                    user = user.repeat(len(values), axis=0)
            user[:, columns] = values
        return user

    def _split_by_length(self, request: Request, rows: Mapping[str, Rows], whole: Job) -> Assembled:
        """Where a candidate's own list says how much history it attends, equal lengths make one job."""
        lengths = [lengths_by_candidate(self._features, request, name) for name in self._length_features]
        jobs, groups = [], _groups(zip(*lengths, strict=True))
        for key, positions in groups.items():
            part, by_name = whole.part(positions), dict(zip(self._length_features, key, strict=True))
            histories = [
                each.attended(request, rows, by_name.get(each.history.length_from or ""), part.inputs)
                for each in self._attended
            ]
            jobs.append(part._replace(histories=tuple(histories)))
        return _in_groups(jobs, groups)


def _groups[Key](keys: Iterable[Key]) -> dict[Key, list[int]]:
    """The positions of each key."""
    groups: dict[Key, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return groups


def _in_groups(jobs: list[Job], groups: Mapping[Any, list[int]]) -> Assembled:
    return Assembled(jobs, np.fromiter(chain.from_iterable(groups.values()), np.int64))


def _note_stand_ins(notes: Notes, feature: Feature, request: Request, found: Rows) -> None:
    ids = ids_of(feature, request)
    notes.add_unknown(feature.name, [ids[position] for position in found.absent])
    nulls = [position for position in found.absent if ids[position] is None]
    for reason, positions in (("null", nulls), ("unavailable", found.unavailable)):
        if positions and feature.kind != "id":
            positions = np.searchsorted(
                list_lengths(request.columns[feature.name]).cumsum(), positions, "right"
            ).tolist()
        notes.degrade(reason, feature.name, positions)
