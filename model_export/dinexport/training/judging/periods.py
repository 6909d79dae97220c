"""A period's figures for one label, beside item popularity's, with intervals."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dinexport.evaluation import Metrics, Numbers, evaluate, gauc, metrics_of, ratios, user_numbers
from dinexport.intervals import Resamples
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.judging.freezing import frozen
from dinserve.arrays import Ints

Scorer = Callable[[Dataset, Ints], Numbers]
"""Gives the probabilities of some rows: [rows, labels]."""
_PRIOR_ROWS = 10  # An item's click rate is smoothed with so many rows of the overall rate.


class Labelled(NamedTuple):
    """The rows that count for one label."""

    rows: Ints
    labels: NDArray[np.int8]
    weights: Numbers

    @classmethod
    def among(cls, dataset: Dataset, rows: Ints, label: int) -> Self:
        targets, weights = dataset.targets(rows)[:, label], dataset.label_weights(rows)[:, label].astype(np.float64)
        counts = weights > 0
        return cls(rows[counts], targets[counts].astype(np.int8), weights[counts])


def smoothed_rates(codes: NDArray[Any], known: Labelled, size: int, prior_rows: float) -> Numbers:
    """The label's rate for each code, given the codes of the rows that are known."""
    clicks, shown = np.bincount(codes, known.labels * known.weights, size), np.bincount(codes, known.weights, size)
    overall = clicks.sum() / shown.sum() if len(codes) else 0.5
    rates: Numbers = (clicks + prior_rows * overall) / (shown + prior_rows)
    return rates


class Period:
    """`scores` and `frozen_scores` are [rows, labels]. `rows` ascend."""

    def __init__(
        self, config: Config, dataset: Dataset, rows: Ints, label: int, scores: Numbers, frozen_scores: Numbers
    ) -> None:
        self.counted = counted = Labelled.among(dataset, rows, label)
        places = np.searchsorted(rows, counted.rows)
        self.scores, self._frozen_scores = scores[places, label], frozen_scores[places, label]
        self._users = user_numbers(dataset.events.users.codes[counted.rows], len(places))
        items = dataset.events.ids(config.log.item)
        earlier = Labelled.among(dataset, dataset.splits.learnt(dataset.events), label)
        rates = smoothed_rates(items.codes[earlier.rows] + 1, earlier, len(items.texts) + 1, _PRIOR_ROWS)
        self._popularity = rates[items.codes[counted.rows] + 1]

    def compared(self) -> dict[str, Metrics]:
        """The figures of the `model` and of `popularity`, and the model's `lead`. Each has its `intervals`."""
        (_, labels, weights), users = self.counted, self._users
        model, popularity = (ratios(labels, each, weights, users) for each in (self.scores, self._popularity))
        model["frozen_gauc"] = gauc(labels, self._frozen_scores, weights, users) if len(labels) else model["gauc"]
        popularity["frozen_gauc"] = popularity["gauc"]
        lead = {key: each.minus(popularity[key]) for key, each in model.items()}
        resamples = Resamples(users)
        return {
            name: metrics_of(found, labels, users)
            | {"intervals": {key: resamples.interval(each) for key, each in found.items()}}
            for name, found in (("model", model), ("popularity", popularity), ("lead", lead))
        }

    def sliced(self, chosen: NDArray[np.bool_]) -> dict[str, Metrics]:
        """`chosen` is for each event."""
        (rows, labels, weights), users = self.counted, self._users
        part = chosen[rows]
        return {
            name: evaluate(labels[part], scores[part], users[part], weights[part])
            for name, scores in (("model", self.scores), ("popularity", self._popularity))
        }


def periods_by_label(
    config: Config, dataset: Dataset, rows: Ints, scorer: Scorer, scores: Numbers | None = None
) -> dict[str, Period]:
    """`scores` are the scorer's of these rows, if they are at hand."""
    scores = scorer(dataset, rows) if scores is None else scores
    reads_the_past = dataset.features.histories or dataset.features.hits
    frozen_scores = scorer(frozen(config, dataset, rows), rows) if reads_the_past else scores
    return {
        name: Period(config, dataset, rows, label, scores, frozen_scores)
        for label, name in enumerate(config.label_names)
    }
