"""What a reply must say beside its scores."""

from collections.abc import Iterable

from dinserve.bundle.features import Features
from dinserve.request.parsing import Request
from dinserve.rows.vocabulary import Id

REASONS = ("null", "empty", "padded", "cut", "out_of_range", "future", "unavailable", "stale")
"""What a label under `degraded` may have before its colon."""


class Notes:
    __slots__ = ("_features", "_request", "degraded", "explained", "id_counts", "last_update", "unknown")

    def __init__(self, features: Features, request: Request) -> None:
        self._features = features
        self._request = request
        self.unknown: dict[str, list[Id]] = {}
        self.degraded: dict[str, list[int]] = {}
        self.id_counts: tuple[int, ...] = ()
        """For the metrics: how many ids each id feature had."""
        self.last_update: int | None = None
        """For the logs: how far the live updates had got, on a server that follows them."""
        self.explained: dict[str, set[int]] = {}
        """Places in a column that are null only because of their item, of which the reply already tells."""

    def add_unknown(self, name: str, ids: Iterable[Id]) -> None:
        """Nulls among `ids` are skipped."""
        if distinct := {str(id_): id_ for id_ in (*self.unknown.get(name, ()), *ids) if id_ is not None}:
            self.unknown[name] = list(distinct.values())

    def degrade(self, reason: str, name: str, places: Iterable[int]) -> None:
        """Lists the candidates whose scores rest on these places of a column, unless training had such gaps."""
        affected = set(places)
        if reason != "unavailable":
            affected -= self.explained.get(name, set())
        if not affected or (reason in ("null", "empty") and name in self._features.seen.lacked):
            return
        label = f"{reason}:{name}"
        if name in self._features.columns and len(self._request.columns[name]) > 1:
            self.degraded[label] = sorted(affected.union(self.degraded.get(label, ())))
        else:
            self.degrade_all(label)

    def degrade_all(self, label: str) -> None:
        self.degraded[label] = list(range(self._request.count))
