"""A worker's service: a request's path from body to reply, whatever protocol brought it."""

import asyncio
import json
import logging
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.features import Features
from dinserve.cores import usable_cores
from dinserve.engines.engine import Engine
from dinserve.errors import Conflict, Forbidden, RequestError, TooManyCandidates, Unavailable, UnknownVersion
from dinserve.kernels.loading import load_kernels
from dinserve.request.pacing import Pacer
from dinserve.request.parsing import Request
from dinserve.runtime.batching import Batcher
from dinserve.runtime.event_keeper import FOUND, EventKeeper
from dinserve.runtime.thread_share import ThreadShare, share_of_cores
from dinserve.runtime.versions import Versions
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.assembly import Assembled
from dinserve.scoring.explaining import Explain
from dinserve.scoring.model import Model
from dinserve.scoring.origins import Origins
from dinserve.scoring.reply_notes import REASONS, Notes
from dinserve.scoring.sampling import example_request
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics, Series
from dinserve.telemetry.metrics_exchange import REPORT_SECONDS, Exchange

log = logging.getLogger(__name__)

_NOT_OF_EVENTS = (Conflict, TooManyCandidates, UnknownVersion)


class Service:
    """Belongs to the event loop that starts it."""

    def __init__(self, settings: Settings, shared_folder: Path) -> None:
        self._settings, self.pacer = settings, Pacer(settings.max_body_bytes)
        self.model_name = settings.model_name
        self.metrics = Metrics(settings.metrics)
        outcomes: list[type[RequestError]] = [RequestError, *RequestError.__subclasses__()]
        self.metrics.start_at_zero(("requests", each.code) for each in outcomes if each not in (Conflict, Forbidden))
        self.events = EventKeeper(settings, self.metrics, self._scoring_so_far) if settings.events else None
        self._read_events = self.events.read if self.events else None
        if self.events:
            self.metrics.start_at_zero(("event_requests", each.code) for each in outcomes if each not in _NOT_OF_EVENTS)
            self.metrics.start_at_zero([("events",), ("erasures",), *(("event_reads", each) for each in FOUND)])
        self.metrics.start_at_zero(("degraded_requests", each) for each in REASONS)
        self.versions = Versions(settings, self.metrics, shared_folder, self.events.is_erased if self.events else None)
        self._example: dict[str, Any] = json.loads(settings.example.read_bytes()) if settings.example else {}
        self._shared_folder, self._exchange = shared_folder, Exchange(shared_folder)

    @property
    def model(self) -> Model:
        return self.versions.loaded[0].model

    def example_of(self, model: Model) -> dict[str, Any]:
        hider = model.source.hider
        if self._example and not (hider and hider.is_named_in(self._example)):
            return self._example
        return example_request(self.shown_features(model))

    def shown_features(self, model: Model) -> Features:
        return model.source.hider.shown_features() if model.source.hider else model.features

    def event_keeper(self) -> EventKeeper:
        if not self.events:
            raise Conflict("this server keeps no events: start it with --events")
        return self.events

    async def start(self) -> None:
        load_kernels(self._settings.redis_url is not None)
        async with AsyncExitStack() as if_it_fails:
            if self.events:  # First, so that nothing is scored before the erasures are known.
                await self.events.start(self._shared_folder)
                if_it_fails.push_async_callback(self.events.stop)
            await self.versions.start()
            if_it_fails.pop_all()
        if fixed := self.model.engine.threads or self._settings.threads:
            share = ThreadShare(fixed)
        else:
            share = share_of_cores(usable_cores(), self._settings.worker_count, self._shared_folder)
        self._batcher = Batcher(share, self._settings.max_queue_ms / 1000, self.metrics)
        self.versions.traffic.is_busy = lambda: self._batcher.admission.waiting
        self._tasks = [asyncio.create_task(self.versions.watch()), asyncio.create_task(self._keep_reporting())]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._report()
        self._exchange.close()
        await self.versions.stop()
        self._batcher.close()
        if self.events:
            await self.events.stop()

    async def check_alive(self) -> None:
        engine = self.model.engine
        await asyncio.to_thread(engine.check_device)
        if engine.fault:
            raise Unavailable(engine.fault)

    async def check_ready(self) -> None:
        await self.check_alive()
        if problem := self.model.source.why_not_ready:
            raise Unavailable(problem)

    def seconds_in_batches(self) -> float:
        """For how long, in all, batches of candidates or of events have held the event loop."""
        return self._batcher.execution.seconds_on_the_loop + (self.events.intake.seconds_busy() if self.events else 0)

    def _scoring_so_far(self) -> object:
        return self._batcher.execution.seconds_on_the_loop, self._batcher.admission.waiting

    def admit(self, caller: Caller) -> None:
        """Before the body is parsed."""
        self._batcher.admission.admit(caller)

    async def score(
        self, model: Model, request: Request, caller: Caller, times: list[float], explain: Explain | None = None
    ) -> tuple[dict[str, Any], Notes]:
        """Appends the end of each stage to `times`."""
        origins = None
        if explain:
            model.explainer.check_size(request)
            origins = Origins(model.features, request, explain.sees_events)
        times.append(time.monotonic())
        run = partial(self._run, caller, times)
        reply, notes, assembled = await model.answer(request, run, self._read_events, origins)
        if origins:
            results = await self._batcher.run(model.explainer.step(request), assembled.jobs, caller)
            reply["attention"] = model.explainer.joined(
                assembled, results, notes.recalled if origins.sees_events else None
            )
            reply["values"] = origins.reply()
        times.append(time.monotonic())
        return reply, notes

    async def _run(self, caller: Caller, times: list[float], engine: Engine, assembled: Assembled) -> list[Floats]:
        times.append(time.monotonic())
        if engine.has_encoders:  # Before the batcher cuts a job into slices, so that they run once.
            assembled.jobs = await self._batcher.run(engine.encoding(), assembled.jobs, caller)
        scores: list[Floats] = await self._batcher.run(engine.scoring(), assembled.jobs, caller)
        if len(scores) == len(assembled.jobs):
            return scores
        return np.split(np.concatenate(scores), np.cumsum([len(job.inputs) for job in assembled.jobs[:-1]], dtype=int))

    async def scrape(self) -> bytes:
        asked_at = time.monotonic()
        self._report()
        return await self._exchange.scrape(asked_at)

    async def _keep_reporting(self) -> None:
        while self.metrics.enabled:
            self._report()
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
            ("gpu_fallback_workers",): int(self.model.engine.gpu_failure is not None),
            ("refused_versions",): len(self.versions.refused),
            ("event_store_down_workers",): int(bool(self.events and self.events.fault)),
            ("queue_requests",): self._batcher.admission.waiting,
            ("queue_seconds",): self._batcher.admission.backlog_seconds,
        }
        self._exchange.report(self.metrics.drain() | gauges)
