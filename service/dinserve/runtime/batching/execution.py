"""Running batches, on the event loop or on a thread.

A batch forms when a thread comes free, from whatever is waiting, so an idle server adds no wait.
"""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dinserve.engines.cost import Step
from dinserve.runtime.batching.queue import BATCH_SECONDS, Batch, Queue, Slice, Task
from dinserve.runtime.thread_share import ThreadShare
from dinserve.telemetry.metrics import Metrics

WORTH_A_THREAD = 0.001  # For less work, the hand-over costs more than it saves.
_SMOOTHING = 0.05

Outcomes = list[Sequence[Any] | Exception]
"""For each slice."""


class Execution:
    def __init__(self, queue: Queue, share: ThreadShare, metrics: Metrics) -> None:
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(share.most, thread_name_prefix="engine")
        self._queue, self._share, self._metrics = queue, share, metrics
        self._threads, self._running = share.most, 0
        self.seconds_on_the_loop = 0.0
        self.seconds_per_work = 1 / share.most
        """As it has been lately, so it includes whatever else takes the cores."""

    def close(self) -> None:
        self._executor.shutdown()

    def is_idle(self) -> bool:
        return not self._running and not self._queue

    def threads_for(self, step: Step, work: float) -> int:
        """Among how many a new task should be divided."""
        return self._share.allowed() if work > WORTH_A_THREAD and step.on_the_cpu and self.is_idle() else 1

    def dispatch(self) -> None:
        """Starts as many batches as there are free threads.

        One that ran on the loop holds its place through the next turn, in which its replies leave and newcomers join.
        """
        while self._running < self._threads and (batch := self._queue.take()):
            self._running += 1
            self._share.note_busy(started := time.monotonic())
            if self._suits_the_loop(batch):
                self._deliver(batch, _run(batch.step, batch.slices), started)
                self.seconds_on_the_loop += time.monotonic() - started
                self._loop.call_soon(self._loop.call_soon, self._finish, batch.work, started)
            else:
                self._start_on_a_thread(batch, started)

    def _suits_the_loop(self, batch: Batch) -> bool:
        """If it is brief and the last, or if there is no other core, so that a thread would only add switches."""
        if batch.step.on_the_cpu and batch.work <= WORTH_A_THREAD and not self._queue:
            return True
        self._threads = self._share.allowed()
        return batch.step.on_the_cpu and self._threads == 1 and batch.work <= 2 * BATCH_SECONDS

    def _start_on_a_thread(self, batch: Batch, started: float) -> None:
        def collect(running: asyncio.Future[Outcomes]) -> None:
            self._deliver(batch, running.result(), started)
            self._finish(batch.work, started)

        self._loop.run_in_executor(self._executor, _run, batch.step, batch.slices).add_done_callback(collect)

    def _deliver(self, batch: Batch, outcomes: Outcomes, started: float) -> None:
        candidates = 0
        for (task, (number, jobs, _)), outcome in zip(batch.slices, outcomes, strict=True):
            if isinstance(outcome, Exception):
                task.end(outcome)
            else:
                task.deliver(number, outcome)
                for job in jobs:
                    candidates += len(job.inputs)
        if batch.step.gives_scores:
            self._metrics.batch(time.monotonic() - started, len(outcomes), candidates)

    def _finish(self, work: float, started: float) -> None:
        self._running -= 1
        measured = min((time.monotonic() - started) / work / self._threads, 4 * self.seconds_per_work)
        self.seconds_per_work += _SMOOTHING * min(work / BATCH_SECONDS, 1) * (measured - self.seconds_per_work)
        self.dispatch()


def _run(step: Step, slices: Sequence[tuple[Task, Slice]]) -> Outcomes:
    """If the call fails, slices run alone, so that only the cause fails."""
    try:
        results = step.run([job for _, each in slices for job in each.jobs])
    except Exception as error:
        return [error] if len(slices) == 1 else [_run(step, [each])[0] for each in slices]
    start = 0
    return [results[start : (start := start + len(each.jobs))] for _, each in slices]
