"""A history with times: the order of its entries, and whether its times can be right."""

import math
from collections.abc import Iterator, Sequence
from operator import ge, lt
from typing import Any

from dinserve.bundle.features import History, Seen

_CLOCK_SKEW_SECONDS = 3600
_EARLIEST_UNIX_TIME = 1e8  # In 1973. A 0, an age, a count of days and a date such as 20270104 are all less.
_OLDEST_IN_LOG_LENGTHS = 100  # Histories outgrow the training log in the ordinary way, but not so far.


class Timeline:
    def __init__(self, history: History, seen: Seen) -> None:
        assert history.times
        self.name, self._ties_by_value = history.times.name, history.times.ties == "by_value"
        self._are_numbers = {each.name: each.coding.kind == "buckets" for each in history.features}
        self._earliest, self._oldest_age = None, math.inf
        if seen.period:
            start, end = seen.period
            self._earliest = min(_EARLIEST_UNIX_TIME, start - abs(start) / 2)
            self._oldest_age = _OLDEST_IN_LOG_LENGTHS * (end - start)

    def order(self, lists: dict[str, list[Any]]) -> Sequence[int] | None:
        """The entries' places from the oldest to the newest, unless they came so. Those with no time are first."""
        times = lists.get(self.name, [])
        if None in times:
            if times.count(None) == len(times):
                return None
            times = ranks(times, are_numbers=True)
        if all(map(lt, times, times[1:])):
            return None
        places, keys = range(len(times)), [times]
        if self._ties_by_value:
            keys += [ranks(lists[name], numbers) for name, numbers in self._are_numbers.items() if name in lists]
        elif times[0] > times[-1] and all(map(ge, times, times[1:])):  # Newest first, and so are its ties.
            places = places[::-1]
        return sorted(places, key=list(zip(*keys, strict=True)).__getitem__)

    def doubts(self, times: list[Any], kept: slice, now: float) -> Iterator[str]:
        """Reasons for `degraded`. `times` are in order and not yet cut, since a wrong one also decides what is cut."""
        known = times[times.count(None) :] if times[0] is None else times
        if len(known) < len(times):
            yield f"null:{self.name}"
        if not known:
            return
        if known[-1] > now + _CLOCK_SKEW_SECONDS:
            yield f"future:{self.name}"
        earliest = self._earliest
        if earliest is None:  # With no record of training, `now` tells whether the clock is Unix's.
            earliest = _EARLIEST_UNIX_TIME if now >= _EARLIEST_UNIX_TIME else -math.inf
        if known[0] < earliest or now - known[kept][0] > self._oldest_age:
            yield f"out_of_range:{self.name}"


def deciding[Column](history: History, times: Column, sequences: Column | None, values: list[Column]) -> list[Column]:
    """What orders the events of a history, in turn, for the trainer and the server alike.

    `values` are the `ranks` of what the model reads of them, but for what follows from their item at the time of
    scoring. So events that are still tied are alike to the model, and no order in a file or a store can matter.
    Where callers may send entries in any order, a sequence has no say, since they can't send it.
    """
    heeds_sequence = not (history.times and history.times.ties == "by_value")
    return [times, *([sequences] if heeds_sequence and sequences is not None else []), *values]


def ranks(values: list[Any], are_numbers: bool) -> list[Any]:
    """What values are sorted by: a number itself, or an id's text. Null is before any."""
    if are_numbers:
        return [-math.inf if each is None else each for each in values]
    return ["" if each is None else f" {each}" for each in values]
