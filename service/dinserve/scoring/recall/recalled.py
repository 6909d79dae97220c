"""What the store added to a request."""

from typing import Any, NamedTuple

from dinserve.scoring.recall.columns import Described
from dinserve.scoring.recall.selection import Selection

_SECOND = 1_000_000


class Recalled(NamedTuple):
    now: float
    history: dict[str, list[Any]]
    """As a caller would have sent it, without the lists that were left to the catalogue."""
    maps: dict[str, dict[str, int]]
    entries: dict[str, Selection]
    """By history."""
    described: Described | None = None
    """What the catalogue said of the events' items."""

    def laid_over(self, body: dict[str, Any]) -> dict[str, Any]:
        """The request's body, such that it has the same scores without a store."""
        user = {"user": (body.get("user") or {}) | self.maps} if self.maps else {}
        return body | user | {"history": self.history, "now": self.now}

    def events_of(self, history: str) -> dict[str, list[Any]]:
        """For people, in the order of the history's entries."""
        own = self.entries[history]
        return {"item": own.items, "time": [each / _SECOND for each in own.times], "action": own.actions}
