"""Refusing work that would wait too long. An idle worker refuses none."""

import time

from dinserve.errors import DeadlinePassed, Overloaded
from dinserve.runtime.batching.execution import Execution
from dinserve.runtime.batching.queue import BATCH_SECONDS, Task
from dinserve.runtime.waiting_client import Caller

_HEADROOM = 0.4  # The share of a request's time that it may expect to spend waiting
_ALWAYS_ROOM_FOR = 16  # Long tasks take turns, so a few huge ones mustn't shut the others out.


class Admission:
    """It keeps count of the tasks that it let in, until they leave."""

    def __init__(self, max_queue_seconds: float, execution: Execution) -> None:
        self._max_queue_seconds, self._execution = max_queue_seconds, execution
        self._short_work = self._long_work = 0.0
        self._long_tasks: set[Task] = set()
        self.waiting = 0

    @property
    def backlog_seconds(self) -> float:
        return (self._short_work + self._long_work) * self._execution.seconds_per_work

    def admit(self, caller: Caller) -> None:
        """For a request of which nothing is known yet, so it is taken for a short one."""
        wait = self._short_work + min(self._long_work, self._short_work + BATCH_SECONDS)
        self._check(caller, wait, self._short_work)

    def enter(self, task: Task) -> None:
        if task.is_long:
            others = sum(min(each.work_left, task.work) for each in self._long_tasks)
            most = self._max_queue_seconds / self._execution.seconds_per_work / _ALWAYS_ROOM_FOR
            backlog = sum(min(each.work, most) for each in self._long_tasks)
            self._check(task.caller, others + min(self._short_work, others + task.work), backlog)
            self._long_tasks.add(task)
            self._long_work += task.work
        else:
            self.admit(task.caller)  # Again, since many may have been waiting for their rows together.
            self._short_work += task.work
        self.waiting += 1

    def leave(self, task: Task) -> None:
        self.waiting -= 1
        if task.is_long:
            self._long_tasks.remove(task)
            self._long_work -= task.work
        else:
            self._short_work -= task.work
        if not self.waiting:
            self._short_work = self._long_work = 0  # Free of rounding errors

    def _check(self, caller: Caller, wait: float, backlog: float) -> None:
        """`wait` is the work of others that would run first, and `backlog` what counts against the queue's limit."""
        if (time_left := caller.deadline - time.monotonic()) <= 0:
            raise DeadlinePassed
        if backlog * self._execution.seconds_per_work >= self._max_queue_seconds:
            raise Overloaded("the server has more work waiting than its queue limit allows")
        if wait * self._execution.seconds_per_work > _HEADROOM * time_left:
            raise Overloaded("the work that is waiting leaves too little time before the deadline")
