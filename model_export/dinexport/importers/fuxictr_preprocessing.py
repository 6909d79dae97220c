"""The tokenizers and normalisers that FuxiCTR keeps beside a data set's feature map."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeInt

from dinexport.readers.pickles import Inert, origin_of, read_pickle
from dinexport.tables.json_files import read_json
from dinserve.bundle.features import Features
from dinserve.errors import ExportError

_FLOAT = re.compile(r"-?\d+\.\d+")
_PROCESSOR = "feature_processor.pkl"
_SIDES = {"pre": {"padding": "left", "keeps": "last"}, "post": {"padding": "right", "keeps": "first"}}


class Cut(NamedTuple):
    """How a sequence's tokenizer makes a list of a cell. It cuts on the side that it pads."""

    separator: str
    padding: str

    @property
    def sides(self) -> dict[str, Any]:
        return _SIDES[self.padding]


def read_processor(folder: Path) -> Any:
    """None if the data set has none."""
    return read_pickle(path) if (path := folder / _PROCESSOR).exists() else None


def _tokenizer(processor: Any, name: str, folder: Path) -> Any:
    if tokenizer := processor.processor_dict.get(f"{name}::tokenizer"):
        return tokenizer
    raise ExportError(f"{folder / _PROCESSOR} has no vocabulary for {name}")


def read_cuts(processor: Any, sequences: Iterable[str], folder: Path) -> dict[str, Cut]:
    """Empty unless the processor is there, and it was the processor that encoded the data."""
    if not processor or not getattr(processor, "rebuild_dataset", True):
        return {}
    tokenizers = {name: _tokenizer(processor, name, folder) for name in sequences}
    return {name: Cut(each._splitter or " ", each.padding) for name, each in tokenizers.items()}


def read_preprocessing(folder: Path, features: Features, processor: Any = None) -> dict[str, Any]:
    """The processor's pickle says more than feature_vocab.json, which is enough if there are only ids."""
    numeric = [each.name for each in features.inputs if each.kind == "dense" and each.width == 1]
    if not processor and not numeric:
        return _from_json(folder / "feature_vocab.json", features)
    if not processor:
        raise ExportError(f"can't find {folder / _PROCESSOR}, which says how {numeric[0]} is normalised")
    preprocessing: dict[str, Any] = {}
    columns = {column["name"]: column for column in processor.feature_cols}
    for name in features.by_name:
        if (step := columns[name].get("preprocess")) and not step.startswith("copy_from("):
            raise ExportError(f"{name} has the preprocess {step!r}, which is code and can't be reproduced")
    for name in (each.name for each in features.id_features):
        tokenizer = _tokenizer(processor, name, folder)
        # A sequence is text, so in a shared vocabulary its "7" has another row than an int column's 7.
        kind, is_sequence = columns[name]["dtype"], columns[name]["type"] == "sequence"
        is_text = is_sequence or getattr(kind, "origin", kind) in ("str", "builtins.str")
        rows = {str(token): row for token, row in tokenizer.vocab.items() if isinstance(token, str) == is_text}
        preprocessing[name] = _id_steps(rows | {"__OOV__": tokenizer.vocab["__OOV__"]})
        if not is_text and (fill := columns[name].get("fill_na", 0)) in tokenizer.vocab:
            preprocessing[name]["fill"] = fill
    for name in numeric:
        preprocessing[name] = {"fill": columns[name].get("fill_na", 0.0)}
        if normaliser := processor.processor_dict.get(f"{name}::normalizer"):
            preprocessing[name]["scaler"] = _scaler(name, normaliser.normalizer)
    return preprocessing


def _from_json(path: Path, features: Features) -> dict[str, Any]:
    def check_distinct(pairs: list[tuple[str, Any]]) -> None:
        if len(dict(pairs)) < len(pairs):
            raise ExportError(f"{path} has an id both as a number and as text: put {_PROCESSOR} beside it")

    vocabularies = read_json(path, dict[str, dict[str, NonNegativeInt]])
    json.loads(path.read_bytes(), object_pairs_hook=check_distinct)
    preprocessing = {}
    for each in features.id_features:
        if each.name not in vocabularies:
            raise ExportError(f"{path} has no vocabulary for {each.name}")
        preprocessing[each.name] = _id_steps(vocabularies[each.name])
    return preprocessing


def _id_steps(vocabulary: dict[str, int]) -> dict[str, Any]:
    rows = {token: row for token, row in vocabulary.items() if token not in ("__PAD__", "__OOV__")}
    if all(map(_FLOAT.fullmatch, rows)):  # A column of floats. In a request, 12.0 is the id 12.
        rows |= {token.removesuffix(".0"): row for token, row in rows.items()}
    return {"vocabulary": rows, "unknown_row": vocabulary.get("__OOV__")}


def _scaler(name: str, held: Any) -> Inert:
    """It is a scikit-learn scaler, or such a scaler's `transform` method."""
    if isinstance(held, Inert) and held.origin.endswith(".getattr") and held.arguments[1] == "transform":
        held = held.arguments[0]
    if not isinstance(held, Inert) or not origin_of(held).startswith("sklearn."):
        raise ExportError(f"{name} has a normalizer of its own, which is code and can't be reproduced")
    return held
