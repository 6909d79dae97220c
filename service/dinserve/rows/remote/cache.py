"""A worker's LRU of one store's records.

cachetools keeps the order of the slots, and so decides what is evicted. Asking it about every id would cost a
quarter of a request's time, so hits are found in bulk through an index, and a slot that is still among the most
recent half isn't moved to the front again.

Once the cache is full and busy, a row gets in only when it is missed a second time. Most that are
missed are never asked for again, and would push out rows that are.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from dinserve.arrays import Ints
from dinserve.kernels.slots import MISSING, SKIPPED, Words, assign_slots, find_slots, restamp, seen_before
from dinserve.rows.remote.layout import Store

BUSY_AFTER_MISSES = 100_000


class RecordCache:
    """For the event loop's thread only. It hands out copies, so eviction can't change a request's rows."""

    def __init__(self, store: Store, key_format: bytes, capacity: int) -> None:
        self.store, self.key_format = store, key_format
        self.capacity = capacity = min(capacity, 2 * store.size + 10_000)  # The rest is room for absent ids.
        self._order: LRUCache[int, None] = LRUCache(capacity)
        heads, links = np.zeros(2 << capacity.bit_length(), np.int32), np.zeros(capacity, np.int32)
        self._held = np.zeros((capacity, store.key_words), np.uint64)
        self._index = heads, links, self._held
        self._marks = np.zeros(1 << capacity.bit_length(), np.int32)
        self._records = np.zeros(capacity + 2, store.record_type)  # The last two answer for SKIPPED and MISSING.
        self._records[SKIPPED] = self._records[MISSING] = store.absent
        self._stamps, self._clock = np.zeros(capacity, np.int64), 0  # The clock counts moves to the front.
        self.hits = self.misses = self.fetched = 0

    def get(self, keys: Words) -> tuple[NDArray[Any], Ints]:
        """Each key's record, and the positions that were missed. Those, and keys past the limit, read as absent."""
        slots, missing = find_slots(*self._index, keys, self.store.key_limit)
        old = restamp(self._stamps, slots, self._clock, self.capacity // 2).tolist()
        for slot in old:
            self._order[slot]
        self._clock += len(old)
        self.hits += len(keys) - len(missing)
        self.misses += len(missing)
        return self._records.take(slots), missing

    def put(self, records: Mapping[Any, bytes]) -> None:
        keys, order, used = self.store.key_array(list(records)), self._order, len(self._order)
        new = find_slots(*self._index, keys, self.store.key_limit)[1][: self.capacity]
        seen = seen_before(self._marks, keys[new])
        if self.misses > BUSY_AFTER_MISSES and used == self.capacity:
            new = new[seen]
        free = range(used, min(used + len(new), self.capacity))
        taken = [*free, *[order.popitem()[0] for _ in range(len(new) - len(free))]]
        for slot in taken:
            order[slot] = None
        slots = np.array(taken, np.int64)
        assign_slots(*self._index, keys[new], slots, used)
        self._records[slots] = np.array(list(records.values()), self.store.record_type)[new]
        self._stamps[slots] = self._clock
        self._clock += len(slots)

    def keys(self) -> Words:
        """The most recently used first."""
        return self._held[np.argsort(-self._stamps[: len(self._order)])]

    def statistics(self) -> dict[str, int]:
        return {"rows": len(self._order), "hits": self.hits, "misses": self.misses, "fetched": self.fetched}
