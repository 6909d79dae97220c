"""What a reply must say beside its scores."""

from collections.abc import Iterable
from itertools import repeat

from dinserve.bundle.features import Features
from dinserve.request.parsing import Request
from dinserve.rows.vocabulary import Id
from dinserve.scoring.recall.recalled import Recalled

REASONS = ("null", "empty", "padded", "cut", "out_of_range", "future", "forgotten", "unavailable", "stale")
"""What a label under `degraded` may have before its colon."""
MAX_UNKNOWN = 100_000
"""The most ids that are listed for one feature."""


class Notes:
    __slots__ = (
        "_features",
        "_listed",
        "_request",
        "degraded",
        "explained",
        "id_counts",
        "is_of_erased",
        "last_update",
        "recalled",
        "resolved",
        "unknown",
        "user_key",
    )

    def __init__(self, features: Features, request: Request) -> None:
        self._features = features
        self._request = request
        self.unknown: dict[str, list[Id]] = {}
        self._listed: dict[str, set[str]] = {}
        self.degraded: dict[str, list[int]] = {}
        self.id_counts: tuple[int, ...] = ()
        """For the metrics: how many ids each id feature had."""
        self.last_update: int | None = None
        """For the logs: how far the live updates had got, on a server that follows them."""
        self.user_key = request.user_key
        self.is_of_erased = False
        """Nothing may keep such a user's request."""
        self.recalled: Recalled | None = None
        """For the logs and /explain: what the event store supplied."""
        self.resolved: Request | None = request
        """For skew: with the values that the model saw. Of a large request it is the first part."""
        self.explained: dict[str, set[int]] = {}
        """Places in a column that are null only because of their item, of which the reply already tells."""

    def add_unknown(self, name: str, ids: Iterable[Id]) -> None:
        """Nulls among `ids` are skipped."""
        listed = self._listed.setdefault(name, set())
        room = MAX_UNKNOWN - len(listed)
        new = {str(id_): id_ for id_ in ids if id_ is not None} if room else {}
        if texts := [text for text in new if text not in listed][:room]:
            listed.update(texts)
            self.unknown.setdefault(name, []).extend(map(new.__getitem__, texts))

    def include(self, part: "Notes") -> None:
        """Those of the next part of a large request."""
        request = part._request
        if not request.first:
            self.resolved = request
        for name, ids in part.unknown.items():
            self.add_unknown(name, ids)
        for label, places in part.degraded.items():
            if len(listed := self.degraded.setdefault(label, [])) < self._request.count:
                listed += [request.first + place for place in places]
        counts = zip(self._features.id_features, self.id_counts or repeat(0), part.id_counts, strict=False)
        self.id_counts = tuple(
            before + own if self._by_candidate(each.name) or part._by_candidate(each.name) else own
            for each, before, own in counts
        )
        self.last_update = part.last_update
        self.is_of_erased |= part.is_of_erased

    def close(self) -> None:
        """They outlive the request's values, which may take much memory."""
        del self._request, self._listed
        self.resolved = None

    def degrade(self, reason: str, name: str, places: Iterable[int]) -> None:
        """Lists the candidates whose scores rest on these places of a column, unless training had such gaps."""
        affected = set(places)
        if reason != "unavailable":
            affected -= self.explained.get(name, set())
        if not affected or (reason in ("null", "empty") and name in self._features.seen.lacked):
            return
        label = f"{reason}:{name}"
        if self._by_candidate(name):
            self.degraded[label] = sorted(affected.union(self.degraded.get(label, ())))
        else:
            self.degrade_all(label)

    def _by_candidate(self, name: str) -> bool:
        return name in self._features.spans and len(self._request.columns.get(name, ())) > 1

    def degrade_all(self, label: str) -> None:
        self.degraded[label] = list(range(self._request.count))
