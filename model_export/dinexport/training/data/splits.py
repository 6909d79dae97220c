"""Splitting the log by time."""

from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from dinexport.tables.times import DAY, SECOND, as_times
from dinexport.training.config import Config, Moment
from dinexport.training.data.events import Events
from dinserve.arrays import Ints
from dinserve.errors import TableError, TrainingError


class Splits(NamedTuple):
    """The places of their rows among the events."""

    train: Ints
    validation: Ints
    test: Ints

    def learnt(self, events: Events) -> Ints:
        """The training rows, and those that earlier runs trained on."""
        return np.flatnonzero((events.labels >= 0) & (events.times <= events.times[self.train].max()))


def moment_text(time: int) -> str:
    return f"{datetime.fromtimestamp(time // SECOND, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _moment(name: str, given: Moment, time_format: str | None) -> int:
    cells = pl.Series(f"split.{name}", [given])
    try:
        return int(as_times(cells, None if isinstance(given, date) else time_format, unix_expected=True)[0])
    except TableError as error:
        raise TrainingError(f"{error}. A TOML date such as 2022-05-04, with no quotes, always works") from None


def split(events: Events, config: Config) -> Splits:
    """By default, the test is the log's last day in UTC, and the validation is the last day before the test."""
    rows = np.flatnonzero(events.labels >= 0)
    times, given, starts = events.times[rows], config.split, list[int]()
    for name in ("test_from", "validation_from"):
        if (moment := getattr(given, name)) is not None:
            starts.append(_moment(name, moment, config.log.time_format))
        else:
            starts.append(int((times[times < starts[0]] if starts else times).max(initial=times.min())) // DAY * DAY)
    test_from, validation_from = starts
    periods = [times < validation_from, (times >= validation_from) & (times < test_from), times >= test_from]
    splits = Splits(*(rows[each] for each in periods))
    if (labels := events.labels[rows]).min() == labels.max():
        raise TrainingError(f"the label {config.log.label} has one class: every row is {labels[0]}")
    for name, members in splits._asdict().items():
        if not len(members) or events.labels[members].min() == events.labels[members].max():
            problem = f"has one class of {config.log.label}" if len(members) else "is empty"
            moments = int(times.min()), int(times.max()), validation_from, test_from
            first, last, validation, test = map(moment_text, moments)
            raise TrainingError(
                f"the {name} split {problem}: the log runs from {first} to {last}, "
                f"with validation from {validation} and test from {test}. See [split]"
            )
    return splits
