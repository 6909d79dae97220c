"""Waiting for calls to Redis, and ending them."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_STEPS = 5


class Tasks:
    """A source's calls to Redis that may outlast whoever began them, so that stopping can end them all."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start[Result](self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)
        return task

    async def end(self) -> None:
        while running := [task for task in self._running if task.cancel()]:  # One may start another as it ends.
            await asyncio.wait(running)


async def finishes_within(task: asyncio.Future[Any], seconds: float) -> bool:
    """Leaves the task running, since cancelling a read would cost its connection.

    It waits in steps, so that a pause of our own event loop counts as one step and isn't blamed on Redis.
    """
    for _ in range(_STEPS):
        if not task.done():
            await asyncio.wait([task], timeout=seconds / _STEPS)
    return task.done()
