"""Events as rows of the model's tables, from which batches are cut. No history is stored twice."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dinexport.export.writing import with_catalogue
from dinexport.nn.model import Batch
from dinexport.tables.items import Items
from dinexport.tables.times import SECOND
from dinexport.training.data.blank_labels import label_weights
from dinexport.training.data.events import Events, Ids, Values, values_at
from dinexport.training.data.fitting import FittedTable
from dinexport.training.data.past import Window
from dinexport.training.data.side_tables import Timeline
from dinexport.training.data.splits import Splits
from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Features
from dinserve.scoring.dense import time_inputs

MANY_ROWS = 500  # A table with more has ids that are rare or new all the time.
_RARELY = 0.01

_EVENTS_COMPARED = 100_000


@dataclass
class Coded:
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """By feature, for each event."""
    lengths: dict[str, NDArray[Any]] = field(default_factory=dict)
    """By multi-valued feature, for each event."""
    windows: dict[str, Window] = field(default_factory=dict)
    """By history."""
    history_columns: dict[str, str] = field(default_factory=dict)
    """For each history feature, the events' column that it shows."""
    vocabularies: dict[str, dict[int | str, int]] = field(default_factory=dict)
    counts: dict[str, Floats] = field(default_factory=dict)
    """For each regularised table, how often the training rows use each of its rows."""
    pretrained: dict[str, Floats] = field(default_factory=dict)
    items: Items | None = None


class _Following(NamedTuple):
    """An attribute of a history's items, which is as it was at the time of the row that is scored."""

    items: Ids
    timeline: Timeline
    values: Values
    table_rows: NDArray[np.int32]

    def places(self, entries: Ints, times: Ints) -> Ints:
        return self.timeline.places(self.items.codes[entries], times[:, None])


@dataclass
class Dataset:
    features: Features
    events: Events
    splits: Splits
    coded: Coded

    def targets(self, rows: Ints) -> Floats:
        return self.events.targets(rows)

    def weights(self, rows: Ints) -> Floats | None:
        """None if the log has none. Those of the training rows have a mean of 1, so that their unit doesn't matter."""
        return None if self.events.weights is None else self.events.weights[rows] / self._mean_weight

    def label_weights(self, rows: Ints) -> Floats:
        return label_weights(self.targets(rows), self.weights(rows))

    @cached_property
    def _mean_weight(self) -> np.float32:
        assert self.events.weights is not None
        return np.float32(self.events.weights[self.splits.train].mean(dtype=np.float64))

    def user_features(self) -> list[str]:
        """The inputs from the table of users, and those that never change from one of a user's events to the next."""
        users, values = self.events.users.codes, self.coded.values
        later = np.flatnonzero(users[1:] == users[:-1])[:_EVENTS_COMPARED] + 1
        names = [each.name for each in self.features.inputs if each.name in values and len(later)]
        return [
            name
            for name in names
            if name in self.events.of_users or np.array_equal(values[name][later], values[name][later - 1])
        ]

    @cached_property
    def from_catalogue(self) -> dict[str, str]:
        """The features that a server's catalogue will supply, and from which attribute."""
        by_key = with_catalogue(self.features, self.coded.items).from_catalogue
        return {name: attribute for each in by_key.values() for name, attribute in each.items()}

    @cached_property
    def _following(self) -> dict[str, _Following]:
        """By history feature. A server fills these in from its catalogue as that is now, and not as it was then."""
        features, coded, found = self.features, self.coded, {}
        for each in features.history_features if self.events.item_changes else ():
            if changes := self.events.item_changes.get(self.from_catalogue.get(each.name, "")):
                assert coded.items and each.coding.kind != "rows"
                table = FittedTable(features.tables[each.table], each.coding, coded.vocabularies.get(each.table, {}))
                found[each.name] = _Following(
                    self.events.ids(coded.items.catalogue.key), *changes, table.rows_of(changes[1])
                )
        return found

    def follows_catalogue(self, name: str) -> bool:
        """Whether a history feature has its item's attribute as of the scored row, and not the event's own."""
        return name in self._following

    def entry_values(self, name: str, rows: Ints, entries: Ints) -> Values:
        """The raw values of a history feature, for each row's entries."""
        if each := self._following.get(name):
            return values_at(each.values, each.places(entries, self.events.times[rows]))
        return values_at(self.events.columns[self.coded.history_columns[name]], entries)

    def entry_rows(self, name: str, rows: Ints, entries: Ints) -> NDArray[Any]:
        """As `entry_values`, as rows of the feature's table."""
        if each := self._following.get(name):
            return each.table_rows[each.places(entries, self.events.times[rows])]
        return self.coded.values[name][entries]

    def batch(self, rows: Ints, device: torch.device, hiding: tuple[np.random.Generator, float] | None = None) -> Batch:
        """With `hiding`, that share of the ids is made unknown, so that the model learns what such an id is worth."""
        features, coded = self.features, self.coded
        values = {each.name: coded.values[each.name][rows] for each in features.inputs if each.name in coded.values}
        lengths = {name: each[rows] for name, each in coded.lengths.items()}
        for history in features.histories:
            entries, sizes = coded.windows[history.name].padded(rows)
            for each in history.features:
                values[each.name], lengths[each.name] = self.entry_rows(each.name, rows, entries), sizes
            if history.times:
                moments = self.events.times
                values |= time_inputs(history.times, moments[entries] / SECOND, moments[rows, None] / SECOND)
        if hiding:
            random, share = hiding
            for each in features.id_features:
                table, ids = features.tables[each.table], values[each.name]
                if table.unknown_row:
                    rate = share if table.rows > MANY_ROWS else min(share, _RARELY)
                    ids[random.random(ids.shape, np.float32) < rate] = table.unknown_row
        return Batch(
            *({name: torch.from_numpy(each).to(device) for name, each in part.items()} for part in (values, lengths))
        )
