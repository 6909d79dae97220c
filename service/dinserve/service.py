"""A worker's service: a request's path from body to reply, whatever protocol brought it."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Any

from dinserve.batcher import Batcher
from dinserve.caller import Caller
from dinserve.errors import Conflict, Forbidden, RequestError, Unavailable
from dinserve.kernels.loading import load_kernels
from dinserve.metrics import Metrics, Series
from dinserve.metrics_exchange import REPORT_SECONDS, Exchange
from dinserve.model import Model
from dinserve.notes import Notes
from dinserve.request_schema import check_shape, named_version
from dinserve.settings import Settings
from dinserve.versions import Versions

log = logging.getLogger(__name__)


class Service:
    """Belongs to the event loop that starts it."""

    def __init__(self, settings: Settings, shared_folder: Path) -> None:
        self._settings, self._limits = settings, settings.limits
        self.metrics = Metrics(settings.metrics)
        outcomes: list[type[RequestError]] = [RequestError, *RequestError.__subclasses__()]
        self.metrics.start_at_zero(("requests", each.code) for each in outcomes if each not in (Conflict, Forbidden))
        self.metrics.start_at_zero(("degraded_requests", each) for each in ("null", "empty", "unavailable", "stale"))
        self.versions = Versions(settings, self.metrics)
        self._exchange = Exchange(shared_folder)

    @property
    def model(self) -> Model:
        return self.versions.loaded[0].model

    async def start(self) -> None:
        load_kernels(self._settings.redis_url is not None)
        await self.versions.start()
        threads = self.model.engine.threads or self._settings.engine_threads
        self._batcher = Batcher(threads, self._settings.max_queue_ms / 1000, self.metrics)
        self._tasks = [asyncio.create_task(self.versions.watch()), asyncio.create_task(self._keep_reporting())]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.versions.stop()
        self._batcher.close()

    async def predict(self, body: bytes, caller: Caller, times: list[float]) -> tuple[dict[str, Any], Notes]:
        """Appends the end of each stage to `times`."""
        self._batcher.admit(caller.deadline)
        check_shape(body, self._limits)
        name = named_version(body)
        version = self.versions.loaded[0] if name is None else self.versions.named(name)
        if version.damage:
            raise Unavailable(version.damage)
        model = version.model
        version.in_flight += 1
        try:
            request = model.parse(body)
            times.append(time.monotonic())
            assembled, notes = await model.prepare(request)
            times.append(time.monotonic())
            scores = [await self._batcher.score(model.engine, job, caller) for job in assembled.jobs]
            times.append(time.monotonic())
            return model.reply(request, assembled, notes, scores), notes
        finally:
            version.in_flight -= 1

    async def scrape(self) -> bytes:
        asked_at = time.monotonic()
        self._report()
        return await self._exchange.scrape(asked_at)

    async def _keep_reporting(self) -> None:
        failing = False
        while self.metrics.enabled:
            try:
                self._report()
                failing = False
            except OSError as error:
                if not failing:
                    log.error("Can't share this worker's metrics: %s", error)
                failing = True
            await asyncio.sleep(REPORT_SECONDS)

    def _report(self) -> None:
        for version in self.versions.loaded:
            for store, counts in version.model.source.statistics().items():
                for kind in ("hits", "misses"):
                    self.metrics.counts[f"cache_{kind}", store] += counts[kind] - version.reported.get((store, kind), 0)
                    version.reported[store, kind] = counts[kind]
        gauges: dict[Series, float] = {
            ("workers",): 1,
            ("serving_workers", self.model.manifest.model_version): 1,
            ("refused_versions",): len(self.versions.refused),
            ("queue_requests",): self._batcher.waiting,
            ("queue_seconds",): self._batcher.backlog_seconds,
        }
        self._exchange.report(self.metrics.totals() | gauges)
