"""A table or a request log as the requests to score, with what it says of their candidates."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from dinexport.offline.labels import default_columns, label_columns, logged_labels
from dinexport.offline.logged_requests import Candidates, Record, Whose, cell_text, records_in
from dinexport.offline.periods import EmptyPeriod, Summaries, in_period
from dinexport.tables import joined
from dinexport.tables.cells import as_flags, as_ids, as_weights, refuse
from dinexport.tables.columns import plain
from dinexport.tables.table_file import about, read_every_row
from dinexport.tables.table_requests import columns_for, table_requests
from dinexport.tables.times import SECOND, as_times
from dinserve.arrays import Ints
from dinserve.bundle.features import Features
from dinserve.errors import DinserveError, TableError

log = logging.getLogger(__name__)


class Choices(NamedTuple):
    """The flags that say how to read a file."""

    label: Sequence[str] = ()
    group: str | None = None
    weight: str | None = None
    """An empty one says that no weights count."""
    keep: Sequence[str] = ()
    data: Path | None = None
    since: str | None = None
    until: str | None = None
    model: str | None = None
    bundle: Path | None = None
    """With `model`, it says whose records to read in a log of several models."""

    def refuse(self, kind: str, *names: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise DinserveError(f"--{given[0]} isn't for {kind}")


class Question(NamedTuple):
    place: str
    candidates: int
    body: bytes | dict[str, Any] | None
    rows: range = range(0)
    """Of a table. Empty ones have no body."""
    last_update: int | None = None
    model_version: str | None = None
    scores: Any = None
    outputs: Any = None
    """Like the three before, what a request log says of the reply."""


class Questions(NamedTuple):
    """Each series has a value for each candidate, in the order that they are asked."""

    each: Iterable[Question]
    candidates: int
    labels: dict[int, pl.Series]
    weights: dict[int, pl.Series]
    """Both by the output's place."""
    groups: pl.Series | None
    carried: list[pl.Series]
    """For the output."""
    places: pl.Series | None = None
    """What the output is sorted by, if not by that order."""
    counted: pl.Series | None = None
    """Whose labels count, if not everyone's."""
    requests: pl.Series | None = None
    """Which of a caller's requests each was in, if the file says."""
    has_user_keys: bool = False
    """Then its histories may be what a server made of stored events, for the version that answered."""


def _carried_from(record: Record, candidates: Candidates, name: str) -> list[str | None] | None:
    if name in candidates:
        return candidates.cells(name, range(candidates.count))
    if name == joined.SCORE and isinstance(scores := record.get("scores"), list) and len(scores) == candidates.count:
        return list(map(cell_text, scores))
    holders = (each for each in (record, record["request"]) if isinstance(each, dict) and name in each)
    return next(([cell_text(each[name])] * candidates.count for each in holders), None)


def _in_period(times: Ints, summaries: Summaries, choices: Choices) -> pl.Series:
    try:
        return pl.Series(in_period(times, summaries, choices.since, choices.until, lambda: int(times.min())))
    except EmptyPeriod as error:
        log.warning("No label counts: %s", error)
        return pl.repeat(False, len(times), eager=True)


def _time_of(record: Record) -> int | None:
    """As a joined table would have it."""
    given: tuple[Any, Any] = (_request_key(record, "now"), record.get("time"))
    return next((round(each * SECOND) for each in given if type(each) in (int, float) and abs(each) < 2**40), None)


def _request_key(record: Record, key: str) -> Any:
    return record["request"].get(key) if isinstance(record["request"], dict) else None


def from_log(path: Path, features: Features, choices: Choices, summaries: Summaries = ()) -> Questions:
    """With `summaries`, and a time in each record, only the labels of the period count."""
    choices.refuse("a request log", "weight", "data")
    times = list[int | None]()
    questions, numbers, groups, weights = list[Question](), list[int](), list[str](), list[float]()
    labels, kept = defaultdict[int, list[Any]](list), {name: list[str | None]() for name in choices.keep}
    unseen, has_user_keys = set(kept), False
    for number, record in records_in(path, Whose(choices.model, choices.bundle)):
        where, candidates = f"{path} record {number}", Candidates(record["request"], features)
        count = candidates.count
        for output, own in logged_labels(record.get("labels"), features, where).items():
            if len(own) != count:
                raise TableError(f"{path}, record {number}: {len(own)} labels for {count} candidates")
            labels[output] += [None] * (len(numbers) - len(labels[output])) + own
        if not isinstance(last_update := record.get("last_update"), int | None):
            raise DinserveError(f"{where}: expected last_update to be a number")
        if type(weight := record.get("weight", 1)) not in (int, float) or not 0 <= weight < 2**127:
            raise DinserveError(f"{where}: expected weight to be a number of 0 or more")
        for name, cells in kept.items():
            found = _carried_from(record, candidates, name)
            unseen -= {name} if found is not None else set()
            cells += found or [None] * count
        numbers += [number] * count
        user = _request_key(record, "user_key")
        has_user_keys |= user is not None
        groups += [str(record.get("group", f"request {number}" if user is None else user))] * count
        times += [_time_of(record)] * count
        weights += [weight] * count
        reply = last_update, record.get("model_version"), record.get("scores"), record.get("outputs")
        questions.append(Question(f"record {number}", count, json.dumps(record["request"]).encode(), range(0), *reply))
    if unseen and questions:
        raise DinserveError(f"--keep {min(unseen)}: no record or request of {path} has it")
    if not (is_dated := summaries and labels and times and None not in times):
        choices.refuse("this request log", "since", "until")
    count, counted = len(numbers), pl.Series(weights, dtype=pl.Float64)
    return Questions(
        questions,
        count,
        {
            output: pl.Series([None if each is None else int(each) for each in own]).extend_constant(
                None, count - len(own)
            )
            for output, own in labels.items()
        },
        dict.fromkeys(labels, counted) if choices.weight is None and (counted != 1).any() else {},
        pl.Series(groups, dtype=pl.String),
        [pl.Series("record", numbers, pl.Int64), *(pl.Series(name, each, pl.String) for name, each in kept.items())],
        counted=_in_period(np.array(times), summaries, choices) if is_dated else None,
        requests=pl.Series(numbers, dtype=pl.Int64),
        has_user_keys=has_user_keys,
    )


def _labels(cells: pl.Series) -> pl.Series:
    refuse(cells, (flags := as_flags(cells)).is_null() & cells.is_not_null(), "0, 1 or an empty cell")
    return flags


def _table_questions(path: Path, table: pl.DataFrame, features: Features) -> Iterator[Question]:
    with about(path):
        for rows, request in table_requests(table, features):
            body = json.dumps(request).encode() if request else None
            yield Question(f"the rows from {rows.start + 1}", len(rows), body, rows)


def _counted(table: pl.DataFrame, features: Features, summaries: Summaries, choices: Choices) -> pl.Series | None:
    """A joined table is dated, and its parts may overlap."""
    if joined.SAMPLED_BY not in table or joined.NOW not in table or table.is_empty():
        choices.refuse("a table that `join` didn't write", "since", "until")
        return None
    chosen = _in_period(as_times(table[joined.NOW], unix_expected=True).to_numpy(), summaries, choices)
    item = features.item_id
    return chosen & joined.newest_copies(table, item) if item and item in table else chosen


def from_table(path: Path, features: Features, choices: Choices, summaries: Summaries) -> Questions:
    choices.refuse("a table", "data")
    required, optional = columns_for(features)
    named, read = label_columns(choices.label, features), [*required, *optional]
    required += filter(None, (*named, choices.group, choices.weight, *choices.keep))
    # A feature with such a name is no label or group unless the caller says so.
    taken = {plain(each.name) for each in features.sent_inputs}
    columns = named or {name: output for name, output in default_columns(features).items() if plain(name) not in taken}
    groups = [choices.group] if choices.group else [name for name in ("group", joined.USER_KEY) if name not in taken]
    with about(path):
        table, unread = read_every_row(path, required, [*optional, *columns, *groups, *joined.MARKS])
        if unread and joined.SAMPLED_BY not in table:
            log.warning("Columns that the model doesn't use: %s", ", ".join(unread))
        if supplied := [name for name in optional if name not in table]:
            log.warning("Taken from the catalogue, since they have no column: %s", ", ".join(supplied))
        labels = {output: _labels(table[name]) for name, output in columns.items() if name in table}
        weights = {}
        if choices.weight:
            weights = {output: as_weights(table[choices.weight], each.is_not_null()) for output, each in labels.items()}
        group = next((as_ids(table[name]) for name in groups if name in table), None)
        carried, counted = [table[name] for name in choices.keep], _counted(table, features, summaries, choices)
        requests = table.get_column(joined.REQUEST_ID, default=None)
        has_user_keys = joined.USER_KEY in table and table[joined.USER_KEY].count() > 0
        table = joined.with_unsent_lists_null(table, set(optional) & set(features.padding_of))
        # A row that has only a label or a group is a candidate with null features, and one that has nothing is empty.
        table = table.select(name for name in dict.fromkeys([*read, *columns, *groups]) if name in table)
    each = _table_questions(path, table, features)
    return Questions(each, len(table), labels, weights, group, carried, None, counted, requests, has_user_keys)
