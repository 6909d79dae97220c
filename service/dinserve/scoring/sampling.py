"""Made-up requests that fit a model: for examples, warm-up, probes and load tests."""

from typing import Any

import numpy as np

from dinserve.arrays import Ints
from dinserve.bundle.features import DenseFeature, Feature, Features, IdFeature, MultiIdFeature, Times, WeightsFeature
from dinserve.scoring.dense import raw_values

_LIST_LENGTH = 5
_NOW, _MONTH = 1_800_000_000, 30 * 86_400
_LISTS = MultiIdFeature | WeightsFeature


class RequestSampler:
    """Ids are popular by Zipf's law, scattered over their table, and never row 0 where there is another.

    Where the model doesn't record which features are the user's, those are taken to be the single ids that are in no
    attention query or catalogue.
    """

    def __init__(self, features: Features, seed: int | None = 0) -> None:
        self._features = features
        self._random = np.random.default_rng(seed)
        queries = {name for unit in features.attention for name in unit.query}
        self._user_side = {each.name for each in features.inputs if each.kind == "id" and queries} - queries
        self._user_side -= {hit.key for hit in features.hits.values()}
        self._user_side |= {hit.map for hit in features.hits.values()}
        if features.user:
            self._user_side = {*features.user, *(hit.map for hit in features.hits.values())}
        if features.catalogue:
            self._user_side -= {features.catalogue.key, *features.catalogue.attributes}

    def request(self, candidates: int, history: int) -> dict[str, Any]:
        """Histories have `history` entries, or the model's maximum if that is less."""
        body: dict[str, Any] = {"user": {}, "history": {}, "candidates": {}}
        lengths = {each.name: min(history, one.max_length) for one in self._features.histories for each in one.features}
        limits = {each.name: each.max_length for each in self._features.inputs if isinstance(each, _LISTS)}
        for group in self._features.equally_long:
            shared = min((limits | lengths)[name] for name in group)
            for one in self._features.histories:
                if any(each.name in group for each in one.features):
                    lengths |= {each.name: shared for each in one.features}
            lengths |= dict.fromkeys(group, shared)
        for feature in self._features.history_features:
            body["history"][feature.name] = self._ids(feature, lengths[feature.name])
        for one in self._features.histories:
            for numbers in one.numbers:
                body["history"][numbers.name] = self._values(numbers, lengths[one.features[0].name], None)
            if one.times:
                ages = self._ages(one.times, lengths[one.features[0].name])
                body["history"][one.times.name], body["now"] = (_NOW - ages).tolist(), _NOW
        for each in self._features.sent_inputs:
            if each.name in self._user_side:
                body["user"][each.name] = self._values(each, 1, lengths.get(each.name))[0]
            else:
                body["candidates"][each.name] = self._values(each, candidates, lengths.get(each.name))
        return body

    def _ages(self, times: Times, count: int) -> Ints:
        """In seconds, oldest first. Where there are sessions, about every fourth entry begins one."""
        if times.sessions:
            return self._random.integers(int(times.sessions.pause * 4 / 3) + 1, size=count).cumsum()[::-1]
        return np.sort(self._random.integers(_MONTH, size=count))[::-1]

    def _values(self, feature: Feature, count: int, length: int | None) -> list[Any]:
        if isinstance(feature, DenseFeature) and feature.whole:  # Such as a flag or a mask, which 0 and 1 always suit
            numbers = self._random.integers(2, size=(count, feature.width))
            return list((numbers if feature.width > 1 else numbers[:, 0]).tolist())
        if isinstance(feature, DenseFeature):
            return raw_values(feature, self._random.random((count, feature.width)).round(3))
        if feature.kind == "weights":
            return list(self._random.random((count, length or 0)).round(3).tolist())
        if feature.kind == "map":
            keys = [self._features.by_name[hit.key] for hit in self._features.hits.values() if hit.map == feature.name]
            ids = [id_ for key in keys for id_ in self._values(key, _LIST_LENGTH, None)]
            return [{str(id_): int(self._random.integers(1, 9)) for id_ in ids}] * count
        if isinstance(feature, MultiIdFeature):
            drawn = self._random.integers(1, min(feature.max_length, _LIST_LENGTH) + 1, count).tolist()
            return [self._ids(feature, each if length is None else length) for each in drawn]
        return self._ids(feature, count)

    def _ids(self, feature: IdFeature, count: int) -> list[Any]:
        """No id comes twice if the table is large enough for that to be likely of real items."""
        if feature.coding.kind == "buckets":
            return list(self._random.choice(feature.coding.boundaries or (0.0,), count).tolist())
        examples = feature.coding.examples if feature.coding.kind == "vocabulary" else ()
        rows = self._features.tables[feature.table].rows
        population = len(examples) or max(rows - 1, 1)
        ranks = self._zipf(population, count)
        if population >= 100 * count:
            while len(ranks := list(dict.fromkeys(ranks))) < count:
                ranks += self._zipf(population, count - len(ranks))
        if examples:
            return [examples[rank] for rank in ranks]
        return [min(rank * 2_654_435_761 % population + 1, rows - 1) for rank in ranks]  # A prime scatters them.

    def _zipf(self, population: int, count: int) -> list[int]:
        return list(((population + 1.0) ** self._random.random(count) - 1).astype(np.int64).tolist())


def example_request(features: Features) -> dict[str, Any]:
    return RequestSampler(features).request(candidates=3, history=4)
