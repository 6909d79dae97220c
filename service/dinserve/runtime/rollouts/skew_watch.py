"""Comparing one model's traffic with its versions' training summaries, in a bounded share of the worker's time."""

import asyncio
import time
from collections.abc import Iterable

from dinserve.runtime.rollouts.traffic import Answered, Taker, Traffic
from dinserve.scoring.model import Model
from dinserve.telemetry.metrics import Series
from dinserve.telemetry.skew import SkewCounter

_HANDING_OVER_SECONDS = 0.0001  # What a sample costs before it gets here
_STEP_SECONDS = 0.0005
_FOR_DRAINING = 0.1  # As a part of the share of time


class SkewWatch:
    """It takes no sample while no version has a summary."""

    def __init__(self, traffic: Traffic, share_of_time: float) -> None:
        self._traffic, self._share_of_time = traffic, share_of_time
        self._taker = Taker(self._take, most_per_second=share_of_time / _STEP_SECONDS, reads_body=False)
        self._counters: dict[str, SkewCounter] = {}
        self._drain_at = 0.0

    def drain(self, loaded: Iterable[Model]) -> dict[Series, list[float]]:
        """The metrics' gains, which may wait for a later call. From now on it counts for these versions."""
        before = self._counters
        self._counters = {
            version: before.get(version) or SkewCounter(model.features, model.summary)
            for model in loaded
            if model.summary and (version := model.manifest.model_version)
        }
        if bool(self._counters) != bool(before):
            (self._traffic.add if self._counters else self._traffic.remove)(self._taker)
        if time.monotonic() < self._drain_at and before.keys() == self._counters.keys():
            return {}
        started = time.thread_time()
        gains = {series: gain for version, each in before.items() for series, gain in each.drain(version).items()}
        if gains:
            self._drain_at = time.monotonic() + (time.thread_time() - started) / (_FOR_DRAINING * self._share_of_time)
        return gains

    async def _take(self, answered: Answered) -> None:
        counter, request = self._counters.get(answered.reply["model_version"]), answered.notes.resolved
        if not (counter and request):
            return
        seconds, started = _HANDING_OVER_SECONDS, time.thread_time()
        for _ in counter.count(request, answered.reply):
            if (step := time.thread_time() - started) > _STEP_SECONDS:
                await asyncio.sleep(0)
                seconds, started = seconds + step, time.thread_time()
        self._taker.most_per_second = self._share_of_time / (seconds + time.thread_time() - started)
