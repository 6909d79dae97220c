"""A table with a row for each candidate, as the requests that a caller would send."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import polars as pl

from dinexport.tables.cells import plain_text, refuse, taken_from_rows
from dinexport.tables.request_values import list_values, request_values
from dinexport.tables.times import SECOND, as_times
from dinserve.bundle.features import Features
from dinserve.errors import TableError

_ROWS_AT_ONCE = 5000


class TableRequest(NamedTuple):
    rows: range
    request: dict[str, Any] | None
    """Ready for `json.dumps`. None for rows in which every cell is empty."""


def _lists(features: Features) -> list[str]:
    return [name for each in features.histories for name in each.list_names]


def _has_times(features: Features) -> bool:
    return any(each.times for each in features.histories)


def columns_for(features: Features) -> tuple[list[str], list[str]]:
    """The columns that a table needs, and those that it may leave to the catalogue."""
    names = [each.name for each in features.sent_inputs] + _lists(features) + ["now"] * _has_times(features)
    supplied = {name for each in features.from_catalogue.values() for name in each}
    return [name for name in names if name not in supplied], [name for name in names if name in supplied]


def table_requests(table: pl.DataFrame, features: Features) -> Iterator[TableRequest]:
    """Neighbouring rows with the same history make one request. The requests cover every row, in order.

    Columns have the features' names, and hold text or typed values. Other columns are ignored.
    """
    if missing := [name for name in columns_for(features)[0] if name not in table]:
        raise TableError(f"the table has no column {missing[0]}. It has {', '.join(table.columns)[:500]}")
    table = table.with_columns(plain_text())
    empty = table.select(pl.all_horizontal(pl.all().is_null())).to_series().to_list()
    sent = [each.name for each in features.sent_inputs]
    columns = {name: request_values(features, name, table[name]) for name in sent if name in table}
    histories = {name: _histories(features, table[name]) for name in _lists(features) if name in table}
    now = _nows(table["now"], pl.Series(empty, dtype=pl.Boolean)) if _has_times(features) else [None] * len(table)

    def context(row: int) -> tuple[Any, ...]:
        return row // _ROWS_AT_ONCE, empty[row], now[row], {name: each[row] for name, each in histories.items()}

    for (_, is_empty, time, history), members in groupby(range(len(table)), context):
        rows = list(members)
        start, stop = rows[0], rows[-1] + 1
        candidates = {name: each[start:stop] for name, each in columns.items()}
        request = {"history": history, "candidates": candidates, "now": time}
        yield TableRequest(range(start, stop), None if is_empty else request)


def _nows(cells: pl.Series, empty: pl.Series) -> list[Any]:
    refuse(cells, cells.is_null() & ~empty, "a time")
    if empty.all():
        return cells.to_list()
    filled = cells.fill_null(strategy="forward").fill_null(strategy="backward")
    return (as_times(filled, unix_expected=True) / SECOND).to_list()


def _histories(features: Features, cells: pl.Series) -> list[Any]:
    """A cell that repeats the one above shares its list, and isn't parsed again."""
    is_new = cells.ne_missing(cells.shift()) | (pl.int_range(len(cells), eager=True) == 0)
    with taken_from_rows(is_new):
        lists = list_values(features, cells.name, cells.filter(is_new))
    return [lists[number - 1] for number in is_new.cum_sum()]
