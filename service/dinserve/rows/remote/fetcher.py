"""Fetching what the caches lack, in as few round trips as there can be."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.kernels.slots import Words
from dinserve.rows.remote.cache import RecordCache
from dinserve.rows.remote.connection import FAILURES, Link
from dinserve.rows.remote.health import Health
from dinserve.rows.remote.tasks import Tasks, finishes_within

log = logging.getLogger(__name__)

Records = dict[RecordCache, dict[Any, bytes]]

_CONCURRENT_TRIPS = 4
_KEYS_AT_ONCE = 4000  # Each costs the event loop a few microseconds, before the call and after it.
_SECONDS_PER_KEY = 50e-6  # Added to the timeout, so that a huge request isn't taken for a slow Redis.
_SECONDS_BETWEEN_WARNINGS = 10


class _Trip:
    """One round trip. It takes more keys until it sets out."""

    def __init__(self) -> None:
        self.keys: defaultdict[RecordCache, set[Any]] = defaultdict(set)
        self.records: Records = {}
        self.over = asyncio.Event()


class Fetcher:
    def __init__(self, link: Link, health: Health, tasks: Tasks) -> None:
        self._link, self._health, self._tasks = link, health, tasks
        self._trips: list[_Trip] = []
        self._boarding: _Trip | None = None
        self._slots = asyncio.Semaphore(_CONCURRENT_TRIPS)
        self._next_warning = 0.0

    async def get(self, lists: Sequence[tuple[RecordCache, Words]]) -> list[tuple[NDArray[Any], list[int]]]:
        """For each list of keys their records, and the positions of those that couldn't be had in time."""
        results, awaited = [], []
        for cache, keys in lists:
            records, missing = cache.get(keys)
            results.append((records, unavailable := missing.tolist()))
            if unavailable and not self._health.fault:
                needed = cache.store.key_list(keys[missing])
                awaited.append((cache, records, unavailable, needed, self._board(cache, set(needed))))
        for cache, records, unavailable, needed, trips in awaited:
            fetched: dict[Any, bytes] = {}
            for trip in trips:
                await trip.over.wait()
                fetched |= trip.records.get(cache, {})
            records[unavailable] = np.array([fetched.get(key, cache.store.absent) for key in needed], records.dtype)
            unavailable[:] = [position for position, key in zip(unavailable, needed, strict=True) if key not in fetched]
        return results

    def _board(self, cache: RecordCache, keys: set[Any]) -> list[_Trip]:
        """The trips that will bring these keys. A key that is already on its way isn't asked for again."""
        trips = []
        for trip in self._trips:
            if trip is not self._boarding and not trip.over.is_set() and (shared := keys & trip.keys[cache]):
                trips.append(trip)
                keys -= shared
        if keys:
            trips.append(self._boarding or self._new_trip())
            trips[-1].keys[cache] |= keys
        return trips

    def _new_trip(self) -> _Trip:
        trip = self._boarding = _Trip()
        self._trips.append(trip)
        self._tasks.start(self._travel(trip))
        return trip

    async def _travel(self, trip: _Trip) -> None:
        try:
            async with self._slots:
                self._boarding = None
                if self._health.fault:
                    return
                wanted = {cache: list(keys) for cache, keys in trip.keys.items() if keys}
                fetching = self._tasks.start(self.fetch(wanted))
                allowed = self._health.timeout + _SECONDS_PER_KEY * sum(map(len, wanted.values()))
                if await finishes_within(fetching, allowed):
                    trip.records = fetching.result()
                    return
            self._health.report_slow()
            trip.over.set()
            await fetching
        finally:
            trip.over.set()
            self._trips.remove(trip)

    async def fetch(self, wanted: Mapping[RecordCache, Sequence[Any]]) -> Records:
        """Straight from Redis, into the caches. Very many keys take several calls."""
        if sum(map(len, wanted.values())) <= _KEYS_AT_ONCE:
            return await self._fetch_at_once(wanted)
        found: Records = {cache: {} for cache in wanted}
        for cache, keys in wanted.items():
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                if not (part := await self._fetch_at_once({cache: keys[start : start + _KEYS_AT_ONCE]})):
                    return found
                found[cache] |= part[cache]
        return found

    async def _fetch_at_once(self, wanted: Mapping[RecordCache, Sequence[Any]]) -> Records:
        """Empty if Redis fails."""
        names = {
            cache: [cache.key_format % number for number in cache.store.pages_of(keys)]
            for cache, keys in wanted.items()
        }
        distinct = list({name for each in names.values() for name in each})
        try:
            pages = dict(zip(distinct, await self._link.get_many(distinct), strict=True))
        except FAILURES as error:
            self._health.report_failure(error)
            return {}
        found: Records = {}
        for cache, keys in wanted.items():
            read = cache.store.record
            found[cache] = records = {
                key: record
                for key, name in zip(keys, names[cache], strict=True)
                if (page := pages[name]) and (record := read(page, key)) is not None
            }
            cache.put(records)
            cache.fetched += len(records)
            if len(records) < len(keys) and time.monotonic() > self._next_warning:
                self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                log.warning("Redis has lost part of %s: run dinserve publish", cache.store.name)
        return found
