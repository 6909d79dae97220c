"""Exporting straight from a model in the user's training script."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from dinexport.exactness import exact_float32
from dinexport.export.checks import Mismatch
from dinexport.export.importing import Options, Unlike, export_trained, importer_for
from dinexport.export.writing import Original
from dinexport.importers import IMPORTERS, deepctr_torch, fuxictr, torch_rechub
from dinexport.importers.event_sources import HistoryAction
from dinexport.importers.interface import Config, Trained
from dinexport.importers.torch_modules import unwrapped
from dinexport.negative_rates import NegativeRate
from dinexport.readers import keras
from dinexport.readers.pickles import origin_of
from dinexport.tracing.examples import Histories
from dinexport.tracing.exporting import export_ranker
from dinexport.tracing.running import for_inference
from dinexport.tracing.torch_ranker import Given, padded_lengths, ranker_of
from dinserve.bundle.features import Features
from dinserve.bundle.padding import Keeps, Padding
from dinserve.bundle.reader import Bundle
from dinserve.errors import ExportError, first_problem

AnyPath = str | os.PathLike[str]
_TRACED = (deepctr_torch.TITLE, torch_rechub.TITLE, fuxictr.TITLE)


def export_model(
    model: Any,
    out: AnyPath,
    *,
    user: Collection[str] = (),
    example: Mapping[str, Any] | None = None,
    history: Histories = (),
    logits: bool = False,
    outputs: Sequence[str] | Mapping[str, int | str] = (),
    regression: Collection[str] = (),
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
    history_action: HistoryAction | None = None,
    user_id: str | None = None,
) -> str:
    """Write a ranking model as a bundle in the folder `out`, and return the model's version.

    The settings are read from the model, and the bundle must reproduce the model's own scores. Otherwise this
    raises `ExportError` and writes nothing. The model and torch's random state are left as they were.

    `user` names the features that are the same for a whole request, and affects only speed. A model from no framework
    needs `example`, one batch of the dictionary that it takes. `history` names the padded lists that make a history,
    or is a list of such lists. The model gives probabilities, unless it gives `logits` or an output is named in
    `regression`. `outputs` names or chooses its outputs, and the first is the one that replies give as `scores`.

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
    if isinstance(model, torch.jit.ScriptModule):
        raise ExportError("the model is TorchScript, which can't be traced: give the module that it was made from")
    if not isinstance(model, nn.Module) and not hasattr(model, "input_names"):
        raise ExportError(f"expected a PyTorch or Keras 2 model, got {origin_of(model)}")

    def path(given: AnyPath | None) -> Path | None:
        return None if given is None else Path(given)

    own, user = encoders if isinstance(encoders, Mapping) else path(encoders), [user] if isinstance(user, str) else user
    options = Options(
        check,
        own,
        path(items),
        item_key,
        items_as_of,
        path(onnx),
        negative_rate,
        name,
        unverified,
        user,
        history_action,
        user_id,
    )
    given = Given(example, history, logits, outputs, regression)
    with torch.random.fork_rng(devices=[]), exact_float32():
        if isinstance(model, nn.Module):
            bundle = _from_torch(model, given, config, raw_values, Path(out), options)
        else:
            bundle = _as_din(model, Trained(keras.from_live(model), config, (Path(),), raw_values), Path(out), options)
    if not bundle.manifest.verified_against and not unverified:
        scores = "all alike, or as 0 or 1" if bundle.manifest.features.graph else "as 0 or 1"
        warnings.warn(
            f"The bundle is unverified: the model scores made-up requests {scores}. Pass real ones as check=.",
            stacklevel=2,
        )
    return bundle.manifest.model_version


def _from_torch(
    model: nn.Module, given: Given, config: Config, raw_values: bool, out: Path, options: Options
) -> Bundle:
    casts = any(each.is_floating_point() and each.dtype != torch.float32 for each in model.parameters())
    with for_inference(model):
        importer = next((each for each in IMPORTERS.values() if each.describes_itself(model)), None)
        trained, example = Trained(model, config, (Path(),), raw_values), given.example
        if example is not None and importer is torch_rechub and not config.maxlen:  # That is all that its DIN lacks.
            shown = config.model_copy(update={"maxlen": padded_lengths(example)})
            trained, example = trained._replace(config=shown, shown=["maxlen"]), None
        if importer and example is None and not any(given[1:]):
            try:
                return _as_din(model, trained, out, options)
            except (Unlike, Mismatch) as error:
                is_altered = isinstance(error, Unlike) or error.original == _title(importer.TITLE)
                if not is_altered or options.onnx or importer.TITLE not in _TRACED:
                    raise
        return export_ranker(ranker_of(model, given, config, raw_values, casts), out, options)


def _title(framework: str) -> str:
    return f"the live {framework} model"


def _as_din(model: Any, trained: Trained, out: Path, options: Options) -> Bundle:
    """A framework's stock DIN is rebuilt from its settings and weights."""
    importer = importer_for(trained)

    def original(features: Features) -> Original:
        advice = f"The model computes something that {importer.TITLE}'s own DIN doesn't."
        return Original(_title(importer.TITLE), partial(importer.live_scores, model, features), advice)

    return export_trained(importer, trained, out, f"a {importer.TITLE} DIN", options, original)
