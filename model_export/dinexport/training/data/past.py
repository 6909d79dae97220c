"""What each event may know of its user's past: events with a strictly smaller time, and nothing else."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dinexport.training.data.events import NULL, Events, Ids, Values, values_at
from dinserve.arrays import Ints
from dinserve.bundle.features import History
from dinserve.request.timeline import deciding

Flags = NDArray[np.bool_]
Counts = NDArray[np.int32]


def _members_before(is_member: Flags, *keys: NDArray[Any]) -> Counts:
    """For each event, how many members come before the run of equal keys that it is in."""
    starts_run = np.r_[True, np.logical_or.reduce([each[1:] != each[:-1] for each in keys])]
    before: Counts = np.maximum.accumulate((is_member.cumsum(dtype=np.int32) - is_member) * starts_run)
    return before


def _equal_to_the_last(members: Ints, *keys: NDArray[Any]) -> Flags:
    """For each member but the first."""
    equal: Flags = np.logical_and.reduce([np.diff(each[members]) == 0 for each in keys])
    return equal


class Window(NamedTuple):
    """Each event's history is `members[end - length : end]`."""

    members: Ints
    ends: Counts
    lengths: Counts

    @classmethod
    def over(cls, events: Events, is_member: Flags, max_length: int) -> Self:
        ends = _members_before(is_member, events.users.codes, events.times)
        lengths = np.minimum(ends - _members_before(is_member, events.users.codes), max_length)
        return cls(np.flatnonzero(is_member), ends, lengths)

    def in_order(self, events: Events, history: History, columns: list[Values]) -> Self:
        """With a user's members of one time as the server orders them. Ids' codes follow their text."""
        as_before = _equal_to_the_last(self.members, events.users.codes, events.times)
        places = np.flatnonzero(np.r_[False, as_before] | np.r_[as_before, False])
        tied, members = self.members[places], self.members.copy()
        values = [values_at(each, tied) for each in columns]
        ranks: list[Any] = [
            each.codes if isinstance(each, Ids) else np.nan_to_num(each, nan=-np.inf) for each in values
        ]
        sequences = None if events.sequences is None else events.sequences[tied]
        keys = [events.users.codes[tied], *deciding(history, events.times[tied], sequences, ranks)]
        members[places] = tied[np.lexsort(keys[::-1])]
        return self._replace(members=members)

    def tied_share(self, events: Events) -> float:
        """Of the members, those that neither time nor sequence puts after the one before."""
        keys = [each for each in (events.users.codes, events.times, events.sequences) if each is not None]
        return float(_equal_to_the_last(self.members, *keys).sum() / len(self.members))

    def padded(self, rows: Ints) -> tuple[Ints, Counts]:
        """The rows' histories as events, oldest first and padded with any event, and their lengths."""
        lengths = self.lengths[rows]
        places = (self.ends[rows] - lengths)[:, None] + np.arange(lengths.max(initial=1))
        return self.members.take(places, mode="clip") if len(self.members) else places * 0, lengths

    def uses(self, rows: Ints) -> Ints:
        """In how many of these rows' histories each event stands."""
        ends, size, uses = self.ends[rows], len(self.members) + 1, np.zeros(len(self.ends), np.int64)
        steps = np.bincount(ends - self.lengths[rows], minlength=size) - np.bincount(ends, minlength=size)
        uses[self.members] = steps.cumsum()[:-1]
        return uses


def earlier_alike(events: Events, is_member: Flags, ids: Ids) -> Counts:
    """For each event, how many members in its user's past have its id."""
    order = np.lexsort((ids.codes, events.users.codes))
    flags, keys = (is_member & (ids.codes != NULL))[order], (events.users.codes[order], ids.codes[order])
    counts = np.empty(len(order), np.int32)
    counts[order] = _members_before(flags, *keys, events.times[order]) - _members_before(flags, *keys)
    return counts
