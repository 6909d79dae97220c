"""Completing a request that names its user and has no history."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from dinserve.bundle.features import Features
from dinserve.bundle.features.recall import TiedHistory, TiedMap
from dinserve.events.event import CLICKED, NOT_CLICKED
from dinserve.events.record import Past
from dinserve.request.pacing import pause
from dinserve.request.parsing import Request
from dinserve.request.timeline import Timeline, deciding, ranks
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.scoring.recall.columns import ColumnReader, Described, Describer
from dinserve.scoring.recall.recalled import Recalled
from dinserve.scoring.recall.selection import Selection

ReadEvents = Callable[[str], Awaitable[Past | None]]
"""Of a user's key. If the store can't be read it raises, or gives None to have the scores flagged."""

_SECOND = 1_000_000
_MOST_UNREAD = 100


class _History:
    def __init__(self, tied: TiedHistory, features: Features) -> None:
        self.history, self._actions = tied.history, tied.actions
        self.readers = [ColumnReader(each, features) for each in tied.columns]
        self._timeline = Timeline(tied.history, features.seen) if tied.history.times else None
        # One that keeps its first entries needs them all, and one that may do so must know whether there are more.
        most = tied.history.max_length
        self._most = {"last": most, "first": None, None: most + 1}[tied.history.keeps]

    def select(self, past: Past, now: int) -> Selection:
        return Selection.of(past, self._actions, now, self._most)

    def write(
        self, events: Selection, described: Described | None, request: Request, sent: dict[str, list[Any]]
    ) -> Selection:
        """Puts its lists in the request and in `sent`, and gives their events."""
        history, lists, first = self.history, {}, self.readers[0].name
        for reader in self.readers:
            reasons = set[str]()
            lists[reader.name] = reader.read(events, described, reasons)
            request.doubts += [f"{reason}:{reader.name}" for reason in sorted(reasons)]
        if events.is_partial:
            request.doubts.append(f"forgotten:{first}")
        count = len(events.times)
        if count > history.max_length and not history.keeps:
            request.doubts.append(f"cut:{first}")
        if (has_ties := len(set(events.times)) < count) or count > history.max_length:
            places = (self._order(events, lists) if has_ties else range(count))[history.kept_part]
            lists = {name: [values[place] for place in places] for name, values in lists.items()}
            events, count = events.at(places), len(places)
        if self._timeline:
            lists[self._timeline.name] = seconds = [time / _SECOND for time in events.times]
            if count:
                request.doubts += self._timeline.doubts(seconds, history.kept_part, request.now or 0)
        request.columns |= lists
        request.sent_lengths[history.name] = count
        sent |= lists
        for reader in self.readers:
            if reader.follows_catalogue:
                request.omitted[reader.name] = range(count)
                if lists[reader.name].count(None) == count:
                    del sent[reader.name]
        return events

    def _order(self, events: Selection, lists: dict[str, list[Any]]) -> list[int]:
        values = [ranks(lists[each.name], each.are_numbers) for each in self.readers if not each.follows_catalogue]
        keys = list(zip(*deciding(self.history, events.times, events.sequences, values), strict=True))
        return sorted(range(len(keys)), key=keys.__getitem__)


class _Map:
    def __init__(self, tied: TiedMap, features: Features) -> None:
        self.name, self.action, self.reader = tied.name, tied.action, ColumnReader(tied.key, features)
        self._may_lack = tied.name in features.recall.lacking

    def write(self, events: Selection, described: Described | None, request: Request) -> dict[str, int]:
        reasons = {"forgotten"} if events.is_partial else set()
        by_value = Counter(self.reader.read(events, described, reasons))
        if by_value.pop(None, 0) and not self._may_lack and "unavailable" not in reasons:
            reasons.add("null")
        counts: dict[str, int] = {}
        for key, count in zip(map(str, by_value), by_value.values(), strict=True):
            counts[key] = counts.get(key, 0) + count
        request.columns[self.name] = [counts]
        request.doubts += [f"{reason}:{self.name}" for reason in sorted(reasons)]
        return counts


class Recaller:
    def __init__(self, features: Features, source: Source) -> None:
        histories, maps = features.from_events
        self._histories = [_History(each, features) for each in histories]
        self._maps = {each.name: _Map(each, features) for each in maps}
        self._describe = Describer(features, source) if features.catalogue else None
        readers = [reader for each in self._histories for reader in each.readers]
        self._value_names = {each.value_name for each in (*readers, *(each.reader for each in self._maps.values()))}
        self._actions = {CLICKED, NOT_CLICKED, *(each.action for each in maps)}
        self._actions.update(*(each.actions for each in histories))

    def _unread(self, past: Past, readings: list[tuple[ColumnReader, Selection]]) -> list[str]:
        """For `ignored`. A misspelt action or value is stored like any other, and only this tells of it."""
        names = set[str]()
        for events in {own for reader, own in readings if reader.needs_values}:
            names.update(*events.values)
        return [
            *(f"action:{each}" for each in sorted(past.actions - self._actions)),
            *(f"values:{each}" for each in sorted(names - self._value_names)[:_MOST_UNREAD]),
        ]

    async def complete(self, request: Request, past: Past | None, overlay: Overlay | None) -> Recalled:
        """Without a `past`, it is scored as a new user's, and flagged."""
        assert request.now is not None and request.maps_to_recall is not None
        if past is None:
            past = Past.of([])
            request.doubts.append("unavailable:history")
        now, maps = round(request.now * _SECOND), [self._maps[name] for name in request.maps_to_recall]
        entries = [each.select(past, now) for each in self._histories]
        counted = {action: Selection.of(past, [action], now) for action in {each.action for each in maps}}

        readings = [
            (reader, own) for each, own in zip(self._histories, entries, strict=True) for reader in each.readers
        ]
        readings += [(each.reader, counted[each.action]) for each in maps]
        items = set[Any]().union(*(reader.items_to_describe(own) for reader, own in readings if reader.is_attribute))
        described = await self._describe(list(items), overlay) if items and self._describe else None

        request.ignored += self._unread(past, readings)
        recalled = Recalled(request.now, {}, {}, {}, described)
        for each, own in zip(self._histories, entries, strict=True):
            recalled.entries[each.history.name] = each.write(own, described, request, recalled.history)
        for one in maps:
            await pause()
            recalled.maps[one.name] = one.write(counted[one.action], described, request)
        return recalled
