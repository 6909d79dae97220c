"""A training config's events as a caller would have sent them to `POST /events`."""

from collections import Counter
from collections.abc import Container, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from dinexport.tables.times import SECOND
from dinexport.training.config import Config
from dinexport.training.data.events import PADDING, Events, Ids, Values
from dinserve.arrays import Ints
from dinserve.bundle.reader import checksum

type Sent = dict[str, Any]

_AT_ONCE = 10_000


def raw_values(values: Values, places: Ints) -> list[Any]:
    """As a request holds them."""
    if not isinstance(values, Ids):
        return [None if each != each else each for each in values[places].tolist()]
    codes, text = values.codes[places], values.text
    if codes.ndim > 1:
        return [[text(code) for code in each if code != PADDING] for each in codes.tolist()]
    return list(map(text, codes.tolist()))


def count_with_users(events: Events) -> int:
    """Those that have none come last."""
    return int(np.searchsorted(events.users.codes, len(events.users.texts)))


def carried_values(config: Config, events: Events) -> list[str]:
    """The features that a history or a hit reads, and that no catalogue can give as they were at the event."""
    read = {*events.item_table, *(config.history.attributes or ()), *(hit.key for hit in config.hits.values())}
    in_catalogue = {*events.item_table, config.log.item} - set(events.item_changes)
    return [
        name
        for name, each in config.columns.items()
        if each.kind in ("id", "buckets") and (each.history_only or name in read - in_catalogue)
    ]


def _rows(columns: dict[str, list[Any]], with_nulls: Container[str] = ()) -> Iterator[Sent]:
    for row in zip(*columns.values(), strict=True):
        yield {name: each for name, each in zip(columns, row, strict=True) if each is not None or name in with_nulls}


def _each_event(config: Config, events: Events) -> Iterator[Sent]:
    names = carried_values(config, events)
    for start in range(0, count := count_with_users(events), _AT_ONCE):
        places = np.arange(start, min(start + _AT_ONCE, count))
        columns = {
            "user": raw_values(events.users, places),
            "item": raw_values(events.columns[config.log.item], places),
            "time": (events.times[places] / SECOND).tolist(),
            "action": raw_values(events.actions, places),
        }
        if events.sequences is not None:
            columns["sequence"] = [each or None for each in events.sequences[places].tolist()]
        if events.event_ids is not None:
            columns["id"] = events.event_ids.gather(places).to_list()
        if names:
            # The catalogue would fill in what is left out, though the item wasn't yet described at the time.
            values = _rows({name: raw_values(events.columns[name], places) for name in names}, events.item_changes)
            columns["values"] = [each or None for each in values]
        yield from _rows(columns)


def events_by_user(config: Config, events: Events) -> Iterator[list[Sent]]:
    """Each user's, in order of time. Events with no user are left out.

    Training counts a repeated row again, and a store takes equal events for one. So each further copy gets an id.
    """
    for _, members in groupby(_each_event(config, events), itemgetter("user")):
        own, copies = list(members), Counter[bytes]()
        for event in own:
            if (earlier := copies[content := orjson.dumps(event)]) and "id" not in event:
                event["id"] = f"{checksum(content)[:16]}-{earlier}"
            copies[content] += 1
        yield own
