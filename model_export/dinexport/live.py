"""Exporting straight from a model in the user's training script."""

import os
import warnings
from functools import partial
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import nn

from dinexport.export import Original, write_bundle
from dinexport.importers import deepctr_torch
from dinexport.items import read_items
from dinexport.tensors import Tensors
from dinserve.errors import ExportError, first_problem

AnyPath = str | os.PathLike[str]


def export_model(
    model: nn.Module,
    out: AnyPath,
    *,
    check: AnyPath | None = None,
    items: AnyPath | None = None,
    item_key: str | None = None,
    items_as_of: int = 0,
) -> str:
    """Write a DeepCTR-Torch DIN as a bundle in the folder `out`, and return the model's version.

    The settings are read from the model, and the bundle must reproduce the model's own scores. Otherwise this
    raises `ExportError` and writes nothing. The model and torch's random state are left as they were.
    The keywords are the options of `dinserve export`.
    """
    if not deepctr_torch.is_instance(model):
        raise ExportError(f"expected a DeepCTR-Torch DIN, got {type(model).__module__}.{type(model).__name__}")
    advice = "The model computes something that DeepCTR-Torch's own DIN doesn't."
    originals = [Original("the live DeepCTR-Torch model", partial(deepctr_torch.live_scores, model), advice)]
    originals += [Original.from_file(Path(check))] if check else []
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.random.fork_rng(devices=[]):
            ours = deepctr_torch.build(deepctr_torch.args_of(model), Tensors(model.eval().state_dict()))
            catalogue = read_items(Path(items), ours.features, item_key, items_as_of) if items else None
            manifest = write_bundle(ours, Path(out), "a DeepCTR-Torch DIN", originals, items=catalogue).manifest
    except ValidationError as error:
        raise ExportError(first_problem(error)) from None
    finally:
        for module, training in modes.items():
            module.training = training
    if not manifest.verified_against:
        warnings.warn(
            "The bundle is unverified: the model scores made-up requests as 0 or 1. Pass real ones as check=.",
            stacklevel=2,
        )
    return manifest.model_version
