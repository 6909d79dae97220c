"""Exporting from a checkpoint file and its config."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from dinexport.export import Original, write_bundle
from dinexport.importers import deepctr_torch
from dinexport.items import read_items
from dinexport.tensors import Tensors
from dinserve.bundle import Bundle
from dinserve.errors import ExportError, first_problem


class _Config(BaseModel):
    framework: Literal["deepctr-torch"]
    args: deepctr_torch.Args


def export_checkpoint(
    checkpoint: Path,
    config: Path,
    out: Path,
    check: Path | None = None,
    items: Path | None = None,
    item_key: str | None = None,
    items_as_of: int = 0,
) -> Bundle:
    originals = [Original.from_file(check)] if check else []
    try:
        stored: Any = json.loads(config.read_bytes())
        args = _Config.model_validate(stored).args
        model = deepctr_torch.build(args, Tensors.from_state_dict_file(checkpoint))
    except ValidationError as error:
        raise ExportError(f"{config}: {first_problem(error)}") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ExportError(f"{config} isn't valid JSON: {error}") from None
    catalogue = read_items(items, model.features, item_key, items_as_of) if items else None
    return write_bundle(model, out, f"a DeepCTR-Torch DIN from {checkpoint.name}", originals, items=catalogue)
