"""`dinserve events load`: filling an event store from a training config's files."""

import asyncio
import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from tqdm import tqdm

from dinexport.offline.as_sent import Sent, count_with_users, events_by_user
from dinexport.tables.times import SECOND, moment_text
from dinexport.terminal import logging_to_the_terminal
from dinexport.training.config import CLICKED, NOT_CLICKED, read_config
from dinexport.training.data.events import Events, read_events
from dinserve.errors import DinserveError, InvalidRequest
from dinserve.events.event import Event, validate_events
from dinserve.events.store import EventStore, open_store

log = logging.getLogger(__name__)

_EVENTS_IN_A_COMMIT = 10_000
_READS_AT_ONCE = 16
_TWINS_WITHIN = 3600 * SECOND
"""A log and a live event may date one impression by different clocks, or by its click."""
_TWINS_SPAN = -_TWINS_WITHIN, _TWINS_WITHIN + 1
_CLOCK_SKEW = 60 * SECOND
_LEFT_OUT = {
    "held": "were there already",
    "twin": "were left out, since the store has another event of that user and item within an hour",
    "erased": "were left out, since their users have been erased",
    "no user": "were left out, since they have no user",
    "no item": "were left out, since they have no item. Training gives those a place in histories",
}


def _checked(own: list[Sent], counts: Counter[str]) -> list[Event]:
    whole = [each for each in own if "item" in each or each["action"] not in (CLICKED, NOT_CLICKED)]
    counts["no item"] += len(own) - len(whole)
    try:
        return validate_events(whole)
    except InvalidRequest as error:
        place, _, problem = str(error).removeprefix("events[").partition("].")
        event = whole[int(place)]
        when = moment_text(round(event["time"] * SECOND))
        raise DinserveError(f"can't load the event of user {event['user']:.80} at {when}: {problem}") from None


def _identity(event: Event) -> tuple[Any, ...]:
    return *event[1:-1], event.values and orjson.dumps(event.values, option=orjson.OPT_SORT_KEYS)


class _Twins:
    """Which row a held event may be another report of."""

    def __init__(self, events: Events) -> None:
        self._times, self._has_ids = np.sort(events.times), events.event_ids is not None

    def _is_covered(self, time: int) -> bool:
        """One from before or after the files' period is another impression, such as the previous day's."""
        before = int(self._times.searchsorted(time + _CLOCK_SKEW, "right"))
        return bool(
            before and self._times[before - 1] >= time - _TWINS_WITHIN and time <= self._times[-1] + _CLOCK_SKEW
        )

    def nearest(self, held: Event, rows: list[Event]) -> int | None:
        """`rows` have its item, in order of time. An impression may have become a click, but it never displaces one."""
        actions = (CLICKED, NOT_CLICKED) if held.action == CLICKED else (held.action,)
        start, stop = (bisect_left(rows, held.time + each, key=attrgetter("time")) for each in _TWINS_SPAN)
        gaps = [
            (abs(row.time - held.time), at)
            for at, row in enumerate(rows[start:stop], start)
            if row.action in actions and not (self._has_ids and None not in (row.id, held.id))
        ]
        return min(gaps)[1] if gaps and self._is_covered(held.time) else None


def _missing(own: list[Event], held: list[Event], twins: _Twins, counts: Counter[str]) -> list[Event]:
    """Those of a user's events that the store has neither as they are, nor as a twin that was sent live."""
    if not held:
        return own
    by_identity, ids = {_identity(each): each for each in held}, {each.id for each in own} - {None}
    new = defaultdict[int | str | None, list[Event]](list)
    for event in own:
        if by_identity.pop(_identity(event), None):
            counts["held"] += 1
        else:
            new[event.item].append(event)
    for other in by_identity.values():
        if other.id not in ids and (alike := new.get(other.item)) and (at := twins.nearest(other, alike)) is not None:
            del alike[at]
            counts["twin"] += 1
    return sorted((each for alike in new.values() for each in alike), key=lambda each: each.time)


async def _held(store: EventStore, user: int | str) -> list[Event]:
    described = (await store.read(user)).describe()["events"]
    return validate_events([each | {"user": user} for each in described])


def _commits(users: Iterable[list[Sent]]) -> Iterator[list[list[Sent]]]:
    part, size = list[list[Sent]](), 0
    for own in users:
        part.append(own)
        if (size := size + len(own)) >= _EVENTS_IN_A_COMMIT:
            yield part
            part, size = [], 0
    yield part


async def _load(config_path: Path, folder: Path, location: str, prefix: str) -> Counter[str]:
    config = read_config(config_path)
    events = read_events(config, folder)
    count, twins = count_with_users(events), _Twins(events)
    counts = Counter({"no user": len(events.times) - count})
    store = await open_store(location, prefix=prefix, timeout=30)
    try:
        with tqdm(total=count, unit=" events", unit_scale=True, leave=False, disable=None) as progress:
            for part in _commits(events_by_user(config, events)):
                new = []
                for users in batched(filter(None, (_checked(own, counts) for own in part)), _READS_AT_ONCE):
                    pasts = await asyncio.gather(*(_held(store, own[0].user) for own in users))
                    for own, held in zip(users, pasts, strict=True):
                        new += _missing(own, held, twins, counts)
                        ids = [each.id for each in own if each.id is not None]
                        counts["shared id"] += len(ids) - len(set(ids))
                        by_action = Counter(each.action for each in own)
                        counts["over the bound"] += max(by_action.values()) > store.retention.most_events
                erased = await store.add(new)
                counts.update({"erased": erased, "loaded": len(new) - erased, "users": len(part)})
                progress.update(sum(map(len, part)))
    finally:
        await store.close()
    if counts["shared id"]:
        log.warning(
            "%s rows repeat an id of their user. The store keeps one event for each id, and training counts every row",
            f"{counts['shared id']:,}",
        )
    if counts["over the bound"]:
        log.warning(
            "%s users have over %s events of one action, and the store keeps only the newest: see --events-per-action",
            *(f"{counts['over the bound']:,}", f"{store.retention.most_events:,}"),
        )
    return counts


@logging_to_the_terminal()
def load_config(config_path: Path, folder: Path, location: str, prefix: str) -> None:
    counts = asyncio.run(_load(config_path, folder, location, prefix))
    print(f"Loaded {counts['loaded']:,} events. The files have {counts['users']:,} users.")
    for reason, text in _LEFT_OUT.items():
        if counts[reason]:
            print(f"{counts[reason]:,} {text}.")
