"""The event store: adding, reading, erasing and sweeping, over either storage."""

import asyncio
import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from struct import Struct

import orjson

from dinserve.errors import StoreError
from dinserve.events.event import SECOND, Event, user_digest
from dinserve.events.file_storage import FileStorage
from dinserve.events.record import Past, Retention, tail_entry
from dinserve.events.redis_storage import RedisStorage
from dinserve.events.storage import SHARDS, Fold, Storage, Stored
from dinserve.options import DEFAULT_EVENTS_PREFIX
from dinserve.rows.remote.tasks import Tasks

log = logging.getLogger(__name__)

ERASURE_SECONDS = 0.5
"""Every worker that can reach the store knows of an erasure within this time."""
_POLL_SECONDS = 0.2
_TURN_SECONDS = 86400 / SHARDS  # Each shard is swept once a day.
LONG_TAIL_BYTES = 420
"""A longer tail makes reads dearer, and a shorter one writes."""
_FOLDS_AT_ONCE = 64
_MARK = Struct("<16sq")  # The user's digest, and the time that they are erased through


class EventStore:
    """One for a process, on its event loop. Every failure is a StoreError."""

    def __init__(self, storage: Storage, retention: Retention) -> None:
        self._storage, self.retention = storage, retention
        self.erased: dict[bytes, int] = {}
        """By a user's digest, the time through which their events are ignored. It only grows."""
        self.fault: str | None = None
        """Set while polls fail. Anyone may be shown it, so the cause, which may name a host, is only in the log."""
        self._waiting: list[tuple[list[tuple[bytes, bytes]], asyncio.Future[None]]] = []
        self._writing: asyncio.Task[None] | None = None
        self._folding: asyncio.Task[None] | None = None
        self._tasks = Tasks()

    async def read(self, user: int | str) -> Past:
        base, tail = await self._storage.read(user_digest(user))
        return Past(base, tail, self.retention, time.time())

    async def add(self, events: Sequence[Event]) -> int:
        """Once they are durable, returns how many were ignored since they came from before their user's erasure.

        After a failure or a cancellation some may have been added, and sending all again is safe.
        """
        received, erased, entries = int(time.time()), self.erased, []
        for event in events:
            digest = user_digest(event.user)
            if digest not in erased or event.time > erased[digest]:
                entries.append((digest, tail_entry(event, received)))
        self._waiting.append((entries, added := asyncio.get_running_loop().create_future()))
        if not self._writing or self._writing.done():
            self._writing = self._tasks.start(self._write())
        await added
        return len(events) - len(entries)

    async def _write(self) -> None:
        """Whatever arrives during one commit shares the next. Its folds overlap that, and fall no further behind."""
        while self._waiting:
            group, self._waiting = self._waiting, []
            long: list[bytes] = []
            failure = None
            try:
                long = await self._append(entry for entries, _ in group for entry in entries)
            except Exception as error:
                failure = error
            for _, added in group:
                if not added.done():
                    added.set_exception(failure) if failure else added.set_result(None)
            if long:
                if self._folding:
                    await asyncio.wait([self._folding])
                self._folding = self._tasks.start(self._fold_long(long))

    async def _fold_long(self, digests: Sequence[bytes]) -> None:
        try:
            await self._fold(digests, lambda stored, _: len(stored.tail) >= LONG_TAIL_BYTES)
        except StoreError as error:  # The events are safe in their tails.
            log.warning("%s", error)

    async def _append(self, entries: Iterable[tuple[bytes, bytes]]) -> list[bytes]:
        by_user = defaultdict(list)
        for digest, entry in entries:
            by_user[digest].append(entry)
        tails = {digest: b"".join(each) for digest, each in by_user.items()}
        return await self._storage.append(tails, LONG_TAIL_BYTES) if tails else []

    async def _fold(self, digests: Sequence[bytes], is_due: Callable[[Stored, Past], bool]) -> None:
        """One that loses a race is left to the winner."""
        for some in batched(digests, _FOLDS_AT_ONCE):
            folds, clock = [], time.time()
            for digest, stored in zip(some, await self._storage.read_many(some), strict=True):
                with suppress(StoreError):  # A damaged record stays, so that reading it fails.
                    past = Past(*stored, self.retention, clock)
                    if is_due(stored, past):
                        folds.append(Fold(digest, stored, past.as_base()))
            if folds:
                await self._storage.fold(folds)
            await asyncio.sleep(0)

    async def erase(self, user: int | str) -> None:
        digest = user_digest(user)
        while True:
            [stored] = await self._storage.read_many([digest])
            past = self._readable(stored)
            past.erase(round(time.time() * SECOND))
            if await self._storage.fold([Fold(digest, stored, past.as_base())]):
                break
        self._note_erasure(digest, past.erased_through)
        await self._storage.mark(_MARK.pack(digest, past.erased_through))

    def _readable(self, stored: Stored) -> Past:
        """A damaged record can be erased too."""
        try:
            return Past(*stored, self.retention, time.time())
        except StoreError:
            return Past.of([])

    def _note_erasure(self, digest: bytes, through: int) -> None:
        self.erased[digest] = max(through, self.erased.get(digest, through))

    async def sweep(self, shards: Iterable[int]) -> None:
        """Deletes what has expired. Reads already leave it out."""
        for shard in shards:
            await self._fold(await self._storage.digests_in(shard), lambda _, past: past.has_lapsed)
        await self._storage.release_space()

    async def follow(self) -> None:
        """Learns of all erasures so far. From then on it polls for more, and takes turns at sweeping."""
        await self._read_marks()
        self._tasks.start(self._keep_polling())
        self._tasks.start(self._keep_sweeping())

    async def _read_marks(self) -> None:
        while marks := await self._storage.new_marks():
            for mark in marks:
                if len(mark) != _MARK.size:
                    raise StoreError(f"{self._storage.name} is damaged: an erasure can't be read")
                self._note_erasure(*_MARK.unpack(mark))

    async def _keep_polling(self) -> None:
        logged = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            cause = None
            try:
                await self._read_marks()
            except StoreError as error:
                cause = str(error)
            if cause != logged:
                log.log(logging.WARNING if cause else logging.INFO, "%s", cause or "The event store is serving again")
            logged, self.fault = cause, cause and "the event store can't be read; the log says why"

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_TURN_SECONDS - time.time() % _TURN_SECONDS)
            try:
                if not self.fault and (turns := await self._storage.take_turn(round(time.time() / _TURN_SECONDS))):
                    await self.sweep([turns % SHARDS])
            except StoreError as error:
                log.warning("Expired events weren't swept: %s", error)

    async def close(self) -> None:
        """Finishes the writes that it has been given."""
        if self._writing:
            await asyncio.wait([self._writing])
        if self._folding:
            await asyncio.wait([self._folding])
        await self._tasks.end()
        await self._storage.close()


def storage_at(location: str | Path, prefix: str = DEFAULT_EVENTS_PREFIX, timeout: float = 1.0) -> Storage:
    """A mistyped URL isn't taken for a file, whose name would be logged with the password in it."""
    if re.search(r"://|^\s*redis[\w+]*:|:.*@", str(location)):
        return RedisStorage(str(location), prefix, timeout)
    return FileStorage(Path(location))


async def open_store(
    location: str | Path,
    retention: Retention | None = None,
    prefix: str = DEFAULT_EVENTS_PREFIX,
    create: bool = True,
    timeout: float = 1.0,
) -> EventStore:
    """`location` is a file or a Redis URL. The store remembers `retention`, for whoever opens it with none.

    `timeout` is the seconds that a read waits for Redis.
    """
    storage = storage_at(location, prefix, timeout)
    try:
        if await storage.open(create):
            log.warning("Made %s, which is new and empty", storage.name)
        kept = await storage.retention(orjson.dumps(retention) if retention else None)
        store = EventStore(storage, Retention(**orjson.loads(kept or b"{}")))
        await store.follow()
    except BaseException:
        await storage.close()
        raise
    return store


def load_events(
    location: str | Path,
    batches: Iterable[Sequence[Event]],
    retention: Retention | None = None,
    prefix: str = DEFAULT_EVENTS_PREFIX,
) -> None:
    """Adds events from outside an event loop, also while servers use the store."""

    async def load() -> None:
        store = await open_store(location, retention, prefix)
        try:
            for events in batches:
                await store.add(events)
        finally:
            await store.close()

    asyncio.run(load())
