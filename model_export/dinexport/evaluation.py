"""How good scores are, given the clicks. A row of weight w counts as w rows."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

Metrics = dict[str, Any]
Numbers = NDArray[np.float64]
TITLES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "frozen_gauc": "frozen GAUC",
    "logloss": "log loss",
    "predicted_over_observed": "predicted over observed",
}
_CERTAINTY = 1e-7  # No score counts as nearer than this to 0 or 1.
_CALIBRATION_BINS = 10


class Ratio(NamedTuple):
    """A figure as one sum over the rows divided by another, so that a resample of the rows need only add up again."""

    numerators: Numbers
    denominators: Numbers

    @property
    def value(self) -> float | None:
        return float(self.numerators.sum() / total) if (total := self.denominators.sum()) else None

    def minus(self, other: "Ratio") -> "Ratio":
        """The paired difference from the same figure of other scores for the same rows."""
        return Ratio(self.numerators - other.numerators, self.denominators)


def _share(parts: Numbers, wholes: Numbers) -> Numbers:
    shares: Numbers = np.divide(parts, wholes, out=np.zeros(len(parts)), where=wholes > 0)
    return shares


def _placements(labels: NDArray[Any], scores: NDArray[Any], weights: Numbers, groups: NDArray[Any]) -> Numbers:
    """For each row, the share of its group's rows of the other label that it is in the right order with."""
    order = np.argsort(scores)
    order = order[np.argsort(groups[order], kind="stable")]
    scores, groups, clicked, weights = scores[order], groups[order], labels[order] > 0, weights[order]
    starts_tie = np.r_[True, (scores[1:] != scores[:-1]) | (groups[1:] != groups[:-1])]
    ties, owners = starts_tie.cumsum() - 1, groups[starts_tie]

    def share_below(counted: Numbers) -> Numbers:
        by_tie, by_group = np.bincount(ties, counted), np.bincount(groups, counted)
        below = by_tie.cumsum() - by_tie / 2 - (by_group.cumsum() - by_group)[owners]
        shares: Numbers = _share(below, by_group[owners])[ties]
        return shares

    placements = np.empty(len(order))
    placements[order] = np.where(clicked, share_below(weights * ~clicked), 1 - share_below(weights * clicked))
    return placements


def auc(labels: NDArray[Any], scores: NDArray[Any], weights: Numbers) -> Ratio:
    """A row's numerator has its influence on the AUC, so a resample's ratio is its AUC to first order."""
    clicks, others = weights[labels > 0].sum(), weights[labels == 0].sum()
    if not (clicks and others):
        return Ratio(weights * 0, weights * 0)
    placements = _placements(labels, scores, weights, np.zeros(len(labels), np.int8))
    value = (placements * weights * labels).sum() / clicks
    influences = (placements - value) * (clicks + others) / np.where(labels, clicks, others)
    return Ratio((value + influences) * weights, weights)


def gauc(labels: NDArray[Any], scores: NDArray[Any], weights: Numbers, users: NDArray[Any]) -> Ratio:
    """The users' AUCs, weighted by their rows, over those who have both labels. `users` are numbers from 0."""
    clicks, others = np.bincount(users, weights * labels), np.bincount(users, weights * (labels == 0))
    by_user = _share(np.bincount(users, _placements(labels, scores, weights, users) * weights * labels), clicks)
    counted = weights * ((clicks > 0) & (others > 0))[users]
    return Ratio(by_user[users] * counted, counted)


def log_loss(labels: NDArray[Any], scores: NDArray[Any], weights: Numbers) -> Ratio:
    bounded = scores.astype(np.float64).clip(_CERTAINTY, 1 - _CERTAINTY)
    return Ratio(-np.log(np.where(labels, bounded, 1 - bounded)) * weights, weights)


def weights_or_ones(weights: NDArray[Any] | None, rows: int) -> Numbers:
    return np.ones(rows) if weights is None else weights.astype(np.float64)


def user_numbers(users: Any, rows: int) -> NDArray[np.int64]:
    """From 0, for ids of any type. A row with no user is a user of its own."""
    ranks = pl.Series(users).rank("dense").fill_null(0).to_numpy().astype(np.int64) if users is not None else None
    numbers = np.full(rows, -1) if ranks is None else ranks - 1
    numbers[numbers < 0] = numbers.max(initial=-1) + 1 + np.arange((numbers < 0).sum())
    return numbers


def ratios(labels: NDArray[Any], scores: NDArray[Any], weights: Numbers, users: NDArray[Any]) -> dict[str, Ratio]:
    if not len(labels):
        return dict.fromkeys(("auc", "gauc", "logloss", "predicted_over_observed"), Ratio(weights, weights))
    return {
        "auc": auc(labels, scores, weights),
        "gauc": gauc(labels, scores, weights, users),
        "logloss": log_loss(labels, scores, weights),
        "predicted_over_observed": Ratio(scores * weights, labels * weights),
    }


def metrics_of(found: dict[str, Ratio], labels: NDArray[Any], users: NDArray[Any]) -> Metrics:
    return {key: each.value for key, each in found.items()} | {
        "rows": len(labels),
        "clicks": int(labels.sum(dtype=np.int64)),
        "gauc_users": int(np.count_nonzero(np.bincount(users, found["gauc"].denominators))),
    }


def evaluate(
    labels: NDArray[Any], scores: NDArray[Any], users: Any = None, weights: NDArray[Any] | None = None
) -> Metrics:
    """A figure that these rows can't give is None. The counts of rows and clicks aren't weighted."""
    users = user_numbers(users, len(labels))
    return metrics_of(ratios(labels, scores, weights_or_ones(weights, len(labels)), users), labels, users)


def calibration(labels: NDArray[Any], scores: NDArray[Any], weights: NDArray[Any] | None = None) -> list[Metrics]:
    """Equally many rows in each bin, by score."""
    counted = weights_or_ones(weights, len(labels))
    order = (rows := np.flatnonzero(counted))[np.argsort(scores[rows], kind="stable")]
    return [
        {
            "predicted": float(np.average(scores[each], weights=counted[each])),
            "observed": float(np.average(labels[each], weights=counted[each])),
            "rows": len(each),
        }
        for each in np.array_split(order, _CALIBRATION_BINS)
        if len(each)
    ]


def summary(metrics: Metrics) -> str:
    return ", ".join(f"{title} {metrics[key]:.4f}" for key, title in TITLES.items() if metrics.get(key) is not None)
