"""Exporting straight from a model in the user's training script."""

import os
import warnings
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from dinexport.export.importing import Options, export_trained, importer_for
from dinexport.export.writing import Original
from dinexport.importers.interface import Config, Trained
from dinexport.importers.torch_modules import unwrapped
from dinexport.negative_rates import NegativeRate
from dinexport.readers import keras
from dinexport.readers.pickles import origin_of
from dinserve.bundle.features import Features
from dinserve.bundle.padding import Keeps, Padding
from dinserve.errors import ExportError, first_problem

AnyPath = str | os.PathLike[str]


def export_model(
    model: Any,
    out: AnyPath,
    *,
    user: Collection[str] = (),
    maxlen: int | Mapping[str, int] | None = None,
    padding: Padding | Mapping[str, Padding] | None = None,
    keeps: Keeps | Mapping[str, Keeps] | None = None,
    encoders: AnyPath | Mapping[str, Any] | None = None,
    raw_values: bool = False,
    check: Any = None,
    unverified: bool = False,
    items: AnyPath | None = None,
    item_key: str | None = None,
    items_as_of: int = 0,
    onnx: AnyPath | None = None,
    negative_rate: NegativeRate = 1,
    name: str | None = None,
) -> str:
    """Write a framework's DIN as a bundle in the folder `out`, and return the model's version.

    The settings are read from the model, and the bundle must reproduce the model's own scores. Otherwise this
    raises `ExportError` and writes nothing. The model and torch's random state are left as they were.

    `maxlen` is the padded length of a torch-rechub model's lists, `padding` the side on which your code pads lists, and
    `keeps` the part that it keeps of a long one: each for all lists, or by name. `encoders` may also hold dictionaries
    and scikit-learn's encoders and scalers. The model can't confirm these, so where they change scores they need
    `check` or else `unverified`. `check` is a dataframe or a dict of columns, of raw rows with the model's prediction
    as `score`, or a file. The other keywords are the options of `dinserve export`.
    """
    try:
        config = Config.model_validate({"maxlen": maxlen or {}, "padding": padding or {}, "keeps": keeps or {}})
    except ValidationError as error:
        raise ExportError(first_problem(error)) from None
    model = unwrapped(model)
    if not isinstance(model, nn.Module) and not hasattr(model, "input_names"):
        raise ExportError(f"expected a PyTorch or Keras 2 model, got {origin_of(model)}")
    trained = Trained(model if isinstance(model, nn.Module) else keras.from_live(model), config, (Path(),), raw_values)
    importer = importer_for(trained)

    def original(features: Features) -> Original:
        advice = f"The model computes something that {importer.TITLE}'s own DIN doesn't."
        return Original(f"the live {importer.TITLE} model", partial(importer.live_scores, model, features), advice)

    def path(given: AnyPath | None) -> Path | None:
        return None if given is None else Path(given)

    own = encoders if isinstance(encoders, Mapping) else path(encoders)
    options = Options(check, own, path(items), item_key, items_as_of, path(onnx), negative_rate, name, unverified, user)
    modes = {module: module.training for module in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        for module in modes:
            module.training = False
        with torch.random.fork_rng(devices=[]):
            bundle = export_trained(importer, trained, Path(out), f"a {importer.TITLE} DIN", options, original)
    finally:
        for module, training in modes.items():
            module.training = training
    if not bundle.manifest.verified_against and not unverified:
        warnings.warn(
            "The bundle is unverified: the model scores made-up requests as 0 or 1. Pass real ones as check=.",
            stacklevel=2,
        )
    return bundle.manifest.model_version
