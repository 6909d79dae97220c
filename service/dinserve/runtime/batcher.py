"""Sharing engine calls among concurrent requests.

A batch forms when a thread comes free, from whatever is waiting, so an idle server adds no wait. A job too big
for one batch gives a slice of its candidates and goes to the back of the queue, so it can't hold up small ones.
"Work" is the engine's estimate of its seconds.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.job import Job
from dinserve.engines.engine import Engine
from dinserve.errors import Abandoned, DeadlinePassed, Overloaded
from dinserve.runtime.thread_share import ThreadShare
from dinserve.runtime.waiting_client import Caller
from dinserve.telemetry.metrics import Metrics

BATCH_SECONDS = 0.004
_LONGEST_ON_THE_LOOP, _MOST_WAITING_ON_THE_LOOP, _ACCEPTING_SECONDS = 2 * BATCH_SECONDS, 16, 0.05
SLICE_STEP = 16  # Candidates. A slice prepares its whole history, which fewer wouldn't repay.
_ALWAYS_ROOM_FOR = 16  # Others take turns with huge jobs, so a few of those mustn't fill the queue.
_HEADROOM = 0.4  # The share of a request's time that it may expect to spend waiting
_ENTRIES_ENCODED_INLINE = 400
_MOST_ASIDE = 64
_SMOOTHING = 0.05

Result = TypeVar("Result")


@dataclass(slots=True)
class _Ticket:
    engine: Engine
    job: Job
    caller: Caller
    work_per_candidate: float
    done: asyncio.Future[None]
    scores: Floats
    unscored: int
    slice_size: int
    """The most candidates in one batch."""
    next_candidate: int = 0
    timer: asyncio.TimerHandle | None = None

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
    """Belongs to the event loop that creates it. One serves all of a worker's model versions."""

    def __init__(self, share: ThreadShare, max_queue_seconds: float, metrics: Metrics) -> None:
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(share.most, thread_name_prefix="engine")
        self._share, self._threads, self._running = share, share.most, 0
        self._queue: deque[_Ticket] = deque()
        self._arrivals: list[_Ticket] = []
        self._max_queue_seconds = max_queue_seconds
        self._metrics = metrics
        self.waiting = self._aside = 0
        self._backlog = self._accepting_until = 0.0
        self._one_turn = 0.0  # The work of one slice of each job, which is what a newcomer waits for
        self._seconds_per_work = 1 / share.most  # As measured, so it includes whatever else takes the cores.

    @property
    def backlog_seconds(self) -> float:
        return max(self._backlog, 0) * self._seconds_per_work

    def close(self) -> None:
        self._executor.shutdown()

    def admit(self, caller: Caller) -> None:
        """Refuse a request, of which nothing is known yet, if it would wait too long. An idle server refuses none."""
        if caller.is_new:
            self._accepting_until = time.monotonic() + _ACCEPTING_SECONDS
        if (time_left := caller.deadline - time.monotonic()) <= 0:
            raise DeadlinePassed
        if self.waiting:
            if self._backlog * self._seconds_per_work >= self._max_queue_seconds:
                raise Overloaded("the server has more work waiting than its queue limit allows")
            self._check_wait(self._one_turn, time_left)

    def _check_wait(self, work: float, time_left: float) -> None:
        if _HEADROOM * time_left < work * self._seconds_per_work:
            raise Overloaded("the work that is waiting leaves too little time before the deadline")

    async def aside(self, work: Callable[[], Result], caller: Caller) -> Result:
        """Runs work that isn't batched on an engine thread, unless its caller is past caring by then."""

        def unless_late() -> Result:
            if time.monotonic() > caller.deadline:
                raise DeadlinePassed
            return work()

        if self._aside >= _MOST_ASIDE:
            raise Overloaded("too many explanations and long histories are waiting")
        self._aside += 1
        try:
            return await self._loop.run_in_executor(self._executor, unless_late)
        finally:
            self._aside -= 1

    async def encode(self, engine: Engine, job: Job, caller: Caller) -> Job:
        if sum(map(len, job.histories)) <= _ENTRIES_ENCODED_INLINE:
            return engine.encode(job)
        return await self.aside(partial(engine.encode, job), caller)

    async def score(self, engine: Engine, job: Job, caller: Caller) -> Floats:
        """Once the caller's deadline passes or it leaves, the job's other slices aren't run."""
        if (started := time.monotonic()) >= caller.deadline:
            raise DeadlinePassed
        count, per_candidate = len(job.inputs), engine.seconds_per_candidate(job)
        if caller.is_alone and count * per_candidate <= engine.inline_seconds:
            self._share.note_busy(started)
            scores = engine.run([job])
            self._metrics.batch(time.monotonic() - started, 1, count)
        else:
            scores = await self._in_batches(engine, job, caller, per_candidate)
        if time.monotonic() > caller.deadline:
            raise DeadlinePassed
        return scores

    async def _in_batches(self, engine: Engine, job: Job, caller: Caller, per_candidate: float) -> Floats:
        count, time_left = len(job.inputs), caller.deadline - time.monotonic()
        if (work := count * per_candidate) > BATCH_SECONDS:  # It will take turns with the others until it is done.
            self._check_wait(sum(min(each.unscored * each.work_per_candidate, work) for each in self._queue), time_left)
        size = count if self.waiting or work <= engine.spread_seconds else self._even_slice(count, work)
        scores = np.empty(count, np.float32)
        ticket = _Ticket(engine, job, caller, per_candidate, self._loop.create_future(), scores, count, size)
        self._queue.append(ticket)
        if not self._arrivals:  # Requests that were read in this turn of the loop get to join.
            self._loop.call_soon(self._welcome)
        self._arrivals.append(ticket)
        share = min(work, self._max_queue_seconds / self._seconds_per_work / _ALWAYS_ROOM_FOR)
        turn = min(work, BATCH_SECONDS)
        self.waiting += 1
        self._backlog += share
        self._one_turn += turn
        try:
            await ticket.done
        finally:
            if ticket.timer:
                ticket.timer.cancel()
            self.waiting -= 1
            self._backlog -= share
            self._one_turn -= turn
            del ticket  # A failure's traceback would hold it, and so its model, in a cycle.
        return scores

    def _even_slice(self, count: int, work: float) -> int:
        """The size at which a job that has the threads to itself ends on all of them at once."""
        threads = self._share.allowed()
        slices = threads * math.ceil(work / threads / BATCH_SECONDS)
        return math.ceil(count / slices / SLICE_STEP) * SLICE_STEP

    def _welcome(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        self._dispatch()
        for ticket in arrivals:
            if not ticket.done.done():  # Small ones mostly are, and a timer would cost them 3%.
                ticket.timer = self._loop.call_later(ticket.caller.deadline - time.monotonic(), ticket.expire)

    def _dispatch(self) -> None:
        while self._queue and self._running < self._threads:
            batch, work = self._take()
            if not batch:
                return
            self._share.note_busy(started := time.monotonic())
            inline_seconds = batch[0].ticket.engine.inline_seconds
            if work <= inline_seconds and not self._queue:
                self._deliver(batch, self._run(batch), started)
                return
            self._threads = self._share.allowed()
            self._running += 1
            # With no other core to run on, a thread would only add switches.
            if inline_seconds and self._threads == 1 and self._loop_can_spare(work):
                self._deliver(batch, self._run(batch), started)
                self._loop.call_soon(self._finish, work, started)
            else:
                running = self._loop.run_in_executor(self._executor, self._run, batch)
                running.add_done_callback(partial(self._collect, batch, work, started))

    def _loop_can_spare(self, work: float) -> bool:
        """The loop accepts one connection in each turn, so its turns must be short while clients may be connecting."""
        is_calm = self.waiting <= _MOST_WAITING_ON_THE_LOOP and time.monotonic() > self._accepting_until
        return is_calm and work * self._seconds_per_work <= _LONGEST_ON_THE_LOOP

    def _collect(
        self, batch: list[_Slice], work: float, started: float, running: asyncio.Future[list[Floats | Exception]]
    ) -> None:
        self._deliver(batch, running.result(), started)
        self._finish(work, started)

    def _finish(self, work: float, started: float) -> None:
        self._running -= 1
        measured = min((time.monotonic() - started) / work / self._threads, 4 * self._seconds_per_work)
        self._seconds_per_work += _SMOOTHING * min(work / BATCH_SECONDS, 1) * (measured - self._seconds_per_work)
        self._dispatch()

    def _take(self) -> tuple[list[_Slice], float]:
        batch: list[_Slice] = []
        work = 0.0
        while self._queue and work < BATCH_SECONDS and (not batch or self._queue[0].engine is batch[0].ticket.engine):
            ticket = self._queue.popleft()
            if ticket.caller.has_left():
                ticket.fail(Abandoned("the caller has gone"))
            if ticket.done.done():
                continue
            job, start = ticket.job, ticket.next_candidate
            size = min(len(job.inputs) - start, ticket.slice_size)
            if batch and BATCH_SECONDS - work < size * ticket.work_per_candidate <= BATCH_SECONDS:
                self._queue.appendleft(ticket)  # It fits the next batch. Cut, it would wait for the whole queue twice.
                break
            fitting = int((BATCH_SECONDS - work) / ticket.work_per_candidate)
            ticket.next_candidate = stop = start + min((fitting // SLICE_STEP + 1) * SLICE_STEP, size)
            part = job if stop - start == len(job.inputs) else Job(job.inputs[start:stop], job.histories)
            batch.append(_Slice(ticket, start, part))
            work += (stop - start) * ticket.work_per_candidate
            if stop < len(job.inputs):
                self._queue.append(ticket)
                break
        return batch, work

    def _run(self, batch: list[_Slice]) -> list[Floats | Exception]:
        """Each slice's scores. If the call fails, slices run alone, so that only the cause fails."""
        try:
            scores = batch[0].ticket.engine.run([each.job for each in batch])
        except Exception as error:
            return [error] if len(batch) == 1 else [self._run([each])[0] for each in batch]
        results: list[Floats | Exception] = []
        start = 0
        for each in batch:
            results.append(scores[start : (start := start + len(each.job.inputs))])
        return results

    def _deliver(self, batch: list[_Slice], results: list[Floats | Exception], started: float) -> None:
        candidates = 0
        for (ticket, start, _), result in zip(batch, results, strict=True):
            if isinstance(result, Exception):
                ticket.fail(result)
            elif not ticket.done.done():
                ticket.scores[start : start + len(result)] = result
                ticket.unscored -= len(result)
                candidates += len(result)
                if not ticket.unscored:
                    ticket.done.set_result(None)
        self._metrics.batch(time.monotonic() - started, len(batch), candidates)
