"""The bundles of the wide table."""

import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from dinexport.export.checkpoint import import_checkpoint
from dinexport.export.importing import model_of
from dinexport.export.writing import write_bundle
from dinexport.nn.model import Din
from dinserve.bundle.features import Features
from loadtest.peers.baseline import catalogue
from loadtest.training_scale import demo_config
from tests.servers import DINSERVE

FRAMEWORKS = {
    "DeepCTR": "deepctr/default_dice/weights.h5",
    "torch-rechub": "torch-rechub/tutorial_dice/model.pth",
    "FuxiCTR": "fuxictr/paired_dice/DIN.model",
    "RecBole": "recbole/item_features_mean/DIN.pth",
}
_CASES = Path(__file__).parents[2] / "tests" / "reference"


def write_items(path: Path, count: int) -> Path:
    pl.DataFrame({"item_id": np.arange(count), **catalogue(count)}).write_csv(path)
    return path


def _rewritten(model: Din, described: dict[str, Any], out: Path, **options: Any) -> Path:
    model.features = Features.model_validate(described)
    return write_bundle(model, out, "a benchmark", **options).path


def hashed(checkpoint: Path, out: Path) -> Path:
    """The benchmark's model, with its items found by their hashes."""
    model, *_ = model_of(*import_checkpoint(checkpoint, None))
    described = model.features.model_dump()
    for each in (*described["inputs"], *described["histories"][0]["features"]):
        if each.get("table") == "item_id":
            each["coding"] = {"kind": "hash"}
    return _rewritten(model, described, out)


def of_framework(name: str, max_history: int, out: Path) -> Path:
    """Its reference case, with room for a longer history."""
    checkpoint = _CASES / FRAMEWORKS[name]
    model, vocabularies, *_ = model_of(*import_checkpoint(checkpoint, checkpoint.with_name("model.json")))
    described = model.features.model_dump()
    for history in described["histories"]:
        history["max_length"] = max_history
    return _rewritten(model, described, out, vocabularies=vocabularies)


def trained(kind: str, max_history: int, folder: Path) -> Path:
    """With the default networks, on a short synthetic log."""
    more = f"model = '{kind}'\nhistory.max_length = {max_history}\nnetwork = {{attention = [80, 40], head = [200, 80]}}"
    subprocess.run(
        [*DINSERVE, "train", demo_config(folder, 5000, more), "--out", folder], check=True, capture_output=True
    )
    return folder / "bundle"
