"""Rows of the log as the requests that a caller would have sent."""

import math
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from dinexport.tables.times import SECOND
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import NULL, PADDING, Ids, Values, values_at
from dinserve.arrays import Ints
from dinserve.bundle.features import DenseFeature, IdFeature, Vocabulary
from dinserve.errors import TrainingError

_TRIES = 5


class UnsendableRow(TrainingError):
    """No request can say that a bucketed or hashed attribute is null, once the catalogue has it."""


def _raw(values: Values, event: int) -> Any:
    if not isinstance(values, Ids):
        return None if math.isnan(number := float(values[event])) else number
    codes = values.codes[event]
    return [values.text(code) for code in codes if code != PADDING] if codes.ndim else values.text(codes)


def _like_null(dataset: Dataset, attribute: str) -> Any:
    """A value that the model reads as it reads null."""
    feature = dataset.features.by_name[attribute]
    if isinstance(feature, DenseFeature):
        return feature.fill
    if isinstance(feature, IdFeature) and isinstance(feature.coding, Vocabulary):
        known = dataset.coded.vocabularies[feature.coding.name]
        return next(text for number in count() if (text := f"not yet known {number}") not in known)
    raise UnsendableRow(f"{attribute} was null at that time, and a server would now fill it in from its catalogue")


def _unless_stored(config: Config, dataset: Dataset, attribute: str, event: int, value: Any) -> Any:
    """What a request must say for the model to read this value. None if the catalogue has it for the event's item."""
    events = dataset.events
    at = events.item_places.get(_raw(events.columns[config.log.item], event))
    stored = None if at is None else events.item_table[attribute].slice(at, 1).to_list()[0]
    if value == stored or (value == [] and not stored):
        return None
    return _like_null(dataset, attribute) if value is None else value


def _candidate(config: Config, dataset: Dataset, row: int) -> dict[str, list[Any]]:
    events, columns = dataset.events, {}
    for name in (each.name for each in dataset.features.sent_inputs if each.kind != "map"):
        if name not in dataset.from_catalogue:
            columns[name] = [_raw(events.columns[name], row)]
        elif name in events.item_table:
            value = _unless_stored(config, dataset, name, row, _raw(events.columns[name], row))
            columns |= {} if value is None else {name: [value]}
    return columns


def request_by_user(config: Config, dataset: Dataset, row: int) -> dict[str, Any]:
    """It leaves the histories and the hits to an event store. The row must have a user."""
    events, candidate = dataset.events, _candidate(config, dataset, row)
    return {
        "user_key": _raw(events.users, row),
        "now": int(events.times[row]) / SECOND,
        "candidates": {name: values for name, values in candidate.items() if name != dataset.features.user_id},
    }


def raw_request(config: Config, dataset: Dataset, row: int) -> dict[str, Any]:
    """It leaves to the catalogue what that has right for the row's time, and sends what has changed since.

    Entries' attributes that can't change are sent too.
    """
    features, events, supplied = dataset.features, dataset.events, dataset.from_catalogue
    request: dict[str, Any] = {"user": {}, "history": {}, "candidates": _candidate(config, dataset, row)}

    own = np.arange(np.searchsorted(events.users.codes, events.users.codes[row]), row)
    past = own[events.times[own] < events.times[row]]
    for name, hit in config.hits.items():
        ids, is_counted = events.ids(hit.key), events.actions.codes[past] == events.actions.code(hit.action)
        request["user"][name] = Counter(ids.texts[code] for code in ids.codes[past[is_counted]] if code != NULL)

    for history in features.histories:
        padded, (length,) = dataset.coded.windows[history.name].padded(rows := np.array([row]))
        entries = padded[0, :length]
        for each in history.features:
            values = values_at(dataset.entry_values(each.name, rows, padded), np.array(0))
            sent = [_raw(values, at) for at in range(length)]
            if (source := supplied.get(each.name)) in events.item_changes:
                sent = [_unless_stored(config, dataset, source, *pair) for pair in zip(entries, sent, strict=True)]
            request["history"][each.name] = sent
        if history.times:
            request["history"][history.times.name] = (events.times[entries] / SECOND).tolist()
            request["now"] = int(events.times[row]) / SECOND
    return request


def raw_requests(config: Config, dataset: Dataset, rows: Ints, most: int) -> dict[int, dict[str, Any]]:
    """By row, for some that are evenly spread. Where one can't be sent, a row soon after it stands in."""
    requests = {}
    for start in np.unique(np.linspace(0, len(rows) - 1, most).astype(int)):
        for row in rows[start : start + _TRIES].tolist():
            with suppress(UnsendableRow):
                requests[row] = raw_request(config, dataset, row)
                break
    if not requests:
        raise TrainingError(
            "no test row can be checked against a server: each has an item with a null in a bucketed or hashed "
            "attribute that the items file fills in later. Date its rows from when they held"
        )
    return requests
