"""Sharing engine calls among concurrent requests.

A batch forms when a thread comes free, from whatever is waiting, so an idle server adds no wait. A job too big
for one batch gives a slice of its candidates and goes to the back of the queue, so it can't hold up small ones.
Times here are the engine's estimates, except for deadlines.
"""

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dinserve.arrays import Floats
from dinserve.engine import Engine
from dinserve.errors import DeadlinePassed, Overloaded
from dinserve.job import Job

BATCH_SECONDS = 0.004
SLICE_STEP = 16  # Candidates. A slice prepares its whole history, which fewer wouldn't repay.


@dataclass(slots=True)
class _Ticket:
    job: Job
    seconds_per_candidate: float
    done: asyncio.Future[None]
    scores: Floats
    unscored: int
    next_candidate: int = 0

    def fail(self, error: BaseException) -> None:
        if not self.done.done():
            self.done.set_exception(error)

    def expire(self) -> None:
        self.fail(DeadlinePassed())


class _Slice(NamedTuple):
    ticket: _Ticket
    start: int
    job: Job


class Batcher:
    """Belongs to the event loop that creates it."""

    def __init__(self, engine: Engine, threads: int, max_queue_seconds: float) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="engine")
        self._free_threads = threads
        self._queue: deque[_Ticket] = deque()
        self._dispatch_is_due = False
        self._max_backlog = max_queue_seconds * threads
        self._backlog = 0.0

    def close(self) -> None:
        self._executor.shutdown()

    def admit(self) -> None:
        """Refuse a new request while too much work is waiting."""
        if self._backlog >= self._max_backlog:
            raise Overloaded("the server has more work waiting than its queue limit allows")

    async def score(self, job: Job, deadline: float) -> Floats:
        """`deadline` is on the clock of `time.monotonic`. Once it passes, the job's other slices aren't run."""
        time_left = deadline - time.monotonic()
        if time_left <= 0:
            raise DeadlinePassed
        count, seconds = len(job.inputs), self._engine.seconds_per_candidate(job)
        ticket = _Ticket(job, seconds, self._loop.create_future(), np.empty(count, np.float32), count)
        self._queue.append(ticket)
        if not self._dispatch_is_due:  # Requests that were read in this turn of the loop get to join.
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)
        # Others take turns with a huge job, so it mustn't shut them out by itself.
        share = min(count * seconds, self._max_backlog / 4)
        self._backlog += share
        timer = self._loop.call_later(time_left, ticket.expire)
        try:
            await ticket.done
        finally:
            timer.cancel()
            self._backlog -= share
        if time.monotonic() > deadline:
            raise DeadlinePassed
        return ticket.scores

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        while self._free_threads and self._queue:
            batch, seconds = self._take()
            if seconds <= self._engine.inline_seconds and not self._queue:
                self._deliver(batch, self._run(batch))
            else:
                self._free_threads -= 1
                running = self._loop.run_in_executor(self._executor, self._run, batch)
                running.add_done_callback(partial(self._finish, batch))

    def _finish(self, batch: list[_Slice], running: asyncio.Future[list[Floats | Exception]]) -> None:
        self._free_threads += 1
        self._deliver(batch, running.result())
        self._dispatch()

    def _take(self) -> tuple[list[_Slice], float]:
        batch: list[_Slice] = []
        seconds = 0.0
        while self._queue and seconds < BATCH_SECONDS:
            ticket = self._queue.popleft()
            if ticket.done.done():
                continue
            job, start = ticket.job, ticket.next_candidate
            fitting = int((BATCH_SECONDS - seconds) / ticket.seconds_per_candidate)
            ticket.next_candidate = stop = min(start + (fitting // SLICE_STEP + 1) * SLICE_STEP, len(job.inputs))
            if stop < len(job.inputs):
                self._queue.append(ticket)
            if stop - start < len(job.inputs):
                job = Job(job.inputs[start:stop], job.histories)
            batch.append(_Slice(ticket, start, job))
            seconds += (stop - start) * ticket.seconds_per_candidate
        return batch, seconds

    def _run(self, batch: list[_Slice]) -> list[Floats | Exception]:
        """Each slice's scores. If the call fails, slices run alone, so that only the cause fails."""
        if not batch:
            return []
        try:
            scores = self._engine.run([each.job for each in batch])
        except Exception as error:
            return [error] if len(batch) == 1 else [self._run([each])[0] for each in batch]
        results: list[Floats | Exception] = []
        start = 0
        for each in batch:
            results.append(scores[start : (start := start + len(each.job.inputs))])
        return results

    def _deliver(self, batch: list[_Slice], results: list[Floats | Exception]) -> None:
        for (ticket, start, _), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                ticket.fail(result)
            elif not ticket.done.done():
                ticket.scores[start : start + len(result)] = result
                ticket.unscored -= len(result)
                if not ticket.unscored:
                    ticket.done.set_result(None)
