"""The features that a model needs, and the events coded as those features."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from pydantic import ValidationError

from dinexport.tables.columns import plain
from dinexport.tables.items import Items
from dinexport.tables.times import SECOND
from dinexport.training.config import Column, Config, HitColumn
from dinexport.training.data.dataset import MANY_ROWS, Coded, Dataset
from dinexport.training.data.events import NULL, PADDING, Events, Ids, read_events, read_vectors
from dinexport.training.data.fitting import FittedTable, Fitter, dense_column
from dinexport.training.data.neighbours import neighbours_of
from dinexport.training.data.past import Window, earlier_alike
from dinexport.training.data.recording import seen_in, seen_map
from dinexport.training.data.side_tables import Timeline, places_in
from dinexport.training.data.splits import Splits, split
from dinexport.training.models.form import HistoryNeed
from dinserve.bundle.features import (
    Attention,
    Catalogue,
    DenseFeature,
    Feature,
    Features,
    History,
    Hit,
    IdFeature,
    MapFeature,
    MultiIdFeature,
    Recall,
    Scaling,
    SeenMap,
    Sessions,
    Table,
    Times,
)
from dinserve.errors import TrainingError, first_problem
from dinserve.scoring.derived_inputs import hit_inputs

log = logging.getLogger(__name__)

ACTION, NEIGHBOURS, VECTORS = "action", "neighbours", "item_vector"

_SMALL_WIDTH = 4
_HIT_BUCKETS = 10
_AGES_FROM_ROWS = 20_000
_MANY_TIES = 0.1


class _Reading(NamedTuple):
    """A feature that looks one of the events' columns up in a table."""

    feature: str
    column: str
    table: str
    history: str | None = None


def prepare(config: Config, folder: Path) -> Dataset:
    events = read_events(config, folder)
    return design(config, events, split(events, config), folder, Fitter())


def design(config: Config, events: Events, splits: Splits, folder: Path, fitter: Fitter) -> Dataset:
    """Whatever depends on the training rows' values comes from `fitter`, so that a later run can keep it."""
    try:
        return _Designer(config, events, splits, fitter).dataset(folder)
    except ValidationError as error:
        raise TrainingError(f"the features don't make a model: {first_problem(error)}") from None


class _Designer:
    def __init__(self, config: Config, events: Events, splits: Splits, fitter: Fitter) -> None:
        self._config, self._events, self._item = config, events, config.log.item
        self._splits, self._fitter, self._coded = splits, fitter, Coded()
        self._columns = dict(config.columns)
        self._tables: dict[str, Table] = {}
        self._fitted: dict[str, FittedTable] = {}
        self._inputs: list[Feature] = []
        self._derived: dict[str, dict[str, Any]] = {"lengths_of": {}, "copies": {}, "hits": {}}
        self._seen_maps: dict[str, SeenMap] = {}
        described = [name for name in events.item_table if self._columns[name].kind in ("id", "buckets")]
        attributes = described if config.history.attributes is None else config.history.attributes
        self._attributes = [name for name in attributes if name != self._item and not self._columns[name].history_only]

    def dataset(self, folder: Path) -> Dataset:
        config, coded = self._config, self._coded
        candidate = {name: each for name, each in self._columns.items() if not each.history_only}
        readings = [_Reading(name, name, name) for name, each in candidate.items() if each.kind != "number"]
        for need in config.needs.histories:
            readings += self._open_history(need)
        self._fit_tables(readings)
        self._inputs += [self._input(name, column) for name, column in candidate.items()]
        for name, hit in config.hits.items():
            self._add_hit(name, hit)
        if config.item_vectors:
            self._add_vectors(folder)
        self._add_catalogue()
        histories = [self._history(need, readings) for need in config.needs.histories]
        attention = [
            Attention(
                name=f"attention to {each.name}" + f" by {output}" * (each.streams > 1),
                history=each.name,
                stream=stream,
                query=(self._item, *self._attributes),
                softmax=config.network.softmax,
            )
            for each, need in zip(histories, config.needs.histories, strict=True)
            for stream, output in enumerate(need.encoded(config.network) or [None])
        ]
        features = Features(
            tables=self._tables,
            inputs=tuple(self._inputs),
            histories=tuple(histories),
            attention=tuple(attention),
            separators={name: each.separator for name, each in candidate.items() if each.kind == "ids"},
            recall=self._recall(readings),
            **self._derived,
        )
        dataset = Dataset(features, self._events, self._splits, coded)
        for history in histories:
            self._order(history, dataset)
        dataset.features = features.model_copy(update={"seen": seen_in(dataset, self._seen_maps)})
        return dataset

    def _recall(self, readings: list[_Reading]) -> Recall:
        config, events = self._config, self._events
        candidate = {name: each for name, each in config.columns.items() if not each.history_only}
        users = [
            name
            for name, each in candidate.items()
            if each.kind == "id" and not each.first_of and plain(each.column or name) == plain(config.log.user)
        ]
        others = [each for each in readings if each.history and each.column not in (self._item, *self._attributes)]
        return Recall(
            user=next(iter(users), ""),
            item=self._item,
            actions={
                each.name: tuple(events.actions.texts) if each.of == "everything" else (each.of,)
                for each in config.needs.histories
            },
            counted={name: hit.action for name, hit in config.hits.items()},
            action_lists=tuple(each.feature for each in others if each.column not in config.columns),
            values={each.feature: each.column for each in others if each.column in config.columns},
            changing=tuple(name for name, (timeline, _) in events.item_changes.items() if self._changes(timeline)),
            lacking=tuple(
                name
                for name, hit in config.hits.items()
                if (events.ids(hit.key).codes[events.with_action(hit.action)] == NULL).any()
            ),
        )

    def _changes(self, timeline: Timeline) -> bool:
        """Whether an item had two values, or was shown before it had one."""
        items, times = self._events.ids(self._item).codes, self._events.times
        return timeline.most_rows > 1 or bool(
            (timeline.places(items, times) != timeline.places(items, times.max(keepdims=True))).any()
        )

    def _order(self, history: History, dataset: Dataset) -> None:
        events, coded = self._events, self._coded
        names = [each.name for each in history.features if not dataset.follows_catalogue(each.name)]
        columns = [events.columns[coded.history_columns[name]] for name in names]
        coded.windows[history.name] = window = coded.windows[history.name].in_order(events, history, columns)
        if self._config.needs.reads_order and not history.times and (share := window.tied_share(events)) > _MANY_TIES:
            log.warning(
                "%.0f%% of the entries of the history %s have the time of the one before, and %s reads their order. "
                "Such entries are ordered by their ids. If a column has their real order, name it as log.sequence",
                100 * share, history.name, self._config.model,
            )  # fmt: skip

    def _open_history(self, need: HistoryNeed) -> list[_Reading]:
        config, events, name = self._config, self._events, need.name
        outcomes = [each for each, column in config.columns.items() if column.history_only and need.outcomes]
        tables = {} if need.items == "none" else {self._item: f"{name}_" * (need.items == "own") + self._item}
        tables |= {each: each for each in self._attributes + outcomes}
        if need.of == "everything":
            if ACTION in config.columns:
                raise TrainingError(
                    f"{config.model} has a feature {ACTION} of its own: give yours another name, and set its column"
                )
            events.columns[ACTION], self._columns[ACTION] = events.actions, Column(width=_SMALL_WIDTH)
            members, tables[ACTION] = np.ones(len(events.times), bool), ACTION
        else:
            members = events.with_action(need.of)
        window = Window.over(events, members, self._max_length(need))
        if not window.lengths[self._splits.train].any():
            raise TrainingError(
                f"no training row has an earlier event of its user for the history {name}: check log.user, or use palm"
            )
        self._coded.windows[name] = window
        return [_Reading(f"{name}_{column}", column, table, name) for column, table in tables.items()]

    def _max_length(self, need: HistoryNeed) -> int:
        return self._config.history.cross_max_length if need.of == "everything" else self._config.history.max_length

    def _table_width(self, embedding: int) -> int:
        return self._config.needs.table_width(embedding, len(self._config.label_names))

    def _fit_tables(self, readings: list[_Reading]) -> None:
        config, coded, train = self._config, self._coded, self._splits.train
        uses_by: dict[str | None, Any] = {name: window.uses(train) for name, window in coded.windows.items()}
        uses_by[None] = np.bincount(train, minlength=len(self._events.times))
        for name in dict.fromkeys(each.table for each in readings):
            own = [each for each in readings if each.table == name]
            column, values = self._columns[own[0].column], self._events.columns[own[0].column]
            uses = np.sum([uses_by[each.history] for each in own], axis=0)
            width = self._table_width(column.width or (_SMALL_WIDTH if column.history_only else config.network.width))
            fitted = self._add_table(name, self._fitter.table(name, column, values, uses, width))
            rows = fitted.rows_of(values)
            coded.values |= {each.feature: rows for each in own}
            coded.history_columns |= {each.feature: each.column for each in own if each.history}
            counts = self._fitter.counts(name, rows, uses, fitted.table.rows)
            by_default = config.needs.regularises_all or fitted.table.rows > MANY_ROWS or own[0].column == self._item
            if by_default if column.regularise is None else column.regularise:
                coded.counts[name] = counts

    def _add_table(self, name: str, fitted: FittedTable) -> FittedTable:
        self._fitted[name], self._tables[name] = fitted, fitted.table
        if fitted.vocabulary:
            self._coded.vocabularies[name] = fitted.vocabulary
        return fitted

    def _ids(self, name: str, table: str) -> dict[str, Any]:
        return {"name": name, "table": table, "coding": self._fitted[table].coding}

    def _input(self, name: str, column: Column) -> Feature:
        values = self._events.columns[name]
        if isinstance(values, Ids) and column.kind == "ids":
            self._coded.lengths[name] = (values.codes != PADDING).sum(1, dtype=np.int32)
            ids = self._ids(name, name)
            return MultiIdFeature(**ids, max_length=column.max_length, keeps="first", pooling=column.pooling)
        if isinstance(values, Ids) or column.kind == "buckets":
            return IdFeature(**self._ids(name, name))
        feature = self._fitter.dense(name, values[self._splits.train], column.log)
        self._coded.values[name] = dense_column(feature, values)
        return feature

    def _add_hit(self, map_name: str, given: HitColumn) -> None:
        counts = earlier_alike(self._events, self._events.with_action(given.action), self._events.ids(given.key))
        name, train = f"{map_name}_hit", counts[self._splits.train]
        self._inputs.append(MapFeature(name=map_name))
        self._seen_maps[map_name] = seen_map(self._events.ids(given.key), counts)
        if given.gives == "value":
            hit = Hit(map=map_name, key=given.key)
            self._inputs.append(feature := DenseFeature(name=name, scaling=Scaling(log="signed_log1p")))
            self._coded.values[name] = dense_column(feature, hit_inputs(hit, counts).astype(float))
        else:
            buckets = self._fitter.buckets(name, train[train > 0].astype(float), _HIT_BUCKETS)
            hit = Hit(map=map_name, key=given.key, buckets=buckets)
            self._tables[name] = Table(rows=len(buckets.boundaries) + 2, width=self._table_width(_SMALL_WIDTH))
            self._inputs.append(IdFeature(name=name, table=name))
            self._coded.values[name] = hit_inputs(hit, counts).astype(np.int32)
        self._derived["hits"][name] = hit

    def _add_vectors(self, folder: Path) -> None:
        """They have a vocabulary of their own, since they matter most for items that training never saw."""
        given = self._config.item_vectors
        assert given
        (ids, vectors), items = read_vectors(given, self._item, folder), self._events.ids(self._item)
        places_in(ids, pl.Series(items.texts), folder / given.file)
        fitted, self._coded.pretrained[VECTORS] = self._fitter.vectors(VECTORS, ids.to_list(), vectors)
        self._add_table(VECTORS, fitted)
        self._coded.values[VECTORS] = fitted.rows_of(items)
        self._inputs.append(IdFeature(**self._ids(VECTORS, VECTORS)))
        self._derived["copies"][VECTORS] = self._item

    def _add_catalogue(self) -> None:
        table = self._events.item_table
        names = [name for name in table if name != self._item]
        rows = zip(*(table[name].to_list() for name in (self._item, *names)), strict=True) if table else ()
        entries: dict[int | str, list[Any]] = {item: values for item, *values in rows}
        if settings := self._config.neighbours:
            items = self._events.ids(self._item)
            learnt = self._splits.learnt(self._events)
            by_item = neighbours_of(self._events, items, learnt, settings)
            codes = by_item[items.codes]
            self._coded.values[NEIGHBOURS] = self._fitted[self._item].rows_of(Ids(codes, items.texts))
            self._coded.lengths[NEIGHBOURS] = (codes != PADDING).sum(1, dtype=np.int32)
            self._inputs.append(MultiIdFeature(**self._ids(NEIGHBOURS, self._item), max_length=settings.count))
            lists = {
                items.texts[code]: [items.texts[each] for each in by_item[code] if each != PADDING]
                for code in np.unique(items.codes[learnt]).clip(min=0)
            }
            entries = {item: [None] * len(names) for item in lists} | entries
            entries = {item: [*values, lists.get(str(item), [])] for item, values in entries.items()}
            names.append(NEIGHBOURS)
        kept = [at for at, name in enumerate(names) if name == NEIGHBOURS or not self._columns[name].history_only]
        if kept:
            catalogue = Catalogue(key=self._item, attributes=tuple(names[at] for at in kept))
            self._coded.items = Items(
                catalogue, {item: [values[at] for at in kept] for item, values in entries.items()}
            )

    def _history(self, need: HistoryNeed, readings: list[_Reading]) -> History:
        config, name, window = self._config, need.name, self._coded.windows[need.name]
        features = tuple(
            IdFeature(
                **self._ids(each.feature, each.table),
                attribute=each.column if each.column in (self._item, *self._attributes) else None,
            )
            for each in readings
            if each.history == name
        )
        if need.counted:
            length = self._fitter.dense(
                f"{name}_length_input", window.lengths[self._splits.train].astype(float), log=True
            )
            self._inputs.append(length)
            self._coded.values[length.name] = dense_column(length, window.lengths.astype(float))
            self._derived["lengths_of"][length.name] = features[0].name
        max_length, outputs, times = self._max_length(need), len(need.encoded(config.network)), None
        if config.history.time_aware or need.sessions:
            # Its callers may send entries in any order, so the files' can't settle ties.
            sessions = Sessions(name=f"{name}_session", pause=60 * config.network.session_minutes)
            scaling = self._age_scaling(name, window)
            times = Times(
                name=f"{name}_time", scaling=scaling, ties="by_value", sessions=sessions if need.sessions else None
            )
        return History(name=name, features=features, max_length=max_length, times=times, encoder_outputs=outputs)

    def _age_scaling(self, name: str, window: Window) -> Scaling:
        rows = self._splits.train[window.lengths[self._splits.train] > 0]
        rows = rows[:: len(rows) // _AGES_FROM_ROWS + 1]
        entries, lengths = window.padded(rows)
        ages = (self._events.times[rows, None] - self._events.times[entries]) / SECOND
        return self._fitter.scaling(name, ages[np.arange(ages.shape[1]) < lengths[:, None]], log=True)
