"""Keeping a worker's overlay in step with its version's stream, and noticing when it can't be."""

import asyncio
import contextlib
import logging
import time

import orjson
from redis.exceptions import ResponseError

from dinserve.bundle.reader import Manifest
from dinserve.errors import RemoteError
from dinserve.rows.overlay import Overlay
from dinserve.rows.remote.connection import FAILURES, Link
from dinserve.rows.remote.health import Health
from dinserve.rows.remote.layout import Keys
from dinserve.rows.remote.stream import Reading, StreamEntry, read_from
from dinserve.rows.remote.tasks import Tasks, finishes_within
from dinserve.rows.remote.versions import Published

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_TRUSTED_SECONDS = 1.0
_LOST = "Redis has lost live updates: run dinserve publish with the update log"
_BEAR_WITNESS = """
local seen = redis.call('HGET', KEYS[1], ARGV[1]) or '0'
if tonumber(string.match(seen, '%d+')) < tonumber(ARGV[2]) then
    redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] .. ' ' .. ARGV[3])
end
"""


class Follower:
    """It polls, because a blocking read would wait as happily on a stream that is gone."""

    def __init__(self, manifest: Manifest, link: Link, keys: Keys, health: Health, tasks: Tasks) -> None:
        self._manifest, self._link, self._keys, self._health = manifest, link, keys, health
        self._tasks = tasks
        self._last: StreamEntry | None = None
        self._confirmed_at = -_TRUSTED_SECONDS
        self.overlay = Overlay(manifest.features)
        self.published: Published | None = None
        self.fault: str | None = "Redis hasn't answered yet"
        """Why the last poll couldn't confirm the overlay."""

    @property
    def is_current(self) -> bool:
        return not (self.fault or self._health.fault) and time.monotonic() - self._confirmed_at < _TRUSTED_SECONDS

    @property
    def has_read_the_stream(self) -> bool:
        return self._last is not None

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._health.changed.wait()
            self._health.changed.clear()
            await self.poll()

    async def poll(self) -> None:
        try:
            doubt = await self._link.open()
            await self._read_record()
            await self._catch_up(doubt)
            fault = None
        except FAILURES as error:
            self._health.report_failure(error)
            fault = self._health.fault
        except Exception as error:  # Whatever it is, the next poll must still come.
            expected = isinstance(error, RemoteError)
            fault = str(error) if expected else f"can't read the live updates: {type(error).__name__}"
            if fault != self.fault:
                log.warning("%s", fault, exc_info=not expected)
        self.fault = fault

    async def _read_record(self) -> None:
        async def ask() -> bytes | None:
            await self._link.ping_other_nodes()
            stored: bytes | None = await self._link.client.hget(self._keys.versions, self._manifest.model_version)
            return stored

        asking = self._tasks.start(ask())
        if not (prompt := await finishes_within(asking, self._health.timeout)):
            self._health.report_slow()
        stored = await asking
        if prompt:
            self._health.report(None)
        published = stored and Published.read(self._manifest.model_version, stored)
        if not published:
            await self._bear_witness()
        if not published or not published.complete:
            raise RemoteError(f"Redis doesn't hold model {self._manifest.model_version}: run dinserve publish")
        left_out = [role.removeprefix("table/") for role in self._manifest.left_out if role.startswith("table/")]
        if lacking := [name for name in left_out if name not in published.tables]:
            raise RemoteError(f"this bundle needs table {lacking[0]} in Redis: publish with a lower --min-rows")
        if self.published and published.lineage.choice not in (None, self.published.lineage.choice):
            self._last = None  # An operator has said that it takes other updates.
        self.published = published

    async def _catch_up(self, doubt_of_primary: str) -> None:
        """Each read starts at the last entry applied, which proves that the stream is still the one followed."""
        assert self.published
        seen = await self._link.client.hget(self._keys.seen, self.published.lineage.model)
        overlay, last = self.overlay if self._last else Overlay(self._manifest.features), self._last
        while True:
            asked_at = time.monotonic()
            entries, at_end, doubt = await self._read(last.id if last else "-")
            if not entries or (last and entries[0][:2] != last[:2]):
                if not last or not await self._was_rewritten():
                    await self._bear_witness()
                    raise RemoteError(_LOST)
                overlay, last = Overlay(self._manifest.features), None
                continue
            for entry in entries[1:]:
                overlay.apply(orjson.loads(entry.body), entry.number)
            last = entries[-1]
            if overlay is self.overlay or at_end:
                self.overlay, self._last = overlay, last
            if at_end:
                if doubt_of_primary or doubt or (seen and last.number < int(seen.split()[0])):
                    raise RemoteError(doubt_of_primary or doubt or _LOST)
                self._confirmed_at = asked_at
                return

    async def _read(self, start: str) -> Reading:
        try:
            return await read_from(self._link, self._keys, self._manifest.model_version, start)
        except ResponseError as error:  # Such as for lack of a permission. Redis is up, and still gives rows.
            raise RemoteError(f"Redis refuses to read the live updates: {error}") from None

    async def _was_rewritten(self) -> bool:
        """Whether the stream still holds the last update applied, if only as a part of the state at its horizon."""
        if not self._last or not self._last.number:
            return True
        entries = (await self._read(str(self._last.number))).entries
        if entries and entries[0].number == self._last.number:
            return entries[0].update_token == self._last.update_token
        return (
            bool(entries)
            and orjson.loads((await self._read("-")).entries[0].body).get("horizon", 0) > self._last.number
        )

    async def _bear_witness(self) -> None:
        """Tells workers that start later, and commands, of the last update that this one had."""
        if self.published and self._last and self._last.number:
            arguments = self.published.lineage.model, self._last.number, self._last.update_token
            with contextlib.suppress(ResponseError):  # A replica takes no writes.
                await self._link.client.eval(_BEAR_WITNESS, 1, self._keys.seen, *arguments)
