"""The table that `dinserve join` writes: its own columns, and what its readers must know."""

from collections.abc import Iterable

import polars as pl

from dinexport.tables.cells import as_lists

REQUEST_ID, USER_KEY, NOW, LABEL = "request_id", "user_key", "now", "label"
SCORE, MODEL_VERSION = "logged_score", "model_version"
SAMPLED_BY = "sampled_by"
"""As the request log has it, or UNKNOWN. This column tells such a table from any other."""
UNKNOWN = "unknown"
MARKS = SAMPLED_BY, REQUEST_ID, NOW
"""What a reader must ask for, to use the functions below."""


def label_column(name: str) -> str:
    """For an outcome besides the click."""
    return f"{LABEL}_{name}"


def with_unsent_lists_null(table: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Elsewhere a blank cell is an empty list. Here that is `[]`, and a blank was left to the catalogue."""
    if SAMPLED_BY not in table:
        return table
    lists = (as_lists(table[name], "|") for name in names if name in table)
    return table.with_columns(pl.when(pl.col(each.name).is_not_null()).then(each).alias(each.name) for each in lists)


def newest_copies(table: pl.DataFrame, item: str) -> pl.Series:
    """Joins on several days may each have a request. The last part's row counts, since it has waited longest."""
    if not set(MARKS) <= set(table.columns):
        return pl.repeat(True, len(table), eager=True)
    return table.select(pl.struct(REQUEST_ID, NOW, pl.col(item).alias("\0item")).is_last_distinct()).to_series()
