"""The inputs that callers don't send, because they follow from those that they do."""

from typing import Any

from dinserve.features import Features, Hit
from dinserve.request import Request
from dinserve.tables import bucket_rows


def lengths_by_candidate(features: Features, request: Request, name: str, null: int | None = 0) -> list[Any]:
    column = request.columns[name]
    lists = column if name in features.columns else [column]
    return [null if ids is None else len(ids) for ids in lists] * (request.count // len(lists))


def derive(features: Features, request: Request) -> None:
    """Adds their columns to the request."""
    for name, of_list in features.lengths_of.items():
        request.columns[name] = lengths_by_candidate(features, request, of_list)
    for name, original in features.copies.items():
        request.columns[name] = request.columns[original]
    for name, hit in features.hits.items():
        request.columns[name] = _hits(hit, request)


def _hits(hit: Hit, request: Request) -> list[Any]:
    maps, keys = request.columns[hit.map], request.columns[hit.key]
    count = max(len(maps), len(keys))
    pairs = zip(maps * (count // len(maps)), keys * (count // len(keys)), strict=True)
    found = [numbers.get(str(key)) if numbers and key is not None else None for numbers, key in pairs]
    return bucket_rows(found, hit.buckets).clip(min=0).tolist() if hit.buckets else [each or 0.0 for each in found]
