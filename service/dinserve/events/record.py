"""All that is held of one user: the rules by which events merge and go, and the bytes that they are stored as.

A storage keeps two strings of bytes for a user. New events are appended to the *tail*. The *base* is everything before
them, already merged. A reader merges the tail into the base by the rules that folding it does, so nothing that is read
depends on when that last happened.
"""

import sys
import time
from bisect import bisect_right
from collections.abc import Iterable, KeysView, Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Any, Self

import orjson
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from dinserve.errors import StoreError
from dinserve.events.event import CLICKED, NOT_CLICKED, SECOND, Event
from dinserve.events.trail import COLUMNS, ID, NO_ID, NOTHING_DROPPED, Recent, Trail
from dinserve.options import EVENTS_DAYS, EVENTS_PER_ACTION

__all__ = ["FORMAT_VERSION", "MAX_ACTIONS", "Past", "Recent", "Retention", "tail_entry"]

FORMAT_VERSION = 1
MAX_ACTIONS = 32
"""For one user, beside clicked and not_clicked."""
_NEVER, _FOREVER = -(2**63), 2**63 - 1
_CHECKSUM_BYTES, _LOW_BITS = 8, 2**32 - 1
_BASE = Struct("<Iqqq")  # When the user was first written, in seconds; erased through; the times of dropped actions
_TRAIL = Struct("<HIqqIIII")  # The action's bytes; events; the times that were dropped; each text column's bytes
_ENTRY = Struct("<IIIq")  # The checksum of its text, seeded with its times; the text's bytes; when received; its time
assert sys.byteorder == "little"  # Times are stored as the machine holds them.


@dataclass(frozen=True)
class Retention:
    most_events: int = EVENTS_PER_ACTION
    """For each user and action."""
    days: float = EVENTS_DAYS


def tail_entry(event: Event, received: int) -> bytes:
    """`received` is in seconds."""
    _, item, moment, action, event_id, sequence, values = event
    text = b"%b\n%b\n%d\n%b\n%b" % (
        action.encode(),
        orjson.dumps(item),
        sequence,
        orjson.dumps(values, option=orjson.OPT_SORT_KEYS) if values else b"{}",
        NO_ID if event_id is None else orjson.dumps(event_id),
    )
    return _ENTRY.pack(xxh3_64_intdigest(text, moment ^ received) & _LOW_BITS, len(text), received, moment) + text


def _damaged() -> StoreError:
    return StoreError("the event store is damaged: this user's record fails its checksum")


class Past:
    """A user's record as it stands at `clock`, in seconds."""

    def __init__(self, base: bytes, tail: bytes, retention: Retention, clock: float) -> None:
        self._most = retention.most_events
        self._trails: dict[str, Trail] = {}
        self._first_written = 0
        self._dropped_actions = NOTHING_DROPPED
        self.erased_through = _NEVER
        self.has_lapsed = False
        """Whether retention has just taken something, which the stored bytes therefore still hold."""
        if base:
            self._read_base(base)
        if tail:
            self._read_tail(tail)
        self._retain(clock, retention.days * 86400)

    @classmethod
    def of(cls, events: Iterable[Event], retention: Retention | None = None) -> Self:
        """Of one user's events, without a store."""
        clock = int(time.time())
        return cls(b"", b"".join(tail_entry(each, clock) for each in events), retention or Retention(), clock)

    def __bool__(self) -> bool:
        """False for a new user."""
        return bool(self._trails)

    @property
    def actions(self) -> KeysView[str]:
        return self._trails.keys()

    def before(self, action: str, now: int, most: int | None = None) -> Recent:
        """`now` is in microseconds."""
        return Recent(self._trails.get(action) or self._new_trail(action), now, most)

    def describe(self) -> dict[str, Any]:
        """For GET /users/KEY. Times are in seconds."""
        events = []
        for action in sorted(self._trails):
            held = self.before(action, _FOREVER)
            rows = zip(held.items, held.times, held.ids, held.sequences, held.values, strict=True)
            for item, moment, event_id, sequence, values in rows:
                event: dict[str, Any] = {"item": item, "time": moment / SECOND, "action": action, "id": event_id}
                event |= {"sequence": sequence or None, "values": values or None}
                events.append({name: value for name, value in event.items() if value is not None})
        trails = sorted(self._trails.items())
        return {
            "events": sorted(events, key=lambda each: (each["time"], each.get("sequence", 0))),
            "dropped": {name: each.dropped[1] / SECOND for name, each in trails if each.dropped != NOTHING_DROPPED},
            "erased_at": None if self.erased_through == _NEVER else self.erased_through / SECOND,
        }

    def erase(self, now: int) -> None:
        """From here on, events up to `now` are ignored. So are repeats of any that a fast clock had dated later."""
        self.erased_through = max(now, self.erased_through, *(t.times[-1] for t in self._trails.values() if t.times))
        self._trails, self._dropped_actions, self._first_written = {}, NOTHING_DROPPED, 0

    def as_base(self) -> bytes:
        """It starts with a checksum of the rest. Empty if there is nothing to remember."""
        if not self._trails and self.erased_through == _NEVER:
            return b""
        parts = [_BASE.pack(self._first_written, self.erased_through, *self._dropped_actions)]
        for action, trail in self._trails.items():
            name, columns = action.encode(), trail.columns()
            parts += [_TRAIL.pack(len(name), len(trail.times), *trail.dropped, *map(len, columns)), name]
            parts += [trail.times.tobytes(), bytes(trail.shown), *columns]
        body = b"".join(parts)
        return xxh3_64_digest(body) + body

    def _read_base(self, base: bytes) -> None:
        if xxh3_64_digest(memoryview(base)[_CHECKSUM_BYTES:]) != base[:_CHECKSUM_BYTES]:
            raise _damaged()
        self._first_written, self.erased_through, oldest, newest = _BASE.unpack_from(base, _CHECKSUM_BYTES)
        self._dropped_actions, at = (oldest, newest), _CHECKSUM_BYTES + _BASE.size
        while at < len(base):
            name_bytes, count, oldest, newest, *sizes = _TRAIL.unpack_from(base, at)
            at += _TRAIL.size
            name, times, shown, *columns = [
                base[at : (at := at + size)] for size in (name_bytes, 8 * count, count, *sizes)
            ]
            self._trails[name.decode()] = Trail(times, shown, columns, (oldest, newest))

    def _read_tail(self, tail: bytes) -> None:
        at = 0
        while at < len(tail):
            if at + _ENTRY.size > len(tail):
                raise _damaged()
            checksum, size, received, moment = _ENTRY.unpack_from(tail, at)
            text = tail[at + _ENTRY.size : (at := at + _ENTRY.size + size)]
            if xxh3_64_intdigest(text, moment ^ received) & _LOW_BITS != checksum or at > len(tail):
                raise _damaged()
            if moment <= self.erased_through:
                self.has_lapsed = True
                continue
            self._first_written = self._first_written or received
            action, *lines = text.split(b"\n")
            self._add(action.decode(), moment, lines)

    def _new_trail(self, action: str) -> Trail:
        dropped = NOTHING_DROPPED if action in (CLICKED, NOT_CLICKED) else self._dropped_actions
        return Trail(b"", b"", [b""] * len(COLUMNS), dropped)

    def _add(self, action: str, moment: int, lines: Sequence[bytes]) -> None:
        if not (trail := self._trails.get(action)):
            self._trails[action] = trail = self._new_trail(action)
        if lines[ID] == NO_ID:
            trail.add(moment, lines)
        elif self._replaces(lines[ID], (moment, action != NOT_CLICKED)):
            trail.shown[trail.add(moment, lines)] = 1
        else:
            trail.shown[trail.add(moment, lines)] = 0
        if len(trail.times) > 2 * self._most:  # So that a long tail takes linear time.
            trail.drop_oldest(len(trail.times) - self._most)
            trail.columns()

    def _replaces(self, event_id: bytes, rank: tuple[int, bool]) -> bool:
        """Whether a new event stands for its id, in which case the one that did is hidden.

        The later time wins. At one time any action beats not_clicked, and otherwise the last to arrive wins.
        """
        rivals = [
            ((trail.times[place], action != NOT_CLICKED), trail, place)
            for action, trail in self._trails.items()
            for place in trail.newest_with(event_id)
        ]
        if not rivals:
            return True
        best = max(each[0] for each in rivals)
        # If none is shown, they lost to an event that has since been dropped.
        if rank < best or (rank == best and not any(trail.shown[place] for _, trail, place in rivals)):
            return False
        for _, trail, place in rivals:
            trail.shown[place] = 0
        return True

    def _retain(self, clock: float, seconds: float) -> None:
        """Nothing expires until the user has been in the store for a whole period, so an old log can be loaded."""
        if len(self._trails) > MAX_ACTIONS:
            self._drop_actions()
        expired_until = int((clock - seconds) * SECOND) if clock > self._first_written + seconds else _NEVER
        for trail in self._trails.values():
            if (count := max(len(trail.times) - self._most, bisect_right(trail.times, expired_until))) > 0:
                trail.drop_oldest(count)
                self.has_lapsed = True
        if self._trails and clock > self._first_written + 2 * seconds:
            newest = max(_newest(each) for each in self._trails.values())
            if clock > newest / SECOND + 2 * seconds:
                self._trails, self._dropped_actions, self._first_written = {}, NOTHING_DROPPED, 0
                self.has_lapsed = True

    def _drop_actions(self) -> None:
        others = sorted(
            (_newest(each), name) for name, each in self._trails.items() if name not in (CLICKED, NOT_CLICKED)
        )
        for _, name in others[:-MAX_ACTIONS]:
            gone = self._trails.pop(name)
            gone.drop_oldest(len(gone.times))
            oldest, newest = self._dropped_actions
            self._dropped_actions, self.has_lapsed = (min(oldest, gone.dropped[0]), max(newest, gone.dropped[1])), True


def _newest(trail: Trail) -> int:
    return trail.times[-1] if trail.times else trail.dropped[1]
