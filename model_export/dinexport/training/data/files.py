"""Each of the config's files as a frame, whose columns have the features' names and values."""

import logging
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import polars as pl

from dinexport.tables import joined
from dinexport.tables.cells import (
    as_ids,
    as_labels,
    as_lists,
    as_numbers,
    as_sequences,
    as_weights,
    is_blank,
    read_listed,
    refuse,
    taken_from_rows,
    without_null_words,
)
from dinexport.tables.row_filter import columns_of, matching
from dinexport.tables.table_file import about, read_table
from dinexport.tables.times import as_times
from dinexport.training.config import CLICKED, NOT_CLICKED, Column, Config, EarlierEvents, Label, Log, SideTable
from dinexport.training.data.side_tables import KEY, SINCE, SideRows
from dinserve.errors import TableError, TrainingError
from dinserve.events.event import misspelling
from dinserve.request.schema import MAX_ID_LENGTH
from dinserve.telemetry.request_log import BY_REQUEST

log = logging.getLogger(__name__)

# No feature's name can be one of these. Another label's name follows LABEL, and a kept column's follows KEPT.
USER, TIME, LABEL, ACTION = "\0user", "\0time", "\0label", "\0action"
WEIGHT, SEQUENCE, ID, KEPT = "\0weight", "\0sequence", "\0id", "\0kept"


def _user_ids(cells: pl.Series) -> pl.Series:
    """Otherwise everyone whom a database wrote as NULL would share one history."""
    return as_ids(without_null_words(cells) if cells.dtype == pl.String else cells)


def _parsed(feature: Column, cells: pl.Series) -> pl.Series:
    if feature.kind in ("number", "buckets"):
        return as_numbers(cells)
    if feature.kind == "id":
        ids = as_ids(as_lists(cells, feature.first_of).list.first() if feature.first_of else cells)
        longest = ids.str.len_chars()
    else:
        lists = as_lists(cells, feature.separator).list.head(feature.max_length)
        if (values := lists.head(0).explode()).dtype.is_float() or values.dtype.is_nested():
            read_listed(lists, as_ids)  # It refuses those that can't be ids.
            lists = lists.list.eval(pl.element().fill_nan(None).cast(pl.Int128))
        ids = lists.list.eval(pl.element().cast(pl.String))
        longest = ids.list.eval(pl.element().str.len_chars()).list.max()
    refuse(cells, longest > MAX_ID_LENGTH, f"ids of at most {MAX_ID_LENGTH} characters, as in a request")
    return ids


def _chosen(table: pl.DataFrame, given: Log) -> tuple[pl.Series, pl.Series]:
    """Which of the log's rows are events, and which are trained on."""
    kept = trained = pl.repeat(True, len(table), eager=True)
    if given.drop:
        kept = trained = ~matching(table, given.drop, "log.drop")
        log.info("log.drop leaves out %s of %s rows", f"{(~kept).sum():,}", f"{len(table):,}")
    if given.train_on:
        trained = kept & matching(table, given.train_on, "log.train_on")
        log.info("log.train_on chooses %s of %s rows", f"{trained.sum():,}", f"{kept.sum():,}")
        kept &= trained | ~is_blank(table[given.label])  # Without a label, there is no telling which history it is of.
    if not trained.any():
        raise TableError("log.drop leaves no row to train on")
    return kept, trained


def _check_sampling(config: Config, path: Path, users: pl.Series, sampled_by: pl.Series) -> None:
    """Of a joined table."""
    kinds = set(sampled_by.filter(users.is_not_null()).unique()) if config.needs.histories or config.hits else set()
    if BY_REQUEST in kinds:
        raise TrainingError(
            f"{path} was joined from a sample of requests, so histories and hits built from it would lack most of "
            "their events. Send user_key with each request, which samples whole users, or serve with "
            "--request-log-rate 1. `score` and `calibrate` take the table itself, with the histories that were sent"
        )
    if joined.UNKNOWN in kinds:
        log.warning(
            "%s was joined from a request log that doesn't say how it was sampled. Unless its --request-log-rate "
            "was 1, histories and hits lack most of their events",
            path,
        )


class FileReader:
    def __init__(self, config: Config, folder: Path, keep: Sequence[str]) -> None:
        """The log's columns named in `keep` come through as they are."""
        self._config, self._folder, self._keep = config, folder, keep
        self._file_columns = {name: each.column or name for name, each in config.columns.items()}

    def _features(self, table: pl.DataFrame, names: list[str]) -> dict[str, pl.Series]:
        present = [name for name in names if self._file_columns[name] in table]
        return {name: _parsed(self._config.columns[name], table[self._file_columns[name]]) for name in present}

    def log(self) -> pl.DataFrame:
        given, labels = self._config.log, self._config.labels
        required = [
            given.user,
            given.item,
            given.time,
            given.label,
            *(each.column or name for name, each in labels.items()),
        ]
        required += [*filter(None, [given.weight, given.sequence, given.id]), *self._keep]
        required += columns_of((*given.drop, *given.train_on))
        with about(path := self._folder / given.file):
            table = read_table(path, required, [*self._file_columns.values(), *joined.MARKS], header=given.header)
            return self._rows(path, table, given, labels, self._config.columns)

    def joined(self, after: int) -> pl.DataFrame:
        """As `log`, for the rows of `log.joined` past that time. They name features as requests do."""
        config, main = self._config, self._config.log
        assert main.joined
        labels = {name: Label(column=joined.label_column(name)) for name in config.labels}
        settings = {name: columns_of(getattr(main, name)) for name in ("drop", "train_on")}
        settings |= {name: [column] for name in ("weight", "sequence", "id") if (column := getattr(main, name))}
        optional = [*config.columns, *self._file_columns.values(), *self._keep, *chain(*settings.values())]
        optional += map(joined.label_column, labels)
        with about(path := self._folder / main.joined):
            table = read_table(path, [*joined.MARKS, joined.USER_KEY, joined.LABEL, main.item], optional)
            lacking = [name for name, columns in settings.items() if not set(columns) <= set(table.columns)]
            unlabelled = [name for name in labels if joined.label_column(name) not in table]
            if unused := [*(f"log.{name}" for name in lacking), *(f"labels.{name}" for name in unlabelled)]:
                log.warning("%s has no column for %s, so its rows do without", path, ", ".join(unused))
            own = {"user": joined.USER_KEY, "time": joined.NOW, "label": joined.LABEL}
            given = Log(
                file=path,
                item=main.item,
                **own,
                **{name: getattr(main, name) for name in settings if name not in lacking},
            )
            features = {
                name: each.model_copy(update={"column": None, "first_of": each.first_of if each.history_only else None})
                if name in table
                else each
                for name, each in config.columns.items()
            }
            rows = self._rows(
                path, table, given, {name: labels[name] for name in labels if name not in unlabelled}, features
            )
        if main.weight and not given.weight:
            rows = rows.with_columns(pl.lit(1, pl.Float32).alias(WEIGHT))
        if overlap := int((rows[TIME] <= after).sum()):
            log.warning("%s: left out %s rows from before the end of %s", path, f"{overlap:,}", main.file)
        return rows.filter(rows[TIME] > after)

    def _rows(
        self, path: Path, table: pl.DataFrame, given: Log, others: dict[str, Label], features: dict[str, Column]
    ) -> pl.DataFrame:
        if table.is_empty():
            raise TrainingError(f"{path} has no rows")
        kept, trained = _chosen(table, given)
        kept &= joined.newest_copies(table, given.item)
        table, trained = table.filter(kept), trained.filter(kept)
        with taken_from_rows(kept.cast(pl.UInt32)):
            labels = as_labels(table[given.label], given.positive_from)
            own = {
                USER: _user_ids(table[given.user]),
                TIME: as_times(table[given.time], given.time_format),
                LABEL: labels.cast(pl.Int8).set(~trained, -1),
                ACTION: labels.replace_strict({True: CLICKED, False: NOT_CLICKED}),
            }
            if joined.SAMPLED_BY in table:
                _check_sampling(self._config, path, own[USER], table[joined.SAMPLED_BY])
            for name, each in others.items():
                outcomes = as_labels(table[each.column or name], each.positive_from, may_be_blank=True)
                own[LABEL + name] = outcomes.cast(pl.Int8).set(~trained, -1)
            if given.weight:
                own[WEIGHT] = as_weights(table[given.weight].set(~trained, None), trained).cast(pl.Float32)
            if given.sequence:
                own[SEQUENCE] = as_sequences(table[given.sequence])
            if given.id:
                own[ID] = as_ids(table[given.id])
            own |= {KEPT + name: table[name] for name in self._keep if name in table}
            present = {name: each for name, each in features.items() if (each.column or name) in table}
            lists = {each.column or name for name, each in present.items() if each.kind == "ids"}
            table = joined.with_unsent_lists_null(table, lists)
            return pl.DataFrame(
                own | {name: _parsed(each, table[each.column or name]) for name, each in present.items()}
            )

    def earlier(self, given: EarlierEvents) -> pl.DataFrame:
        names = self._config.log
        user, time, item = given.user or names.user, given.time or names.time, given.item or names.item
        needs_item = given.item or given.action in (CLICKED, NOT_CLICKED)
        if problem := misspelling(given.action):
            log.warning("%s is taken for another business line, and a server would refuse it: %s", given.file, problem)
        with about(path := self._folder / given.file):
            required = (user, time, *([item] if needs_item else []))
            table = read_table(path, required, self._file_columns.values(), header=given.header)
            counts = pl.ones(len(table), pl.UInt32, eager=True)
            if has_lists := bool(needs_item and given.item_separator):
                assert given.item_separator
                counts = (lists := as_lists(table[item], given.item_separator)).list.len().fill_null(0)
                table = table.with_columns(lists.alias(item)).filter(counts > 0).explode(item)
            table = table.with_columns(pl.col(item).alias(names.item)) if needs_item else table
            with taken_from_rows(counts):
                own = {USER: _user_ids(table[user]), TIME: as_times(table[time], given.time_format)}
                frame = pl.DataFrame(own | self._features(table, list(self._file_columns)))
            if has_lists:  # A second cell of the same user and time goes on from the first.
                frame = frame.with_columns(pl.int_range(pl.len(), dtype=pl.Int32).over(USER, TIME).alias(SEQUENCE))
            return frame.with_columns(pl.lit(-1, pl.Int8).alias(LABEL), pl.lit(given.action).alias(ACTION))

    def side_table(self, given: SideTable | None, key: str, names: list[str], now: int) -> SideRows | None:
        """With those of these features that it has. None if it has none."""
        if not given:
            return None
        key, optional = given.key or key, [self._file_columns[name] for name in names]
        with about(path := self._folder / given.file):
            table = read_table(path, [key, *filter(None, [given.time])], optional, header=given.header)
            if table.is_empty():
                raise TrainingError(f"{path} has no rows")
            own = {KEY: as_ids(table[key])}
            if given.time:
                own[SINCE] = as_times(table[given.time], given.time_format)
            rows = SideRows.checked(path, pl.DataFrame(own | self._features(table, names)), key, now)
        return rows if rows.names else None
