"""Values that are valid, and yet unlike any that the model was trained on."""

import re
from collections.abc import Iterable
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dinserve.bundle.features import DenseFeature, Features, Hit, IdFeature
from dinserve.request.pacing import STEP_VALUES, pause
from dinserve.request.parsing import Request
from dinserve.scoring.dense import unscaled
from dinserve.scoring.reply_notes import Notes

_ROUNDING = 1e-6
_KEYS_IN_A_STEP = STEP_VALUES // 4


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


class MapCheck:
    """The keys and the counts of a map of hits."""

    def __init__(self, features: Features, hit: Hit) -> None:
        self.name, key = hit.map, features.by_name[hit.key]
        assert isinstance(key, IdFeature)
        seen = features.seen.maps.get(hit.map)
        self._most = seen and 2 * seen.highest_count
        self._keys = frozenset(seen.keys) if seen and seen.keys else None
        self._strange = None
        if seen:
            self._strange = re.compile(f"[^{re.escape(seen.characters)}]")
        elif key.coding.kind == "vocabulary" and "." not in "".join(map(str, key.coding.examples)):
            self._strange = re.compile(r"\d\.0")  # With no record, this much shows: integers that became floats.

    async def note(self, request: Request, notes: Notes) -> None:
        place, odd = 0, list[int]()
        for counts, run in groupby(request.columns[self.name]):
            places = range(place, place := place + len(list(run)))
            for step in _steps(counts) if counts else ():
                self._note_keys(step, notes)
                hits = sorted(filter(None, step.values()))
                if self._most and hits and (hits[0] < 1 or hits[-1] > self._most):
                    odd += places
                await pause()
        if odd:
            notes.degrade("out_of_range", self.name, odd)

    def _note_keys(self, counts: dict[str, float], notes: Notes) -> None:
        if self._keys:
            if not self._keys.issuperset(counts):
                notes.add_unknown(self.name, [key for key in counts if key not in self._keys])
        elif self._strange and self._strange.search("".join(counts)):
            notes.add_unknown(self.name, [key for key in counts if self._strange.search(key)])


def _steps(counts: dict[str, float]) -> Iterable[dict[str, float]]:
    if len(counts) <= _KEYS_IN_A_STEP:
        return (counts,)
    items = iter(counts.items())
    return iter(lambda: dict(islice(items, _KEYS_IN_A_STEP)), {})


def range_checks(features: Features) -> list[_Numbers]:
    """Each has a method `note`. A model that knows nothing of its training has none."""
    checks = []
    for each in (*features.sent_inputs, *features.history_lists):
        if (bounds := _bounds(features, each.name)) is not None:
            checks.append(_Numbers(each.name, bounds, getattr(each, "width", 1)))
    return checks
