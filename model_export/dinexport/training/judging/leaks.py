"""Features that nearly give a label away, as an outcome of the impression does.

Each feature alone predicts each label, by the label's rate for each of its values. The rates come from the rows before
the validation period and are judged on the rows since, so a feature gains nothing by having many values.
"""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinexport.evaluation import Numbers, auc, log_loss
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import PADDING, Ids, Values
from dinexport.training.judging.periods import Labelled, smoothed_rates

log = logging.getLogger(__name__)

# Either is enough. The second catches a feature that settles only some rows, as a purchase settles a click.
_TOO_HIGH_AUC, _TOO_MUCH_EXPLAINED = 0.95, 0.4
_FEWEST_ROWS, _MOST_ROWS = 10, 100_000  # Of each class
_BINS = 64  # For each class of a number
_PRIOR_ROWS = 1


class Leak(NamedTuple):
    feature: str
    label: str
    auc: float
    explained: float
    """The share of a constant score's log loss that the feature removes."""

    def __str__(self) -> str:
        return (
            f"The feature {self.feature} nearly gives {self.label} away: alone, on held-out rows, it has an AUC of "
            f"{self.auc:.3f} and removes {max(self.explained, 0):.0%} of the log loss."
        )


def _sampled(known: Labelled) -> Labelled:
    """At most so many rows of each class, weighted to stand for all. A rare class keeps every row."""
    weights = np.zeros(len(known.rows))
    for members in (np.flatnonzero(known.labels == each) for each in (0, 1)):
        kept = np.random.default_rng(0).choice(members, min(len(members), _MOST_ROWS), replace=False)
        weights[kept] = known.weights[kept] * len(members) / max(len(kept), 1)
    return Labelled(known.rows[weights > 0], known.labels[weights > 0], weights[weights > 0])


def _by_value(before: NDArray[Any], after: NDArray[Any], known: Labelled) -> Numbers:
    """The rates of the values `after`. One that is new has the rate of those that came once, as an order's id does."""
    values, codes, counts = np.unique(before, return_inverse=True, return_counts=True)
    rates = smoothed_rates(codes, known, len(values), _PRIOR_ROWS)
    rate_of_new = smoothed_rates((counts == 1)[codes], known, 2, _PRIOR_ROWS)[1]
    places = np.searchsorted(values, after).clip(max=len(values) - 1)
    found: Numbers = np.where(values[places] == after, rates[places], rate_of_new)
    return found


def _of_numbers(before: Numbers, after: Numbers, known: Labelled) -> Iterator[Numbers]:
    before, after = (np.nan_to_num(each, nan=-np.inf) for each in (before, after))
    yield _by_value(before, after, known)
    shares = np.linspace(0, 1, _BINS + 1)
    edges = np.unique([np.quantile(before[known.labels == each], shares, method="lower") for each in (0, 1)])
    yield _by_value(np.searchsorted(edges, before), np.searchsorted(edges, after), known)


def _of_lists(before: NDArray[Any], after: NDArray[Any], known: Labelled) -> Iterator[Numbers]:
    was_listed, is_listed = before != PADDING, after != PADDING
    yield _by_value(was_listed.sum(1), is_listed.sum(1), known)
    if len(owners := np.nonzero(was_listed)[0]):
        rates = _by_value(before[was_listed], after, Labelled._make(each[owners] for each in known))
        overall = np.average(known.labels, weights=known.weights)
        yield rates.max(1, where=is_listed, initial=overall)
        yield rates.min(1, where=is_listed, initial=overall)


def _predictions(values: Values, known: Labelled, held_out: Labelled) -> list[Numbers]:
    """One for each way in which a feature of this kind might tell."""
    if not isinstance(values, Ids):
        return list(_of_numbers(values[known.rows], values[held_out.rows], known))
    before, after = values.codes[known.rows], values.codes[held_out.rows]
    return [_by_value(before, after, known)] if before.ndim == 1 else list(_of_lists(before, after, known))


def _scored_columns(config: Config, dataset: Dataset) -> dict[str, Values]:
    """What the model is told of the row itself. Hits are among them, for logs whose rows repeat a moment later."""
    columns = {name: dataset.events.columns[name] for name, each in config.columns.items() if not each.history_only}
    return columns | {name: dataset.coded.values[name].ravel().astype(float) for name in dataset.features.hits}


def find_leaks(config: Config, dataset: Dataset) -> list[Leak]:
    """It warns of each, since nobody need wait for such a model."""
    leaks, columns, (_, validation, test) = list[Leak](), _scored_columns(config, dataset), dataset.splits
    periods = dataset.splits.learnt(dataset.events), np.r_[validation, test]
    for at, label in enumerate(config.label_names):
        known, held_out = (_sampled(Labelled.among(dataset, rows, at)) for rows in periods)
        if min(np.bincount(each.labels, minlength=2).min() for each in (known, held_out)) < _FEWEST_ROWS:
            continue
        _, labels, weights = held_out
        constant = log_loss(labels, np.full(len(labels), np.average(labels, weights=weights)), weights).value
        assert constant
        for name, values in columns.items():
            tried = _predictions(values, known, held_out)
            highest = max(auc(labels, each, weights).value or 0 for each in tried)
            explained = 1 - min(log_loss(labels, each, weights).value or 0 for each in tried) / constant
            if highest >= _TOO_HIGH_AUC or explained >= _TOO_MUCH_EXPLAINED:
                leaks.append(leak := Leak(name, label, highest, explained))
                log.warning("Don't serve the model that this run makes. %s", leak)
    return leaks
