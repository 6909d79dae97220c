"""The work that waits, cut into slices, and the order in which it runs."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from dinserve.bundle.job import Job
from dinserve.engines.cost import Step
from dinserve.errors import Abandoned, DeadlinePassed
from dinserve.runtime.waiting_client import Caller

BATCH_SECONDS = 0.004
SLICE_STEP = 16  # Candidates. A slice prepares its whole history, which fewer wouldn't repay.


class Slice(NamedTuple):
    """What a task gives to one batch."""

    number: int
    jobs: Sequence[Job]
    work: float


def _cut(step: Step, jobs: Sequence[Job], work: Sequence[float], count: int) -> list[Slice]:
    """Into about `count` even slices."""
    target, slices, parts, taken = sum(work) / count, list[Slice](), list[Job](), 0.0
    for job, job_work in zip(jobs, work, strict=True):
        candidates = size = len(job.inputs)
        if step.is_divisible and job_work > target:
            size = math.ceil(candidates * max(target, step.least_slice_seconds) / job_work / SLICE_STEP) * SLICE_STEP
        for start in range(0, candidates, size):
            part = job.part(slice(start, start + size))
            part_work = job_work * len(part.inputs) / candidates
            if parts and taken + part_work > target:
                slices.append(Slice(len(slices), parts, taken))
                parts, taken = [], 0
            parts.append(part)
            taken += part_work
    return [*slices, Slice(len(slices), parts, taken)]


class Task:
    """One step of one request. It is long if it needs more than one batch."""

    __slots__ = (
        "_error",
        "_missing",
        "_results",
        "_waiter",
        "caller",
        "has_ended",
        "is_long",
        "slices",
        "step",
        "work",
    )

    def __init__(self, step: Step, jobs: Sequence[Job], work: Sequence[float], caller: Caller, threads: int) -> None:
        """`work` is each job's. It is cut so as to end on all of `threads` at once."""
        self.step, self.caller, self.work = step, caller, sum(work)
        count = threads * math.ceil(self.work / threads / BATCH_SECONDS)
        self.is_long, self.has_ended = count > 1, False
        self.slices = _cut(step, jobs, work, count)[::-1] if self.is_long else [Slice(0, jobs, self.work)]
        """Those that have yet to start, with the next one last."""
        self._missing = len(self.slices)
        self._results: list[Sequence[Any]] = [()] * self._missing
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def work_left(self) -> float:
        return self.work * self._missing / len(self._results)

    def deliver(self, number: int, results: Sequence[Any]) -> None:
        self._results[number] = results
        self._missing -= 1
        if not self._missing:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        if not self.has_ended:
            self.has_ended, self._error = True, error
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)

    async def wait(self) -> None:
        """Until it ends, which is at its deadline at the latest."""
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = loop.call_later(self.caller.deadline - time.monotonic(), lambda: self.end(DeadlinePassed()))
        try:
            await self._waiter
        finally:
            timer.cancel()

    def results(self) -> list[Any]:
        if self._error:
            raise self._error
        return [each for results in self._results for each in results]

    def close(self) -> None:
        """Nobody wants it any more. Its error's traceback would hold it, and so its model, in a cycle."""
        self.has_ended, self._error = True, None


class Batch(NamedTuple):
    step: Step
    slices: list[tuple[Task, Slice]]
    work: float


class Queue:
    """Short tasks wait in one line and long ones in another, and batches come from each line in turn.

    So a short task waits for one slice of the long ones, however many there are, for each batch of short ones that is
    ahead of it. A long task that has given a slice goes to the back of its line.
    """

    def __init__(self) -> None:
        self._short, self._long = deque[Task](), deque[Task]()
        self._last_line = self._long

    def __bool__(self) -> bool:
        return bool(self._short or self._long)

    def add(self, task: Task) -> None:
        (self._long if task.is_long else self._short).append(task)

    def take(self) -> Batch | None:
        """Whatever is next and can share a call, up to a batch's work."""
        while self._short or self._long:
            is_shorts_turn = self._short and (self._last_line is self._long or not self._long)
            self._last_line = self._short if is_shorts_turn else self._long
            if batch := self._take_from(self._last_line):
                return batch
        return None

    @staticmethod
    def _take_from(line: deque[Task]) -> Batch | None:
        slices: list[tuple[Task, Slice]] = []
        work = 0.0
        while line:
            task = line[0]
            if not task.has_ended and task.caller.has_left():
                task.end(Abandoned("the caller has gone"))
            if task.has_ended:
                line.popleft()
                continue
            if slices and (work + task.slices[-1].work > BATCH_SECONDS or task.step.run != slices[0][0].step.run):
                break
            work += task.slices[-1].work
            slices.append((line.popleft(), task.slices.pop()))
            if task.slices:
                line.append(task)
                break
        if not slices:
            return None
        step = slices[0][0].step
        return Batch(step, slices, step.seconds_per_call + work)
