"""Whether today's log goes on from the one that an earlier run read."""

import logging
from typing import NamedTuple, Self

import numpy as np

from dinexport.tables.times import DAY, moment_text
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import Events, Ids
from dinexport.training.data.fitting import Fits
from dinserve.errors import TrainingError

log = logging.getLogger(__name__)

_LEAST_SHARE_OF_ROWS = 0.9  # Fewer can't be put down to deleted users or duplicates.
_LEAST_SHARE_OF_PAST = 0.75  # A log that keeps a fixed number of days varies less than this from day to day.


def _rows_by_day(events: Events, until: int) -> dict[int, int]:
    times = events.times[(events.labels >= 0) & (events.times <= until)]
    days, counts = np.unique(times // DAY, return_counts=True)
    return dict(zip(days.tolist(), counts.tolist(), strict=True))


def _rows_between(events: Events, after: int, until: int) -> int:
    return int(((events.labels >= 0) & (events.times > after) & (events.times <= until)).sum())


def _pasts(dataset: Dataset) -> dict[str, float]:
    """How much of their users' past the newest rows show, on average."""
    rows, coded = np.r_[dataset.splits.validation, dataset.splits.test], dataset.coded
    sizes = {f"the history {name}": each.lengths for name, each in coded.windows.items()}
    sizes |= {f"the hit {each.map}": coded.values[name] for name, each in dataset.features.hits.items()}
    return {name: float(each[rows].mean()) for name, each in sizes.items()}


def note_awaited_labels(dataset: Dataset) -> None:
    """A later run starts after the training rows, whatever has become known of them by then."""
    for name, since in dataset.events.awaited_from.items():
        if passed := int((dataset.events.times[dataset.splits.train] >= since).sum()):
            log.warning(
                "%s of the training rows are too new to teach %s, and no run with --from will come back to them: "
                "set the dates of [split] before %s",
                f"{passed:,}", name, moment_text(since),
            )  # fmt: skip


class LogMark(NamedTuple):
    """How far a run got in its log, and what that log held."""

    learnt_until: int
    """The time of its last training row."""
    learnt_by_day: dict[int, int]
    """How many rows the log had up to then, by day since 1970."""
    newest: int
    unlearnt: int
    """The rows of its validation and test periods."""
    events: int
    """Up to the newest row."""
    pasts: dict[str, float]

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        events, splits = dataset.events, dataset.splits
        until, newest = (int(events.times[rows].max()) for rows in (splits.train, splits.test))
        unlearnt, known = _rows_between(events, until, newest), int((events.times <= newest).sum())
        return cls(until, _rows_by_day(events, until), newest, unlearnt, known, _pasts(dataset))

    def check_rows(self, events: Events) -> None:
        """That none is skipped."""
        if (left := _rows_between(events, self.learnt_until, self.newest)) < self.unlearnt:
            problem = (
                f"the earlier run only evaluated on its {self.unlearnt:,} rows from after "
                f"{moment_text(self.learnt_until)} to {moment_text(self.newest)}, and the log now has {left:,} of them"
            )
            if left < _LEAST_SHARE_OF_ROWS * self.unlearnt:
                raise TrainingError(
                    f"{problem}, so the rest would be skipped: keep the older days in the log. "
                    "After a stricter filter, train without --from"
                )
            log.warning("Some rows are gone: %s", problem)
        before, now = self.learnt_by_day, _rows_by_day(events, self.learnt_until)
        if late := sum(max(count - before.get(day, 0), 0) for day, count in now.items() if day >= min(before)):
            log.warning(
                "%s rows have come late, with times up to %s, which the earlier run had passed. They go into "
                "histories, and only a run without --from trains on them",
                f"{late:,}", moment_text(self.learnt_until),
            )  # fmt: skip

    def check_ids(self, events: Events, fits: Fits) -> None:
        """That they are spelt as they were."""
        if not _rows_by_day(events, self.learnt_until):
            return
        for name, known in fits.vocabularies.items():
            if isinstance(ids := events.columns.get(name), Ids) and known.keys().isdisjoint(ids.texts):
                raise TrainingError(
                    f"{name} has none of the earlier run's ids, even in the rows that it learnt from: it had ids such "
                    f"as {list(known)[:3]}, and now has {ids.texts[:3]}"
                )

    def check_pasts(self, dataset: Dataset) -> None:
        """That histories and hits aren't cut short. The log may drop old days as it gains new ones."""
        if not self.pasts or (lost := self.events - int((dataset.events.times <= self.newest).sum())) <= 0:
            return
        gone = f"{lost:,} of the {self.events:,} events that the earlier run read are gone from the files"
        shares = {name: now / self.pasts[name] for name, now in _pasts(dataset).items() if self.pasts[name]}
        name, share = min(shares.items(), key=lambda each: each[1], default=("", 1.0))
        if share < _LEAST_SHARE_OF_PAST:
            raise TrainingError(
                f"{gone}, so in the newest rows {name} has shrunk to {share:.0%} of its size. The model would learn "
                "from less of a user's past than it is sent: keep the older days in the log, or under [[events]]"
            )
        log.warning("%s. In the newest rows, histories and hits have %.0f%% of their size or more", gone, 100 * share)
