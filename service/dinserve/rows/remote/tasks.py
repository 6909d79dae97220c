"""Waiting for calls to Redis, and ending them."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_STEPS = 5


class Tasks:
    """All of a source's calls to Redis run in these, and never in a caller's task.

    redis-py sends through asyncio.wait_for, which in Python 3.11 drops a cancellation that comes as the send finishes.
    """

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start[Result](self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)
        return task

    async def end(self) -> None:
        while running := [task for task in self._running if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)


async def finishes_within(task: asyncio.Future[Any], seconds: float) -> bool:
    """Leaves the task running, since cancelling a read would cost its connection.

    It waits in steps, so that a pause of our own event loop counts as one step and isn't blamed on Redis.
    """
    for _ in range(_STEPS):
        if not task.done():
            await asyncio.wait([task], timeout=seconds / _STEPS)
    return task.done()
