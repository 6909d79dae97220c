"""Turning a request's ids and numbers into the engine's jobs, by the feature description's rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.features import DenseFeature, Features, History, IdFeature, MultiIdFeature
from dinserve.job import COUNT, ENTRY_EXTRAS, POSITION, Job
from dinserve.kernels.rows import MAX, MEAN, SUM, pool
from dinserve.request import Request
from dinserve.tables import Rows, Tables
from dinserve.vocabulary import Id

_METHODS = {"sum": SUM, "mean": MEAN, "max": MAX}


@dataclass(slots=True)
class Assembled:
    count: int
    jobs: list[Job] = field(default_factory=list)
    order: Ints | None = None
    """The request's position of each of the jobs' candidates. None if it is the order sent."""
    unknown: dict[str, list[Id]] = field(default_factory=dict)
    degraded: dict[str, list[int]] = field(default_factory=dict)

    def degrade(self, reason: str, positions: Iterable[int], shared: bool) -> None:
        """`shared` says that the value at fault stands for every candidate."""
        if affected := set(positions):
            affected.update(range(self.count) if shared else self.degraded.get(reason, ()))
            self.degraded[reason] = sorted(affected)


def ids_of(feature: IdFeature, request: Request) -> list[Id]:
    column = request.columns[feature.name]
    return list(chain.from_iterable(filter(None, column))) if feature.kind != "id" else column


class _HistoryRules:
    def __init__(self, history: History, features: Features, tables: Tables) -> None:
        self.history = history
        self._names = [feature.name for feature in history.features]
        self._padding = np.concatenate([tables.padding(feature) for feature in history.features])
        self._extras = np.ones((history.max_length, ENTRY_EXTRAS), np.float32)
        self._extras[:, POSITION] = np.arange(history.max_length)
        units = [unit for unit in features.attention if unit.history == history.name]
        self._softmax_interests = [features.columns[unit.name] for unit in units if unit.softmax]

    def attended(self, rows: Mapping[str, Rows], length: int | None, inputs: Floats) -> Floats:
        """The entries to attend among the first `length` positions. With none, writes the interests."""
        history = self.history
        parts = [rows[name].vectors for name in self._names]
        sent = len(parts[0])
        entries = everything = np.concatenate((*parts, self._extras[:sent]), axis=1)
        if length is None:
            length = sent if history.attends == "sent" else history.max_length
        if history.masked_by:
            real = np.logical_and.reduce([rows[name].numbers[:length] != 0 for name in history.masked_by])
            entries = entries[:length][real]
        elif length < sent:
            entries = entries[:length]
        elif length > sent < history.max_length:
            entries = np.vstack((entries, np.append(self._padding, self._extras[sent])))
            entries[-1, COUNT] = min(length, history.max_length) - sent
        if not len(entries):
            total = everything[:, :-ENTRY_EXTRAS].sum(axis=0) + self._padding * (history.max_length - sent)
            for columns in self._softmax_interests:
                inputs[:, columns] = total / history.max_length
        return entries


class Assembler:
    def __init__(self, features: Features, tables: Tables) -> None:
        self._features = features
        self._inputs = [(feature, features.columns[feature.name]) for feature in features.inputs]
        self._histories = [_HistoryRules(history, features, tables) for history in features.histories]
        self._padding = {each.name: tables.padding(each) for each in features.inputs if each.kind == "multi_id"}
        self._length_features = [each.length_from for each in features.histories if each.length_from]

    def __call__(self, request: Request, rows: Mapping[str, Rows]) -> Assembled:
        """`rows` has the look-up of `ids_of` each id feature."""
        result = Assembled(request.count)
        inputs = np.zeros((request.count, self._features.input_width), np.float32)
        for feature, columns in self._inputs:
            values = request.columns[feature.name]
            if feature.kind == "id":
                found = rows[feature.name]
                inputs[:, columns] = found.vectors
                if found.absent:
                    nulls = _list_unknown(result, feature.name, values, found.absent)
                    result.degrade(f"null:{feature.name}", nulls, len(values) == 1)
            elif feature.kind == "dense":
                inputs[:, columns] = _dense(result, feature, values)
            else:
                inputs[:, columns] = self._pooled(result, feature, request, rows[feature.name])

        for feature in self._features.history_features:
            if absent := rows[feature.name].absent:
                nulls = _list_unknown(result, feature.name, request.columns[feature.name], absent)
                result.degrade(f"null:{feature.name}", nulls[:1] and [0], shared=True)
        for name in request.null_lists:
            result.degrade(f"null:{name}", [0], shared=True)

        if self._length_features:
            self._split_by_length(result, request, rows, inputs)
        else:
            result.jobs.append(Job(inputs, tuple([each.attended(rows, None, inputs) for each in self._histories])))
        return result

    def _pooled(self, result: Assembled, feature: MultiIdFeature, request: Request, found: Rows) -> Floats:
        lists = request.columns[feature.name]
        lengths = _lengths(lists)
        padded_length = feature.max_length if feature.pools == "padded" else 0
        pooled, counts = pool(
            found.vectors, found.numbers, lengths, _METHODS[feature.pooling], feature.pools == "nonzero",
            self._padding[feature.name], padded_length,
        )  # fmt: skip
        nulls = [position for position, ids in enumerate(lists) if ids is None]
        if found.absent:
            within = _list_unknown(result, feature.name, ids_of(feature, request), found.absent)
            nulls += np.searchsorted(lengths.cumsum(), within, side="right").tolist()
        result.degrade(f"null:{feature.name}", nulls, len(lists) == 1)
        if feature.pooling == "max":
            result.degrade(f"empty:{feature.name}", np.flatnonzero(counts == 0).tolist(), len(lists) == 1)
        return pooled

    def _split_by_length(self, result: Assembled, request: Request, rows: Mapping[str, Rows], inputs: Floats) -> None:
        """Where a candidate's own list says how much history it attends, equal lengths make one job."""
        lengths = [_lengths(request.columns[name]).tolist() for name in self._length_features]
        groups: dict[tuple[int, ...], list[int]] = {}
        for position, key in enumerate(zip(*(each * (request.count // len(each)) for each in lengths), strict=True)):
            groups.setdefault(key, []).append(position)
        for key, positions in groups.items():
            part, by_name = inputs[positions], dict(zip(self._length_features, key, strict=True))
            histories = [
                rules.attended(rows, by_name.get(rules.history.length_from or ""), part) for rules in self._histories
            ]
            result.jobs.append(Job(part, tuple(histories)))
        result.order = np.fromiter(chain.from_iterable(groups.values()), np.int64)


def _lengths(lists: list[list[Id] | None]) -> Ints:
    return np.array([len(ids or ()) for ids in lists], np.int64)


def _list_unknown(result: Assembled, name: str, ids: Sequence[Id], absent: Sequence[int]) -> list[int]:
    """Note each unknown id once, and return the positions of the nulls."""
    if unknown := {str(ids[position]): ids[position] for position in absent if ids[position] is not None}:
        result.unknown[name] = list(unknown.values())
    return [position for position in absent if ids[position] is None]


def _dense(result: Assembled, feature: DenseFeature, values: list[Any]) -> Floats:
    if feature.width > 1 and None in values:
        values = [[None] * feature.width if vector is None else vector for vector in values]
    numbers = np.array(values, np.float32).reshape(len(values), feature.width)
    if feature.width > 1 or None in values:
        nulls = np.isnan(numbers)  # Validation lets no NaN in, so each was a null.
        numbers[nulls] = feature.fill
        result.degrade(f"null:{feature.name}", np.nonzero(nulls)[0].tolist(), len(values) == 1)
    return numbers
