"""Long work on the event loop, in slices between which other requests are served.

A thread would be no help: parsers and NumPy's loops over objects keep the GIL until they return. So such work is cut
into steps of a few milliseconds at most, with a `pause` after each.
"""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from time import monotonic
from typing import Any

import numpy as np

from dinserve.arrays import Ints
from dinserve.errors import Abandoned, DeadlinePassed, Overloaded

STEP_VALUES = 20_000
"""How many ids or numbers one step may handle as Python objects."""
_SLICE_SECONDS = 0.002
_BODIES_WAITING = 32  # As many of the largest
_HEADROOM = 0.5  # The share of a request's time that it may expect to wait before it is read
_SMOOTHING = 0.2


@dataclass(slots=True)
class _Pace:
    line: asyncio.Lock
    slice_ends: float
    deadline: float
    has_left: Callable[[], bool]

    def begin_slice(self) -> None:
        """It raises only once, so that a request which has failed can tidy up in slices too."""
        now, deadline, has_left = monotonic(), self.deadline, self.has_left()
        self.slice_ends = now + _SLICE_SECONDS
        if has_left or now > deadline:
            self.deadline, self.has_left = np.inf, bool
            raise Abandoned("the caller has gone") if has_left else DeadlinePassed()


_PACE = ContextVar[_Pace | None]("pace", default=None)


def is_paced() -> bool:
    return _PACE.get() is not None


async def pause() -> bool:
    """Gives way if the request's slice is over, and says whether it did. Outside a server it never suspends."""
    pace = _PACE.get()
    if pace is None or monotonic() < pace.slice_ends:
        return False
    async with pace.line:  # However many requests are pausing, one goes on in each turn of the loop.
        await asyncio.sleep(0)
    pace.begin_slice()
    return True


class Pacer:
    """One for each event loop."""

    def __init__(self, max_body_bytes: int) -> None:
        self._line, self._reading = asyncio.Lock(), asyncio.Lock()
        self._most_bytes, self._waiting_bytes = _BODIES_WAITING * max_body_bytes, 0
        self._seconds_per_byte = 0.0

    def begin(self, deadline: float, has_left: Callable[[], bool]) -> None:
        """From here on, `pause` paces this task and those that it starts, and ends them if nobody is waiting."""
        _PACE.set(_Pace(self._line, monotonic() + _SLICE_SECONDS, deadline, has_left))

    def end(self) -> None:
        """A connection's next request may inherit this one's context."""
        _PACE.set(None)

    @asynccontextmanager
    async def reading(self, size: int) -> AsyncIterator[None]:
        """For a large body. They are read one at a time, since each takes some twenty times its size meanwhile."""
        pace = _PACE.get()
        assert pace
        wait = self._waiting_bytes * self._seconds_per_byte
        if self._waiting_bytes > self._most_bytes or wait > _HEADROOM * max(pace.deadline - monotonic(), 0):
            raise Overloaded("too many large bodies are waiting to be read")
        self._waiting_bytes += size
        try:
            async with self._reading:
                pace.begin_slice()
                started = monotonic()
                gc.disable()  # Each collection would walk all that has been parsed.
                try:
                    yield
                finally:
                    gc.enable()
                    self._seconds_per_byte += _SMOOTHING * ((monotonic() - started) / size - self._seconds_per_byte)
        finally:
            self._waiting_bytes -= size


def even_steps(count: int, values_each: int = 1) -> Iterator[slice]:
    size = max(STEP_VALUES // max(values_each, 1), 1)
    return (slice(start, start + size) for start in range(0, count, size))


def weighed_steps(values: Ints, most: int = STEP_VALUES) -> list[slice]:
    """Runs of items that have so many `values` each. A run has at most `most`, besides those of its first item."""
    starts = np.flatnonzero(np.diff(values.cumsum() // most, prepend=-1)).tolist()
    return [slice(*each) for each in pairwise([*starts, len(values)])]


def without_waiting[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Runs one that never suspends. Unlike `asyncio.run`, it works under a notebook's running loop."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: Result = finished.value
        return result
    raise RuntimeError("this source needs an event loop")
