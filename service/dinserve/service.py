"""A request's path from body to reply, whatever protocol brought it."""

import asyncio
import time
from typing import Any

import orjson

from dinserve.batcher import Batcher
from dinserve.errors import RequestError
from dinserve.kernels.loading import load_kernels
from dinserve.model import Model
from dinserve.sampling import RequestSampler
from dinserve.settings import Settings


class Service:
    """Belongs to the event loop that creates it."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self._uses_redis = settings.redis_url is not None
        self._threads = model.engine.threads or settings.engine_threads
        self._batcher = Batcher(model.engine, self._threads, settings.max_queue_ms / 1000)

    async def predict(self, body: bytes, deadline: float) -> dict[str, Any]:
        self._batcher.admit()
        return await self._score(body, deadline)

    async def _score(self, body: bytes, deadline: float) -> dict[str, Any]:
        model = self.model
        request = model.parse(body)
        assembled, notes = await model.prepare(request)
        scores = [await self._batcher.score(job, deadline) for job in assembled.jobs]
        return model.reply(request, assembled, notes, scores)

    async def start(self) -> None:
        """Also loads every kernel, starts the threads and grows the buffers, so that no caller pays for that."""
        load_kernels(self._uses_redis)
        await self.model.source.start()
        features, limits = self.model.features, self.model.limits
        sampler = RequestSampler(features)
        for candidates, history, copies in [(1000, 100, self._threads), (200, 50, 2), (1, 0, 1), (20, 20, 20)]:
            request = sampler.request(min(candidates, limits.max_candidates), min(history, limits.max_history))
            if features.catalogue and copies == 1:
                del request["candidates"][features.catalogue.attributes[0]]
            calls = [self._score(orjson.dumps(request), time.monotonic() + 600) for _ in range(copies)]
            for outcome in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(outcome, Exception) and not isinstance(outcome, RequestError):
                    raise outcome

    async def stop(self) -> None:
        await self.model.source.stop()
        self._batcher.close()
