"""Exporting from a checkpoint file and its config."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from dinexport.checks import read_expected
from dinexport.export import Original, write_bundle
from dinexport.importers import deepctr_torch
from dinexport.tensors import Tensors
from dinserve.bundle import Bundle
from dinserve.errors import ExportError, first_problem


class _Config(BaseModel):
    framework: Literal["deepctr-torch"]
    args: deepctr_torch.Args


def export_checkpoint(checkpoint: Path, config: Path, out: Path, check: Path | None = None) -> Bundle:
    original = None
    if check:
        advice = "Compare the config's column order, groups, activations and softmax with the training code."
        original = Original(f"the scores in {check.name}", read_expected(check), advice)
    try:
        stored: Any = json.loads(config.read_bytes())
        args = _Config.model_validate(stored).args
        model = deepctr_torch.build(args, Tensors.from_state_dict_file(checkpoint))
    except ValidationError as error:
        raise ExportError(f"{config}: {first_problem(error)}") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ExportError(f"{config} isn't valid JSON: {error}") from None
    return write_bundle(model, out, f"a DeepCTR-Torch DIN from {checkpoint.name}", original)
