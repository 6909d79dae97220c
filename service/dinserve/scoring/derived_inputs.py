"""The inputs that callers don't send, because they follow from those that they do."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.bundle.features import Features, Hit
from dinserve.errors import InvalidRequest, field_path
from dinserve.request.parsing import Request
from dinserve.rows.tables import bucket_rows


def _lengths(features: Features, request: Request, name: str, null: int | None = 0) -> list[Any]:
    """Of each candidate's list, or of the one that they share."""
    column = request.columns[name]
    return [null if ids is None else len(ids) for ids in (column if name in features.spans else [column])]


def lengths_by_candidate(features: Features, request: Request, name: str) -> list[int]:
    lengths = _lengths(features, request, name)
    return lengths * (request.count // len(lengths))


def check_same_length(features: Features, request: Request, group: tuple[str, ...]) -> None:
    """A null list is degraded, and needn't match."""
    lengths = [_lengths(features, request, name, null=None) for name in group]
    count = max(map(len, lengths))
    for position, each in enumerate(zip(*(each * (count // len(each)) for each in lengths), strict=True)):
        if len(set(each) - {None}) > 1:
            got = ", ".join(str(length if length is not None else "null") for length in each)
            message = f"{', '.join(group)} share a length; expected as many values in each, got {got}"
            raise InvalidRequest(message, field_path("candidates", request.first + position))


def derive(features: Features, request: Request) -> None:
    """Adds their columns to the request. Long lists are cut here, since the catalogue's may be long too."""
    if features.cut_lists:
        _cut_lists(features, request)
    for name, null_id in features.null_ids.items():
        request.columns[name] = [null_id if each is None else each for each in request.columns[name]]
    for name, of_list in features.lengths_of.items():
        request.columns[name] = _lengths(features, request, of_list)
    for name, original in features.copies.items():
        request.columns[name] = request.columns[original]
    for name, hit in features.hits.items():
        request.columns[name] = hit_inputs(hit, np.array(hit_counts(hit, request), np.float64)).tolist()


def _cut_lists(features: Features, request: Request) -> None:
    cut: dict[str, list[Any]] = {}
    for feature in features.cut_lists:
        assert feature.keeps
        names = (feature.name, feature.weighted_by) if feature.weighted_by else (feature.name,)
        if any(max(map(len, filter(None, request.columns[name])), default=0) > feature.max_length for name in names):
            check_same_length(features, request, names)
            kept = feature.kept_part
            cut |= {name: [each and each[kept] for each in request.columns[name]] for name in names}
    request.columns |= cut


def hit_counts(hit: Hit, request: Request) -> list[float]:
    maps, keys = request.columns[hit.map], request.columns[hit.key]
    count = max(len(maps), len(keys))
    pairs = zip(maps * (count // len(maps)), keys * (count // len(keys)), strict=True)
    return [counts.get(str(key), 0.0) if counts and key is not None else 0.0 for counts, key in pairs]


def hit_inputs(hit: Hit, counts: NDArray[Any]) -> NDArray[Any]:
    """For the model, in training as in serving: the counts themselves, or their rows. A miss has a count of 0."""
    return bucket_rows(counts, hit.buckets) * (counts > 0) if hit.buckets else counts
