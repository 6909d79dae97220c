"""A worker's service: a request's path from body to reply, whatever protocol brought it."""

import asyncio
import json
import logging
import time
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinserve.arrays import Floats, Ints
from dinserve.cores import usable_cores
from dinserve.engines.engine import Engine
from dinserve.errors import Conflict, Forbidden, InvalidRequest, RequestError, Unavailable
from dinserve.kernels.loading import load_kernels
from dinserve.request.padded_rows import Array
from dinserve.request.parsing import Request
from dinserve.request.schema import check_shape, named_version
from dinserve.runtime.batcher import Batcher
from dinserve.runtime.thread_share import ThreadShare, share_of_cores
from dinserve.runtime.versions import Version, Versions
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.assembly import Assembled
from dinserve.scoring.model import Model
from dinserve.scoring.reply_notes import REASONS, Notes
from dinserve.scoring.sampling import example_request
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics, Series
from dinserve.telemetry.metrics_exchange import REPORT_SECONDS, Exchange

log = logging.getLogger(__name__)


_REQUESTS_AT_ONCE = 32


class Scored(NamedTuple):
    reply: dict[str, Any]
    notes: Notes
    request: bytes | dict[str, Any]
    """As /predict takes it."""


class Service:
    """Belongs to the event loop that starts it."""

    def __init__(self, settings: Settings, shared_folder: Path) -> None:
        self._settings, self._limits = settings, settings.limits
        self.model_name = settings.model_name
        self.metrics = Metrics(settings.metrics)
        outcomes: list[type[RequestError]] = [RequestError, *RequestError.__subclasses__()]
        self.metrics.start_at_zero(("requests", each.code) for each in outcomes if each not in (Conflict, Forbidden))
        self.metrics.start_at_zero(("degraded_requests", each) for each in REASONS)
        self.versions = Versions(settings, self.metrics, shared_folder)
        self._example = settings.example and json.loads(settings.example.read_bytes())
        self._shared_folder, self._exchange = shared_folder, Exchange(shared_folder)

    @property
    def model(self) -> Model:
        return self.versions.loaded[0].model

    def example_of(self, model: Model) -> dict[str, Any]:
        return self._example or example_request(model.features)

    async def start(self) -> None:
        load_kernels(self._settings.redis_url is not None)
        await self.versions.start()
        if fixed := self.model.engine.threads or self._settings.threads:
            share = ThreadShare(fixed)
        else:
            share = share_of_cores(usable_cores(), self._settings.worker_count, self._shared_folder)
        self._batcher = Batcher(share, self._settings.max_queue_ms / 1000, self.metrics)
        self._tasks = [asyncio.create_task(self.versions.watch()), asyncio.create_task(self._keep_reporting())]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._report()
        self._exchange.close()
        await self.versions.stop()
        self._batcher.close()

    async def check_alive(self) -> None:
        engine = self.model.engine
        await asyncio.to_thread(engine.check_device)
        if engine.fault:
            raise Unavailable(engine.fault)

    async def check_ready(self) -> None:
        await self.check_alive()
        if problem := self.model.source.why_not_ready:
            raise Unavailable(problem)

    def holding(self, name: str | None, caller: Caller) -> Version:
        """Admits a request. The version keeps its model loaded for the length of a `with`."""
        self._batcher.admit(caller)
        return self.versions.named(name)

    async def predict(self, body: bytes, caller: Caller, times: list[float], explain: bool = False) -> Scored:
        """Appends the end of each stage to `times`."""
        self._batcher.admit(caller)
        check_shape(body, self._limits)
        with self.versions.named(named_version(body)) as model:
            return Scored(*await self._score(model, model.parse(body), caller, times, explain), body)

    async def score_rows(
        self, model: Model, tensors: Mapping[str, Array], caller: Caller, times: list[float]
    ) -> tuple[Floats, list[Scored]]:
        """Padded rows. Those with different histories are scored together, and the loop runs between groups."""

        async def score(body: dict[str, Any], stages: list[float]) -> Scored:
            return Scored(*await self._score(model, model.parse(body), caller, stages), body)

        requests, parts, places = model.padded_rows.requests(tensors), list[Scored](), list[Ints | slice]()
        while group := list(islice(requests, _REQUESTS_AT_ONCE)):
            if isinstance(group[0][0], slice):
                part = await score(group[0][1], times)
                return part.reply["scores"], [part]
            caller = caller._replace(is_alone=False)
            results = await asyncio.gather(*(score(body, []) for _, body in group), return_exceptions=True)
            for (rows, _), result in zip(group, results, strict=True):
                if isinstance(result, InvalidRequest):
                    raise InvalidRequest(f"among the rows with the history of row {np.r_[rows][0]}: {result}")
                if isinstance(result, BaseException):
                    raise result
                parts.append(result)
            places += [rows for rows, _ in group]
        times += [times[-1], times[-1], time.monotonic()]
        scores = np.empty(sum(len(each.reply["scores"]) for each in parts), np.float32)
        for rows, part in zip(places, parts, strict=True):
            scores[rows] = part.reply["scores"]
        return scores, parts

    async def _score(
        self, model: Model, request: Request, caller: Caller, times: list[float], explain: bool = False
    ) -> tuple[dict[str, Any], Notes]:
        if explain:
            model.explainer.check_size(request)
        times.append(time.monotonic())
        reply, notes, assembled = await model.answer(request, partial(self._run, caller, times))
        if explain:
            reply["attention"] = await self._batcher.aside(partial(model.explainer, request, assembled), caller)
        times.append(time.monotonic())
        return reply, notes

    async def _run(self, caller: Caller, times: list[float], engine: Engine, assembled: Assembled) -> list[Floats]:
        times.append(time.monotonic())
        if engine.has_encoders:  # Before the batcher cuts a job into slices, so that they run once.
            assembled.jobs = [await self._batcher.encode(engine, job, caller) for job in assembled.jobs]
        if len(assembled.jobs) > 1:  # The loop must get a turn between them.
            caller = caller._replace(is_alone=False)
        return [await self._batcher.score(engine, job, caller) for job in assembled.jobs]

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
            ("queue_requests",): self._batcher.waiting,
            ("queue_seconds",): self._batcher.backlog_seconds,
        }
        self._exchange.report(self.metrics.drain() | gauges)
