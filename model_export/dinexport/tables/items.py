"""Turning a table of items into a catalogue, by the same rules for values as a request."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from pydantic import ValidationError
from pydantic_core import SchemaValidator, core_schema

from dinexport.tables.request_values import request_values
from dinexport.tables.table_file import about, parts_of, read_table
from dinserve.bundle.features import Catalogue, Features, IdFeature
from dinserve.errors import ExportError, TableError
from dinserve.request.schema import value_schema
from dinserve.rows.catalogue import Entry, storable

_YEAR_2000 = 946_684_800


class Items(NamedTuple):
    catalogue: Catalogue
    entries: Mapping[int | str, Entry]
    time: datetime | None = None
    """When their file was last written. A live update that is later wins over it."""


def written_at(path: Path) -> datetime:
    """Of the newest part. Reproducible builds date files in 1970 or 1980, and then their arrival here counts."""
    parts = map(Path.stat, parts_of(path))
    return datetime.fromtimestamp(
        max(each.st_mtime if each.st_mtime > _YEAR_2000 else each.st_ctime for each in parts), UTC
    )


def read_items(path: Path, features: Features, key: str | None, as_of_update: int) -> Items:
    """Columns are named after the model's features, in any letter case. Others are left out."""
    if as_of_update < 0:
        raise ExportError("--items-as-of is the number of a live update, and can't be negative")
    time = written_at(path)
    columns = read_table(path, (), [feature.name for feature in features.sent_inputs]).to_dict()
    ids = [each for each in features.sent_inputs if each.kind == "id" and each.name in columns]
    queried = {name for unit in features.attention for name in unit.query}
    queries = [each for each in features.inputs if each.kind == "id" and each.name in queried]
    if not key and (queries or ids):
        key = max(queries or ids, key=lambda each: features.tables[each.table].rows).name
    if not key or key not in [each.name for each in ids] or len(columns) < 2:
        raise ExportError(
            f"{path} has the columns {', '.join(columns)}; "
            f"expected {key or 'an item id'} and more of {', '.join(each.name for each in features.sent_inputs)}"
        )
    attributes = tuple(each.name for each in features.sent_inputs if each.name in columns and each.name != key)
    values = {name: _values(path, features, cells) for name, cells in columns.items()}

    entries: dict[int | str, Entry] = {}
    for id_, *entry in zip(values[key], *(values[name] for name in attributes), strict=True):
        if id_ is None:
            if any(value not in (None, []) for value in entry):
                raise ExportError(f"{path} has a row with no {key}: {entry}")
        elif entries.setdefault(str(id_), entry) != entry:
            raise ExportError(f"{path} has different rows for {key} {id_}. If it isn't the item's id, give --item-key")
    if not entries:
        raise ExportError(f"{path} has no items")
    return Items(Catalogue(key=key, attributes=attributes, as_of_update=as_of_update), entries, time)


def _values(path: Path, features: Features, cells: pl.Series) -> list[Any]:
    feature = features.by_name[cells.name]
    try:
        with about(path):
            parsed = request_values(features, cells.name, cells)
        values = SchemaValidator(core_schema.list_schema(value_schema(feature), fail_fast=True)).validate_python(parsed)
    except ValidationError as error:
        problem = error.errors()[0]
        row = int(problem["loc"][0])
        raise TableError(f"{path}: {feature.name} is {cells[row]!r} in row {row + 1}: {problem['msg']}") from None
    if isinstance(feature, IdFeature) and feature.coding.kind == "rows" and storable(values) != values:
        raise ExportError(f"{path}: {feature.name} has a row number that needs more than 64 bits")
    return list(storable(values))
