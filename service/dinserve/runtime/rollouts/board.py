"""Where a server's workers tell each other how a rollout is going, each in a file of its own."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from dinserve.bundle.features import Frozen
from dinserve.runtime.rollouts.gate import Finding
from dinserve.runtime.rollouts.records import Rollout

_LOOK_SECONDS = 0.05


class Report(BaseModel):
    pid: int
    made_at: float
    """On the clock of `time.monotonic`, which a machine's processes share."""
    run: str | None = None
    poll: str | None = None
    """The last one that it has answered."""
    problem: str | None = None
    """Why it isn't running the rollout."""
    finding: Finding | None = None
    counts: list[tuple[tuple[str, ...], float]] = []
    last_errors: dict[str, str] = {}

    @property
    def is_live(self) -> bool:
        try:
            os.kill(self.pid, 0)  # This sends nothing.
        except OSError:
            return False
        return True


class Side(Frozen):
    requests: int
    """That it has scored."""
    errors: int
    last_error: str | None
    mean_ms: float | None
    mean_score: float | None
    """Like `unknown_id_share`, of the compared requests, which both sides scored."""
    unknown_id_share: float | None


class RolloutInfo(Frozen):
    version: str
    model_version: str
    against: str
    share: float
    shadow: bool
    problem: str | None
    """Why it is suspended, in one worker or in all."""
    workers: int
    """That are running it."""
    requests_without_key: int
    compared: int
    shed: int
    rank_agreement: float | None
    """The share of pairs of a request's candidates that both put in the same order."""
    same_top: float | None
    """The share of requests in which both put the same candidate first."""
    current: Side
    new: Side


def summed(rollout: Rollout, reports: Sequence[Report]) -> RolloutInfo:
    """Workers that have gone still count, so that figures don't fall."""
    reports = sorted((each for each in reports if each.run == rollout.run), key=lambda each: each.made_at)
    counts, live = Counter[tuple[str, ...]](), [each for each in reports if each.is_live]
    for report in reports:
        counts.update(dict(report.counts))

    def ratio(part: tuple[str, ...], whole: tuple[str, ...], scale: float = 1) -> float | None:
        return scale * counts[part] / counts[whole] if counts[whole] else None

    def side(name: str) -> Side:
        return Side(
            requests=counts["requests", name],
            errors=counts["errors", name],
            last_error=next(filter(None, (each.last_errors.get(name) for each in reversed(reports))), None),
            mean_ms=ratio(("seconds", name), ("requests", name), 1000),
            mean_score=ratio(("scores", name), ("candidates",)),
            unknown_id_share=ratio(("unknown_ids", name), ("ids", name)),
        )

    return RolloutInfo(
        **rollout.model_dump(include={"model_version", "against", "share", "shadow"}),
        version=rollout.name,
        problem=next(filter(None, (each.problem for each in live)), None),
        workers=sum(not each.problem for each in live),
        requests_without_key=counts["keyless_requests",],
        compared=counts["compared",],
        shed=counts["shed",],
        rank_agreement=ratio(("agreeing_pairs",), ("pairs",)),
        same_top=ratio(("agreeing_tops",), ("rankings",)),
        current=side("current"),
        new=side("new"),
    )


class Board:
    """Where its folder can't be written, a worker hears only itself."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._own = folder, Report(pid=os.getpid(), made_at=0)

    async def post(self, report: Report) -> None:
        self._own = report
        await asyncio.to_thread(self._write, report)

    def _write(self, report: Report) -> None:
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (draft := self._folder / f"{report.pid}.draft").write_text(report.model_dump_json())
            draft.replace(draft.with_suffix(".json"))

    def _read(self) -> list[Report]:
        reports = {}
        for file in self._folder.glob("*.json"):
            with suppress(OSError, ValidationError):
                report = Report.model_validate_json(file.read_bytes())
                reports[report.pid] = report
        return list((reports | {self._own.pid: self._own}).values())

    async def heard(self, is_awaited: Callable[[Report], object], seconds: float) -> list[Report]:
        """Every worker's report, once each live one's is the awaited one or the time is up."""
        give_up_at = time.monotonic() + seconds
        while True:
            reports = await asyncio.to_thread(self._read)
            if time.monotonic() > give_up_at or all(is_awaited(each) for each in reports if each.is_live):
                return reports
            await asyncio.sleep(_LOOK_SECONDS)
