"""Turning a table of items into a catalogue, by the same rules for values as a request."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from dinexport.table_file import Column, read_table
from dinserve.catalogue import Entry, storable
from dinserve.errors import ExportError
from dinserve.features import Catalogue, Feature, Features, IdFeature
from dinserve.request_schema import value_schema

_NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_COMMA_FOR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Items(NamedTuple):
    catalogue: Catalogue
    entries: Mapping[int | str, Entry]


def read_items(path: Path, features: Features, key: str | None, as_of_update: int) -> Items:
    """Columns are named after the model's features, in any letter case. Others are left out."""
    if as_of_update < 0:
        raise ExportError("--items-as-of is the number of a live update, and can't be negative")
    expected = {_plain(feature.name) for feature in features.sent_inputs}
    table = read_table(path, lambda name: _plain(name) in expected, "the names of the model's features")
    columns = _match_columns(path, table, features)
    ids = [each for each in features.sent_inputs if each.kind == "id" and each.name in columns]
    queries = [
        each
        for each in features.inputs
        if each.kind == "id" and any(each.name in unit.query for unit in features.attention)
    ]
    if not key and (queries or ids):
        key = max(queries or ids, key=lambda each: features.tables[each.table].rows).name
    if not key or key not in [each.name for each in ids] or len(columns) < 2:
        raise ExportError(
            f"{path} has the columns {', '.join(name for name, _ in table)}; "
            f"expected {key or 'an item id'} and more of {', '.join(each.name for each in features.sent_inputs)}"
        )
    attributes = tuple(name for name in columns if name != key)
    values = {name: _values(path, features.by_name[name], cells, columns[key]) for name, cells in columns.items()}

    entries: dict[int | str, Entry] = {}
    for id_, *entry in zip(values[key], *(values[name] for name in attributes), strict=True):
        if id_ is None:
            if any(value not in (None, []) for value in entry):
                raise ExportError(f"{path} has a row with no {key}: {entry}")
        elif entries.setdefault(str(id_), entry) != entry:
            raise ExportError(f"{path} has different rows for {key} {id_}. If it isn't the item's id, give --item-key")
    if not entries:
        raise ExportError(f"{path} has no items")
    return Items(Catalogue(key=key, attributes=attributes, as_of_update=as_of_update), entries)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _match_columns(path: Path, table: list[Column], features: Features) -> dict[str, list[Any]]:
    columns = {}
    for name in (feature.name for feature in features.sent_inputs):
        matches = [cells for header, cells in table if _plain(header) == _plain(name)]
        if len(matches) > 1:
            raise ExportError(f"{path} has more than one column that may be {name}")
        if matches:
            columns[name] = matches[0]
    return columns


def _values(path: Path, feature: Feature, cells: list[Any], keys: list[Any]) -> list[Any]:
    if feature.kind == "dense" and feature.width == 1:
        cells = _with_decimal_points(cells)
    elif feature.kind == "id" and all(_WHOLE_FLOAT.fullmatch(cell) for cell in cells if isinstance(cell, str) and cell):
        cells = [
            cell.removesuffix(".0") if isinstance(cell, str) else cell for cell in cells
        ]  # As pandas writes integers
    parsed = [_parse(feature, cell) for cell in cells]
    try:
        values = SchemaValidator(core_schema.list_schema(value_schema(feature), fail_fast=True)).validate_python(parsed)
    except ValidationError as error:
        problem = error.errors()[0]
        row = int(problem["loc"][0])
        raise ExportError(f"{path}: {feature.name} of item {keys[row]} is {cells[row]!r}: {problem['msg']}") from None
    if isinstance(feature, IdFeature) and feature.coding.kind == "rows" and storable(values) != values:
        raise ExportError(f"{path}: {feature.name} has a row number that needs more than 64 bits")
    return list(storable(values))


def _with_decimal_points(cells: list[Any]) -> list[Any]:
    """Commas become points if they can't be separating thousands. Otherwise they stay, and are refused."""
    texts = [cell.strip() for cell in cells if isinstance(cell, str)]
    commas = [text for text in texts if "," in text]
    if any("." in text for text in texts) or not all(map(_DECIMAL_COMMA.fullmatch, commas)):
        return cells
    if all(map(_COMMA_FOR_THOUSANDS.fullmatch, commas)):
        return cells
    return [cell.replace(",", ".") if isinstance(cell, str) else cell for cell in cells]


def _parse(feature: Feature, cell: Any) -> Any:
    """What can't be read is passed on, for validation to refuse."""
    if feature.kind == "id" or (feature.kind == "dense" and feature.width == 1):
        return _parse_one(feature, cell)
    if cell == "" and feature.kind == "dense":
        return None
    if isinstance(cell, str):
        takes_text = feature.kind == "multi_id" and feature.coding.kind != "rows"
        try:
            cell = (
                json.loads(cell)
                if cell.lstrip().startswith("[")
                else re.split(r"\|" if takes_text else r"[|,;\s]", cell)
            )
        except ValueError:
            return cell
    return [_parse_one(feature, each) for each in cell if each != ""] if isinstance(cell, list | tuple) else cell


def _parse_one(feature: Feature, cell: Any) -> Any:
    if isinstance(cell, Decimal):
        return int(cell) if cell == cell.to_integral_value() else float(cell)
    if isinstance(cell, float) and cell != cell:
        return None
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if isinstance(feature, IdFeature) and feature.coding.kind != "rows":
        return text or None
    if not text or text.casefold() in _NO_NUMBER:
        return None
    if isinstance(feature, IdFeature):
        return text.removesuffix(".0")
    try:
        return float(text)
    except ValueError:
        return text
