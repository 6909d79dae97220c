"""The config's files as one sequence of events, in which each user's are together and in order of time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from time import time_ns
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from dinexport.tables.cells import as_ids, as_lists, as_numbers, flattened, read_listed
from dinexport.tables.columns import plain
from dinexport.tables.table_file import about, read_table
from dinexport.tables.times import moment_text
from dinexport.training.config import Config, KeyedFile
from dinexport.training.data.blank_labels import still_arriving, strays
from dinexport.training.data.files import ACTION, ID, KEPT, LABEL, SEQUENCE, TIME, USER, WEIGHT, FileReader
from dinexport.training.data.side_tables import KEY, SINCE, Changes, SideRows, Timeline
from dinserve.arrays import Floats, Ints
from dinserve.errors import TableError, TrainingError

log = logging.getLogger(__name__)

NULL, PADDING = -1, -2
_FEWEST_PAIRS = 30  # Of successive rows, to tell how often a column changes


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
    kept: dict[str, pl.Series] = field(default_factory=dict)
    """Columns of the log that were asked for, as it has them."""
    places: Ints | None = None
    """Where each event stands in the files."""

    @cached_property
    def item_places(self) -> dict[str, int]:
        """In `item_table`, by the item's id."""
        return {item: at for at, item in enumerate(next(iter(self.item_table.values()), ()))}

    def targets(self, rows: Ints) -> Floats:
        """[rows, labels], in the order of the config's `label_names`. NaN where a label is unknown."""
        labels = np.column_stack([each[rows] for each in (self.labels, *self.other_labels.values())])
        return np.where(labels < 0, np.nan, labels).astype(np.float32)

    def with_action(self, action: str) -> NDArray[np.bool_]:
        return np.equal(self.actions.codes, self.actions.code(action))

    def ids(self, name: str) -> Ids:
        column = self.columns[name]
        assert isinstance(column, Ids)
        return column


def _may_be_of_items(config: Config, name: str) -> bool:
    """Of a feature that the log has. Among items, a column named as the log's user is an owner or an author."""
    feature, own = config.columns[name], (config.log.user, config.log.item, config.log.time)
    return not (feature.log_only or feature.history_only or plain(feature.column or name) in map(plain, own))


def _goes_with_the_user(rows: pl.DataFrame, name: str, item: str) -> bool:
    """Whether a column of the log changes far less often between one user's rows than between one item's."""

    def share_of_changes(key: str) -> float:
        known = rows.select(key, TIME, name).drop_nulls().sort(key, TIME, maintain_order=True)
        changes = (known[name] != known[name].shift()).filter(known[key] == known[key].shift())
        return int(changes.sum()) / len(changes) if len(changes) >= _FEWEST_PAIRS else np.nan

    return 2 * share_of_changes(USER) < share_of_changes(item)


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


def _with_gaps_filled(items: SideRows, dated: Changes, logged: pl.DataFrame, ids: list[str]) -> Changes:
    """With what the log showed while the file had no value, since a server then gives an entry its event's own."""
    codes = logged[KEY].cast(pl.Enum(ids)).to_physical().cast(pl.Int32).to_numpy()
    in_gaps = logged.filter(dated.at(codes, logged[SINCE].to_numpy()).is_null())
    return Changes.of(pl.concat([in_gaps, items.rows[logged.columns].drop_nulls()]), dated.values.name, ids)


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


def _check_joined(config: Config, later: pl.DataFrame, supplied: list[str]) -> None:
    """`supplied` are the features that the tables of items and users have."""
    lacking = [name for name in config.columns if name not in later and name not in supplied]
    if needed := [name for name in lacking if not config.columns[name].history_only]:
        raise TrainingError(f"{config.log.joined} has no column {needed[0]}: its requests didn't send that feature")
    if lacking:
        log.warning(
            "%s has no column %s, which is null in its rows. `join --keep` takes a column from the clicks",
            *(config.log.joined, ", ".join(lacking)),
        )


def read_events(config: Config, folder: Path, keep: Sequence[str] | None = None) -> Events:
    """With `keep`, which names some of the log's columns or none, the events have `kept` and `places`."""
    reader, item = FileReader(config, folder, keep or ()), config.log.item
    rows = reader.log()
    later = [reader.joined(int(rows[TIME].to_numpy().max()))] if config.log.joined else []
    logged = set(rows.columns)
    now = max(each[TIME].to_numpy().max(initial=time_ns() // 1000) for each in (rows, *later))
    elsewhere = [name for name in config.columns if name not in logged]
    if refused := [name for name in elsewhere if config.columns[name].log_only]:
        raise TrainingError(f"features.{refused[0]} is log_only, and {config.log.file} has no such column")
    of_items = [name for name in config.columns if name not in logged or _may_be_of_items(config, name)]
    items = reader.side_table(config.items, item, of_items, now)
    items = items and _without_namesakes(items, rows, item)
    elsewhere = [name for name in elsewhere if not (items and name in items.names)]
    users = reader.side_table(config.users, config.log.user, elsewhere, now)
    if later:
        _check_joined(config, later[0], [name for each in (items, users) if each for name in each.names])
    frame = pl.concat([*map(reader.earlier, config.events), rows, *later], how="diagonal_relaxed")
    del rows, later
    for name in elsewhere:
        if not (users and name in users.names) and not (name in frame and config.columns[name].history_only):
            files = ", ".join(str(each.file) for each in (config.log, config.items, config.users) if each)
            raise TrainingError(f"there is no column {config.columns[name].column or name} in {files}")

    users_ids = Ids.of(frame[USER])
    anonymous = users_ids.codes == NULL
    codes = np.where(anonymous, len(users_ids.texts) + anonymous.cumsum(dtype=np.int32) - 1, users_ids.codes)
    sequences = frame[SEQUENCE].fill_null(0).to_numpy() if SEQUENCE in frame else None
    order = np.lexsort((frame[TIME].to_numpy(), codes))  # It is stable, so ties stay in the files' order.

    def in_order(values: pl.Series) -> Values:
        return values_at(_values_of(values), order)

    columns, item_changes, times = {}, {}, frame[TIME].to_numpy()
    for table, key in ((items, item), (users, USER)):
        if not table:
            continue
        table.check_covers(frame[key], frame[TIME])
        keys = users_ids if table is users else Ids.of(frame[key])
        for name in table.names:
            shown = (
                frame.select(pl.col(key).alias(KEY), pl.col(TIME).alias(SINCE), name).drop_nulls()
                if name in logged
                else None
            )
            changes = _item_changes(table, name, shown, keys.texts)
            values = changes.at(keys.codes, times)
            columns[name] = in_order(frame[name].fill_null(values) if name in frame else values)
            if table is items and (table.is_dated or name in logged) and config.columns[name].kind in ("id", "buckets"):
                if table.is_dated and shown is not None:
                    changes = _with_gaps_filled(table, changes, shown, keys.texts)
                item_changes[name] = changes.timeline, _values_of(changes.values)
    columns = {name: columns[name] if name in columns else in_order(frame[name]) for name in config.columns}
    actions = Ids.of(frame[ACTION])
    events = Events(
        Ids(codes[order], users_ids.texts),
        frame[TIME].to_numpy()[order],
        frame[LABEL].to_numpy()[order],
        Ids(actions.codes[order], actions.texts),
        columns,
        items.latest().rename({KEY: item}).to_dict() if items else {},
        {name: frame[LABEL + name].fill_null(-1).to_numpy()[order] for name in config.labels},
        frame[WEIGHT].fill_null(0).to_numpy()[order] if config.log.weight else None,
        item_changes,
        tuple(users.names if users else ()),
        sequences=None if sequences is None else sequences[order],
        event_ids=frame[ID].gather(order) if ID in frame else None,
        kept={name: frame[KEPT + name].gather(order).alias(name) for name in keep or ()},
        places=None if keep is None else order,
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
