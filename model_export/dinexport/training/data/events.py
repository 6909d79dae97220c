"""The config's files as one sequence of events, in which each user's are together and in order of time."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.tables.cells import (
    as_ids,
    as_labels,
    as_lists,
    as_numbers,
    as_weights,
    flattened,
    read_listed,
    refuse,
    taken_from_rows,
    without_null_words,
)
from dinexport.tables.table_file import about, read_table
from dinexport.tables.times import as_times
from dinexport.training.config import CLICKED, NOT_CLICKED, Column, Config, EarlierEvents, SideTable
from dinserve.arrays import Floats, Ints
from dinserve.errors import TableError, TrainingError
from dinserve.request.schema import MAX_ID_LENGTH

log = logging.getLogger(__name__)

NULL, PADDING = -1, -2
# No feature's name can be one of these.
_USER, _ITEM, _TIME, _LABEL, _ACTION, _WEIGHT = (
    f"\0{name}" for name in ("user", "item", "time", "label", "action", "weight")
)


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


@dataclass
class Events:
    users: Ids
    """A row with no user has a code of its own, past the texts."""
    times: Ints
    labels: NDArray[np.int8]
    """-1 for an event that isn't a row of the log."""
    actions: Ids
    columns: dict[str, Values]
    """By feature. Null numbers are NaN."""
    item_table: dict[str, pl.Series]
    """The item's id and the features that the table of items has, as requests would hold them."""
    other_labels: dict[str, NDArray[np.int8]] = field(default_factory=dict)
    """By name, in the config's order. -1 where one is unknown."""
    weights: Floats | None = None
    """As the log has them."""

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


class _Reader:
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._file_columns = {name: each.column or name for name, each in config.columns.items()}

    def _features(self, table: pl.DataFrame, names: list[str]) -> dict[str, pl.Series]:
        present = [name for name in names if self._file_columns[name] in table]
        return {name: _parsed(self._config.columns[name], table[self._file_columns[name]]) for name in present}

    def log(self) -> pl.DataFrame:
        given = self._config.log
        with about(path := self._folder / given.file):
            others = {name: each.column or name for name, each in self._config.labels.items()}
            required = (
                given.user,
                given.item,
                given.time,
                given.label,
                *others.values(),
                *filter(None, [given.weight]),
            )
            table = read_table(path, required, self._file_columns.values(), header=given.header)
            if table.is_empty():
                raise TrainingError(f"{path} has no rows")
            labels = as_labels(table[given.label], given.positive_from)
            own = {_USER: _user_ids(table[given.user]), _TIME: as_times(table[given.time], given.time_format)}
            own |= {_LABEL: labels.cast(pl.Int8), _ACTION: labels.replace_strict({True: CLICKED, False: NOT_CLICKED})}
            for name, each in self._config.labels.items():
                own[_LABEL + name] = as_labels(table[others[name]], each.positive_from, may_be_blank=True).cast(pl.Int8)
            if given.weight:
                own[_WEIGHT] = as_weights(table[given.weight]).cast(pl.Float32)
            return pl.DataFrame(own | self._features(table, list(self._file_columns)))

    def earlier(self, given: EarlierEvents) -> pl.DataFrame:
        names = self._config.log
        user, time, item = given.user or names.user, given.time or names.time, given.item or names.item
        needs_item = given.item or given.action in (CLICKED, NOT_CLICKED)
        with about(path := self._folder / given.file):
            required = (user, time, *([item] if needs_item else []))
            table = read_table(path, required, self._file_columns.values(), header=given.header)
            counts = pl.ones(len(table), pl.UInt32, eager=True)
            if needs_item and given.item_separator:
                counts = (lists := as_lists(table[item], given.item_separator)).list.len().fill_null(0)
                table = table.with_columns(lists.alias(item)).filter(counts > 0).explode(item)
            table = table.with_columns(pl.col(item).alias(names.item)) if needs_item else table
            with taken_from_rows(counts):
                own = {_USER: _user_ids(table[user]), _TIME: as_times(table[time], given.time_format)}
                frame = pl.DataFrame(own | self._features(table, list(self._file_columns)))
            return frame.with_columns(pl.lit(-1, pl.Int8).alias(_LABEL), pl.lit(given.action).alias(_ACTION))

    def side_table(self, given: SideTable | None, key: str, names: list[str]) -> pl.DataFrame:
        """The ids, under `_ITEM` whatever they are of, and those of these features that it has."""
        if not given:
            return pl.DataFrame(schema={_ITEM: pl.String})
        key = given.key or key
        with about(path := self._folder / given.file):
            table = read_table(path, [key], [self._file_columns[name] for name in names], header=given.header)
            frame = pl.DataFrame({_ITEM: as_ids(table[key])} | self._features(table, names))
        if nameless := frame[_ITEM].null_count():
            log.warning("%s: skipped %d rows with no %s", path, nameless, key)
        frame = frame.drop_nulls(_ITEM).unique(maintain_order=True)
        if len(repeated := frame.filter(frame[_ITEM].is_duplicated())):
            raise TrainingError(f"{path} has different rows for {key} {repeated[_ITEM][0]}")
        return frame


def places_in(keys: pl.Series, ids: pl.Series, path: Path) -> pl.Series:
    """Where each of `ids` stands among a table's `keys`, or null."""
    places = ids.replace_strict(keys, pl.int_range(len(keys), dtype=pl.UInt32, eager=True), default=None)
    if len(lost := ids.filter(places.is_null()).drop_nulls()) == ids.count():
        raise TrainingError(f"{path} has none of the log's ids, such as {ids.drop_nulls().head(3).to_list()}")
    if len(lost):
        log.warning("%s lacks the ids of %d of %d rows, such as %r", path, len(lost), len(ids), lost[0])
    return places


def read_events(config: Config, folder: Path) -> Events:
    reader, item = _Reader(config, folder), config.log.item
    rows = reader.log()
    elsewhere = [name for name in config.columns if name not in rows]
    items = reader.side_table(config.items, item, elsewhere)
    users = reader.side_table(config.users, config.log.user, [name for name in elsewhere if name not in items])
    frame = pl.concat([*map(reader.earlier, config.events), rows], how="diagonal")
    del rows
    for name in elsewhere:
        if name not in items and name not in users and not (name in frame and config.columns[name].history_only):
            files = ", ".join(str(each.file) for each in (config.log, config.items, config.users) if each)
            raise TrainingError(f"there is no column {config.columns[name].column or name} in {files}")

    users_ids = Ids.of(frame[_USER])
    anonymous = users_ids.codes == NULL
    codes = np.where(anonymous, len(users_ids.texts) + anonymous.cumsum(dtype=np.int32) - 1, users_ids.codes)
    order = np.lexsort((frame[_TIME].to_numpy(), codes))  # It is stable, so ties stay in the files' order.

    def in_order(values: pl.Series) -> Values:
        if values.dtype == pl.Float64:
            return values.to_numpy()[order]
        ids = Ids.of(values)
        return Ids(ids.codes[order], ids.texts)

    columns = {}
    for given, table, key in ((config.items, items, item), (config.users, users, _USER)):
        if given and table.width > 1:
            places = places_in(table[_ITEM], frame[key], folder / given.file)
            for name in table.columns[1:]:
                values = table[name].gather(places)
                columns[name] = in_order(frame[name].fill_null(values) if name in frame else values)
    columns = {name: columns[name] if name in columns else in_order(frame[name]) for name in config.columns}
    actions = Ids.of(frame[_ACTION])
    return Events(
        Ids(codes[order], users_ids.texts),
        frame[_TIME].to_numpy()[order],
        frame[_LABEL].to_numpy()[order],
        Ids(actions.codes[order], actions.texts),
        columns,
        items.rename({_ITEM: item}).to_dict() if items.width > 1 else {},
        {name: frame[_LABEL + name].fill_null(-1).to_numpy()[order] for name in config.labels},
        frame[_WEIGHT].fill_null(0).to_numpy()[order] if config.log.weight else None,
    )


def read_vectors(given: SideTable, key: str, folder: Path) -> tuple[pl.Series, Floats]:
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
