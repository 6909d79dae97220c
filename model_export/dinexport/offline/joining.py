"""`dinserve join`: a request log and the clicks that came later, as one labelled table."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from dinexport.offline.clicks import PAIR, TIME, Happened, label_name, read_clicks, read_shown
from dinexport.offline.logged_requests import Whose
from dinexport.offline.shown_rows import RECORD, sent_columns, shown_rows
from dinexport.tables import joined
from dinexport.tables.columns import plain
from dinexport.tables.table_file import format_of
from dinexport.tables.times import SECOND, moment_text
from dinexport.tables.writing import check_is_no_input, formula_in, write_table
from dinexport.terminal import logging_to_the_terminal
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.errors import DinserveError
from dinserve.events.event import user_digest
from dinserve.events.store import open_store
from dinserve.telemetry.request_log import BY_REQUEST

log = logging.getLogger(__name__)

_MINUTE = 60 * SECOND
_CLICK_MINUTES, _OTHER_MINUTES = 30, 1440
_MOST_MISSED = 30  # Where so many clicked requests are expected, chance gives none about once in 10^13 times.
_LATE_SHARE = 0.02
_CLOCK_SKEW = _MINUTE
_CAME_AT, _KEPT, _IS_LISTED = "\0came at ", "\0kept ", "\0is listed"
_NOTES = {
    "explained": "Left out {} requests to /explain.",
    "retried": "Left out {} rows that a later try of their request repeats or replaces.",
    "reused id": "Left out {} rows whose request id was also used for another user, or over ten minutes apart.",
    "no item": "Left out {} rows with no item.",
    "erased": "Left out {} rows of erased users.",
    "all shown": "All the candidates of {} requests count as shown, since they had no top_k. If not, give --shown.",
    "repeated": "{} clicks repeat another, and count once.",
    "no request": "{} clicks have no request among these rows, as where the log is a sample.",
    "not shown": "{} clicks are on an item that their request didn't show. If there are many, give --shown.",
}


class Options(NamedTuple):
    """The command's flags."""

    shown: Path | None
    wait: Sequence[tuple[str | None, float]]
    item: str | None
    label: Sequence[str]
    new_label: Sequence[str]
    keep: Sequence[str]
    events: str | None
    events_prefix: str
    model: str | None = None


def _waits(given: Sequence[tuple[str | None, float]], labels: Sequence[str], features: Features) -> dict[str, int]:
    """By label's column, in microseconds. A wait with no name is the click's, and if it is 0, every label's."""
    minutes = {label_name(name, features): each for name, each in given}
    if odd := [name for name, _ in given if label_name(name, features) not in labels]:
        raise DinserveError(f"--wait {odd[0]}: the clicks have no such label")
    click = minutes.setdefault(joined.LABEL, _CLICK_MINUTES)
    return {name: round(minutes.get(name, click and max(click, _OTHER_MINUTES)) * _MINUTE) for name in labels}


async def _erased(location: str, prefix: str) -> set[bytes]:
    store = await open_store(location, prefix=prefix, create=False, timeout=30)
    await store.close()
    return set(store.erased)


def _without_erased(rows: pl.DataFrame, options: Options, counts: Counter[str]) -> pl.DataFrame:
    users = rows[joined.USER_KEY].drop_nulls().unique()
    if not options.events:
        if len(users):
            log.info("Without --events, users who have been erased from an event store aren't left out")
        return rows
    erased = asyncio.run(_erased(options.events, options.events_prefix))
    is_erased = rows[joined.USER_KEY].is_in([each for each in users if user_digest(each) in erased]).fill_null(False)
    counts["erased"] = int(is_erased.sum())
    return rows.filter(~is_erased)


def _outcomes(happened: Happened) -> pl.DataFrame:
    """A row for each PAIR. An outcome that any row tells of has come, and one that a row leaves blank is unknown."""
    rows = happened.rows.select(*PAIR, *[TIME] * (TIME in happened.rows)).with_columns(**happened.labels)
    labels = [pl.col(name).any(ignore_nulls=False).cast(pl.Int8) for name in happened.labels]
    times = [pl.col(TIME).filter(pl.col(name)).min().alias(_CAME_AT + name) for name in happened.labels if TIME in rows]
    return rows.group_by(PAIR).agg(*labels, *times)


def _labelled(rows: pl.DataFrame, happened: Happened, clicks: Path, counts: Counter[str]) -> pl.DataFrame:
    outcomes = _outcomes(happened)
    clicked = outcomes.filter(pl.col(joined.LABEL) == 1)
    unplaced = clicked.join(rows, PAIR, "anti")
    if len(unplaced) == len(clicked):
        ours, theirs = (each.select(PAIR).head(2).rows() for each in (rows, clicked))
        raise DinserveError(
            f"no click in {clicks} is on a candidate that was shown. By request id and item, the clicks have {theirs}, "
            f"and the shown candidates are {ours or 'none'}. A request's id is the X-Request-Id of its reply"
        )
    counts["repeated"] = int(happened.labels[joined.LABEL].sum()) - len(clicked)
    counts["not shown"] = len(unplaced.join(rows, joined.REQUEST_ID, "semi"))
    counts["no request"] = len(unplaced) - counts["not shown"]
    rows = rows.join(outcomes.with_columns(pl.lit(True).alias(_IS_LISTED)), PAIR, "left", maintain_order="left")
    return rows.with_columns(pl.when(_IS_LISTED).then(name).otherwise(0).alias(name) for name in happened.labels)


def _check_delays(rows: pl.DataFrame, waits: dict[str, int]) -> None:
    for name, wait in waits.items():
        if _CAME_AT + name not in rows or not len(delays := (rows[_CAME_AT + name] - rows[TIME]).drop_nulls()):
            continue
        if (early := (delays < -_CLOCK_SKEW).sum()) > _LATE_SHARE * len(delays):
            log.warning("%s of %s came before their requests: a time with no zone is read as UTC", f"{early:,}", name)
        if wait and (late := (delays > wait).sum()) > _LATE_SHARE * len(delays):
            log.warning(
                "%.0f%% of %s came over %g minutes after their requests, so the newest rows lack some: raise --wait",
                *(100 * late / len(delays), name, wait / _MINUTE),
            )


def _settled(rows: pl.DataFrame, happened: Happened, waits: dict[str, int]) -> pl.DataFrame:
    """Until its wait is over, a label is unknown even where it has come: those rows would all be 1."""
    has_times = TIME in happened.rows
    known_until = int((happened.rows if has_times else rows.filter(pl.col(joined.LABEL) == 1))[TIME].to_numpy().max())
    end = f"{moment_text(known_until)}, the time of " + ("the last click" if has_times else "the last clicked request")
    for name, wait in waits.items():
        if not wait or not (waiting := rows[TIME] > known_until - wait).any():
            continue
        within = f"within {wait / _MINUTE:g} minutes of {end}"
        if name != joined.LABEL:
            log.info("%s is blank in the %s rows %s", name, f"{waiting.sum():,}", within)
            rows = rows.with_columns(rows[name].set(waiting, None))
        elif waiting.all():
            raise DinserveError(
                f"every request is {within}, so its clicks may be still to come. Join later, or if all have come, "
                "give --wait 0"
            )
        else:
            log.info("Left out the %s rows whose clicks may be still to come, %s", f"{waiting.sum():,}", within)
            rows = rows.filter(~waiting)
    if blank := rows[joined.LABEL].null_count():
        log.info("Left out the %s rows whose click is blank", f"{blank:,}")
    return rows.drop_nulls(joined.LABEL)


def _without_gaps(rows: pl.DataFrame, wait: int) -> pl.DataFrame:
    """A run of requests that is too long to have no click by chance is one that the clicks don't cover.

    Those within `wait` of it go too, since only some of their clicks are in the file.
    """
    requests = rows.group_by(RECORD, maintain_order=True).agg(pl.col(joined.LABEL).max(), pl.col(TIME).first())
    clicked, times = np.flatnonzero(requests[joined.LABEL].to_numpy()), requests[TIME].to_numpy()
    if not len(clicked):
        raise DinserveError(
            "no click is left among the requests whose wait is over: join later, or give a shorter --wait"
        )
    bounds = np.r_[-1, clicked, len(requests)]
    runs, is_covered = np.diff(bounds) - 1, np.ones(len(requests), bool)
    for at in np.flatnonzero(runs * (len(clicked) - 1) > _MOST_MISSED * (len(requests) - runs)):
        gap = times[bounds[at] + 1 : bounds[at + 1]]
        is_covered &= (times < gap.min() - wait) | (times > gap.max() + wait)
        log.warning(
            "The %s requests from %s to %s have no click at all, so the clicks seem to lack that period. Those "
            "requests are left out, and so are any within --wait of them",
            *(f"{runs[at]:,}", moment_text(int(gap.min())), moment_text(int(gap.max()))),
        )
    return rows.filter(pl.col(RECORD).is_in(requests[RECORD].filter(is_covered).implode()))


def _with_kept(rows: pl.DataFrame, files: list[pl.DataFrame], keep: Sequence[str]) -> pl.DataFrame:
    """The last value that a file has for each PAIR."""
    for name in dict.fromkeys(keep):
        if not (values := [each.select(*PAIR, pl.col(name).alias(_KEPT + name)) for each in files if name in each]):
            raise DinserveError(f"--keep {name}: neither the clicks nor --shown has that column")
        last = pl.concat(values, how="vertical_relaxed").drop_nulls().unique(PAIR, keep="last")
        rows = rows.join(last, PAIR, "left", maintain_order="left")
    return rows


def _table(rows: pl.DataFrame, features: Features, labels: Sequence[str], keep: Sequence[str]) -> pl.DataFrame:
    own = [
        rows[joined.REQUEST_ID],
        rows[TIME].cast(pl.Datetime("us", "UTC")).alias(joined.NOW),
        *rows.select(joined.USER_KEY, *labels, joined.SCORE, joined.MODEL_VERSION, joined.SAMPLED_BY),
    ]
    for name in dict.fromkeys(keep):
        if plain(name) in map(plain, (*(each.name for each in own), *features.by_name)):
            raise DinserveError(f"--keep {name}: the table has a column of that name already")
        own.append(rows[_KEPT + name].alias(name))
    return pl.DataFrame([*own, *sent_columns(rows, features, [each.name for each in own])])


def _summary(table: pl.DataFrame, labels: Sequence[str], out: Path) -> list[str]:
    first, last = (moment_text(int(each(table[joined.NOW].dt.epoch("us").to_numpy()))) for each in (np.min, np.max))
    requests, clicks = table[joined.REQUEST_ID].n_unique(), table[joined.LABEL].sum()
    lines = [
        f"Wrote {len(table):,} rows of {requests:,} requests to {out}, from {first} to {last}.",
        f"They have {clicks:,} clicks, where their scores predicted {table[joined.SCORE].cast(pl.Float64).sum():,.0f}.",
    ]
    lines += [f"{name} is 1 in {table[name].sum():,} of {table[name].count():,} rows." for name in labels[1:]]
    if BY_REQUEST in table.drop_nulls(joined.USER_KEY)[joined.SAMPLED_BY]:
        lines.append("The log is a sample of requests and not of users, so `train` can build no histories from it.")
    return lines


@logging_to_the_terminal(repeats=False)  # A request log is read twice.
def join_files(bundle: Bundle, requests: Path, clicks: Path, out: Path, options: Options) -> None:
    check_is_no_input(out, requests, clicks, *filter(None, [options.shown]))
    features, counts = bundle.manifest.features, Counter[str]()
    if not (item := options.item or features.item_id):
        raise DinserveError("the bundle doesn't say which feature identifies a candidate: give --item")
    happened = read_clicks(clicks, features, item, options.label, options.new_label, options.keep)
    waits, shown = _waits(options.wait, labels := list(happened.labels), features), None
    if options.shown:
        shown = read_shown(options.shown, item, options.keep)
    elif happened.lists_all:
        shown = happened.rows
    rows = shown_rows(requests, Whose(options.model, bundle.path), features, item, shown, counts)
    rows = _labelled(rows, happened, clicks, counts)
    _check_delays(rows, waits)
    rows = _without_gaps(_settled(rows, happened, waits), waits[joined.LABEL])
    rows = _without_erased(rows, options, counts)
    for name, text in _NOTES.items():
        if counts[name]:
            log.info("%s", text.format(f"{counts[name]:,}"))
    if rows.is_empty():
        raise DinserveError("no row is left")
    rows = _with_kept(rows, [each for each in (shown, happened.rows) if each is not None], options.keep)
    table = _table(rows, features, labels, options.keep)
    if format_of(out) == "CSV" and (formula := formula_in(table)):
        raise DinserveError(
            f"a spreadsheet would run {formula[:80]!r} as a formula, and training needs it as it is: "
            "give --out a .parquet or .jsonl file"
        )
    write_table(table, out)
    print(*_summary(table, labels, out), sep="\n")
