"""What a warm start saves and loses, and what a second process gains, for DIN on KuaiRand.

python -m loadtest.retraining warm DATA_FOLDER [SEED]        # three days of warm starts, beside full runs
python -m loadtest.retraining choose DATA_FOLDER             # an earlier day, with other settings
python -m loadtest.retraining processes DATA_FOLDER [SEEDS [EPOCHS]]  # one process and two, on two idle cores
"""

import json
import subprocess
import sys
import time
from datetime import datetime, timedelta, timezone
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinexport.evaluation import evaluate
from dinexport.tables.times import SECOND
from dinexport.training.config import Config, merged, read_settings
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.designing import design, prepare
from dinexport.training.data.events import Events, read_events
from dinexport.training.data.fitting import Fits, Fitter
from dinexport.training.data.splits import split
from dinexport.training.models.form import Model
from dinexport.training.processes import started_together
from dinexport.training.trainer import Trainer, predict, threads
from dinexport.training.warm_start.learnt import Learnt
from dinserve.arrays import Ints
from loadtest.benchmarks.reporting import heading, row

_CONFIG = Path(__file__).parents[1] / "examples" / "kuairand-pure" / "din.toml"
_DAY, _BEIJING = timedelta(days=1), timezone(timedelta(hours=8))
# The first days that are added. A run is scored on the two days after its last.
_FOR_CHOOSING, _FOR_REPORTING = datetime(2022, 4, 30, tzinfo=_BEIJING), datetime(2022, 5, 4, tzinfo=_BEIJING)


def _config(**changes: Any) -> Config:
    return Config.model_validate(merged(merged(read_settings(_CONFIG), {"training": {"device": "cpu"}}), changes))


def _auc(model: Model, dataset: Dataset, rows: Ints) -> float:
    with threads(1):
        return float(evaluate(dataset.events.labels[rows], predict(model, dataset, rows)[:, 0])["auc"])


class _Run(NamedTuple):
    fits: Fits
    learnt: Learnt
    learnt_until: int
    seconds: float
    aucs: tuple[float, float]
    """On the next day, which is its validation period, and on the day after."""


def _run(events: Events, folder: Path, day: datetime, seed: int, earlier: _Run | None = None, **training: Any) -> _Run:
    """It trains up to the end of `day`."""
    config = _config(split={"validation_from": day + _DAY, "test_from": day + 2 * _DAY}, training=training)
    splits, fitter = split(events, config, earlier and earlier.learnt_until), Fitter(earlier and earlier.fits)
    dataset = design(config, events, splits, folder, fitter)
    started = time.process_time()
    trainer = Trainer(config, dataset, seed, start=earlier and earlier.learnt)
    model = trainer.fit()
    seconds = time.process_time() - started
    day_after = splits.test[events.times[splits.test] < int((day + 3 * _DAY).timestamp()) * SECOND]
    aucs = _auc(model, dataset, splits.validation), _auc(model, dataset, day_after)
    return _Run(fitter.fits, trainer.learnt(), int(events.times[splits.train].max()), seconds, aucs)


def warm(folder: Path, first: datetime, days: int, choices: list[dict[str, Any]], seed: int = 0) -> None:
    """Each warm start goes on from the day before's. The first day and the last get a full run to compare with."""
    events, gap = read_events(_config(), folder), "Less the full run's"
    heading(f"Seed {seed}", "Day added", "Run", "CPU seconds", "Next day's AUC", gap, "The day after's", gap)
    latest = [_run(events, folder, first - _DAY, seed)] * len(choices)
    for number in range(days):
        day = first + number * _DAY
        latest = [_run(events, folder, day, seed, run, **choice) for run, choice in zip(latest, choices, strict=True)]
        if number in (0, days - 1):
            full = _run(events, folder, day, seed)
            names = [f"warm start {number + 1} {choice or ''}".strip() for choice in choices]
            for name, run in zip(["full", *names], [full, *latest], strict=True):
                cells = [(f"{auc:.4f}", f"{auc - other:+.4f}") for auc, other in zip(run.aucs, full.aucs, strict=True)]
                row(f"{day:%d %b}", name, f"{run.seconds:.1f}", *cells[0], *cells[1])


def _worker(folder: Path, seed: int, epochs: int) -> None:
    with started_together() as processes:
        config = _config(training={"epochs": epochs})
        trainer = Trainer(config, dataset := prepare(config, folder), seed, processes=processes)
        model, speeds = trainer.fit(), [each["rows_per_second"] for each in trainer.progress.epochs]
        if processes.is_first:
            print(json.dumps({"speed": np.median(speeds), "auc": _auc(model, dataset, dataset.splits.test)}))


def processes(folder: Path, seeds: int = 3, epochs: int = 8) -> None:
    """They take turns, since a machine's speed drifts."""
    heading(f"At most {epochs} epochs", "Seed", "Rows a second in one process", "In two", "Ratio", "Test AUCs")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    for seed in range(seeds):
        work = ["-m", "loadtest.retraining", "worker", str(folder), str(seed), str(epochs)]
        one, two = (
            json.loads(subprocess.check_output([*launch, f"--nproc-per-node={each}", *work])) for each in (1, 2)
        )
        speeds = f"{one['speed']:,.0f}", f"{two['speed']:,.0f}", f"{two['speed'] / one['speed']:.2f}x"
        row(seed, *speeds, f"{one['auc']:.4f}, {two['auc']:.4f}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["warm", data, *seed]:
            warm(Path(data, "kuairand-pure"), _FOR_REPORTING, 3, [{}], *map(int, seed))
        case ["choose", data]:
            grid = [{"warm_epochs": epochs, "warm_rate": rate} for epochs, rate in product((1, 2), (0.1, 0.25, 0.5, 1))]
            warm(Path(data, "kuairand-pure"), _FOR_CHOOSING, 1, grid)
        case ["processes", data, *counts]:
            processes(Path(data, "kuairand-pure"), *map(int, counts))
        case ["worker", data, *counts]:
            _worker(Path(data), *map(int, counts))
        case _:
            sys.exit(__doc__)
