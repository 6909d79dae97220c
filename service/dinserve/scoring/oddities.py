"""Values that are valid, and yet unlike any that the model was trained on."""

import re
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.bundle.features import DenseFeature, Features, Hit, IdFeature
from dinserve.request.parsing import Request
from dinserve.scoring.dense import unscaled
from dinserve.scoring.reply_notes import Notes

_ROUNDING = 1e-6


def _clipped_at(feature: Any) -> NDArray[np.float64] | None:
    """[2, 1 or width]: the raw values past which the model sees no difference."""
    if isinstance(feature, DenseFeature) and feature.scaling and feature.scaling.clip:
        return unscaled(feature.scaling, np.array(feature.scaling.clip)[:, None])
    return None


def _bounds(features: Features, name: str) -> NDArray[np.float64] | None:
    """[2, 1 or width]: what training saw, and as much again on each side, short of a new sign or of being clipped.

    Where training left no record, the range of its clip stands in.
    """
    clip, seen = _clipped_at(features.by_name[name]), features.seen.ranges.get(name)
    if (ends := np.array(seen).T if seen else clip) is None:
        return None
    low, high = ends
    below, above = 2 * low - high, 2 * high - low
    if seen and clip is not None:
        below, above = np.maximum(below, np.minimum(low, clip[0])), np.minimum(above, np.maximum(high, clip[1]))
    if seen:
        below = np.where(low >= 0, below.clip(min=0), below)
    return np.stack([below - _ROUNDING * abs(below), above + _ROUNDING * abs(above)])


class _Numbers:
    def __init__(self, name: str, bounds: NDArray[np.float64], width: int) -> None:
        self._name, self._bounds, self._width = name, bounds, width
        self._low, self._high = float(bounds[0, 0]), float(bounds[1, 0])

    def note(self, request: Request, notes: Notes) -> None:
        column = request.columns[self._name]
        try:
            if not column or (self._width == 1 and self._low <= min(column) and max(column) <= self._high):
                return
        except TypeError:  # It has a null.
            pass
        if self._width > 1:
            column = [each or [None] * self._width for each in column]
        numbers = np.array(column, np.float64).reshape(-1, self._width)
        outside = (numbers < self._bounds[0]) | (numbers > self._bounds[1])
        notes.degrade("out_of_range", self._name, outside.nonzero()[0].tolist())


class _Counts:
    """The keys and the counts of a map of hits."""

    def __init__(self, features: Features, hit: Hit) -> None:
        self._name, key = hit.map, features.by_name[hit.key]
        assert isinstance(key, IdFeature)
        seen = features.seen.maps.get(hit.map)
        self._most = seen and 2 * seen.highest_count
        self._keys = frozenset(seen.keys) if seen and seen.keys else None
        self._strange = None
        if seen:
            self._strange = re.compile(f"[^{re.escape(seen.characters)}]")
        elif key.coding.kind == "vocabulary" and "." not in "".join(map(str, key.coding.examples)):
            self._strange = re.compile(r"\d\.0")  # With no record, this much shows: integers that became floats.

    def note(self, request: Request, notes: Notes) -> None:
        place = 0
        for counts, run in groupby(request.columns[self._name]):
            places = range(place, place := place + len(list(run)))
            if not counts:
                continue
            if self._keys:
                if not self._keys.issuperset(counts):
                    notes.add_unknown(self._name, [key for key in counts if key not in self._keys])
            elif self._strange and self._strange.search("".join(counts)):
                notes.add_unknown(self._name, [key for key in counts if self._strange.search(key)])
            hits = sorted(filter(None, counts.values()))
            if self._most and hits and (hits[0] < 1 or hits[-1] > self._most):
                notes.degrade("out_of_range", self._name, places)


def oddity_checks(features: Features) -> list[_Numbers | _Counts]:
    """Each has a method `note`. A model that knows nothing of its training has none."""
    checks: list[_Numbers | _Counts] = [_Counts(features, hit) for hit in features.hits.values()]
    for each in (*features.sent_inputs, *features.history_features):
        if (bounds := _bounds(features, each.name)) is not None:
            checks.append(_Numbers(each.name, bounds, getattr(each, "width", 1)))
    return checks
