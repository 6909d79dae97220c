"""Fetching what the caches lack, in as few round trips as there can be."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from dinserve.remote.cache import RecordCache
from dinserve.remote.connection import FAILURES, Link
from dinserve.remote.health import Health, finishes_within

log = logging.getLogger(__name__)

Records = dict[RecordCache, dict[Any, bytes]]

_CONCURRENT_TRIPS = 4
_SECONDS_PER_KEY = 50e-6  # Added to the timeout, so that a huge request isn't taken for a slow Redis.
_SECONDS_BETWEEN_WARNINGS = 10


class _Trip:
    """One round trip. It takes more keys until it sets out."""

    def __init__(self) -> None:
        self.keys: defaultdict[RecordCache, set[Any]] = defaultdict(set)
        self.records: Records = {}
        self.over = asyncio.Event()


class Fetcher:
    def __init__(self, link: Link, health: Health) -> None:
        self._link, self._health = link, health
        self._trips: dict[_Trip, asyncio.Task[None]] = {}
        self._boarding: _Trip | None = None
        self._slots = asyncio.Semaphore(_CONCURRENT_TRIPS)
        self._next_warning = 0.0

    async def get(self, wanted: Mapping[RecordCache, set[Any]]) -> Records:
        """Leaves out what can't be had in time."""
        found: Records = {}
        awaited: defaultdict[_Trip, list[tuple[RecordCache, set[Any]]]] = defaultdict(list)
        for cache, keys in wanted.items():
            found[cache], missing = cache.get(keys)
            if missing and not self._health.fault:
                for trip in self._trips:
                    if not trip.over.is_set() and (shared := missing & trip.keys[cache]):
                        awaited[trip].append((cache, shared))
                        missing -= shared
                if missing:
                    trip = self._boarding or self._new_trip()
                    trip.keys[cache] |= missing
                    awaited[trip].append((cache, missing))
        for trip, parts in awaited.items():
            await trip.over.wait()
            for cache, keys in parts:
                records = trip.records.get(cache, {})
                found[cache] |= {key: records[key] for key in keys if key in records}
        return found

    def _new_trip(self) -> _Trip:
        trip = self._boarding = _Trip()
        self._trips[trip] = asyncio.create_task(self._travel(trip))
        return trip

    async def _travel(self, trip: _Trip) -> None:
        try:
            async with self._slots:
                self._boarding = None
                if self._health.fault:
                    return
                wanted = {cache: list(keys) for cache, keys in trip.keys.items()}
                fetching = asyncio.create_task(self.fetch(wanted))
                allowed = self._health.timeout + _SECONDS_PER_KEY * sum(map(len, wanted.values()))
                if await finishes_within(fetching, allowed):
                    trip.records = fetching.result()
                    return
            self._health.report_slow()
            trip.over.set()
            await fetching
        finally:
            trip.over.set()
            del self._trips[trip]

    async def fetch(self, wanted: Mapping[RecordCache, Sequence[Any]]) -> Records:
        """Straight from Redis, into the caches."""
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
