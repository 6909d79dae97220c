"""One user's events of one action, in order, as columns of which a reader decodes only what it needs.

A text column has a line of JSON for each event, and each line starts with a newline. So a range of events is a slice
of bytes that one call parses, and adding an event leaves the others as they are.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import orjson

COLUMNS = ITEM, SEQUENCE, VALUES, ID = range(4)
"""The text columns."""
NO_ID = b""
NOTHING_DROPPED = (2**63 - 1, -(2**63))


class Trail:
    """Ordered by time, then sequence, then the lines' bytes.

    An event that another has replaced stays, hidden. It then counts towards the bound whichever came first, so what
    the bound drops doesn't depend on the order of arrival.
    """

    __slots__ = "_added", "_columns", "_stale", "dropped", "shown", "times"

    def __init__(self, times: bytes, shown: bytes, columns: list[bytes], dropped: tuple[int, int]) -> None:
        self.times = array("q", times)
        self.shown = bytearray(shown)
        """For each event 1, or 0 if it was replaced."""
        self.dropped = dropped
        """The oldest and the newest time of the events that are gone."""
        # Changes at the ends wait until the text is needed: lines to append, and how many to cut from the start.
        self._columns, self._stale = columns, 0
        self._added: list[Sequence[bytes]] = []

    def column(self, column: int) -> bytes:
        text = self._columns[column]
        if self._added:
            text = b"\n".join([text, *[lines[column] for lines in self._added]])
        return text[_offset(text, self._stale, len(self.times)) :] if self._stale else text

    def columns(self) -> list[bytes]:
        if self._added or self._stale:
            self._columns, self._added, self._stale = list(map(self.column, COLUMNS)), [], 0
        return self._columns

    def text(self, column: int, start: int, stop: int) -> bytes:
        text, count = self.column(column), len(self.times)
        return text[_offset(text, start, count - start) : _offset(text, stop, count - stop)]

    def add(self, time: int, lines: Sequence[bytes]) -> int:
        """Returns its place. A new event is shown, and one that is here already is left as it is."""
        times = self.times
        if not times or time > times[-1]:
            times.append(time)
            self.shown.append(1)
            self._added.append(lines)
            return len(times) - 1
        columns, place, stop = self.columns(), bisect_left(times, time), bisect_right(times, time)
        if place < stop:
            tied = [self.text(column, place, stop).split(b"\n")[1:] for column in COLUMNS]
            among = bisect_left(range(stop - place), _rank(lines), key=lambda at: _rank([each[at] for each in tied]))
            place += among
            if place < stop and [each[among] for each in tied] == list(lines):
                return place
        for column, text in enumerate(columns):
            offset = _offset(text, place, len(times) - place)
            columns[column] = b"%b\n%b%b" % (text[:offset], lines[column], text[offset:])
        times.insert(place, time)
        self.shown.insert(place, 1)
        return place

    def newest_with(self, event_id: bytes) -> list[int]:
        """The places of the events that have this id, and among those the latest time."""
        line = b"\n" + event_id
        if self._columns[ID].rfind(line) < 0 and event_id not in [lines[ID] for lines in self._added]:
            return []
        text, places = self.columns()[ID] + b"\n", list[int]()
        offset = len(text)
        while (offset := text.rfind(line + b"\n", 0, offset + 1)) >= 0:
            place = len(self.times) + 1 - text.count(b"\n", offset)
            if places and self.times[place] < self.times[places[0]]:
                break
            places.append(place)
        return places

    def drop_oldest(self, count: int) -> None:
        if count > 0:
            self.dropped = min(self.dropped[0], self.times[0]), max(self.dropped[1], self.times[count - 1])
            self._stale += count
            del self.times[:count], self.shown[:count]


def _offset(text: bytes, before: int, after: int) -> int:
    """The place with so many lines before and after it, found from the nearer end."""
    if not before or not after:
        return before and len(text)
    if after <= before:
        return len(text.rsplit(b"\n", after)[0])
    return len(text) - len(text.split(b"\n", before + 1)[-1]) - 1


def _rank(lines: Sequence[bytes]) -> tuple[int | bytes, ...]:
    return int(lines[SEQUENCE]), *lines


class Recent:
    """A trail's last `most` events before `now`, oldest first, and any others that tie with the first of them."""

    def __init__(self, trail: Trail, now: int, most: int | None) -> None:
        times, shown = trail.times, trail.shown
        start = stop = bisect_left(times, now)
        lacking = stop + 1 if most is None else most
        while lacking and start:
            further = max(start - lacking, 0)
            lacking -= shown.count(1, further, start)
            start = further
        oldest_dropped, newest_dropped = trail.dropped
        self.is_partial = oldest_dropped < now and (lacking > 0 or (start < stop and times[start] <= newest_dropped))
        """Whether an event that was dropped could have been among them."""
        self.dropped = newest_dropped if oldest_dropped < now else None
        """The newest time of any that were dropped, unless none of those was before `now`."""
        if start < stop:
            start = bisect_left(times, times[start], 0, start)
        self._trail, self._start, self._stop = trail, start, stop
        self._shown = shown[start:stop] if shown.find(0, start, stop) >= 0 else None
        self.times: list[int] = self._only_shown(times[start:stop].tolist())

    def _only_shown(self, column: list[Any]) -> list[Any]:
        return column if self._shown is None else list(compress(column, self._shown))

    def _decoded(self, column: int) -> list[Any]:
        lines = self._trail.text(column, self._start, self._stop)
        return self._only_shown(orjson.loads(b"[%b]" % lines[1:].replace(b"\n", b",")))

    @cached_property
    def items(self) -> list[int | str | None]:
        return self._decoded(ITEM)

    @cached_property
    def sequences(self) -> list[int]:
        return self._decoded(SEQUENCE)

    @cached_property
    def values(self) -> list[dict[str, Any]]:
        return self._decoded(VALUES)

    @cached_property
    def ids(self) -> list[int | str | None]:
        lines = self._trail.text(ID, self._start, self._stop).split(b"\n")[1:]
        return self._only_shown([None if each == NO_ID else orjson.loads(each) for each in lines])
