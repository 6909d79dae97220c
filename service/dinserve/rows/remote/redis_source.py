"""Rows and catalogue entries from an LRU, then Redis, then the bundle's own files if it has them."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from dinserve.arrays import Ints
from dinserve.bundle.features import IdFeature
from dinserve.bundle.reader import Bundle
from dinserve.errors import Unavailable
from dinserve.kernels.slots import Words
from dinserve.rows.overlay import Overlay
from dinserve.rows.remote.cache import RecordCache
from dinserve.rows.remote.connection import FAILURES, Link
from dinserve.rows.remote.fetcher import Fetcher
from dinserve.rows.remote.follower import Follower
from dinserve.rows.remote.health import Health
from dinserve.rows.remote.layout import NO_KEY, Keys, stores_of
from dinserve.rows.remote.tasks import Tasks
from dinserve.rows.remote.warming import leave_keys, warm
from dinserve.rows.row_source import Entries, Source
from dinserve.rows.tables import Rows, any_outside, row_numbers, with_stand_ins
from dinserve.rows.vocabulary import Id, digests
from dinserve.settings import Settings

_LEAVE_KEYS_SECONDS = 60
_SECONDS_TO_STOP = 2


def _digest_keys(ids: Sequence[Id]) -> Words:
    keys = np.frombuffer(bytearray().join(digests(ids)), np.uint64).reshape(-1, 2)
    if None in ids:
        keys[[id_ is None for id_ in ids]] = NO_KEY
    return keys


class RedisSource(Source):
    """Belongs to the event loop that starts it."""

    def __init__(self, bundle: Bundle, settings: Settings, url: str, by_reference: Collection[str] = ()) -> None:
        super().__init__(bundle, by_reference)
        self._manifest, self._settings = bundle.manifest, settings
        self._special = {name: bundle.special_rows(name) for name in self._features.tables}
        self._link, self._keys = Link(url), Keys(settings.redis_prefix)
        self._health, self._tasks = Health(settings.redis_timeout_ms / 1000), Tasks()
        self._follower = Follower(bundle.manifest, self._link, self._keys, self._health, self._tasks)
        self._fetcher = Fetcher(self._link, self._health, self._tasks)
        self._caches: dict[str | None, RecordCache] = {}
        """By feature, and under None the catalogue's. The others are read from files."""
        self._joined = False
        self._misses_when_left: dict[RecordCache, int] = {}

    @property
    def overlay(self) -> Overlay:
        return self._follower.overlay

    @property
    def may_lack_updates(self) -> bool:
        return not self._follower.is_current

    @property
    def why_not_ready(self) -> str | None:
        """A thin bundle is ready once it has met Redis. It stays so through an outage, to serve its cache."""
        if self._joined or not self._manifest.left_out:
            return None
        return self._follower.fault or "the cache is warming"

    def statistics(self) -> dict[str, dict[str, int]]:
        return {cache.store.name: cache.statistics() for cache in self._caches.values()}

    async def start(self) -> None:
        await self._follower.poll()
        self._tasks.start(self._follower.run())
        await self._join()
        self._tasks.start(self._look_after_caches())

    async def stop(self) -> None:
        try:
            await asyncio.wait([self._tasks.start(self._leave_keys())], timeout=_SECONDS_TO_STOP)
        finally:
            await self._tasks.end()
            await self._link.close()

    async def _join(self) -> None:
        """Learns which tables are published, and warms their caches."""
        if not self._follower.has_read_the_stream or not self._follower.published:
            return
        own = {name for name in self._features.tables if name in self.tables}
        tables = set(self._features.tables) - own
        if self._settings.rows_from == "redis":
            tables.update(self._follower.published.tables)
        stores = {
            name: each for name, each in stores_of(self._manifest, tables).items() if name not in self._by_reference
        }
        if self._settings.rows_from == "files" and self._catalogue:
            del stores[None]
        version, capacity = self._manifest.model_version, self._settings.cache_rows
        caches = {each: RecordCache(each, self._keys.pages(version, each), capacity) for each in stores.values()}
        with contextlib.suppress(*FAILURES, ValueError):  # A cold cache is only slower.
            for cache in caches.values():
                await warm(cache, self._link, self._keys, self._fetcher, self._health)
        self._caches, self._joined = {name: caches[store] for name, store in stores.items()}, True

    async def _look_after_caches(self) -> None:
        while not self._joined:
            await asyncio.sleep(0.1)
            await self._join()
        while True:
            await asyncio.sleep(_LEAVE_KEYS_SECONDS)
            await self._leave_keys()

    async def _leave_keys(self) -> None:
        """An idle worker's keys say nothing new, and would replace a busy one's."""
        for cache in self._caches.values():
            if cache.misses != self._misses_when_left.get(cache, 0) and cache.capacity and not self._health.fault:
                self._misses_when_left[cache] = cache.misses
                with contextlib.suppress(*FAILURES):
                    await leave_keys(cache, self._link, self._keys)

    def _refuse_unless_zeros(self, name: str) -> None:
        if self._settings.unavailable_rows == "error":
            raise Unavailable(f"its rows can't be fetched. {self._health.fault or 'Redis has lost them'}", name)

    async def entries(self, items: Mapping[str, Sequence[Id]]) -> tuple[Entries, Mapping[str, Collection[int]]]:
        if not (cache := self._caches.get(None)):
            return await super().entries(items)
        entries: Entries = {}
        unavailable = {}
        fetched = await self._fetcher.get([(cache, _digest_keys(ids)) for ids in items.values()])
        for (name, ids), (records, lost) in zip(items.items(), fetched, strict=True):
            if lost and self._catalogue:
                entries[name] = self._catalogue.entries(ids)
                continue
            if lost:
                self._refuse_unless_zeros(name)
                unavailable[name] = lost
            entries[name] = orjson.loads(b"[%b]" % b",".join(records.tolist()))
        return entries, unavailable

    async def rows(self, ids: Mapping[str, Sequence[Id]]) -> dict[str, Rows]:
        features = self._features_in(ids)
        remote = [(each, *self._keys_of(each, ids[each.name])) for each in features if each.name in self._caches]
        fetched = await self._fetcher.get([(self._caches[feature.name], keys) for feature, keys, _ in remote])
        rows = {}
        for (feature, _, numbers), (records, lost) in zip(remote, fetched, strict=True):
            if not lost or feature.table not in self.tables:
                rows[feature.name] = self._decode(feature, records, numbers, lost)
        for feature in features:
            if feature.name not in rows:
                rows[feature.name] = self._from_files(feature, ids[feature.name])
        return rows

    def reads_from_files(self, feature: IdFeature) -> bool:
        return self._settings.rows_from == "files" and super().reads_from_files(feature)

    def _keys_of(self, feature: IdFeature, ids: Sequence[Id]) -> tuple[Words, Ints | None]:
        """Also the row numbers, unless only the records know them."""
        if feature.coding.kind == "vocabulary":
            return _digest_keys(ids), None
        numbers = row_numbers(ids, feature.coding, self._features.tables[feature.table].rows)
        return numbers.view(np.uint64).reshape(-1, 1), numbers

    def _decode(self, feature: IdFeature, records: NDArray[Any], numbers: Ints | None, lost: list[int]) -> Rows:
        table = self._features.tables[feature.table]
        if numbers is None:
            parts = records.view([("number", np.int64), ("vector", np.float32, (table.width,))])
            numbers, vectors = parts["number"].copy(), parts["vector"].copy()
        else:
            vectors = records.view(np.float32).reshape(-1, table.width)
        if lost:
            self._refuse_unless_zeros(feature.name)
            numbers[lost] = table.rows - 1  # Inside the table, so that it isn't called unknown.
        if not any_outside(numbers, table.rows):
            return Rows(vectors, numbers, (), lost)
        return with_stand_ins(table, self._special[feature.table], vectors, numbers)._replace(unavailable=lost)
