"""A table's column as the values that a request would hold for a feature."""

import json
import re
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import polars as pl

from dinexport.tables.cells import as_ids, as_lists, as_numbers, read_listed, refuse, without_null_words
from dinserve.bundle.features import Feature, Features, IdFeature, MultiIdFeature


def _singles(feature: Feature | None, cells: pl.Series) -> list[Any]:
    if not isinstance(feature, IdFeature) or feature.coding.kind == "buckets":
        return as_numbers(cells).to_list()
    if feature.coding.kind == "rows" and cells.dtype == pl.String:
        cells = without_null_words(cells).str.strip_suffix(".0")
    examples = feature.coding.examples if feature.coding.kind == "vocabulary" else ()
    if cells.dtype == pl.String and any(re.fullmatch(r"-?\d+\.\d+", str(each)) for each in examples):
        return cells.to_list()  # Among ids such as versions, 2.0 isn't 2.
    return as_ids(cells).to_list()


def _separator(features: Features, name: str) -> str | None:
    """A list's weights, and a history's times and numbers, are written as its ids are."""
    ids = [each.name for each in features.inputs if isinstance(each, MultiIdFeature) and each.weighted_by == name]
    ids += [
        one.name
        for each in features.histories
        if name in each.list_names[len(each.features) :]
        for one in each.features
    ]
    return next(filter(None, map(features.separators.get, (name, *ids))), None)


def list_values(features: Features, name: str, cells: pl.Series) -> list[Any]:
    """A list in each row, for a feature or for a history's times."""
    feature = features.by_name.get(name)
    takes_text = isinstance(feature, IdFeature) and feature.coding.kind in ("vocabulary", "hash")
    lists = as_lists(cells, _separator(features, name) or "|", *("" if takes_text else "|,; "))
    values, lengths = read_listed(lists, partial(_singles, feature))
    remaining = iter(values)
    return [
        None if null else list(islice(remaining, length)) for length, null in zip(lengths, lists.is_null(), strict=True)
    ]


def _map(cell: Any) -> dict[str, Any] | None:
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(parsed := json.loads(cell or "{}") or {}, dict):
            return parsed
    return None


def request_values(features: Features, name: str, cells: pl.Series) -> list[Any]:
    feature = features.by_name[name]
    if feature.kind == "id" or (feature.kind == "dense" and feature.width == 1):
        return _singles(feature, cells)
    if feature.kind == "map":
        maps = list(map(_map, cells))
        refuse(cells, pl.Series([each is None for each in maps], dtype=pl.Boolean), "a JSON object")
        return maps
    lists = list_values(features, name, cells)
    return [each or None for each in lists] if feature.kind == "dense" else lists
