"""From a framework's model, in a file or in memory, to a bundle."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dinexport.building import build
from dinexport.encoders import with_encoders, with_examples
from dinexport.export import Original, Vocabularies, write_bundle
from dinexport.importers import IMPORTERS, Importer
from dinexport.importers.source import NEEDS_CONFIG, Source
from dinexport.items import read_items
from dinexport.json_files import read_json
from dinexport.model import Din
from dinexport.readers.keras import KerasModel
from dinexport.readers.pickles import origin_of
from dinserve.bundle import NAME_PATTERN, Bundle
from dinserve.errors import ExportError, first_problem
from dinserve.features import Features


@dataclass(frozen=True)
class Options:
    """Those of `dinserve export`."""

    check: Path | None = None
    encoders: Path | Mapping[str, Any] | None = None
    items: Path | None = None
    item_key: str | None = None
    items_as_of: int = 0
    onnx: Path | None = None
    negative_rate: float = 1
    name: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(NAME_PATTERN, self.name):
            raise ExportError("--name may have up to 64 letters, digits, '.', '-' and '_', and no sign first")
        if not 0 < self.negative_rate <= 1:
            raise ExportError(
                "--negative-rate is the share of unclicked rows that training kept: above 0, and at most 1"
            )


def importer_for(source: Source) -> Importer:
    content, named = source.content, source.config.framework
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


def model_of(
    importer: Importer, source: Source, encoders: Path | Mapping[str, Any] | None = None
) -> tuple[Din, Vocabularies, Features]:
    """Also its vocabularies, and its features as the framework has them, before any encoders."""
    given, folder = encoders or {}, Path()
    if isinstance(given, Path):
        folder, given = given.parent, read_json(given, dict[str, Any])
    try:
        imported = importer.load(source)
        if source.raw_values and not imported.encoders:
            raise ExportError("--raw-values is for FuxiCTR and RecBole, which keep their tokens: give --encoders")
        features, vocabularies = with_encoders(imported.recipe.features, {**imported.encoders, **given}, folder)
        vocabularies |= imported.vocabularies
        features = with_examples(features, vocabularies)
        model = build(imported.recipe.model_copy(update={"features": features}), imported.tensors)
    except ValidationError as error:
        raise ExportError(first_problem(error)) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        # A file can hold any structure at all in place of the framework's.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise ExportError(f"the model isn't laid out as a {importer.TITLE} DIN is ({cause})") from error
    return model, vocabularies, imported.recipe.features


def export_source(
    importer: Importer,
    source: Source,
    out: Path,
    description: str,
    options: Options,
    live: Callable[[Features], Original] | None = None,
) -> Bundle:
    """`live` gives the model's own scores, given the features as the framework has them."""
    originals = [Original.from_file(options.check)] if options.check else []
    model, vocabularies, own_features = model_of(importer, source, options.encoders)
    if live:
        originals.insert(0, live(own_features))
    items = read_items(options.items, model.features, options.item_key, options.items_as_of) if options.items else None
    return write_bundle(
        model, out, description, originals, vocabularies, items, options.onnx, options.negative_rate, options.name
    )
