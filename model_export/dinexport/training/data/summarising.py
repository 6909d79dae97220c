"""The bundle's summary of how features and scores were distributed."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinexport.tables.times import SECOND
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import NULL, PADDING, Ids, Values, values_at
from dinexport.training.data.past import earlier_alike
from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Feature, IdFeature
from dinserve.bundle.summary import Distribution, Histogram, Period, Summary, bins_of

_SAMPLED_ROWS = 10_000
_MOST_IDS = 20
_FEWEST_USERS = 10  # An id that fewer had may be a person's, as a user's, a device's or an address is.
_FEWEST_PAIRS = 100
_AGREEMENT_OF_A_CLOCK = 0.25  # Cohen's kappa of neighbours in time. It is about 0 for a user's or an item's feature.


class _Cells(NamedTuple):
    """What one feature holds in some rows, with lists joined end to end."""

    values: Values
    lengths: NDArray[Any] | None = None
    unknown: NDArray[np.bool_] | None = None
    """Where the table's row is that for unknown ids and nulls."""


def summarise(config: Config, dataset: Dataset, score: Callable[[Ints], NDArray[Any]]) -> Summary:
    """`score` gives the probabilities of all the bundle's outputs, as [rows, outputs]."""
    events = dataset.events
    hits = {
        name: earlier_alike(events, events.with_action(each.action), events.ids(each.key))
        for name, each in config.hits.items()
    }

    def period(rows: Ints, like: Period | None) -> Period:
        drawn = _drawn(rows, dataset.weights(rows))
        cells = dict(_cells(dataset, drawn)) | {name: _Cells(each[drawn].astype(float)) for name, each in hits.items()}
        distinct, places = np.unique(drawn, return_inverse=True)
        scores = score(distinct).reshape(len(distinct), -1)[places]
        users = np.where(events.users.codes[drawn] < len(events.users.texts), events.users.codes[drawn], NULL)
        neighbours = _neighbours(events.times[drawn], events.users.codes[drawn])
        features, outputs = (like.features, dict(enumerate(like.scores))) if like else ({}, {})
        return Period(
            rows=len(rows),
            sampled=len(drawn),
            first=events.times[rows].min() / SECOND,
            last=events.times[rows].max() / SECOND,
            features={name: _distribution(each, users, neighbours, features.get(name)) for name, each in cells.items()},
            scores=tuple(Histogram.of(each, outputs.get(at)) for at, each in enumerate(scores.T)),
        )

    training, test = period(dataset.splits.train, None), dataset.splits.test
    is_held_out = len(test) and events.times[test].min() > events.times[dataset.splits.train].max()
    return Summary(training=training, test=period(test, training) if is_held_out else None)


def _drawn(rows: Ints, weights: Floats | None) -> Ints:
    """At even steps of weight, so that all that follows can count each alike."""
    count = min(len(rows), _SAMPLED_ROWS) if weights is None else _SAMPLED_ROWS
    reached = np.arange(1, len(rows) + 1) if weights is None else weights.cumsum(dtype=np.float64)
    return np.asarray(rows[np.searchsorted(reached, (np.arange(count) + 0.5) * reached[-1] / count)])


def _neighbours(times: NDArray[Any], users: NDArray[Any]) -> Ints:
    """[2, pairs]: the places of rows that follow each other in time, and aren't one user's."""
    order = np.argsort(times, kind="stable")
    pairs = np.stack([order[:-1], order[1:]])
    return np.asarray(pairs[:, np.not_equal(*users[pairs])])


def _follows_time(kinds: NDArray[Any], neighbours: Ints) -> bool:
    """`kinds` has each row's id or bin."""
    if neighbours.shape[1] < _FEWEST_PAIRS:
        return False
    by_chance = np.square(np.unique_counts(kinds).counts / len(kinds)).sum()
    agreement = np.equal(*kinds[neighbours]).mean()
    return bool(agreement - by_chance > _AGREEMENT_OF_A_CLOCK * (1 - by_chance))


def _cells(dataset: Dataset, rows: Ints) -> Iterator[tuple[str, _Cells]]:
    features, events, coded = dataset.features, dataset.events, dataset.coded

    def unknown(feature: Feature, table_rows: NDArray[Any]) -> NDArray[np.bool_] | None:
        if isinstance(feature, IdFeature) and feature.coding.kind == "vocabulary":
            return np.asarray(table_rows == features.tables[feature.table].unknown_row)
        return None

    for each in features.sent_inputs:
        if each.name in events.columns and each.kind != "map":
            values, table_rows = values_at(events.columns[each.name], rows), coded.values[each.name][rows]
            if isinstance(values, Ids) and values.codes.ndim > 1:
                real = values.codes != PADDING
                yield each.name, _Cells(values_at(values, real), real.sum(1), unknown(each, table_rows[real]))
            else:
                yield each.name, _Cells(values, None, unknown(each, table_rows))
    for history in features.histories:
        entries, lengths = coded.windows[history.name].padded(rows)
        real = np.arange(entries.shape[1]) < lengths[:, None]
        for each in history.features:
            values, table_rows = (
                dataset.entry_values(each.name, rows, entries),
                dataset.entry_rows(each.name, rows, entries),
            )
            yield each.name, _Cells(values_at(values, real), lengths, unknown(each, table_rows[real]))
        if history.times:
            yield history.times.name, _Cells((events.times[rows, None] - events.times[entries])[real] / SECOND)


def _distribution(cells: _Cells, users: NDArray[Any], neighbours: Ints, like: Distribution | None) -> Distribution:
    """`users` has each row's, or NULL."""
    values, lengths, unknown = cells
    found: dict[str, Any] = {}
    if lengths is not None:
        found["lengths"], users = Histogram.of(lengths, like.lengths if like else None), users.repeat(lengths)
    if not len(null := values.codes == NULL if isinstance(values, Ids) else np.isnan(values)):
        return Distribution(**found)
    if isinstance(values, Ids):
        counts = np.bincount(values.codes[~null], minlength=len(values.texts))
        named = map(values.code, like.ids) if like else _commonest(values.codes, counts, users)
        found["ids"] = {values.texts[code]: counts[code] / len(null) for code in named}
    elif not null.all():
        found["numbers"] = Histogram.of(values[~null], like.numbers if like else None)
    if lengths is None and (isinstance(values, Ids) or "numbers" in found):
        kinds = values.codes if isinstance(values, Ids) else bins_of(found["numbers"].edges, values)
        found["follows_time"] = _follows_time(kinds, neighbours)
    return Distribution(null=null.mean(), unknown=None if unknown is None else (unknown & ~null).mean(), **found)


def _commonest(codes: NDArray[np.int32], counts: Ints, users: NDArray[Any]) -> list[int]:
    known = (codes != NULL) & (users != NULL)
    pairs = np.unique(codes[known].astype(np.int64) << 32 | users[known])
    shared = np.flatnonzero(np.bincount(pairs >> 32) >= _FEWEST_USERS)
    return list(shared[np.argsort(-counts[shared], kind="stable")[:_MOST_IDS]])
