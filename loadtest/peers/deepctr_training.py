"""DeepCTR-Torch's DIN with its default networks, trained on the rows and features of one of our DINs."""

import contextlib
import copy
import io
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dinexport.evaluation import Metrics, Numbers, evaluate
from dinexport.training.data.dataset import Dataset
from dinserve.arrays import Ints
from loadtest.peers.deepctr import DIN, SparseFeat, VarLenSparseFeat

_WIDTH, _BATCH, _MOST_EPOCHS, _LENGTH = 16, 256, 8, "length"


class PeerDin:
    def __init__(self, dataset: Dataset, seed: int) -> None:
        features, (history,) = dataset.features, dataset.features.histories
        sparse = {
            each.name: SparseFeat(each.name, features.tables[each.table].rows, _WIDTH, embedding_name=each.table)
            for each in features.id_features
        }
        lists = [
            VarLenSparseFeat(sparse.pop(each.name), history.max_length, length_name=_LENGTH)
            for each in history.features
        ]
        self._model = DIN([*sparse.values(), *lists], list(features.attention[0].query), seed=seed)
        self._model.compile("adam", "binary_crossentropy")
        self._dataset, self._history = dataset, history

    def _inputs(self, dataset: Dataset, rows: Ints) -> dict[str, NDArray[Any]]:
        """Histories are padded with row 0. What pads them matters, since Dice's statistics count it."""
        batch, longest = dataset.batch(rows, torch.device("cpu")), self._history.max_length
        inputs = {name: each.numpy() for name, each in batch.values.items()}
        for each in self._history.features:
            ids, lengths = inputs[each.name], batch.lengths[each.name].numpy()
            padded = np.pad(ids, [(0, 0), (0, longest - ids.shape[1])])
            inputs |= {each.name: padded * (np.arange(longest) < lengths[:, None]), _LENGTH: lengths}
        return inputs

    def scores(self, dataset: Dataset, rows: Ints) -> Numbers:
        scores: Numbers = self._model.predict(self._inputs(dataset, rows), _BATCH)
        return scores

    def fit(self) -> list[Metrics]:
        """Until an epoch doesn't raise the validation AUC, and the one before is kept. Gives each epoch's figures."""
        dataset, (train, validation, _) = self._dataset, self._dataset.splits
        inputs, labels, epochs, best = self._inputs(dataset, train), dataset.events.labels, list[Metrics](), None
        for epoch in range(1, _MOST_EPOCHS + 1):
            with contextlib.redirect_stdout(io.StringIO()):
                self._model.fit(inputs, labels[train], _BATCH, verbose=0)
            figures = evaluate(labels[validation], self.scores(dataset, validation)[:, 0])
            epochs.append({"epoch": epoch, "validation": figures})
            if epoch > 1 and figures["auc"] <= epochs[-2]["validation"]["auc"]:
                break
            best = copy.deepcopy(self._model.state_dict())
        self._model.load_state_dict(best)
        return epochs
