"""The rows of a training config's log as requests, with each user's past as the trainer and the server build it."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from dinexport.offline.as_sent import raw_values
from dinexport.offline.labels import probabilities
from dinexport.offline.periods import Summaries, in_period
from dinexport.offline.questions import Choices, Question, Questions
from dinexport.tables.times import SECOND, moment_text
from dinexport.training.config import Config, read_config
from dinexport.training.data.blank_labels import label_weights
from dinexport.training.data.events import NULL, Events, Ids, Values, read_events
from dinexport.training.data.past import Window, earlier_alike
from dinexport.training.data.splits import period_starts
from dinserve.arrays import Ints
from dinserve.bundle.features import Feature, Features, IdFeature, MultiIdFeature
from dinserve.bundle.features.recall import Column, TiedHistory
from dinserve.errors import DinserveError

_ROWS_AT_ONCE = 1000


def _kind(feature: Feature) -> str:
    if isinstance(feature, MultiIdFeature):
        return "a list of ids"
    return "an id" if isinstance(feature, IdFeature) and feature.coding.kind != "buckets" else "a number"


class _Requests:
    """They hold every value that the config's files have, as it was at the row's time."""

    def __init__(self, features: Features, config: Config, events: Events) -> None:
        try:
            tied = features.from_events
        except ValueError as error:
            raise DinserveError(f"the model can't be scored on a log of impressions: {error}") from None
        self._events, self._items = events, events.ids(config.log.item)
        self._columns = dict(events.columns)
        if features.user_id:
            self._columns.setdefault(features.user_id, _users(events))
        if features.item_id:
            self._columns.setdefault(features.item_id, self._items)
        self._supplied = {name for targets in features.from_catalogue.values() for name in targets}
        self._maps = {
            each.name: (keys := self._ids(each.key), earlier_alike(events, events.with_action(each.action), keys))
            for each in tied.maps
        }
        self._inputs = {
            each.name: self._values(each, each.name)
            for each in features.sent_inputs
            if each.name not in self._maps and (each.name in self._columns or each.name not in self._supplied)
        }
        self._histories = list(map(self._opened, tied.histories))

    def _values(self, feature: Feature, name: str) -> Values:
        if (values := self._columns.get(name)) is None:
            raise DinserveError(f"the model needs {name}, which isn't among the config's features")
        found = "a number" if not isinstance(values, Ids) else "an id" if values.codes.ndim == 1 else "a list of ids"
        if found != _kind(feature):
            raise DinserveError(f"the model takes {name} as {_kind(feature)}, and the config has it as {found}")
        return values

    def _of_events(self, column: Column) -> Values:
        own = {"item": self._items, "action": self._events.actions}
        return own[column.holds] if column.holds in own else self._values(column.feature, column.name)

    def _ids(self, column: Column) -> Ids:
        ids = self._of_events(column)
        assert isinstance(ids, Ids)
        return ids

    def _opened(self, tied: TiedHistory) -> tuple[TiedHistory, Window, dict[Column, Values]]:
        events, history = self._events, tied.history
        sent = [each for each in tied.columns if each.holds != "present attribute" or each.name in self._columns]
        columns = {each: self._of_events(each) for each in sent}
        window = Window.over(
            events, np.logical_or.reduce(list(map(events.with_action, tied.actions))), history.max_length
        )
        deciding = [values for each, values in columns.items() if each.holds != "present attribute"]
        return tied, window.in_order(events, history, deciding), columns

    def _lists(self, rows: Ints) -> dict[str, list[list[Any]]]:
        """By the name that a request's history has for it, each row's list."""
        events, lists = self._events, dict[str, list[list[Any]]]()
        for tied, window, columns in self._histories:
            entries, lengths = window.padded(rows)
            entries = entries[np.arange(entries.shape[1]) < lengths[:, None]]
            flat = {}
            for column, values in columns.items():
                if column.holds == "present attribute" and (changes := events.item_changes.get(column.name)):
                    places = changes[0].places(self._items.codes[entries], events.times[rows].repeat(lengths))
                    flat[column.feature.name] = raw_values(changes[1], places)
                else:
                    flat[column.feature.name] = raw_values(values, entries)
            if tied.history.times:
                flat[tied.history.times.name] = (events.times[entries] / SECOND).tolist()
            spans = list(pairwise([0, *lengths.cumsum().tolist()]))
            lists |= {name: [each[start:end] for start, end in spans] for name, each in flat.items()}
        return lists

    def questions(self, rows: Ints) -> Iterator[Question]:
        """A user's rows of one time make one request. Its maps have only the keys that its candidates look up."""
        events = self._events
        for part in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            users, times = events.users.codes[part], events.times[part]
            starts = np.flatnonzero(np.r_[True, (np.diff(users) != 0) | (np.diff(times) != 0)])
            lists = self._lists(part[starts])
            inputs = {name: raw_values(values, part) for name, values in self._inputs.items()}
            hits = {
                name: list(zip(raw_values(keys, part), counts[part].tolist(), strict=True))
                for name, (keys, counts) in self._maps.items()
            }
            for number, (start, end) in enumerate(pairwise([*starts.tolist(), len(part)])):
                request = {
                    "user": {
                        name: {key: count for key, count in each[start:end] if count} for name, each in hits.items()
                    },
                    "history": {name: each[number] for name, each in lists.items()},
                    "candidates": {name: each[start:end] for name, each in inputs.items()},
                    "now": int(times[start]) / SECOND,
                }
                yield Question(f"a row of {moment_text(int(times[start]))}", end - start, request)


def _users(events: Events) -> Ids:
    """Null for an event that has none."""
    codes, texts = events.users
    return Ids(np.where(codes < len(texts), codes, NULL).astype(np.int32), texts)


def _label_places(features: Features, config: Config) -> dict[int, int]:
    """By an output's place, that of its label. The first is the click's, unless the names say otherwise."""
    names = probabilities(features)
    named = {place: config.label_names.index(name) for place, name in names.items() if name in config.label_names}
    return ({0: 0} if 0 in names and 0 not in named.values() else {}) | named


def _labels(features: Features, config: Config, events: Events, rows: Ints) -> tuple[dict[int, Any], dict[int, Any]]:
    """By the output's place, the labels, and the weights that they have in a report unless those are all 1."""
    targets, places = events.targets(rows), _label_places(features, config)
    weights = label_weights(targets, None if events.weights is None else events.weights[rows])
    is_weighted = ((weights != 1) & ~np.isnan(targets)).any(0)
    return (
        {place: pl.Series(targets[:, at]).fill_nan(None) for place, at in places.items()},
        {place: pl.Series(weights[:, at]) for place, at in places.items() if is_weighted[at]},
    )


def from_config(path: Path, features: Features, choices: Choices, summaries: Summaries) -> tuple[Questions, list[str]]:
    """Also the attributes that its files have, for which the catalogue must not stand in."""
    choices.refuse("a training config, which names its own columns", "label", "group")
    config = read_config(path)
    if choices.weight is not None:
        config = config.model_copy(update={"log": config.log.model_copy(update={"weight": choices.weight or None})})
    events = read_events(config, choices.data or path.parent, choices.keep)
    requests, rows = _Requests(features, config, events), np.flatnonzero(events.labels >= 0)
    times = events.times[rows]
    rows = rows[in_period(times, summaries, choices.since, choices.until, lambda: period_starts(times, config)[1])]
    users = pl.Series(config.log.user, raw_values(_users(events), rows), pl.String)
    own = [
        users,
        pl.Series(config.log.item, raw_values(events.columns[config.log.item], rows), pl.String),
        pl.Series(config.log.time, events.times[rows]).cast(pl.Datetime("us", "UTC")),
    ]
    kept = [events.kept[name].gather(rows) for name in choices.keep]
    carried = list({each.name: each for each in (*own, *kept)}.values())
    labels, weights = _labels(features, config, events, rows)
    assert events.places is not None
    found = Questions(
        requests.questions(rows), len(rows), labels, weights, users, carried, pl.Series(events.places[rows])
    )
    return found, list(events.columns)
