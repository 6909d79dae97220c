"""A worker's use of the event store: taking events in, reading them for a request, and erasing a user."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dinserve.errors import DeadlinePassed, StoreError
from dinserve.events.event import parse_events, user_digest
from dinserve.events.record import Past, Retention
from dinserve.events.store import ERASURE_SECONDS, open_store
from dinserve.rows.vocabulary import Id
from dinserve.runtime.event_intake import Intake
from dinserve.runtime.waiting_client import Caller
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

FOUND = ("events", "nothing", "unavailable")
"""What a read may find."""


class EventKeeper:
    """Belongs to the event loop that starts it."""

    def __init__(self, settings: Settings, metrics: Metrics, scoring_so_far: Callable[[], object]) -> None:
        self._settings, self._metrics = settings, metrics
        self.intake = Intake(settings.max_queue_ms / 1000, scoring_so_far)

    async def start(self, shared_folder: Path) -> None:
        """Only a server's first workers may make a store. To one that replaces another, a missing store was lost."""
        settings, was_opened = self._settings, shared_folder / "events-opened"
        assert settings.events
        self._store = await open_store(
            settings.events.get_secret_value(),
            Retention(settings.events_per_action, settings.events_days),
            prefix=settings.events_prefix,
            create=settings.create_events and not was_opened.exists(),
            timeout=settings.events_timeout_ms / 1000,
        )
        was_opened.touch()

    async def stop(self) -> None:
        await self._store.close()

    @property
    def fault(self) -> str | None:
        return self._store.fault

    def is_erased(self, user: Id) -> bool:
        return user is not None and bool(erased := self._store.erased) and user_digest(user) in erased

    async def add(self, body: bytes, caller: Caller) -> int:
        """Returns the count of its events once they are durable. After an error, any of them may have been stored."""
        try:
            async with asyncio.timeout(caller.deadline - time.monotonic()), self.intake.admitted(len(body), caller):
                await self._store.add(events := parse_events(body))
        except TimeoutError:
            raise DeadlinePassed("the events were stored") from None
        self._metrics.counts["events",] += len(events)
        return len(events)

    async def read(self, user: str) -> Past | None:
        """None if the store can't be read, and the operator chose to have such scores flagged."""
        try:
            past = await self._store.read(user)
        except StoreError:
            self._metrics.counts["event_reads", "unavailable"] += 1
            if self._settings.unavailable_events == "flag":
                return None
            raise
        self._metrics.counts["event_reads", "events" if past else "nothing"] += 1
        return past

    async def describe(self, user: str) -> dict[str, Any]:
        return (await self._store.read(user)).describe()

    async def erase(self, user: str) -> None:
        """Returns once every worker that can reach the store has read the mark."""
        await self._store.erase(user)
        self._metrics.counts["erasures",] += 1
        log.info("Erased a user")
        await asyncio.sleep(ERASURE_SECONDS)
