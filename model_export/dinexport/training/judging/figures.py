"""The figures of a finished run, as report.json holds them."""

from typing import Any

import numpy as np

from dinexport.evaluation import Numbers, calibration
from dinexport.tables.times import moment_text
from dinexport.training.config import CLICKED, Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.past import Flags, Window
from dinexport.training.judging.leaks import Leak
from dinexport.training.judging.periods import Scorer, periods_by_label
from dinexport.training.judging.verdict import cautions, verdict
from dinexport.training.trainer import Progress

_LENGTHS = {"none": (0, 0), "1 to 4": (1, 4), "5 to 19": (5, 19), "20 to 49": (20, 49), "50 or more": (50, 50)}


def _slices(config: Config, dataset: Dataset) -> dict[str, Flags]:
    """Which events are in each."""
    events, earlier = dataset.events, dataset.splits.learnt(dataset.events)
    user, item = (np.isin(each.codes, each.codes[earlier]) for each in (events.users, events.ids(config.log.item)))
    lengths = Window.over(events, events.with_action(CLICKED), max(high for _, high in _LENGTHS.values())).lengths
    return {"new users": ~user, "known users": user, "new items": ~item, "known items": item} | {
        f"earlier clicks: {name}": (lengths >= low) & (lengths <= high) for name, (low, high) in _LENGTHS.items()
    }


def _splits(dataset: Dataset) -> dict[str, Any]:
    events = dataset.events
    return {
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
    }


def figures(
    config: Config, dataset: Dataset, progress: Progress, scores: Numbers, scorer: Scorer, leaks: list[Leak]
) -> dict[str, Any]:
    """`scores` are the scorer's of the test rows. The first label's figures also stand at the top."""
    tests = periods_by_label(config, dataset, dataset.splits.test, scorer, scores)
    validations = periods_by_label(config, dataset, dataset.splits.validation, scorer)
    compared, slices = {label: each.compared() for label, each in tests.items()}, _slices(config, dataset)
    labels, doubts = {}, list[str]()
    for label, test in tests.items():
        validation = validations[label].compared()
        doubts += cautions(label, {"validation": validation["model"], "test": compared[label]["model"]})
        labels[label] = {
            "test": compared[label]["model"],
            "popularity": compared[label]["popularity"],
            "lead": compared[label]["lead"],
            "validation": validation["model"],
            "validation_popularity": validation["popularity"],
            "validation_lead": validation["lead"],
            "calibration": calibration(test.counted.labels, test.scores, test.counted.weights),
            "slices": {name: test.sliced(chosen) for name, chosen in slices.items()},
        }
    return {
        "verdict": verdict(compared, leaks) | {"cautions": doubts},
        **labels[config.label_names[0]],
        "labels": labels,
        "best_epoch": progress.best_epoch,
        "epochs": progress.epochs,
        "splits": _splits(dataset),
    }
