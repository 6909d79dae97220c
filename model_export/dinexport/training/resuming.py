"""The checkpoint from which an interrupted run goes on."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinserve.errors import TrainingError
from dinserve.outputs import replacing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CHECKPOINTS = "checkpoint.pt", "checkpoint-newest.pt"
"""Of the model that is evaluated, and of its training through the newest row."""


def _fields(names: str, **inner: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), True) | inner


# The fields that release 0.1.0 had, so that its checkpoints resume. These lists never change.
_FEATURE = _fields(
    "kind name table attribute max_length pooling pools length_name weighted_by softmax_weights width fill scaling",
    coding=_fields("kind through_float32 name examples reserve_padding rows boundaries"),
)
_HISTORY = _fields(
    "name max_length length_name attends length_from masked_by encoder_outputs",
    features={"__all__": _FEATURE},
    times=_fields("name scaling"),
)
_FEATURES = _fields(
    "tables attention same_length lengths_of copies hits catalogue",
    inputs={"__all__": _FEATURE},
    histories={"__all__": _HISTORY},
)
_SETTINGS = _fields(
    "model",
    item_vectors=_fields("file header key trainable"),
    network=_fields("width attention head activation softmax category_loss transformer_heads convolutions"),
    training=_fields(
        "epochs patience batch_size learning_rate embedding_learning_rate warmup_steps decay averaging regularisation "
        "unknown_rate for_new_users negative_rate threads device precision"
    ),
)


def fingerprint(config: Config, dataset: Dataset, seed: int, *others: str) -> str:
    """Of all that decides the model. Newer fields of the features follow from the config and the data."""
    settings = config.model_dump(mode="json", include=_SETTINGS)
    features = dataset.features.model_dump(mode="json", include=_FEATURES)
    sections = {*_SETTINGS, "labels"}
    newer = config.model_dump(mode="json", include=sections, exclude=_SETTINGS, exclude_defaults=True)
    newer = {name: each for name, each in newer.items() if each}
    digest = xxhash.xxh3_128(json.dumps([settings, seed, features, *filter(None, [newer]), *others]).encode())
    events, coded = dataset.events, dataset.coded
    digest.update(json.dumps(list(coded.counts)).encode())
    arrays: list[Any] = [events.labels, events.times, events.users.codes, events.actions.codes, *dataset.splits]
    arrays += (*events.other_labels.values(), *([] if events.weights is None else [events.weights]))
    for array in (*arrays, *coded.values.values(), *coded.pretrained.values()):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def load_tensors(path: Path, format_version: int, remedy: str) -> dict[str, Any]:
    """Torch refuses a file that holds anything but tensors and plain values."""
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = saved["format_version"]
    except (PermissionError, MemoryError):
        raise
    except Exception:  # A damaged file fails with nearly any kind of error.
        raise TrainingError(f"{path} is damaged: {remedy}") from None
    if version != format_version:
        raise TrainingError(f"{path} has format version {version}, and this release reads {format_version}")
    return saved


class Checkpoint:
    def __init__(self, path: Path, run: str, is_warm: bool = False) -> None:
        """`run` is the fingerprint.

        A warm start's checkpoint gives way to any other run. It holds little work, and the log that it needs is gone
        by the next day, so it would stop every later run until someone deleted it.
        """
        self.path, self._run, self._is_warm = path, run, is_warm

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        saved = load_tensors(self.path, FORMAT_VERSION, "delete it to start again")
        if saved.get("run") != self._run:
            if saved.get("is_warm"):
                log.warning("%s is of a run with other data or settings, so this one starts anew", self.path)
                return None
            raise TrainingError(
                f"{self.path} is from an unfinished run with other data, settings or seed, or with another --from or "
                "number of processes: delete it, or change --out"
            )
        return saved

    def save(self, state: dict[str, Any]) -> None:
        with replacing(self.path) as file:
            torch.save({"format_version": FORMAT_VERSION, "run": self._run, "is_warm": self._is_warm} | state, file)
