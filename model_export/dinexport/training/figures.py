"""The figures of a finished run, as report.json holds them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinexport.evaluation import Metrics, calibration, evaluate
from dinexport.training.config import CLICKED, Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.events import Ids
from dinexport.training.data.past import Window
from dinexport.training.data.splits import moment_text
from dinexport.training.trainer import Progress

_PRIOR_ROWS = 10  # An item's click rate is smoothed with so many rows of the overall rate.
_LENGTHS = {"none": (0, 0), "1 to 4": (1, 4), "5 to 19": (5, 19), "20 to 49": (20, 49), "50 or more": (50, 50)}


def _popularity(dataset: Dataset, items: Ids) -> NDArray[np.float64]:
    train, test, size = dataset.splits.train, dataset.splits.test, len(items.texts) + 1
    labels, codes = dataset.events.labels[train], items.codes[train] + 1
    clicks, shown = np.bincount(codes, labels, size), np.bincount(codes, minlength=size)
    rates: NDArray[np.float64] = (clicks + _PRIOR_ROWS * labels.mean()) / (shown + _PRIOR_ROWS)
    return rates[items.codes[test] + 1]


def figures(config: Config, dataset: Dataset, progress: Progress, scores: NDArray[np.float64]) -> dict[str, Any]:
    """`scores` are those of the test rows."""
    events, (train, _, test) = dataset.events, dataset.splits
    items, users, labels = events.ids(config.log.item), events.users.codes[test], events.labels[test]
    baseline = _popularity(dataset, items)

    def both(chosen: NDArray[np.bool_]) -> dict[str, Metrics]:
        model, popularity = (evaluate(labels[chosen], each[chosen], users[chosen]) for each in (scores, baseline))
        return {"model": model, "popularity": popularity}

    new_user, new_item = (~np.isin(each.codes[test], each.codes[train]) for each in (events.users, items))
    slices = {"new users": new_user, "known users": ~new_user, "new items": new_item, "known items": ~new_item}
    lengths = Window.over(events, events.with_action(CLICKED), max(high for _, high in _LENGTHS.values())).lengths[test]
    slices |= {
        f"earlier clicks: {name}": (lengths >= low) & (lengths <= high) for name, (low, high) in _LENGTHS.items()
    }
    return {
        "test": evaluate(labels, scores, users),
        "validation": progress.epochs[progress.best_epoch - 1]["validation"],
        "popularity": evaluate(labels, baseline, users),
        "calibration": calibration(labels, scores),
        "slices": {name: both(chosen) for name, chosen in slices.items()},
        "best_epoch": progress.best_epoch,
        "epochs": progress.epochs,
        "splits": {
            name: {
                "rows": len(rows),
                "clicks": int(events.labels[rows].sum(dtype=np.int64)),
                "from": moment_text(int(events.times[rows].min())),
                "to": moment_text(int(events.times[rows].max())),
                "history_entries": {
                    key: int(each.lengths[rows].sum(dtype=np.int64)) for key, each in dataset.coded.windows.items()
                },
            }
            for name, rows in dataset.splits._asdict().items()
        },
    }
