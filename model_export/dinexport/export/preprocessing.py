"""The user's own id mappings and scalers, which move into the bundle so that callers can send raw values."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import FiniteFloat, NonNegativeInt, ValidationError

from dinexport.readers.pickles import class_name, origin_of
from dinexport.tables.cells import as_ids
from dinexport.tables.json_files import read_json
from dinexport.tables.table_file import read_table
from dinserve.bundle.features import DenseFeature, Features, Frozen, IdFeature, Scaling, Vocabulary
from dinserve.errors import ExportError, first_problem
from dinserve.scoring.dense import unscaled

Rows = Mapping[int | str, int]
_EXAMPLES = 20
_DEVIATIONS = 6  # A StandardScaler keeps no extremes, and so many on each side of its mean stand in.
_NULL = "\0null"  # Stands for null in a vocabulary, as no real id would.


class _IdSteps(Frozen):
    vocabulary: Any
    first_row: NonNegativeInt | None = None
    unknown_row: NonNegativeInt | None = None
    fill: Any = None


class _NumberSteps(Frozen):
    scaler: Any = None
    log: Any = None
    subtract: Any = None
    divide: Any = None
    clip: Any = None
    fill: FiniteFloat | None = None


def with_preprocessing(
    features: Features, preprocessing: Mapping[str, Any], folder: Path
) -> tuple[Features, dict[str, Rows]]:
    """Also the vocabularies by name. One serves every feature of its table that has none of its own."""
    changes: dict[str, dict[str, Any]] = {}
    tables, vocabularies, ranges = dict(features.tables), dict[str, Rows](), dict(features.seen.ranges)
    for name, given in preprocessing.items():
        feature = features.by_name.get(name)
        try:
            if isinstance(feature, DenseFeature) and name not in features.lengths_of:
                settings = given if isinstance(given, Mapping) else {"scaler": given}
                changes[name] = _number_settings(feature, numbers := _NumberSteps.model_validate(settings))
                ranges |= _fitted_range(feature, numbers)
            elif isinstance(feature, IdFeature) and feature.coding.kind == "rows":
                is_settings = isinstance(given, Mapping) and not isinstance(
                    given.get("vocabulary", 0), int | np.integer
                )
                steps = _IdSteps.model_validate(given if is_settings else {"vocabulary": given})
                rows, unknown_row = _rows(steps, folder), steps.unknown_row
                if feature.coding.through_float32 and tables[feature.table].rows > 2**24:
                    rows = {token: int(np.float32(row)) for token, row in rows.items()}
                shared = next((other for other, known in vocabularies.items() if known == rows), name)
                vocabularies[shared] = rows
                for each in preprocessed_features(features, [name], [*preprocessing, *changes]):
                    changes[each] = {"coding": Vocabulary(name=shared, null_id=_null_id(steps, rows))}
                if unknown_row is not None:
                    tables[feature.table] = tables[feature.table].model_copy(update={"unknown_row": unknown_row})
            else:
                raise ExportError("the model has no such feature that takes numbers or row numbers")
        except (ExportError, ValidationError) as error:
            cause = first_problem(error) if isinstance(error, ValidationError) else error
            raise ExportError(f"the encoder of {name}: {cause}") from None
    seen = features.seen.model_copy(update={"ranges": ranges})
    return _changed(features.model_copy(update={"tables": tables, "seen": seen}), changes), vocabularies


def preprocessed_features(features: Features, names: Collection[str], others: Collection[str]) -> list[str]:
    """These, and those that follow their vocabularies by sharing a table. `others` have preprocessing of their own."""
    tables = {each.table for each in features.id_features if each.name in names}
    following = [
        each.name
        for each in features.id_features
        if each.table in tables and each.coding.kind == "rows" and each.name not in (*others, *features.lengths_of)
    ]
    return list(dict.fromkeys([*names, *following]))


def with_examples(features: Features, vocabularies: Mapping[str, Rows]) -> Features:
    """Also checks that each vocabulary fits its table."""
    changes = {}
    for each in features.id_features:
        if each.coding.kind == "vocabulary":
            rows, size = vocabularies[each.coding.name], features.tables[each.table].rows
            if not rows or min(rows.values()) < 0 or max(rows.values()) >= size:
                given = f"rows {min(rows.values())} to {max(rows.values())}" if rows else "no ids"
                raise ExportError(f"the vocabulary of {each.name} has {given}, and its table has rows 0 to {size - 1}")
            tokens = [token for token, row in rows.items() if row and token != _NULL] or list(rows)
            examples = tuple(tokens[:: -(-len(tokens) // _EXAMPLES)])
            changes[each.name] = {"coding": each.coding.model_copy(update={"examples": examples})}
    return _changed(features, changes)


def _changed(features: Features, changes: Mapping[str, dict[str, Any]]) -> Features:
    described = features.model_dump()
    for each in (
        *described["inputs"],
        *(one for it in described["histories"] for one in (*it["features"], *it["numbers"])),
    ):
        each |= changes.get(each["name"], {})
    return Features.model_validate(described)


def is_null(value: Any) -> bool:
    """None, NaN, or one of pandas's own."""
    is_nan = isinstance(value, float | np.floating) and bool(np.isnan(value))
    return value is None or is_nan or class_name(value) in ("NAType", "NaTType")


def _null_id(steps: _IdSteps, rows: Rows) -> str | None:
    """A LabelEncoder that was fitted on a column with gaps has a trained row for them, as "nan" if it was made text."""
    if steps.fill is None:
        return next((each for each in (_NULL, "nan") if each in rows), None)
    if _token(steps.fill) not in rows:
        raise ExportError(f"fill is {steps.fill!r}, which isn't in the vocabulary")
    return _token(steps.fill)


def _token(given: Any) -> str:
    """The id's text, as a request would spell it."""
    if isinstance(given, float | np.floating) and given.is_integer():
        return str(int(given))
    return given.decode() if isinstance(given, bytes) else str(given)


def _rows(steps: _IdSteps, folder: Path) -> dict[int | str, int]:
    given = getattr(steps.vocabulary, "classes_", steps.vocabulary)
    if isinstance(given, str | Path):
        given = _read_vocabulary(folder / given)
    pairs: Iterable[tuple[Any, Any]]
    if hasattr(given, "items"):
        if steps.first_row is not None:
            raise ExportError("first_row is for a list of ids, and this vocabulary gives its own rows")
        pairs = given.items()
    elif not isinstance(given, list | tuple | np.ndarray) and not hasattr(given, "tolist"):
        raise ExportError(f"expected a file, a mapping, a list or a LabelEncoder, got {origin_of(given)}")
    elif steps.first_row is None:
        raise ExportError("a list of ids needs first_row: 1 if you added 1 to keep row 0 for padding, and otherwise 0")
    else:
        pairs = ((token, row) for row, token in enumerate(given, steps.first_row))
    rows: dict[int | str, int] = {}
    for token, row in pairs:
        if not (number := _token(row).strip().removesuffix(".0")).isdecimal():
            raise ExportError(f"the row of {token!r} is {row!r}, and not a whole number")
        if rows.setdefault(_NULL if is_null(token) else _token(token), int(number)) != int(number):
            raise ExportError(f"the id {token!r} has two rows")
    return rows


class _Pairs(list[tuple[Any, Any]]):
    """A mapping that may repeat a key."""

    def items(self) -> "_Pairs":
        return self


def _read_vocabulary(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return read_json(path, Any)
    if path.suffix.lower() == ".txt":
        try:
            lines = path.read_text("utf-8-sig").rstrip("\n").split("\n")
        except UnicodeDecodeError:
            raise ExportError(f"can't read {path}: save it as UTF-8") from None
        if "" in lines:
            raise ExportError(
                f"{path} line {lines.index('') + 1} is empty, so the rows of the ids after it are in doubt"
            )
        return lines
    table = read_table(path, ("id", "row"))
    return _Pairs(zip(as_ids(table["id"]), table["row"], strict=True))


def _number_settings(feature: DenseFeature, steps: _NumberSteps) -> dict[str, Any]:
    settings = steps.model_dump(exclude={"scaler", "fill"}, exclude_none=True)
    if steps.scaler is not None:
        if settings.keys() - {"log"}:
            raise ExportError("give a scaler or its numbers, and not both")
        settings |= _scaler_settings(feature, steps.scaler)
    for key in settings.keys() & {"subtract", "divide"}:
        settings[key] = np.ravel(settings[key]).tolist()
    fill = feature.fill if steps.fill is None else steps.fill
    return {"scaling": Scaling.model_validate(settings) if settings else None, "fill": fill}


def _columns(feature: DenseFeature, scaler: Any) -> list[int] | slice:
    """A scaler may have been fitted on a table with more."""
    names = np.asarray(getattr(scaler, "feature_names_in_", [])).tolist()
    return [names.index(feature.name)] if feature.name in names and feature.width == 1 else slice(None)


def _fitted_range(feature: DenseFeature, steps: _NumberSteps) -> dict[str, Any]:
    """The raw values that its scaler saw, by the feature's name, if the scaler can tell."""
    stored = {key: getattr(steps.scaler, key, None) for key in ("data_min_", "data_max_", "max_abs_", "mean_", "var_")}
    match {name: np.asarray(each).astype(float) for name, each in stored.items() if each is not None}:
        case {"data_min_": low, "data_max_": high}:
            ends = low, high
        case {"max_abs_": high}:
            ends = -high, high
        case {"mean_": mean, "var_": variance}:
            ends = mean - _DEVIATIONS * variance**0.5, mean + _DEVIATIONS * variance**0.5
        case _:
            return {}
    with np.errstate(over="ignore"):
        raw = unscaled(Scaling(log=steps.log), np.array(ends)[:, _columns(feature, steps.scaler)])
    return {feature.name: tuple(map(tuple, raw.T.tolist()))} if np.isfinite(raw).all() else {}


def _scaler_settings(feature: DenseFeature, scaler: Any) -> dict[str, Any]:
    """Of a fitted scikit-learn scaler."""
    columns = _columns(feature, scaler)

    def fitted(attribute: str, default: float, used: bool = True) -> Any:
        values = getattr(scaler, attribute)
        return np.asarray(values).astype(float)[columns] if used and values is not None else np.array([default])

    match class_name(scaler) if origin_of(scaler).startswith("sklearn.") and hasattr(scaler, "scale_") else None:
        case "StandardScaler":
            settings = {
                "subtract": fitted("mean_", 0, scaler.with_mean),
                "divide": fitted("scale_", 1, scaler.with_std),
            }
        case "RobustScaler":
            settings = {"subtract": fitted("center_", 0), "divide": fitted("scale_", 1)}
        case "MaxAbsScaler":
            settings = {"divide": fitted("scale_", 1), "clip": (-1, 1) if getattr(scaler, "clip", False) else None}
        case "MinMaxScaler":
            scale = fitted("scale_", 1)
            clip = scaler.feature_range if getattr(scaler, "clip", False) else None
            settings = {"subtract": -fitted("min_", 0) / scale, "divide": 1 / scale, "clip": clip}
        case _:
            raise ExportError(f"expected a fitted Standard, MinMax, MaxAbs or Robust scaler, got {origin_of(scaler)}")
    count = getattr(scaler, "n_features_in_", feature.width)
    if isinstance(columns, slice) and count not in (1, feature.width):
        raise ExportError(f"the scaler was fitted on {count} columns, and none of them is named {feature.name}")
    return settings
