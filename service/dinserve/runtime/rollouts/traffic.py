"""A sample of the requests that a model has answered, for work that is done off their path, when there is time."""

import asyncio
import contextvars
import logging
import math
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dinserve.request.json_text import SMALL_BYTES
from dinserve.rows.hiding import IsErased
from dinserve.runtime.rollouts.recent import Recent, Tensors
from dinserve.scoring.recall.recaller import ReadEvents
from dinserve.scoring.reply_notes import Notes

log = logging.getLogger(__name__)

_MOST_WAITING = 32
_EMPTY_TURNS_SECONDS = 0.0001  # Two turns of the loop that take longer had a request in them, on most machines.
_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.002, 0.05


class Answered(NamedTuple):
    reply: dict[str, Any]
    """Its `model_version` says which version answered."""
    notes: Notes
    body: bytes | dict[str, Any]
    """As /predict takes it."""
    seconds: float
    """From the start of parsing until it was scored."""


@dataclass(slots=True, eq=False)
class Taker:
    """Something that wants a sample."""

    take: Callable[[Answered], Awaitable[None]]
    """Runs on the event loop, so each of its steps must be brief."""
    share: float = 1.0
    most_per_second: float = math.inf
    reads_body: bool = True
    """If not, it gets large requests too, with an empty body."""
    shed: int = 0
    """How many of its sample were dropped, since the worker was busy or they were large."""
    next_at: float = 0.0


class Traffic:
    """One for each model in a worker. Takers run one at a time, and only when no request is waiting."""

    def __init__(self, is_erased: IsErased | None = None) -> None:
        self.is_busy: Callable[[], object] = bool
        """Whether the engine has work of callers'."""
        self.read_events: ReadEvents | None = None
        self.on_answer: Callable[[str, float], None] | None = None
        """Is told the model version and the seconds of every answer."""
        self.recent, self._is_erased = Recent(is_erased), is_erased
        self._takers: list[Taker] = []
        self._next_at = self._quickest_turns = math.inf
        self._waiting = deque[tuple[Taker, Answered]]()
        self._working: asyncio.Task[None] | None = None

    def add(self, taker: Taker) -> None:
        self._takers.append(taker)
        self._next_at = 0.0

    def remove(self, taker: Taker) -> None:
        self._takers.remove(taker)
        self._waiting = deque(each for each in self._waiting if each[0] is not taker)

    def offer(
        self,
        reply: dict[str, Any],
        notes: Notes,
        body: bytes | dict[str, Any],
        times: list[float],
        sent: Tensors | None = None,
    ) -> None:
        """`times` are the request's arrival and the end of each stage so far. `sent` is what `body` was made from."""
        now = times[-1]
        if self.on_answer:
            self.on_answer(reply["model_version"], now - times[1])
        if notes.is_of_erased:
            return
        # A caller that lacks a coming feature has fewer ignored ones than a caller that is ready for it.
        self.recent.keep(sent or body, now, sent or (len(reply.get("ignored", ())), not notes.recalled))
        if now < self._next_at:
            return
        for taker in self._takers:
            if now >= taker.next_at and random.random() < taker.share:
                taker.next_at = now + 1 / taker.most_per_second
                self._queue(taker, Answered(reply, notes, body if taker.reads_body else b"", now - times[1]))
        self._next_at = min((each.next_at for each in self._takers), default=math.inf)

    async def stop(self) -> None:
        self._waiting.clear()
        if self._working:
            self._working.cancel()
            await asyncio.wait([self._working])

    def _queue(self, taker: Taker, answered: Answered) -> None:
        if isinstance(answered.body, bytes) and len(answered.body) > SMALL_BYTES:
            taker.shed += 1
            return
        self._waiting.append((taker, answered))
        if len(self._waiting) > _MOST_WAITING:
            self._waiting.popleft()[0].shed += 1
        if not self._working:  # In a context of its own, free of this request's deadline
            self._working = asyncio.create_task(self._work(), context=contextvars.Context())

    async def _work(self) -> None:
        wait = _RETRY_SECONDS
        try:
            while self._waiting:
                if not await self._is_idle():
                    await asyncio.sleep(wait := min(2 * wait, _LONGEST_RETRY_SECONDS))
                elif self._waiting:
                    wait = _RETRY_SECONDS
                    await self._hand_over(*self._waiting.popleft())
        finally:
            self._working = None

    async def _is_idle(self) -> bool:
        """Most of a small request's time is spent on the loop and outside the engine, so both are asked."""
        started = time.monotonic()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        if self.is_busy():
            return False
        seconds, quickest = time.monotonic() - started, self._quickest_turns
        self._quickest_turns = min(seconds, quickest)
        return seconds < max(_EMPTY_TURNS_SECONDS, 2 * quickest)

    async def _hand_over(self, taker: Taker, answered: Answered) -> None:
        if self._is_erased and self._is_erased(answered.notes.user_key):
            return
        try:
            await taker.take(answered)
        except Exception:
            log.exception("Work on a sample of requests failed")
            taker.next_at = time.monotonic() + 60
