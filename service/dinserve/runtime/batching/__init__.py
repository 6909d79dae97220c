"""Sharing a worker's cores among its requests: `admission` lets work in, `queue` orders it, and `execution` runs it.

Work is counted in its steps' estimates of their seconds.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from dinserve.bundle.job import Job
from dinserve.engines.cost import Step
from dinserve.errors import DeadlinePassed
from dinserve.runtime.batching.admission import Admission
from dinserve.runtime.batching.execution import Execution
from dinserve.runtime.batching.queue import Queue, Task
from dinserve.runtime.thread_share import ThreadShare
from dinserve.runtime.waiting_client import Caller
from dinserve.telemetry.metrics import Metrics


class Batcher:
    """Belongs to the event loop that creates it. One serves all of a worker's model versions."""

    def __init__(self, share: ThreadShare, max_queue_seconds: float, metrics: Metrics) -> None:
        self._queue = Queue()
        self.execution = Execution(self._queue, share, metrics)
        self.admission = Admission(max_queue_seconds, self.execution)
        self._last_had_company = True

    def close(self) -> None:
        self.execution.close()

    async def run(self, step: Step, jobs: Sequence[Job], caller: Caller) -> list[Any]:
        """The results in order: one for each job, or for each part of one that was cut.

        Once the caller's deadline passes or it leaves, the rest of the work isn't done.
        """
        if not jobs:
            return []
        work = list(map(step.seconds_of, jobs))
        task = Task(step, jobs, work, caller, self.execution.threads_for(step, sum(work)))
        self.admission.enter(task)
        has_company = not self.execution.is_idle()
        expects_company, self._last_had_company = has_company or self._last_had_company, has_company
        try:
            self._queue.add(task)
            if expects_company:  # The requests that were read in this turn of the loop get to share the batch.
                await asyncio.sleep(0)
            self.execution.dispatch()
            if not task.has_ended:  # Small ones mostly have, and a timer would cost them 3%.
                await task.wait()
            if time.monotonic() > caller.deadline:
                raise DeadlinePassed
            return task.results()
        finally:
            task.close()
            self.admission.leave(task)
