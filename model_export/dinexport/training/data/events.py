"""The config's files as one sequence of events, in which each user's are together and in order of time."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import time_ns
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.tables.cells import (
    as_ids,
    as_labels,
    as_lists,
    as_numbers,
    as_sequences,
    as_weights,
    flattened,
    is_blank,
    read_listed,
    refuse,
    taken_from_rows,
    without_null_words,
)
from dinexport.tables.columns import plain
from dinexport.tables.row_filter import columns_of, matching
from dinexport.tables.table_file import about, read_table
from dinexport.tables.times import as_times, moment_text
from dinexport.training.config import CLICKED, NOT_CLICKED, Column, Config, EarlierEvents, KeyedFile, Log, SideTable
from dinexport.training.data.blank_labels import still_arriving, strays
from dinexport.training.data.side_tables import KEY, SINCE, Changes, SideRows, Timeline
from dinserve.arrays import Floats, Ints
from dinserve.errors import TableError, TrainingError
from dinserve.request.schema import MAX_ID_LENGTH

log = logging.getLogger(__name__)

NULL, PADDING = -1, -2
_FEWEST_PAIRS = 30  # Of successive rows, to tell how often a column changes
# No feature's name can be one of these.
_USER, _TIME, _LABEL, _ACTION, _WEIGHT = (f"\0{name}" for name in ("user", "time", "label", "action", "weight"))
_SEQUENCE, _ID = "\0sequence", "\0id"


class Ids(NamedTuple):
    codes: NDArray[np.int32]
    """Places in `texts`, or NULL. One for each event, or a list for each, filled up with PADDING."""
    texts: list[str]

    @classmethod
    def of(cls, values: pl.Series) -> Self:
        if isinstance(values.dtype, pl.List):
            flat, lengths = flattened(values)
            inner, sizes = cls.of(flat), lengths.to_numpy()
            codes = np.full((len(values), max(sizes.max(initial=0), 1)), PADDING, np.int32)
            codes[np.arange(codes.shape[1]) < sizes[:, None]] = inner.codes
            return cls(codes, inner.texts)
        texts = values.drop_nulls().unique().sort()
        return cls(values.cast(pl.Enum(texts)).to_physical().cast(pl.Int32).fill_null(NULL).to_numpy(), texts.to_list())

    def code(self, text: str) -> int:
        return self.texts.index(text) if text in self.texts else NULL

    def text(self, code: int) -> str | None:
        return None if code == NULL else self.texts[code]


Values = Ids | NDArray[np.float64]


def _values_of(cells: pl.Series) -> Values:
    return cells.to_numpy() if cells.dtype == pl.Float64 else Ids.of(cells)


def values_at(values: Values, places: NDArray[Any]) -> Values:
    return Ids(values.codes[places], values.texts) if isinstance(values, Ids) else values[places]


@dataclass
class Events:
    users: Ids
    """A row with no user has a code of its own, past the texts."""
    times: Ints
    labels: NDArray[np.int8]
    """-1 for an event that only goes into histories and hits."""
    actions: Ids
    columns: dict[str, Values]
    """By feature. Null numbers are NaN."""
    item_table: dict[str, pl.Series]
    """The item's id, and then the latest of the features that the table of items has, as requests would hold them."""
    other_labels: dict[str, NDArray[np.int8]] = field(default_factory=dict)
    """By name, in the config's order. -1 where one is unknown."""
    weights: Floats | None = None
    """As the log has them."""
    item_changes: dict[str, tuple[Timeline, Values]] = field(default_factory=dict)
    """For the items' ids and buckets that change: what the catalogue would have held over time, by the item's code."""
    of_users: tuple[str, ...] = ()
    """The features that the table of users has."""
    awaited_from: dict[str, int] = field(default_factory=dict)
    """For each label that is still arriving, the time from which it counts as unknown."""
    sequences: NDArray[np.int32] | None = None
    """The order among a user's events of one time, from `log.sequence` and list cells. None if all are 0."""
    event_ids: pl.Series | None = None
    """From `log.id`."""

    @cached_property
    def item_places(self) -> dict[str, int]:
        """In `item_table`, by the item's id."""
        return {item: at for at, item in enumerate(next(iter(self.item_table.values()), ()))}

    def with_action(self, action: str) -> NDArray[np.bool_]:
        return np.equal(self.actions.codes, self.actions.code(action))

    def ids(self, name: str) -> Ids:
        column = self.columns[name]
        assert isinstance(column, Ids)
        return column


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


class _Reader:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._file_columns = {name: each.column or name for name, each in config.columns.items()}

    def _features(self, table: pl.DataFrame, names: list[str]) -> dict[str, pl.Series]:
        present = [name for name in names if self._file_columns[name] in table]
        return {name: _parsed(self._config.columns[name], table[self._file_columns[name]]) for name in present}

    def log(self) -> pl.DataFrame:
        given = self._config.log
        others = {name: each.column or name for name, each in self._config.labels.items()}
        required = [given.user, given.item, given.time, given.label, *others.values()]
        required += filter(None, [given.weight, given.sequence, given.id])
        required += columns_of((*given.drop, *given.train_on))
        with about(path := self._folder / given.file):
            table = read_table(path, required, self._file_columns.values(), header=given.header)
            if table.is_empty():
                raise TrainingError(f"{path} has no rows")
            kept, trained = _chosen(table, given)
            table, trained = table.filter(kept), trained.filter(kept)
            with taken_from_rows(kept.cast(pl.UInt32)):
                labels = as_labels(table[given.label], given.positive_from)
                own = {
                    _USER: _user_ids(table[given.user]),
                    _TIME: as_times(table[given.time], given.time_format),
                    _LABEL: labels.cast(pl.Int8).set(~trained, -1),
                    _ACTION: labels.replace_strict({True: CLICKED, False: NOT_CLICKED}),
                }
                for name, each in self._config.labels.items():
                    outcomes = as_labels(table[others[name]], each.positive_from, may_be_blank=True)
                    own[_LABEL + name] = outcomes.cast(pl.Int8).set(~trained, -1)
                if given.weight:
                    own[_WEIGHT] = as_weights(table[given.weight].set(~trained, None), trained).cast(pl.Float32)
                if given.sequence:
                    own[_SEQUENCE] = as_sequences(table[given.sequence])
                if given.id:
                    own[_ID] = as_ids(table[given.id])
                return pl.DataFrame(own | self._features(table, list(self._file_columns)))

    def earlier(self, given: EarlierEvents) -> pl.DataFrame:
        names = self._config.log
        user, time, item = given.user or names.user, given.time or names.time, given.item or names.item
        needs_item = given.item or given.action in (CLICKED, NOT_CLICKED)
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
                own = {_USER: _user_ids(table[user]), _TIME: as_times(table[time], given.time_format)}
                frame = pl.DataFrame(own | self._features(table, list(self._file_columns)))
            if has_lists:  # A second cell of the same user and time goes on from the first.
                frame = frame.with_columns(pl.int_range(pl.len(), dtype=pl.Int32).over(_USER, _TIME).alias(_SEQUENCE))
            return frame.with_columns(pl.lit(-1, pl.Int8).alias(_LABEL), pl.lit(given.action).alias(_ACTION))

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


def _may_be_of_items(config: Config, name: str) -> bool:
    """Of a feature that the log has. Among items, a column named as the log's user is an owner or an author."""
    feature, own = config.columns[name], (config.log.user, config.log.item, config.log.time)
    return not (feature.log_only or feature.history_only or plain(feature.column or name) in map(plain, own))


def _goes_with_the_user(rows: pl.DataFrame, name: str, item: str) -> bool:
    """Whether a column of the log changes far less often between one user's rows than between one item's."""

    def share_of_changes(key: str) -> float:
        known = rows.select(key, _TIME, name).drop_nulls().sort(key, _TIME, maintain_order=True)
        changes = (known[name] != known[name].shift()).filter(known[key] == known[key].shift())
        return int(changes.sum()) / len(changes) if len(changes) >= _FEWEST_PAIRS else np.nan

    return 2 * share_of_changes(_USER) < share_of_changes(item)


def _without_namesakes(items: SideRows, rows: pl.DataFrame, item: str) -> SideRows | None:
    """A user's country in the log isn't the items' country, however often the two agree."""
    namesakes = [name for name in items.names if name in rows and _goes_with_the_user(rows, name, item)]
    for name in namesakes:
        log.info("The log's %s goes with the user, so the column of that name in %s isn't used", name, items.path)
    return replace(items, rows=items.rows.drop(namesakes)) if len(namesakes) < len(items.names) else None


def _item_changes(items: SideRows, name: str, logged: pl.DataFrame | None, ids: list[str]) -> Changes:
    """The catalogue's past. A file without dates has only its present, so what the log showed stands for the rest."""
    if logged is None:
        return Changes.of(items.rows, name, ids)
    last = logged.group_by(KEY).agg(pl.col(name).get(pl.col(SINCE).arg_max()))
    both = last.join(items.latest().select(KEY, name).drop_nulls(), KEY)
    shown, listed = both[name], both[f"{name}_right"]
    same = (shown == listed) | (listed / shown).is_between(0.5, 2) if shown.dtype.is_float() else shown == listed
    if 2 * same.sum() < len(same):
        log.warning(
            "%s: %s is like what the log last showed for only %d of %d items. Training takes the log's value and the "
            "catalogue the file's, so they need one unit. If they are different things, set log_only = true",
            *(items.path, name, same.sum(), len(same)),
        )
    return Changes.of(items.rows if items.is_dated else pl.concat([items.rows[logged.columns], logged]), name, ids)


def _settle_other_labels(events: Events, config: Config) -> None:
    for name, outcomes in events.other_labels.items():
        if config.tasks.chained:  # Without a click there was no conversion, even where the log leaves it blank.
            outcomes[(events.labels == 0) & (outcomes < 0)] = 0
        if (few := strays(outcomes, events.labels)).any():
            outcomes[few] = -1
            log.warning(
                "%s is blank in all but %s of the rows without a click. Those are left out, and it is learnt as its "
                "chance given a click. For its chance in any row, write 0 where there was no click",
                name, f"{few.sum():,}",
            )  # fmt: skip
        if (awaited := still_arriving(outcomes, events.labels, events.times)).any():
            outcomes[awaited], events.awaited_from[name] = -1, int(events.times[awaited].min())
            log.warning(
                "%s is still arriving: from %s on, it is blank or 1 for every click. So it counts as unknown in all "
                "those %s rows",
                name, moment_text(events.awaited_from[name]), f"{awaited.sum():,}",
            )  # fmt: skip


def read_events(config: Config, folder: Path) -> Events:
    reader, item = _Reader(config, folder), config.log.item
    rows = reader.log()
    logged, now = set(rows.columns), max(time_ns() // 1000, rows[_TIME].to_numpy().max())
    elsewhere = [name for name in config.columns if name not in logged]
    if refused := [name for name in elsewhere if config.columns[name].log_only]:
        raise TrainingError(f"features.{refused[0]} is log_only, and {config.log.file} has no such column")
    of_items = [name for name in config.columns if name not in logged or _may_be_of_items(config, name)]
    items = reader.side_table(config.items, item, of_items, now)
    items = items and _without_namesakes(items, rows, item)
    elsewhere = [name for name in elsewhere if not (items and name in items.names)]
    users = reader.side_table(config.users, config.log.user, elsewhere, now)
    frame = pl.concat([*map(reader.earlier, config.events), rows], how="diagonal")
    del rows
    for name in elsewhere:
        if not (users and name in users.names) and not (name in frame and config.columns[name].history_only):
            files = ", ".join(str(each.file) for each in (config.log, config.items, config.users) if each)
            raise TrainingError(f"there is no column {config.columns[name].column or name} in {files}")

    users_ids = Ids.of(frame[_USER])
    anonymous = users_ids.codes == NULL
    codes = np.where(anonymous, len(users_ids.texts) + anonymous.cumsum(dtype=np.int32) - 1, users_ids.codes)
    sequences = frame[_SEQUENCE].fill_null(0).to_numpy() if _SEQUENCE in frame else None
    order = np.lexsort((frame[_TIME].to_numpy(), codes))  # It is stable, so ties stay in the files' order.

    def in_order(values: pl.Series) -> Values:
        return values_at(_values_of(values), order)

    columns, item_changes, times = {}, {}, frame[_TIME].to_numpy()
    for table, key in ((items, item), (users, _USER)):
        if not table:
            continue
        table.check_covers(frame[key], frame[_TIME])
        keys = users_ids if table is users else Ids.of(frame[key])
        for name in table.names:
            shown = (
                frame.select(pl.col(key).alias(KEY), pl.col(_TIME).alias(SINCE), name).drop_nulls()
                if name in logged
                else None
            )
            changes = _item_changes(table, name, shown, keys.texts)
            values = changes.at(keys.codes, times)
            columns[name] = in_order(frame[name].fill_null(values) if name in frame else values)
            if table is items and (table.is_dated or name in logged) and config.columns[name].kind in ("id", "buckets"):
                item_changes[name] = changes.timeline, _values_of(changes.values)
    columns = {name: columns[name] if name in columns else in_order(frame[name]) for name in config.columns}
    actions = Ids.of(frame[_ACTION])
    events = Events(
        Ids(codes[order], users_ids.texts),
        frame[_TIME].to_numpy()[order],
        frame[_LABEL].to_numpy()[order],
        Ids(actions.codes[order], actions.texts),
        columns,
        items.latest().rename({KEY: item}).to_dict() if items else {},
        {name: frame[_LABEL + name].fill_null(-1).to_numpy()[order] for name in config.labels},
        frame[_WEIGHT].fill_null(0).to_numpy()[order] if config.log.weight else None,
        item_changes,
        tuple(users.names if users else ()),
        sequences=None if sequences is None else sequences[order],
        event_ids=frame[_ID].gather(order) if _ID in frame else None,
    )
    _settle_other_labels(events, config)
    return events


def read_vectors(given: KeyedFile, key: str, folder: Path) -> tuple[pl.Series, Floats]:
    """Ids, and their vectors: one column of lists, or a column for each component."""
    with about(path := folder / given.file):
        table = read_table(path, [key := given.key or key], header=given.header, others=True)
        ids, others = as_ids(table[key]), table.drop(key)
        if ids.has_nulls() or ids.is_duplicated().any() or others.is_empty():
            raise TableError(f"expected one row for each {key}, with its vector")
        if others.width > 1:
            vectors = np.column_stack([as_numbers(each).to_numpy() for each in others])
        else:
            numbers, lengths = read_listed(as_lists(others.to_series(), *"|, "), as_numbers)
            if lengths.n_unique() > 1:
                raise TableError(f"its vectors have from {lengths.min()!r} to {lengths.max()!r} numbers")
            vectors = numbers.to_numpy().reshape(len(ids), -1)
        if not vectors.size or not (np.abs(vectors) < np.finfo(np.float32).max).all():
            raise TableError("a vector has an empty cell, or a number too large for float32")
        return ids, vectors.astype(np.float32)
