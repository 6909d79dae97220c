"""The files of `dinserve join` that say what happened after a request: what was shown, and what came of it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from dinexport.offline.labels import probabilities
from dinexport.tables import joined
from dinexport.tables.cells import as_flags, as_ids, as_labels, refuse
from dinexport.tables.columns import plain
from dinexport.tables.table_file import about, read_every_row
from dinexport.tables.times import as_times
from dinserve.bundle.features import Features
from dinserve.errors import DinserveError, TableError
from dinserve.events.event import CLICKED, NOT_CLICKED

log = logging.getLogger(__name__)

ITEM, TIME = "\0item", "\0time"  # No column of a user's has such a name.
PAIR = joined.REQUEST_ID, ITEM
_TIMES, _ACTION = ("time", "timestamp", "click_time", "clicked_at"), "action"
_CLICK_COLUMNS = (joined.LABEL, CLICKED, "click", "is_click")


class Happened(NamedTuple):
    rows: pl.DataFrame
    """PAIR, perhaps TIME, and the kept columns."""
    labels: dict[str, pl.Series]
    """By the joined table's column: whether each row tells of that outcome, or null where it says that it's unknown."""
    lists_all: bool
    """Whether it has rows without a click, and so says what was shown."""


def label_name(name: str | None, features: Features) -> str:
    """The joined table's column for an outcome, which `None`, `clicked` and the first output's name give the click."""
    is_click = name in (None, CLICKED, *features.output_names[:1])
    return joined.LABEL if is_click else joined.label_column(str(name))


def _asked_columns(asked: Sequence[str], features: Features) -> dict[str, str]:
    """By the joined table's column."""
    pairs = [each.rpartition("=") for each in asked]
    columns = {label_name(name or None, features): column for name, _, column in pairs}
    if len(columns) < len(asked):
        raise DinserveError("--label: expected one column for each label")
    return columns


def _usual_columns(features: Features) -> dict[str, list[str]]:
    columns = {joined.LABEL: list(_CLICK_COLUMNS)}
    for name in probabilities(features).values() if features.outputs else ():
        columns.setdefault(label_name(name, features), []).extend([joined.label_column(name), name])
    return columns


def _pairs(table: pl.DataFrame, item: str, keep: Sequence[str]) -> pl.DataFrame:
    if not (found := next((name for name in (item, "item") if name in table), None)):
        raise TableError(f"it has no column {item}, to say which candidate a row is about. See --item")
    ids = {joined.REQUEST_ID: as_ids(table[joined.REQUEST_ID]), ITEM: as_ids(table[found])}
    return pl.DataFrame(ids | {name: table[name] for name in keep if name in table})


def _read(path: Path, item: str, required: Sequence[str], optional: Sequence[str]) -> tuple[pl.DataFrame, list[str]]:
    table, unread = read_every_row(path, [joined.REQUEST_ID, *required], [item, "item", *optional])
    return table.filter(pl.any_horizontal(pl.all().is_not_null())), unread


def read_shown(path: Path, item: str, keep: Sequence[str]) -> pl.DataFrame:
    """PAIR and the kept columns."""
    with about(path):
        return _pairs(_read(path, item, (), keep)[0], item, keep)


def _by_action(actions: pl.Series, features: Features, new_labels: Sequence[str]) -> tuple[dict[str, pl.Series], bool]:
    """As in `Happened`. An action that nobody named may be a click or an impression under another word."""
    outputs = probabilities(features).values() if features.outputs else ()
    known = {plain(name): label_name(name, features) for name in (CLICKED, *outputs, *new_labels)}
    meanings = known | {NOT_CLICKED: ""}
    spellings = {each: meanings.get(plain(each)) for each in actions.drop_nulls().unique()}
    columns = actions.replace_strict(spellings, default=None, return_dtype=pl.String)
    refuse(actions, columns.is_null(), f"{', '.join(meanings)}, or a name that --new-label gives")
    # An outcome that the file never has may be one that it doesn't record.
    return {name: columns == name for name in known.values() if name == joined.LABEL or name in columns}, "" in columns


def _check_unread(path: Path, unread: list[str]) -> None:
    """A table of impressions, taken for one of clicks, would make every row a click."""
    table = read_every_row(path, unread).rows
    if flags := [each.name for each in table if not each.dtype.is_nested() and _is_flag(each)]:
        log.warning(
            "%s: every row counts as a click, though %s has only 0 and 1. If that says which are clicks, give --label",
            *(path, ", ".join(flags)),
        )


def _is_flag(cells: pl.Series) -> bool:
    flags = as_flags(cells.drop_nulls())
    return not flags.has_nulls() and flags.n_unique() > 1


def read_clicks(
    path: Path, features: Features, item: str, label: Sequence[str], new_labels: Sequence[str], keep: Sequence[str]
) -> Happened:
    """Each row is a click, unless a column of actions or of 0 and 1 says otherwise."""
    asked, usual = _asked_columns(label, features), _usual_columns(features)
    optional = [*_TIMES, _ACTION, *keep, *(each for names in usual.values() for each in names)]
    with about(path):
        table, unread = _read(path, item, list(asked.values()), optional)
        if table.is_empty():
            raise TableError(f"{path} has no rows")
        rows = _pairs(table, item, keep)
        if time := next((name for name in _TIMES if name in table), None):
            rows = rows.with_columns(as_times(table[time], unix_expected=True).alias(TIME))
        found = {label: column for label, names in usual.items() for column in names[::-1] if column in table} | asked
        labels = {label: as_labels(table[column], may_be_blank=True) for label, column in found.items()}
        lists_all = joined.LABEL in labels and not labels[joined.LABEL].fill_null(False).all()
        if _ACTION in table and joined.LABEL not in labels:
            by_action, lists_all = _by_action(table[_ACTION].cast(pl.String), features, new_labels)
            labels = by_action | labels
        elif joined.LABEL not in labels:
            labels[joined.LABEL] = pl.repeat(True, len(table), eager=True)
            if unread:
                _check_unread(path, unread)
    return Happened(rows, dict(sorted(labels.items())), lists_all)
