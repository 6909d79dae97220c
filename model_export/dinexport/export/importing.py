"""From a framework's model, in a file or in memory, to a bundle."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from dinexport.exactness import exact_float32
from dinexport.export.building import build
from dinexport.export.check_rows import read_check
from dinexport.export.doubts import Doubt, doubts_about
from dinexport.export.preprocessing import preprocessed_features, with_examples, with_preprocessing
from dinexport.export.sides import with_sides
from dinexport.export.writing import Assurance, Original, Vocabularies, with_catalogue, write_bundle
from dinexport.importers import IMPORTERS, Importer
from dinexport.importers.interface import NEEDS_CONFIG, Trained
from dinexport.negative_rates import NegativeRate, check_rates
from dinexport.nn.model import Din
from dinexport.readers.keras import KerasModel
from dinexport.readers.pickles import origin_of
from dinexport.tables.items import read_items
from dinexport.tables.json_files import read_json
from dinserve.bundle.features import Features
from dinserve.bundle.reader import NAME_PATTERN, Bundle
from dinserve.errors import ExportError, first_problem


@dataclass(frozen=True)
class Options:
    """Those of `dinserve export`."""

    check: Any = None
    """Anything that `read_check` takes."""
    encoders: Path | Mapping[str, Any] | None = None
    items: Path | None = None
    item_key: str | None = None
    items_as_of: int = 0
    onnx: Path | None = None
    negative_rate: NegativeRate = 1
    name: str | None = None
    unverified: bool = False

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(NAME_PATTERN, self.name):
            raise ExportError("--name may have up to 64 letters, digits, '.', '-' and '_', and no sign first")
        check_rates(self.negative_rate)


def importer_for(trained: Trained) -> Importer:
    content, named = trained.content, trained.config.framework
    if named is not None and named not in IMPORTERS:
        raise ExportError(f"the config's framework is {named!r}: expected one of {', '.join(IMPORTERS)}")
    if own := next((name for name, each in IMPORTERS.items() if each.describes_itself(content)), None):
        if named not in (None, own):
            raise ExportError(f"the checkpoint is from {own}, and the config's framework is {named}")
        return IMPORTERS[own]
    if not isinstance(content, dict | KerasModel) and not (named == "neutral" and hasattr(content, "_modules")):
        known = ", ".join(each.TITLE for name, each in IMPORTERS.items() if name != "neutral")
        raise ExportError(
            f"the model is a {origin_of(content)}, and not the DIN of {known}. For your own, use the neutral form"
        )
    if named is None:
        raise ExportError(NEEDS_CONFIG)
    return IMPORTERS[named]


class Built(NamedTuple):
    model: Din
    vocabularies: Vocabularies
    own_features: Features
    """As the framework has them, before any preprocessing."""
    doubts: list[Doubt]


def model_of(importer: Importer, trained: Trained, encoders: Path | Mapping[str, Any] | None = None) -> Built:
    given, folder = encoders or {}, Path()
    if isinstance(given, Path):
        folder, given = given.parent, read_json(given, dict[str, Any])
    try:
        imported = importer.load(trained)
        if trained.raw_values and not imported.preprocessing:
            raise ExportError("--raw-values is for FuxiCTR and RecBole, which keep their tokens: give --encoders")
        own = with_sides(imported, trained.config)
        features, vocabularies = with_preprocessing(own, {**imported.preprocessing, **given}, folder)
        vocabularies |= imported.vocabularies
        features = with_examples(features, vocabularies)
        model = build(imported.recipe.model_copy(update={"features": features}), imported.tensors)
    except ValidationError as error:
        raise ExportError(first_problem(error)) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        # A file can hold any structure at all in place of the framework's.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise ExportError(f"the model isn't laid out as a {importer.TITLE} DIN is ({cause})") from error
    on_trust = [*given, *(imported.preprocessing if "preprocessing" in imported.unsure else ())]
    preprocessed = preprocessed_features(own, on_trust, imported.preprocessing)
    return Built(model, vocabularies, own, doubts_about(model, imported, preprocessed))


@exact_float32()
def export_trained(
    importer: Importer,
    trained: Trained,
    out: Path,
    description: str,
    options: Options,
    live: Callable[[Features], Original] | None = None,
) -> Bundle:
    """`live` gives the model's own scores, given the features as the framework has them."""
    model, vocabularies, own_features, doubts = model_of(importer, trained, options.encoders)
    originals = [live(own_features)] if live else []
    items = read_items(options.items, model.features, options.item_key, options.items_as_of) if options.items else None
    if options.check is not None:
        title, expected = read_check(options.check, with_catalogue(model.features, items))
        causes = "; ".join([*(each.setting for each in doubts), "a missing encoder", "`padding` or `keeps`"])
        advice = (
            "Its rows must be as a caller sends them, with lists unpadded. "
            f"If they are, one of these isn't as in training: {causes}."
        )
        originals.append(Original(f"the scores in {title}", expected, advice))
    assurance = Assurance(doubts, options.unverified, "the settings in the checkpoint, with no scores compared")
    return write_bundle(
        model,
        out,
        description,
        originals,
        vocabularies,
        items,
        options.onnx,
        options.negative_rate,
        options.name,
        assurance=assurance,
    )
