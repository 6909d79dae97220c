"""Letting batches of events onto the event loop, so that a flood of them can't keep it from scoring."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from dinserve.errors import Abandoned, Overloaded
from dinserve.runtime.waiting_client import Caller

_ROUND_BYTES = 128 * 1024  # About 1,500 events. The store writes all that it has been given in one step.
_MOST_WAITING_BYTES = 32 * 2**20
_HEADROOM = 0.4  # The share of a request's time that it may expect to spend waiting
_SMOOTHING = 0.2
_LONGEST_REST = 0.1


class Intake:
    """One batch goes in with each turn of the loop. Those that overlap make a round.

    A round that is full must be stored before the next begins. If there was scoring meanwhile, a rest follows, as long
    as the round kept the loop busy. So events take at most about half of a worker that has requests to score.
    """

    def __init__(self, max_queue_seconds: float, scoring_so_far: Callable[[], object]) -> None:
        """`scoring_so_far` gives something that changes when a request is scored."""
        self._max_queue_seconds, self._scoring_so_far = max_queue_seconds, scoring_so_far
        self._scoring_last_seen: object = None
        self._line, self._all_stored = asyncio.Lock(), asyncio.Event()
        self._waiting_bytes = self._round_bytes = self._unstored = 0
        self._seconds_per_byte = self._began = self._cpu_at_beginning = 0.0
        self._busy_seconds = self._clock_read_at = 0.0

    def seconds_busy(self) -> float:
        """For how long, in all, some batch has been in."""
        now = time.monotonic()
        if self._unstored:
            self._busy_seconds += now - self._clock_read_at
        self._clock_read_at = now
        return self._busy_seconds

    def _count_unstored(self, change: int) -> None:
        self.seconds_busy()
        self._unstored += change
        if self._unstored:
            self._all_stored.clear()
        else:
            self._all_stored.set()
            if not self._waiting_bytes:
                self._round_bytes = 0

    @asynccontextmanager
    async def admitted(self, size: int, caller: Caller) -> AsyncIterator[None]:
        """For parsing a body of this size, and storing its events."""
        await self._wait_in_line(size := max(size, 1), caller)
        if not self._round_bytes:
            self._began, self._cpu_at_beginning = time.monotonic(), time.thread_time()
        self._round_bytes += size
        self._count_unstored(1)
        try:
            yield
        finally:
            self._count_unstored(-1)

    async def _wait_in_line(self, size: int, caller: Caller) -> None:
        longest = min(self._max_queue_seconds, _HEADROOM * max(caller.deadline - time.monotonic(), 0))
        if self._waiting_bytes > _MOST_WAITING_BYTES or self._waiting_bytes * self._seconds_per_byte > longest:
            raise Overloaded("too many events are waiting to be stored")
        self._waiting_bytes += size
        try:
            async with self._line:
                await asyncio.sleep(0)
                if self._round_bytes >= _ROUND_BYTES:
                    await self._end_round()
        finally:
            self._waiting_bytes -= size
        if caller.has_left():
            raise Abandoned("the caller has gone")

    async def _end_round(self) -> None:
        await self._all_stored.wait()
        if self._scoring_last_seen != self._scoring_so_far():
            self._scoring_last_seen = self._scoring_so_far()
            await asyncio.sleep(min(time.thread_time() - self._cpu_at_beginning, _LONGEST_REST))
        seconds = min(time.monotonic() - self._began, self._max_queue_seconds)  # One stall mustn't be felt for long.
        seconds_per_byte = seconds / self._round_bytes
        self._seconds_per_byte += _SMOOTHING * (seconds_per_byte - self._seconds_per_byte)
        self._round_bytes = 0
