"""The tables of items and of users, whose rows may be dated, and finding the row that held at a given time."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.tables.times import DAY, moment_text
from dinserve.arrays import Ints
from dinserve.errors import TrainingError

log = logging.getLogger(__name__)

KEY, SINCE = "\0key", "\0since"  # No feature's name can be one of these.
ALWAYS = np.iinfo(np.int64).min
_YEAR = 365 * DAY


class Timeline(NamedTuple):
    """Rows that each hold for one key from their time on, until the key's next."""

    starts: Ints
    """By the key's code, where its rows begin. One more says where the last key's end."""
    times: Ints
    most_rows: int
    """Of one key."""

    @classmethod
    def of(cls, keys: NDArray[Any], times: Ints, key_count: int) -> Self:
        """The rows must be in order of key and then of time."""
        counts = np.bincount(keys, minlength=key_count)
        return cls(np.r_[0, counts.cumsum()], times, int(counts.max(initial=0)))

    def places(self, keys: NDArray[Any], times: Ints) -> Ints:
        """Each key's last row at or before its time, or -1, as for the key -1. `times` are broadcast.

        It bisects each key's own rows, so that a batch costs no more for a large table.
        """
        first, end = self.starts[keys], self.starts[keys + 1]
        found = first - 1
        for power in reversed(range(self.most_rows.bit_length())):
            tried = found + 2**power
            found += ((tried < end) & (self.times.take(tried, mode="clip") <= times)) * 2**power
        return np.where(found >= first, found, -1)


class Changes(NamedTuple):
    """One column of a table over time."""

    timeline: Timeline
    values: pl.Series
    """One for each row of the timeline, and then a null, which place -1 finds."""

    @classmethod
    def of(cls, rows: pl.DataFrame, name: str, ids: list[str]) -> Self:
        """`rows` have KEY, SINCE and the column. A key's code is its place among `ids`. The last of a tie holds."""
        codes = pl.col(KEY).cast(pl.Enum(ids), strict=False).to_physical()
        rows = rows.select(codes, SINCE, name).drop_nulls(KEY).sort(KEY, SINCE, maintain_order=True)
        rows = rows.filter(pl.any_horizontal(pl.col(each).ne_missing(pl.col(each).shift()) for each in (KEY, name)))
        return cls(
            Timeline.of(rows[KEY].to_numpy(), rows[SINCE].to_numpy(), len(ids)), rows[name].extend_constant(None, 1)
        )

    def at(self, keys: NDArray[Any], times: Ints) -> pl.Series:
        return self.values.gather(self.timeline.places(keys, times))


@dataclass(frozen=True)
class SideRows:
    path: Path
    rows: pl.DataFrame
    """KEY, SINCE and the features. In a table without dates, SINCE is ALWAYS."""
    is_dated: bool

    @classmethod
    def checked(cls, path: Path, rows: pl.DataFrame, key: str, now: int) -> Self:
        """`rows` have SINCE only if they are dated. Those after `now` are left out."""
        if nameless := rows[KEY].null_count():
            log.warning("%s: skipped %d rows with no %s", path, nameless, key)
        is_dated, rows = SINCE in rows, rows.drop_nulls(KEY).unique(maintain_order=True)
        rows = rows if is_dated else rows.with_columns(pl.lit(ALWAYS, pl.Int64).alias(SINCE))
        if len(repeated := rows.filter(rows.select(KEY, SINCE).is_duplicated())):
            advice = ". If they are dated, name that column as time"
            when = f" at {moment_text(repeated[SINCE][0])}" if is_dated else advice
            raise TrainingError(f"{path} has different rows for {key} {repeated[KEY][0]}{when}")
        if len(future := rows.filter(rows[SINCE] > now)):
            example = f"such as {key} {future[KEY][0]} at {moment_text(future[SINCE][0])}"
            if len(future) == len(rows):
                raise TrainingError(f"{path}: every row is dated in the future, {example}")
            log.warning("%s: left out %d rows that are dated in the future, %s", path, len(future), example)
        return cls(path, rows.filter(rows[SINCE] <= now), is_dated)

    @property
    def names(self) -> list[str]:
        return [name for name in self.rows.columns if name not in (KEY, SINCE)]

    def latest(self) -> pl.DataFrame:
        """A row for each key."""
        rows = self.rows.filter(pl.col(SINCE) == pl.col(SINCE).max().over(KEY)) if self.is_dated else self.rows
        return rows.drop(SINCE)

    def check_covers(self, keys: pl.Series, times: pl.Series) -> None:
        """Tells of the log's rows that it says nothing of."""
        dates = self.rows[SINCE]
        if dates.n_unique() > 1 and dates.abs().lt(_YEAR).all() and times.gt(_YEAR).all():
            raise TrainingError(
                f"{self.path}: its times are all read as seconds in 1970, and the log's aren't. If they are a "
                "spreadsheet's day numbers, years or versions, write them as dates such as 2026-01-04"
            )
        starts = self.rows.group_by(KEY).agg(pl.col(SINCE).min())
        since = starts[SINCE].gather(places_in(starts[KEY], keys, self.path))
        if not (early := since > times).any():
            return
        at = early.arg_true()[0]
        example = f"{keys[at]!r} is shown at {moment_text(times[at])}, and first described at {moment_text(since[at])}"
        if early.all():
            raise TrainingError(
                f"{self.path} begins after the log's rows: {example}. Its time must say from when a row holds"
            )
        log.warning(
            "%s has no row early enough for %d of %d rows, whose values are null: %s",
            *(self.path, early.sum(), len(keys), example),
        )


def places_in(keys: pl.Series, ids: pl.Series, path: Path) -> pl.Series:
    """Where each of `ids` stands among a table's `keys`, or null."""
    places = ids.replace_strict(keys, pl.int_range(len(keys), dtype=pl.UInt32, eager=True), default=None)
    if len(lost := ids.filter(places.is_null()).drop_nulls()) == ids.count():
        raise TrainingError(f"{path} has none of the log's ids, such as {ids.drop_nulls().head(3).to_list()}")
    if len(lost):
        log.warning("%s lacks the ids of %d of %d rows, such as %r", path, len(lost), len(ids), lost[0])
    return places
