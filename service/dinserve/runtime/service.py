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
from dinserve.runtime.models.served import Models, Served
from dinserve.runtime.thread_share import ThreadShare, share_of_cores
from dinserve.runtime.versions import Versions
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.assembly import Assembled
from dinserve.scoring.explaining import Explain
from dinserve.scoring.model import Model
from dinserve.scoring.origins import Origins
from dinserve.scoring.recall.recaller import ReadEvents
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
        self.limits = settings.limits
        self.metrics = Metrics(settings.metrics)
        outcomes: list[type[RequestError]] = [RequestError, *RequestError.__subclasses__()]
        self.metrics.start_at_zero(("requests", each.code) for each in outcomes if each not in (Conflict, Forbidden))
        self.events = EventKeeper(settings, self.metrics, self._scoring_so_far) if settings.events else None
        self._read_events = self.events.read if self.events else None
        if self.events:
            self.metrics.start_at_zero(("event_requests", each.code) for each in outcomes if each not in _NOT_OF_EVENTS)
            self.metrics.start_at_zero([("events",), ("erasures",), *(("event_reads", each) for each in FOUND)])
        is_erased = self.events.is_erased if self.events else None
        self.models = Models(settings, self.metrics, shared_folder, is_erased, self._equip)
        self._example: dict[str, Any] = json.loads(settings.example.read_bytes()) if settings.example else {}
        self._shared_folder, self._exchange = shared_folder, Exchange(shared_folder)

    def _equip(self, served: Served) -> None:
        served.metrics.start_at_zero(("degraded_requests", each) for each in REASONS)
        served.versions.traffic.is_busy = lambda: self._batcher.admission.waiting
        served.versions.traffic.read_events = self._read_events

    def versions_of(self, name: str | None) -> Versions:
        """For operators, who among several models must always name one."""
        return self.models.named(name, or_default=False).versions

    @property
    def model(self) -> Model:
        """The one for requests that name none."""
        return self.models.named(None).current

    def example_of(self, model: Model) -> dict[str, Any]:
        """Among several models, `--example` is for those that it names, or for all."""
        hider, example = model.source.hider, self._example
        name = next((each.name for each in self.models.working if each.current is model), None)
        named = example.get("model", name)
        is_for_it = self.models.only or name in (named if isinstance(named, list) else [named])
        if not (example and is_for_it) or (hider and hider.is_named_in(example)):
            example = example_request(self.shown_features(model))
        return example if self.models.only else {"model": name} | example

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
            await self.models.start()
            if_it_fails.pop_all()
        if fixed := self.models.working[0].current.engine.threads or self._settings.threads:
            share = ThreadShare(fixed)
        else:
            share = share_of_cores(usable_cores(), self._settings.worker_count, self._shared_folder)
        self._batcher = Batcher(share, self._settings.max_queue_ms / 1000, self.metrics)
        self._tasks = [asyncio.create_task(self.models.watch()), asyncio.create_task(self._keep_reporting())]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._report()
        self._exchange.close()
        await self.models.stop()
        self._batcher.close()
        if self.events:
            await self.events.stop()

    async def check_alive(self) -> None:
        """The models share a device, so a fault in any calls for a restart."""
        for engine in [each.current.engine for each in self.models.working]:
            await asyncio.to_thread(engine.check_device)
            if engine.fault:
                raise Unavailable(engine.fault)

    async def check_ready(self, name: str | None = None) -> None:
        """Of that model, or else of any: a broken one mustn't take the others' traffic away."""
        await self.check_alive()
        asked = self.models.by_name.values() if name is None else [self.models.named(name)]
        if all(problems := [each.why_not_ready for each in asked]):
            raise Unavailable("; ".join(filter(None, problems)) or "there is no model")

    def seconds_in_batches(self) -> float:
        """For how long, in all, batches of candidates or of events have held the event loop."""
        return self._batcher.execution.seconds_on_the_loop + (self.events.intake.seconds_busy() if self.events else 0)

    def _scoring_so_far(self) -> object:
        return self._batcher.execution.seconds_on_the_loop, self._batcher.admission.waiting

    def admit(self, caller: Caller) -> None:
        """Before the body is parsed."""
        self._batcher.admission.admit(caller)

    async def score(
        self,
        model: Model,
        request: Request,
        caller: Caller,
        times: list[float],
        explain: Explain | None = None,
        read_events: ReadEvents | None = None,
    ) -> tuple[dict[str, Any], Notes]:
        """Appends the end of each stage to `times`."""
        origins = None
        if explain:
            model.explainer.check_size(request)
            origins = Origins(model.features, request, explain.sees_events)
        times.append(time.monotonic())
        run = partial(self._run, caller, times)
        reply, notes, assembled = await model.answer(request, run, read_events or self._read_events, origins)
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
        for served in self.models.by_name.values():
            _count_caches(served)
        gauges: dict[Series, float] = {
            ("workers",): 1,
            ("event_store_down_workers",): int(bool(self.events and self.events.fault)),
            ("queue_requests",): self._batcher.admission.waiting,
            ("queue_seconds",): self._batcher.admission.backlog_seconds,
        }
        values = self.metrics.drain() | gauges
        for served in self.models.by_name.values():
            values |= served.metrics.labelled(_gauges_of(served))
            values |= served.metrics.labelled(served.skew.drain(each.model for each in served.versions.loaded))
            if served.metrics is not self.metrics:
                values |= served.metrics.drain()
        self._exchange.report(values)


def _count_caches(served: Served) -> None:
    for version in served.versions.loaded:
        for store, counts in version.model.source.statistics().items():
            for kind in ("hits", "misses"):
                served.metrics.counts[f"cache_{kind}", store] += counts[kind] - version.reported.get((store, kind), 0)
                version.reported[store, kind] = counts[kind]


def _gauges_of(served: Served) -> dict[Series, float]:
    gauges: dict[Series, float] = {("refused_versions",): len(served.versions.refused)}
    if served.metrics.model:
        gauges["model_down_workers",] = int(bool(served.why_not_ready))
    if not served.problem:
        gauges["serving_workers", served.current.manifest.model_version] = 1
        gauges["gpu_fallback_workers",] = int(served.current.engine.gpu_failure is not None)
    return gauges
