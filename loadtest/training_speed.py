"""Rows trained per second on one core, beside DeepCTR-Torch at its own default sizes, on the same rows.

python -m loadtest.training_speed examples/kuairand-pure/din.toml DATA_FOLDER
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

from dinexport.training.config import Config, merged, read_settings
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.designing import prepare
from dinexport.training.trainer import Trainer
from loadtest.peers.deepctr import DIN, SparseFeat, VarLenSparseFeat

_ROWS, _ROUNDS, _BATCH = 30_000, 3, 256
_SIZES = {"width": 16, "attention": [64, 16], "head": [256, 128]}


def _peer_rate(dataset: Dataset) -> float:
    features, rows = dataset.features, dataset.splits.train
    batch, (history,) = dataset.batch(rows, torch.device("cpu")), features.histories
    sparse = {
        each.name: SparseFeat(each.name, features.tables[each.table].rows, 16, embedding_name=each.table)
        for each in features.id_features
    }
    lists = [VarLenSparseFeat(sparse.pop(each.name), history.max_length, length_name="n") for each in history.features]
    model = DIN([*sparse.values(), *lists], list(features.attention[0].query))
    model.compile("adam", "binary_crossentropy")
    inputs = {name: each.numpy() for name, each in batch.values.items()}
    inputs["n"] = batch.lengths[history.features[0].name].numpy()
    start = time.monotonic()
    model.fit(inputs, dataset.events.labels[rows], _BATCH, verbose=0)
    return len(rows) / (time.monotonic() - start)


def _own_rate(config: Config, dataset: Dataset) -> float:
    trainer = Trainer(config, dataset, seed=0)
    trainer.fit()
    return float(trainer.progress.epochs[0]["rows_per_second"])


def main() -> None:
    torch.set_num_threads(1)
    training = {"epochs": 1, "batch_size": _BATCH, "precision": "fp32", "device": "cpu"}
    config = Config.model_validate(merged(read_settings(Path(sys.argv[1])), {"network": _SIZES, "training": training}))
    dataset = prepare(config, Path(sys.argv[2]))
    dataset.splits = dataset.splits._replace(train=np.random.default_rng(0).permutation(dataset.splits.train)[:_ROWS])
    peer, own = zip(*[(_peer_rate(dataset), _own_rate(config, dataset)) for _ in range(_ROUNDS)], strict=True)
    cells = [f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})" for each in (peer, own)]
    print(f"Peer {cells[0]}, dinserve {cells[1]}: {statistics.median(own) / statistics.median(peer):.1f}x")


if __name__ == "__main__":
    main()
