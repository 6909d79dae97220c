"""Training and judging one model once, and the folder in which finished runs are kept."""

import hashlib
import json
import tempfile
import time
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from filelock import FileLock, Timeout
from scipy.sparse import coo_array
from scipy.sparse.linalg import svds

from dinexport.training.config import CLICKED, Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.designing import prepare
from dinexport.training.judging.periods import Scorer, periods_by_label
from dinexport.training.trainer import Trainer, predict, threads
from dinserve.outputs import replace_text
from loadtest.peers.deepctr_training import PeerDin

Settings = dict[str, Any]
Result = dict[str, Any]
"""`validation` and `test`, each by label as `Period.compared` gives them; `epochs`; and `cpu_seconds`."""
MADE_VECTORS = {"file": "made for each data set"}


class Run(NamedTuple):
    data_set: str
    settings: Settings
    seed: int = 0
    by_peer: bool = False

    @property
    def file_name(self) -> str:
        """It follows from the settings, so a changed example isn't answered with an old run."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:10]
        return f"{self.data_set}.{'peer' if self.by_peer else self.settings['model']}.{digest}.{self.seed}.json"


def _write_vectors(config: Config, folder: Path, path: Path) -> None:
    """These data sets have none, so they are the SVD of who clicked what in the first half of the training period."""
    dataset = prepare(config, folder)
    events, items = dataset.events, dataset.events.ids(config.log.item)
    early = events.with_action(CLICKED) & (events.times < np.median(events.times[dataset.splits.train]))
    known, rows = np.unique(items.codes[early], return_inverse=True)
    vectors = svds(coo_array((np.ones(len(rows)), (rows, events.users.codes[early]))).tocsr(), 16, random_state=0)[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    pl.DataFrame({config.log.item: [items.texts[code] for code in known], "vector": vectors}).write_parquet(path)


@lru_cache(maxsize=1)
def _prepared(folder: Path, settings_json: str) -> tuple[Config, Dataset]:
    settings = json.loads(settings_json)
    with tempfile.TemporaryDirectory() as scratch:
        if settings.get("item_vectors") == MADE_VECTORS:
            path = Path(scratch, "vectors.parquet")
            _write_vectors(Config.model_validate(settings | {"item_vectors": None}), folder, path)
            settings["item_vectors"] = {"file": path}
        return (config := Config.model_validate(settings)), prepare(config, folder)


def _result(run: Run, data: Path) -> Result:
    config, dataset = _prepared(data / run.data_set, json.dumps(run.settings))
    began = time.process_time()
    scorer: Scorer
    if run.by_peer:
        peer = PeerDin(dataset, run.seed)
        epochs, scorer = peer.fit(), peer.scores
    else:
        trainer = Trainer(config, dataset, run.seed)
        scorer, epochs = partial(predict, trainer.fit().to(trainer.device)), trainer.progress.epochs
    trained = time.process_time()
    periods = {
        name: {label: each.compared() for label, each in periods_by_label(config, dataset, rows, scorer).items()}
        for name, rows in (("validation", dataset.splits.validation), ("test", dataset.splits.test))
    }
    seconds = {"training": trained - began, "judging": time.process_time() - trained}
    return run._asdict() | periods | {"epochs": epochs, "cpu_seconds": seconds}


class Store:
    """Several processes may share its folder: a run is locked while it is made, and its file appears whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, run: Run) -> Result | None:
        path = self.folder / run.file_name
        return json.loads(path.read_text()) if path.exists() else None

    def make(self, run: Run, data: Path) -> bool:
        """False if another process has it in hand, or has finished it."""
        path = self.folder / run.file_name
        try:
            with FileLock(self.folder / "locks" / path.name, blocking=False), threads(1):
                if path.exists():
                    return False
                replace_text(path, json.dumps(_result(run, data)))
        except Timeout:
            return False
        return True
