"""The tokenizers and normalisers that FuxiCTR keeps beside a data set's feature map."""

import re
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from dinexport.json_files import read_json
from dinexport.readers.pickles import Inert, origin_of, read_pickle
from dinserve.errors import ExportError
from dinserve.features import Features

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def read_encoders(folder: Path, features: Features) -> dict[str, Any]:
    path = folder / "feature_vocab.json"
    vocabularies = read_json(path, dict[str, dict[str, NonNegativeInt]])
    encoders: dict[str, Any] = {}
    for name in (each.name for each in features.id_features):
        if name not in vocabularies:
            raise ExportError(f"{path} has no vocabulary for {name}")
        rows = {token: row for token, row in vocabularies[name].items() if token not in ("__PAD__", "__OOV__")}
        if all(map(_WHOLE_FLOAT.fullmatch, rows)):  # A column of floats. In a request, 12.0 is the id 12.
            rows |= {token.removesuffix(".0"): row for token, row in rows.items()}
        encoders[name] = {"vocabulary": rows, "unknown_row": vocabularies[name].get("__OOV__")}
    if numeric := [each.name for each in features.inputs if each.kind == "dense" and each.width == 1]:
        processor = read_pickle(folder / "feature_processor.pkl")
        fills = {column["name"]: column.get("fill_na", 0.0) for column in processor.feature_cols}
        for name in numeric:
            normaliser = processor.processor_dict.get(f"{name}::normalizer")
            encoders[name] = {"fill": fills[name]} | (
                {"scaler": _scaler(name, normaliser.normalizer)} if normaliser else {}
            )
    return encoders


def _scaler(name: str, held: Any) -> Inert:
    """It is a scikit-learn scaler, or such a scaler's `transform` method."""
    if isinstance(held, Inert) and held.origin.endswith(".getattr") and held.arguments[1] == "transform":
        held = held.arguments[0]
    if not isinstance(held, Inert) or not origin_of(held).startswith("sklearn."):
        raise ExportError(f"{name} has a normalizer of its own, which is code and can't be reproduced")
    return held
