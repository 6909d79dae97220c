"""Which dated rows judge or calibrate a model. Those that taught it, or chose its epoch, would flatter it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.tables.times import SECOND, as_times, moment_text
from dinserve.arrays import Ints
from dinserve.bundle.summary import Summary
from dinserve.errors import DinserveError

log = logging.getLogger(__name__)

_FOREVER = np.iinfo(np.int64).max

type Summaries = Sequence[Summary | None]
"""One for each model that the rows must be new to. None if its bundle doesn't record its training."""


class EmptyPeriod(DinserveError):
    """No row is in it."""


def _moment(flag: str, text: str) -> int:
    return int(as_times(pl.Series(flag, [text]), unix_expected=True)[0])


def _span(times: Ints) -> str:
    return f"from {moment_text(int(times.min()))} to {moment_text(int(times.max()))}"


def _first_unseen(summary: Summary | None, otherwise: Callable[[], int]) -> tuple[int, str]:
    if summary and summary.test:
        return round(summary.test.first * SECOND), " Earlier ones are from before the model's test."
    if summary:
        return round(summary.training.last * SECOND) + 1, " The model was trained on earlier ones."
    return otherwise(), " The bundle doesn't say which rows it was trained on."


def in_period(
    times: Ints, summaries: Summaries, since: str | None, until: str | None, otherwise: Callable[[], int]
) -> NDArray[np.bool_]:
    """`since` and `until` are the flags. `otherwise` gives a model's start where neither they nor its summary do."""
    learnt = max((round(each.training.last * SECOND) for each in summaries if each), default=-_FOREVER)
    if since:
        start, reason = _moment("--since", since), ""
    else:
        start, reason = max(_first_unseen(each, otherwise) for each in summaries)
    chosen: NDArray[Any] = (times >= start) & (times < (end := _moment("--until", until) if until else _FOREVER))
    if not chosen.any():
        period = f"from {moment_text(start)} on" + (f" and before {moment_text(end)}" if until else "")
        raise EmptyPeriod(
            f"the rows run {_span(times)}, and there are none {period}.{reason} "
            "Add newer rows, or name a period with --since and --until"
        )
    reason = "" if all(summaries) and times.min() >= start else reason
    log.info("Counting the %s rows %s.%s", f"{chosen.sum():,}", _span(times[chosen]), reason)
    if old := int((times[chosen] <= learnt).sum()):
        log.warning(
            "%s of them are from the model's training period, which ended at %s. If it was trained on them, their "
            "figures flatter it, and a calibration on them is wrong for new rows",
            f"{old:,}", moment_text(learnt),
        )  # fmt: skip
    return chosen
