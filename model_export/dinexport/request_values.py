"""A table's column as the values that a request would hold for a feature."""

import json
import re
from itertools import islice
from typing import Any

import polars as pl

from dinexport.cells import as_ids, as_lists, as_numbers, flattened, without_null_words
from dinserve.errors import TableError
from dinserve.features import Feature, IdFeature


def _singles(feature: Feature | None, cells: pl.Series) -> list[Any]:
    if not isinstance(feature, IdFeature) or feature.coding.kind == "buckets":
        return as_numbers(cells).to_list()
    if feature.coding.kind == "rows" and cells.dtype == pl.String:
        cells = without_null_words(cells).str.strip_suffix(".0")
    examples = feature.coding.examples if feature.coding.kind == "vocabulary" else ()
    if cells.dtype == pl.String and any(re.fullmatch(r"-?\d+\.\d+", str(each)) for each in examples):
        return cells.to_list()  # Among ids such as versions, 2.0 isn't 2.
    return as_ids(cells).to_list()


def list_values(feature: Feature | None, cells: pl.Series) -> list[Any]:
    """A list in each row. Without a feature, they are numbers."""
    takes_text = isinstance(feature, IdFeature) and feature.coding.kind in ("vocabulary", "hash")
    lists = as_lists(cells, *("|" if takes_text else "|,; "))
    values, lengths = flattened(lists)
    remaining = iter(_singles(feature, values))
    return [
        None if null else list(islice(remaining, length)) for length, null in zip(lengths, lists.is_null(), strict=True)
    ]


def request_values(feature: Feature, cells: pl.Series) -> list[Any]:
    if feature.kind == "id" or (feature.kind == "dense" and feature.width == 1):
        return _singles(feature, cells)
    if feature.kind == "map":
        try:
            return [json.loads(cell or "{}") for cell in cells]
        except (ValueError, TypeError):
            raise TableError(f"{cells.name} has a cell that isn't a JSON object") from None
    lists = list_values(feature, cells)
    return [each or None for each in lists] if feature.kind == "dense" else lists
