"""The effect of each technique on real data: test figures, as the mean of three seeds.

python -m loadtest.ablation DATA_FOLDER [--jobs N]

DATA_FOLDER has a folder for each data set of examples/. Finished runs are kept in build/ablation, and aren't repeated.
"""

import argparse
import json
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from scipy.sparse import coo_array
from scipy.sparse.linalg import svds

from dinexport.training.config import CLICKED, Config, merged, read_settings
from dinexport.training.data.designing import prepare
from dinexport.training.figures import figures
from dinexport.training.trainer import Trainer, predict, threads

_ROOT = Path(__file__).parents[1]
_RESULTS = _ROOT / "build" / "ablation"
_SETS = ("kuairand-pure", "movietweetings-100k", "ml-latest-small")
_SEEDS = (0, 1, 2)
_FIVE_EPOCHS = {"epochs": 5, "patience": 5}
_VECTORS = {"file": "made for each data set"}
_ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "DIN": ("din", {"training": _FIVE_EPOCHS}),
    "FB-PALM": ("fb-palm", {}),
    "PALM": ("palm", {}),
    "DIN without the regulariser": ("din", {"training": _FIVE_EPOCHS | {"regularisation": 0}}),
    "DIN with for_new_users off": ("din", {"training": _FIVE_EPOCHS | {"for_new_users": False}}),
    "PALM without hit features": ("palm", {"hits": None}),
    "DIN with PReLU for Dice": ("din", {"network": {"activation": "prelu"}}),
    "DIN with the category loss": ("din", {"network": {"category_loss": "category"}}),
    "DIN with time-aware attention": ("din", {"history": {"time_aware": True}}),
    "DIN with neighbours": ("din", {"neighbours": {}}),
    "DIN with pretrained vectors": ("din", {"item_vectors": _VECTORS}),
    "DIN with half the negatives": ("din", {"training": {"negative_rate": 0.5}}),
    "GLA": ("gla", {}),
}


def _write_vectors(config: Config, folder: Path, path: Path) -> None:
    """These data sets have none, so they are the SVD of who clicked what in the first half of the training period."""
    dataset = prepare(config, folder)
    events, items = dataset.events, dataset.events.ids(config.log.item)
    early = events.with_action(CLICKED) & (events.times < np.median(events.times[dataset.splits.train]))
    known, rows = np.unique(items.codes[early], return_inverse=True)
    vectors = svds(coo_array((np.ones(len(rows)), (rows, events.users.codes[early]))).tocsr(), 16, random_state=0)[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    pl.DataFrame({config.log.item: [items.texts[code] for code in known], "vector": vectors}).write_parquet(path)


def _run(data: Path, row: str, name: str, seed: int) -> Any:
    path = _RESULTS / f"{name} {re.sub(r'[^A-Za-z]+', ' ', row)} {seed}.json"
    if not path.exists():
        example, changes = _ROWS[row]
        settings = merged(read_settings(_ROOT / "examples" / name / f"{example}.toml"), changes)
        config = Config.model_validate({key: each for key, each in settings.items() if each is not None})
        if config.item_vectors:
            config = Config.model_validate(settings | {"item_vectors": {"file": path.with_suffix(".parquet")}})
            _write_vectors(config.model_copy(update={"item_vectors": None}), data / name, path.with_suffix(".parquet"))
        trainer = Trainer(config, dataset := prepare(config, data / name), seed)
        with threads(1):
            scores = predict(trainer.fit().to(trainer.device), dataset, dataset.splits.test)
        path.write_text(json.dumps(figures(config, dataset, trainer.progress, scores)))
    return json.loads(path.read_text())


def _plot(results: dict[tuple[str, str], list[Any]], path: Path) -> None:
    figure = Figure((10, 3), layout="constrained")
    for name, axes in zip(_SETS, figure.subplots(1, len(_SETS)), strict=True):
        for row in ("DIN", "DIN without the regulariser"):
            losses = [[epoch["validation"]["logloss"] for epoch in each["epochs"]] for each in results[row, name]]
            axes.plot(range(1, 6), np.mean(losses, axis=0), "o-", label=row)
        axes.set(title=name, xlabel="Epoch", xticks=range(1, 6))
    figure.axes[0].set(ylabel="Validation log loss")
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    _RESULTS.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        jobs = {
            (row, name): [pool.submit(_run, arguments.data, row, name, seed) for seed in _SEEDS]
            for row in _ROWS
            for name in _SETS
        }
    results = {key: [job.result() for job in each] for key, each in jobs.items()}

    def cell(runs: list[Any], part: str) -> str:
        return " / ".join(f"{np.mean([each[part][key] for each in runs]):.4f}" for key in ("auc", "gauc", "logloss"))

    print(f"| | {' | '.join(_SETS)} |\n|{' --- |' * (len(_SETS) + 1)}")
    print("| Item popularity |", *(f"{cell(results['DIN', name], 'popularity')} |" for name in _SETS))
    for row in _ROWS:
        print(f"| {row} |", *(f"{cell(results[row, name], 'test')} |" for name in _SETS))
    for name in _SETS:
        spreads = [np.std([each["test"]["auc"] for each in results[row, name]], ddof=1) for row in _ROWS]
        print(f"{name}: AUC's deviation over seeds: median {np.median(spreads):.4f}, highest {max(spreads):.4f}")
    _plot(results, _RESULTS / "regulariser.png")


if __name__ == "__main__":
    main()
