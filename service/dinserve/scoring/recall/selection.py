"""Choosing the events that a history or a map is made of."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, Self

from dinserve.events.record import Past, Recent


class Selection:
    """Events as columns. `sequences` and `values` are decoded only if they are read."""

    __slots__ = ("_parts", "_places", "is_partial", "items", "times")

    def __init__(self, parts: list[tuple[str, Recent]], places: Sequence[int] | None, is_partial: bool) -> None:
        """`places` are among the events of all the parts, one part after another. None stands for all."""
        self._parts, self._places, self.is_partial = parts, places, is_partial
        self.times: list[int] = self._column([each.times for _, each in parts])
        self.items: list[Any] = self._column([each.items for _, each in parts])

    @classmethod
    def of(cls, past: Past, actions: Sequence[str], now: int, most: int | None = None) -> Self:
        """Those before `now`, in order of time: the newest `most`, and all that tie with the oldest of them."""
        parts = [(action, past.before(action, now, most)) for action in actions]
        if len(parts) == 1:
            return cls(parts, None, parts[0][1].is_partial)
        times = [time for _, each in parts for time in each.times]
        places = sorted(range(len(times)), key=times.__getitem__)
        if most is None or len(places) < most:
            return cls(parts, places, any(each.is_partial for _, each in parts))
        oldest = times[places[-most]]
        is_partial = any(each.is_partial and (each.dropped or 0) >= oldest for _, each in parts)
        return cls(parts, places[bisect_left(places, oldest, key=times.__getitem__) :], is_partial)

    def at(self, places: Sequence[int]) -> Self:
        own = self._places
        return type(self)(self._parts, places if own is None else [own[each] for each in places], self.is_partial)

    @property
    def actions(self) -> list[str]:
        return self._column([[action] * len(each.times) for action, each in self._parts])

    @property
    def sequences(self) -> list[int]:
        return self._column([each.sequences for _, each in self._parts])

    @property
    def values(self) -> list[dict[str, Any]]:
        return self._column([each.values for _, each in self._parts])

    def _column[Value](self, parts: list[list[Value]]) -> list[Value]:
        joined = parts[0] if len(parts) == 1 else [value for each in parts for value in each]
        return joined if self._places is None else [joined[place] for place in self._places]
