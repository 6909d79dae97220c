"""A worker's LRU of one store's records."""

from collections.abc import Mapping, Sequence
from typing import Any

from cachetools import LRUCache

from dinserve.remote.layout import Store


class RecordCache:
    """For the event loop's thread only. Records are immutable bytes, so eviction can't change a request's rows."""

    def __init__(self, store: Store, key_format: bytes, capacity: int) -> None:
        self.store, self.key_format, self.capacity = store, key_format, capacity
        self._records: LRUCache[Any, bytes] = LRUCache(capacity)
        self.hits = self.misses = self.fetched = 0

    def get(self, keys: set[Any]) -> tuple[dict[Any, bytes], set[Any]]:
        """The records that are here, and the keys that aren't."""
        records = self._records
        found = {key: records[key] for key in keys if key in records}
        self.hits += len(found)
        self.misses += len(keys) - len(found)
        return found, keys - found.keys()

    def put(self, records: Mapping[Any, bytes]) -> None:
        if self.capacity:
            self._records.update(records)

    def keys(self) -> Sequence[Any]:
        """Those that have gone longest without being evicted, and so the hottest, first."""
        return list(self._records)

    def statistics(self) -> dict[str, int]:
        return {"rows": len(self._records), "hits": self.hits, "misses": self.misses, "fetched": self.fetched}
