"""From a framework's model, in a file or in memory, to a bundle."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from dinexport.exactness import exact_float32
from dinexport.export.building import build
from dinexport.export.check_rows import read_check
from dinexport.export.doubts import Doubt, doubts_about, facts_about
from dinexport.export.preprocessing import preprocessed_features, with_examples, with_preprocessing
from dinexport.export.sides import lists_of, with_sides
from dinexport.export.writing import Assurance, Original, Vocabularies, with_catalogue, write_bundle
from dinexport.importers import IMPORTERS, Importer
from dinexport.importers.event_sources import HistoryAction, recall_of
from dinexport.importers.interface import NEEDS_CONFIG, Trained
from dinexport.negative_rates import NegativeRate, check_rates
from dinexport.nn.model import Din
from dinexport.readers.keras import KerasModel
from dinexport.readers.pickles import origin_of
from dinexport.tables.items import Items, read_items
from dinexport.tables.json_files import read_json
from dinserve.bundle.features import Features, Recall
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
    user: Collection[str] = ()
    history_action: HistoryAction | None = None
    user_id: str | None = None

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(NAME_PATTERN, self.name):
            raise ExportError("--name may have up to 64 letters, digits, '.', '-' and '_', and no sign first")
        check_rates(self.negative_rate)

    def given_encoders(self) -> tuple[Mapping[str, Any], Path]:
        """With the folder of the files that they name."""
        if isinstance(self.encoders, Path):
            return read_json(self.encoders, dict[str, Any]), self.encoders.parent
        return self.encoders or {}, Path()

    def given_items(self, features: Features) -> Items | None:
        return read_items(self.items, features, self.item_key, self.items_as_of) if self.items else None

    def given_recall(self, features: Features) -> Recall:
        return recall_of(features, self.history_action, self.user_id, None if self.items else self.item_key)

    def given_checks(self, features: Features, doubts: Sequence[Doubt]) -> list[Original]:
        if self.check is None:
            return []
        title, expected = read_check(self.check, features)
        causes = "; ".join([*(each.setting for each in doubts), "a missing encoder", "`padding` or `keeps`"])
        advice = (
            "Its rows must be as a caller sends them, with lists unpadded. "
            f"If they are, one of these isn't as in training: {causes}."
        )
        return [Original(f"the scores in {title}", expected, advice)]

    def check_user(self, known: Collection[str]) -> None:
        if unknown := [name for name in self.user if name not in known]:
            raise ExportError(f"user names {unknown[0]}, and the model's features are {', '.join(known)}")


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


class Unlike(ExportError):
    """The model isn't one that the importer can rebuild."""


class Built(NamedTuple):
    model: Din
    vocabularies: Vocabularies
    own_features: Features
    """As the framework has them, before any preprocessing."""
    doubts: list[Doubt]


@contextmanager
def _as_the_importer_expects(importer: Importer, kind: type[ExportError] = Unlike) -> Iterator[None]:
    try:
        yield
    except ExportError as error:
        raise kind(str(error)) from None
    except ValidationError as error:
        raise kind(first_problem(error)) from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        # A file can hold any structure at all in place of the framework's.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise kind(f"the model isn't laid out as a {importer.TITLE} DIN is ({cause})") from error


def model_of(importer: Importer, trained: Trained, encoders: Path | Mapping[str, Any] | None = None) -> Built:
    given, folder = Options(encoders=encoders).given_encoders()
    with _as_the_importer_expects(importer):
        imported = importer.load(trained)
    if trained.raw_values and not imported.preprocessing:
        raise ExportError("--raw-values is for FuxiCTR and RecBole, which keep their tokens: give --encoders")
    with _as_the_importer_expects(importer, ExportError):
        own = with_sides(imported.recipe.features, trained.config, lambda setting, _: setting in imported.unsure)
        features, vocabularies = with_preprocessing(own, {**imported.preprocessing, **given}, folder)
        vocabularies |= imported.vocabularies
        features = with_examples(features, vocabularies)
    with _as_the_importer_expects(importer):
        model = build(imported.recipe.model_copy(update={"features": features}), imported.tensors)
    on_trust = [*given, *(imported.preprocessing if "preprocessing" in imported.unsure else ())]
    preprocessed = preprocessed_features(own, on_trust, imported.preprocessing)
    doubts = doubts_about(
        features,
        set(imported.unsure).difference(trained.shown),
        preprocessed,
        partial(facts_about, model, imported.cuts_lists),
    )
    return Built(model, vocabularies, own, doubts)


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
    features = model.features
    lengths = [each.length_name for each in lists_of(features) if each.length_name]
    options.check_user(dict.fromkeys([*features.by_name, *lengths]))
    items, originals = options.given_items(features), [live(own_features)] if live else []
    originals += options.given_checks(with_catalogue(features, items), doubts)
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
        [each.name for each in features.inputs if each.name in options.user],
        model_name=options.name,
        assurance=assurance,
        recall=options.given_recall(features),
    )
