"""Keeping a worker's overlay in step with its version's stream, and noticing when it can't be."""

import asyncio
import contextlib
import logging
import time

import orjson

from dinserve.bundle import Manifest
from dinserve.errors import RemoteError
from dinserve.overlay import Overlay
from dinserve.remote.connection import FAILURES, Link
from dinserve.remote.health import Health, finishes_within
from dinserve.remote.layout import Keys
from dinserve.remote.stream import StreamEntry, read_from
from dinserve.remote.versions import Published

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_TRUSTED_SECONDS = 1.0


class Follower:
    """It polls, because a blocking read would wait as happily on a stream that is gone."""

    def __init__(self, manifest: Manifest, link: Link, keys: Keys, health: Health) -> None:
        self._manifest, self._link, self._keys, self._health = manifest, link, keys, health
        self._last: StreamEntry | None = None
        self._confirmed_at = -_TRUSTED_SECONDS
        self.overlay = Overlay(manifest.features)
        self.published: Published | None = None
        self.fault: str | None = "Redis hasn't answered yet"
        """Why the last poll couldn't confirm the overlay."""

    @property
    def is_current(self) -> bool:
        return not (self.fault or self._health.fault) and time.monotonic() - self._confirmed_at < _TRUSTED_SECONDS

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._health.changed.wait()
            self._health.changed.clear()
            await self.poll()

    async def poll(self) -> None:
        try:
            if not self._link.client:
                await self._link.open()
            await self._read_record()
            await self._catch_up()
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

        asking = asyncio.ensure_future(ask())
        try:
            if not (prompt := await finishes_within(asking, self._health.timeout)):
                self._health.report_slow()
            stored = await asking
        finally:
            asking.cancel()
        if prompt:
            self._health.report(None)
        published = stored and Published.read(stored)
        if not published or not published.complete:
            raise RemoteError(f"Redis doesn't hold model {self._manifest.model_version}: run dinserve publish")
        left_out = [role.removeprefix("table/") for role in self._manifest.left_out if role.startswith("table/")]
        if lacking := [name for name in left_out if name not in published.tables]:
            raise RemoteError(f"this bundle needs table {lacking[0]} in Redis: publish with a lower --min-rows")
        self.published = published

    async def _catch_up(self) -> None:
        """Each read starts at the last entry applied, which proves that the stream is still the one followed."""
        overlay, last, key = self.overlay, self._last, self._keys.updates(self._manifest.model_version)
        while True:
            asked_at = time.monotonic()
            entries, at_end = await read_from(self._link.client, key, last.id if last else "-")
            if not entries:
                raise RemoteError("Redis has lost live updates: run dinserve publish with the update log")
            if last and entries[0].token != last.token:  # Refilled from another log, which is now the truth.
                overlay, last = Overlay(self._manifest.features), None
                continue
            for entry in entries[1:]:
                overlay.apply(orjson.loads(entry.body))
            last = entries[-1]
            if overlay is self.overlay or at_end:
                self.overlay, self._last = overlay, last
            if at_end:
                self._confirmed_at = asked_at
                return
