"""A canary or a shadow in one worker: which version a user gets, and how the two versions differ."""

import asyncio
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.engines.engine import Engine
from dinserve.errors import Abandoned, DeadlinePassed, Overloaded, RequestError
from dinserve.request.agreement import agreement
from dinserve.runtime.loading import Version
from dinserve.runtime.rollouts.records import Rollout
from dinserve.runtime.rollouts.traffic import Answered, Taker, Traffic
from dinserve.runtime.rollouts.users import place_of
from dinserve.scoring.assembly import Assembled
from dinserve.scoring.model import run_here
from dinserve.scoring.reply_notes import Notes
from dinserve.telemetry.metrics import Metrics

SIDES = ("current", "new")
OF_EACH_SIDE = ("requests", "errors", "seconds", "scores", "ids", "unknown_ids")
OF_BOTH = ("keyless_requests", "shed", "compared", "candidates", "pairs", "agreeing_pairs", "rankings", "agreeing_tops")
_CANARY_COMPARISONS_PER_SECOND = 10
_NO_FAULT_OF_A_VERSION = (Abandoned, DeadlinePassed, Overloaded)
# Not the batcher's, so that this work never counts against a caller's place in the queue.
_THREAD = ThreadPoolExecutor(1, "shadow")


class _Aside:
    """A `Runner` for one request."""

    def __init__(self) -> None:
        self.waited = 0.0
        """For the thread and back, which is no fault of the version."""

    async def __call__(self, engine: Engine, assembled: Assembled) -> list[Floats]:
        def timed() -> tuple[float, list[Floats], float]:
            return time.monotonic(), run_here(engine, assembled), time.monotonic()

        asked_at = time.monotonic()
        started, scores, ended = await asyncio.wrap_future(_THREAD.submit(timed))
        self.waited = time.monotonic() - asked_at - (ended - started)
        return scores


class Trial:
    """Lasts while both versions stay loaded and the rollout's `run` is the same."""

    def __init__(self, rollout: Rollout, current: Version, new: Version, traffic: Traffic, metrics: Metrics) -> None:
        self.current, self.new, self._traffic, self._metrics = current, new, traffic, metrics
        self._sides = {current.model_version: "current", new.model_version: "new"}
        self.counts = Counter[tuple[str, ...]]()
        self.last_errors: dict[str, str] = {}
        self._taker = Taker(
            self._compare, most_per_second=math.inf if rollout.shadow else _CANARY_COMPARISONS_PER_SECOND
        )
        self.follow(rollout)
        for key in (*((name, side) for name in OF_EACH_SIDE for side in SIDES), *((name,) for name in OF_BOTH)):
            self._count(0, *key)
        traffic.add(self._taker)
        traffic.on_answer = self._answered
        current.on_error = new.on_error = self._failed

    def follow(self, rollout: Rollout) -> None:
        self.rollout, self._taker.share = rollout, rollout.share if rollout.shadow else 1

    def end(self) -> None:
        self._traffic.remove(self._taker)
        self._traffic.on_answer = self.current.on_error = self.new.on_error = None

    def version_for(self, user: str | None) -> Version:
        """A request without a user stays on the current version until the share is everybody."""
        share = self.rollout.users_share()
        if user is None:
            self._count(1, "keyless_requests")
            return self.new if share == 1 else self.current
        return self.new if place_of(user, self.rollout.model_version) < share else self.current

    def figures(self) -> dict[str, Any]:
        """For the worker's `Report`."""
        self._count(self._taker.shed, "shed")
        self._taker.shed = 0
        return {"counts": list(self.counts.items()), "last_errors": dict(self.last_errors)}

    def _count(self, amount: float, name: str, *side: str) -> None:
        self.counts[name, *side] += amount  # type: ignore[assignment]
        self._metrics.counts[f"rollout_{name}", self.rollout.model_version, *side] += amount  # type: ignore[assignment]

    def _answered(self, model_version: str, seconds: float) -> None:
        if side := self._sides.get(model_version):
            self._count(1, "requests", side)
            self._count(seconds, "seconds", side)

    def _failed(self, version: Version, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, _NO_FAULT_OF_A_VERSION):
            self._count(1, "errors", side := self._sides[version.model_version])
            self.last_errors[side] = str(error) if isinstance(error, RequestError) else type(error).__name__

    async def _compare(self, answered: Answered) -> None:
        """Scores it with the version that didn't. For a shadow, that is all the traffic that it gets."""
        if not (side := self._sides.get(answered.reply["model_version"])):
            return
        other, started = self.new if side == "current" else self.current, time.monotonic()
        is_shadowing = self.rollout.shadow and other is self.new
        other.in_flight += 1
        try:
            request = await other.model.parse.read(answered.body)
            reply, notes, _ = await other.model.answer(request, run := _Aside(), self._traffic.read_events)
        except Exception as error:
            if is_shadowing:
                self._failed(other, error)
            if isinstance(error, RequestError):
                return
            raise
        finally:
            other.in_flight -= 1
        if is_shadowing:
            self._answered(other.model_version, time.monotonic() - started - run.waited)
        self._tally({side: (answered.reply, answered.notes), self._sides[other.model_version]: (reply, notes)})

    def _tally(self, replies: dict[str, tuple[dict[str, Any], Notes]]) -> None:
        for side, (reply, notes) in replies.items():
            self._count(float(reply["scores"].sum(dtype=np.float64)), "scores", side)
            self._count(sum(notes.id_counts), "ids", side)
            self._count(sum(map(len, notes.unknown.values())), "unknown_ids", side)
        current, new = (replies[side][0]["scores"] for side in SIDES)
        for name, amount in ({"compared": 1, "candidates": len(current)} | agreement(current, new)).items():
            self._count(amount, name)
