"""How good scores are, given the clicks."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Metrics = dict[str, Any]
_CERTAINTY = 1e-7  # No score counts as nearer than this to 0 or 1.
_CALIBRATION_BINS = 10


def _weighted_auc(labels: NDArray[Any], scores: NDArray[Any], groups: Any) -> tuple[float | None, int]:
    """The groups' AUCs, weighted by their rows, over the groups that have both labels. Also how many do."""
    clicks, rows = pl.col("label").sum(), pl.len().cast(pl.Float64)
    ranks = (pl.col("score").rank("average") * pl.col("label")).sum()
    frame = pl.DataFrame({"label": labels.astype(np.float64), "score": scores, "group": groups}).drop_nulls()
    by_group = frame.group_by("group", maintain_order=True).agg(
        rows=rows, auc=(ranks - clicks * (clicks + 1) / 2) / (clicks * (rows - clicks))
    )
    known = by_group.filter(pl.col("auc").is_finite())
    return float(np.average(known["auc"], weights=known["rows"])) if len(known) else None, len(known)


def evaluate(labels: NDArray[Any], scores: NDArray[Any], users: Any = None) -> Metrics:
    """A figure that these rows can't give is None."""
    if not len(labels):
        counts = {"rows": 0, "clicks": 0, "gauc_users": 0}
        return dict.fromkeys(("auc", "gauc", "logloss", "predicted_over_observed")) | counts
    gauc, counted = (None, 0) if users is None else _weighted_auc(labels, scores, users)
    bounded, clicks = scores.astype(np.float64).clip(_CERTAINTY, 1 - _CERTAINTY), int(labels.sum(dtype=np.int64))
    return {
        "auc": _weighted_auc(labels, scores, np.zeros(len(labels), np.int8))[0],
        "gauc": gauc,
        "logloss": float(-np.log(np.where(labels, bounded, 1 - bounded)).mean()),
        "predicted_over_observed": float(scores.sum(dtype=np.float64)) / clicks if clicks else None,
        "rows": len(labels),
        "clicks": clicks,
        "gauc_users": counted,
    }


def calibration(labels: NDArray[Any], scores: NDArray[Any]) -> list[Metrics]:
    """Equally many rows in each bin, by score."""
    bins = np.array_split(np.argsort(scores, kind="stable"), min(_CALIBRATION_BINS, len(scores)))
    return [
        {"predicted": float(scores[each].mean()), "observed": float(labels[each].mean()), "rows": len(each)}
        for each in bins
    ]


def summary(metrics: Metrics) -> str:
    titles = {"auc": "AUC", "gauc": "GAUC", "logloss": "log loss", "predicted_over_observed": "predicted over observed"}
    return ", ".join(f"{title} {metrics[key]:.4f}" for key, title in titles.items() if metrics[key] is not None)
