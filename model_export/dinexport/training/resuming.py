"""The checkpoint from which an interrupted run goes on."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinserve.errors import TrainingError
from dinserve.outputs import replacing

FORMAT_VERSION = 1
_IN_A_FEATURE = {"coding": {"null_id"}, "numbered": True, "whole": True}
_IN_A_LIST = {"padding": True, "keeps": True}
_ONLY_FOR_SERVING: Any = {
    **dict.fromkeys(["separators", "seen", "user", "outputs", "graph"], True),
    "inputs": {"__all__": _IN_A_LIST | _IN_A_FEATURE},
    "histories": {
        "__all__": {**_IN_A_LIST, "numbers": True, "times": {"ties"}, "features": {"__all__": _IN_A_FEATURE}}
    },
}
"""A field that the features gain must be listed here, or an earlier release's checkpoints can't be resumed."""


def fingerprint(config: Config, dataset: Dataset, seed: int) -> str:
    """Of all that decides the model."""
    settings = config.model_dump(mode="json", include={"model", "network", "training", "item_vectors"})
    features = dataset.features.model_dump(mode="json", exclude=_ONLY_FOR_SERVING)
    digest = xxhash.xxh3_128(json.dumps([settings, seed, features]).encode())
    events, coded = dataset.events, dataset.coded
    digest.update(json.dumps(list(coded.counts)).encode())
    arrays = (events.labels, events.times, events.users.codes, events.actions.codes, *dataset.splits)
    for array in (*arrays, *coded.values.values(), *coded.pretrained.values()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class Checkpoint:
    def __init__(self, path: Path, run: str) -> None:
        """`run` is the fingerprint."""
        self.path, self._run = path, run

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        try:
            saved: dict[str, Any] = torch.load(self.path, map_location="cpu", weights_only=True)
            version, run = saved["format_version"], saved["run"]
        except Exception:  # A damaged file fails with nearly any kind of error.
            raise TrainingError(f"{self.path} is damaged: delete it to start again") from None
        if version != FORMAT_VERSION:
            raise TrainingError(f"{self.path} has format version {version}, and this release reads {FORMAT_VERSION}")
        if run != self._run:
            raise TrainingError(
                f"{self.path} is from an unfinished run with other data, settings or seed: delete it, or change --out"
            )
        return saved

    def save(self, state: dict[str, Any]) -> None:
        with replacing(self.path) as file:
            torch.save({"format_version": FORMAT_VERSION, "run": self._run} | state, file)
