"""Splitting the log by time."""

from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl

from dinexport.tables.times import DAY, as_times, moment_text
from dinexport.training.config import Config, Moment, Split
from dinexport.training.data.events import Events
from dinserve.arrays import Ints
from dinserve.errors import TableError, TrainingError


class Splits(NamedTuple):
    """The places of their rows among the events."""

    train: Ints
    validation: Ints
    test: Ints

    def through_newest(self) -> "Splits":
        """For training on, once these have been used. The periods that were held out are then its training rows."""
        return self._replace(train=np.union1d(self.validation, self.test))

    def learnt(self, events: Events) -> Ints:
        """The training rows, and those that earlier runs trained on."""
        return np.flatnonzero((events.labels >= 0) & (events.times <= events.times[self.train].max()))


def _moment(name: str, given: Moment, time_format: str | None) -> int:
    cells = pl.Series(f"split.{name}", [given])
    try:
        return int(as_times(cells, None if isinstance(given, date) else time_format, unix_expected=True)[0])
    except TableError as error:
        raise TrainingError(f"{error}. A TOML date such as 2022-05-04, with no quotes, always works") from None


def _check_start(validation_from: int, learnt_until: int, times: Ints, given: Split) -> None:
    """Of a warm start, which needs new rows to train on, and periods that no earlier run has trained on."""
    if ((times > learnt_until) & (times < validation_from)).any():
        return
    learnt, validation = moment_text(learnt_until), moment_text(validation_from)
    if validation_from <= learnt_until:
        problem = f"validation would start at {validation}, and the earlier run has trained on rows up to {learnt}"
    else:
        problem = (
            f"there are no new rows to train on: the earlier run learnt from those up to {learnt}, "
            f"and validation starts at {validation}"
        )
    if given.validation_from is not None or given.test_from is not None:
        remedy = "Move the dates of [split] on for each run, or leave them out, and they follow the log"
    else:
        remedy = "Its last two days are held out, so it needs a new day, or dates in [split]"
    raise TrainingError(f"{problem}. The log ends at {moment_text(int(times.max()))}. {remedy}")


def _fault(events: Events, config: Config, members: Ints, needs_all_labels: bool) -> str | None:
    if not len(members):
        return "is empty"
    if events.weights is not None and not len(members := members[events.weights[members] > 0]):
        return "has no row with a weight above 0"
    labels = {config.log.label: events.labels} | (events.other_labels if needs_all_labels else {})
    for name, each in labels.items():
        if (classes := np.isin([0, 1], each[members]).sum()) < 2:
            return f"has one class of {name}" if classes else f"has no known value of {name}"
    return None


def period_starts(times: Ints, config: Config) -> list[int]:
    """Of the validation and the test, which by default are the last two days in UTC that have rows."""
    starts = list[int]()
    for name in ("test_from", "validation_from"):
        if (moment := getattr(config.split, name)) is not None:
            starts.append(_moment(name, moment, config.log.time_format))
        else:
            starts.append(int((times[times < starts[0]] if starts else times).max(initial=times.min())) // DAY * DAY)
    return starts[::-1]


def split(events: Events, config: Config, learnt_until: int | None = None) -> Splits:
    """An earlier run has trained on the rows up to the time `learnt_until`, which are in no split."""
    rows = np.flatnonzero(events.labels >= 0)
    times, given = events.times[rows], config.split
    validation_from, test_from = period_starts(times, config)
    periods = [times < validation_from, (times >= validation_from) & (times < test_from), times >= test_from]
    if learnt_until is not None:
        _check_start(validation_from, learnt_until, times, given)
        periods[0] &= times > learnt_until
    splits = Splits(*(rows[each] for each in periods))
    if (labels := events.labels[rows]).min() == labels.max():
        raise TrainingError(f"the label {config.log.label} has one class: every row is {labels[0]}")
    for name, members in splits._asdict().items():
        # A rare label may miss a day, once a model has learnt it.
        if problem := _fault(events, config, members, name == "train" and learnt_until is None):
            moments = int(times.min()), int(times.max()), validation_from, test_from
            first, last, validation, test = map(moment_text, moments)
            raise TrainingError(
                f"the {name} split {problem}: the log runs from {first} to {last}, "
                f"with validation from {validation} and test from {test}. See [split]"
            )
    return splits
