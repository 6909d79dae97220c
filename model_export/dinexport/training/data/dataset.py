"""Events as rows of the model's tables, from which batches are cut. No history is stored twice."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dinexport.nn.model import Batch
from dinexport.tables.items import Items
from dinexport.tables.times import SECOND
from dinexport.training.data.events import Events
from dinexport.training.data.past import Window
from dinexport.training.data.splits import Splits
from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Features
from dinserve.scoring.dense import scaled_ages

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


@dataclass
class Dataset:
    features: Features
    events: Events
    splits: Splits
    coded: Coded

    def targets(self, rows: Ints) -> Floats:
        """[rows, labels], in the order of the config's `label_names`. NaN where a label is unknown."""
        labels = np.column_stack([each[rows] for each in (self.events.labels, *self.events.other_labels.values())])
        return np.where(labels < 0, np.nan, labels).astype(np.float32)

    def weights(self, rows: Ints) -> Floats | None:
        """None if the log has none. Those of the training rows have a mean of 1, so that their unit doesn't matter."""
        return None if self.events.weights is None else self.events.weights[rows] / self._mean_weight

    @cached_property
    def _mean_weight(self) -> np.float32:
        assert self.events.weights is not None
        return np.float32(self.events.weights[self.splits.train].mean(dtype=np.float64))

    def user_features(self) -> list[str]:
        """The inputs that never change from one of a user's events to the next."""
        users, values = self.events.users.codes, self.coded.values
        later = np.flatnonzero(users[1:] == users[:-1])[:_EVENTS_COMPARED] + 1
        names = [each.name for each in self.features.inputs if each.name in values and len(later)]
        return [name for name in names if np.array_equal(values[name][later], values[name][later - 1])]

    def batch(self, rows: Ints, device: torch.device, hiding: tuple[np.random.Generator, float] | None = None) -> Batch:
        """With `hiding`, that share of the ids is made unknown, so that the model learns what such an id is worth."""
        features, coded = self.features, self.coded
        values = {each.name: coded.values[each.name][rows] for each in features.inputs if each.name in coded.values}
        lengths = {name: each[rows] for name, each in coded.lengths.items()}
        for history in features.histories:
            entries, sizes = coded.windows[history.name].padded(rows)
            for each in history.features:
                values[each.name], lengths[each.name] = coded.values[each.name][entries], sizes
            if history.times:
                ages = self.events.times[rows, None] / SECOND - self.events.times[entries] / SECOND
                values[history.times.name] = scaled_ages(history.times, ages)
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
