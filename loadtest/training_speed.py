"""Rows trained in a second of one core's time.

    python -m loadtest.training_speed CONFIG DATA_FOLDER [--rows 30000] [--alone]

A DIN stands beside DeepCTR-Torch's, at that one's default sizes and on the same rows. Any other model, or a DIN with
--alone, has the sizes of its config.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from dinexport.training.config import Config, merged, read_settings
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.designing import prepare
from dinexport.training.trainer import Trainer

_ROWS, _ROUNDS, _BATCH = 30_000, 3, 256
_SIZES = {"width": 16, "attention": [64, 16], "head": [256, 128]}


def _peer_rate(dataset: Dataset) -> float:
    from loadtest.peers.deepctr import DIN, SparseFeat, VarLenSparseFeat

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
    start = time.process_time()
    model.fit(inputs, dataset.events.labels[rows], _BATCH, verbose=0)
    return len(rows) / (time.process_time() - start)


def _own_rate(config: Config, dataset: Dataset) -> float:
    trainer = Trainer(config, dataset, seed=0)
    start = time.process_time()
    trainer.fit()
    return len(dataset.splits.train) / (time.process_time() - start)


def _spread(rates: Sequence[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=_ROWS)
    parser.add_argument("--alone", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    settings = read_settings(arguments.config)
    has_peer = settings.get("model", "din") == "din" and not arguments.alone
    training = {"epochs": 1, "batch_size": _BATCH, "precision": "fp32", "device": "cpu", "threads": 1}
    changes = {"network": _SIZES if has_peer else {}, "training": training | {"negative_rate": 1}}
    dataset = prepare(config := Config.model_validate(merged(settings, changes)), arguments.data)
    shuffled, splits = np.random.default_rng(0).permutation, dataset.splits
    # An epoch ends in validation, which one batch keeps out of the time.
    dataset.splits = splits._replace(
        train=shuffled(splits.train)[: arguments.rows], validation=shuffled(splits.validation)[:_BATCH]
    )
    if not has_peer:
        print(f"{config.model}: {_spread([_own_rate(config, dataset) for _ in range(_ROUNDS)])}")
        return
    peer, own = zip(*[(_peer_rate(dataset), _own_rate(config, dataset)) for _ in range(_ROUNDS)], strict=True)
    print(f"Peer {_spread(peer)}, dinserve {_spread(own)}: {statistics.median(own) / statistics.median(peer):.1f}x")


if __name__ == "__main__":
    main()
