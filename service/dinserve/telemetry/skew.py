"""Counting a sample of one version's requests in the bins of its training summary.

Only counts leave a worker, so sums over workers and replicas are exact. The rules in deploy/prometheus make distances.
"""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from dinserve.bundle.features import Features, IdFeature, MultiIdFeature
from dinserve.bundle.summary import Distribution, Histogram, Summary
from dinserve.request.parsing import Request
from dinserve.scoring.assembly import ids_of
from dinserve.scoring.derived_inputs import hit_counts
from dinserve.telemetry.metrics import Series
from dinserve.telemetry.skew_bins import Bins, IdBins, NumberBins

_USERS_BETWEEN = 100  # So that nobody is more than 1% of a sample
_MOST_ENTRIES = 100  # Of one list

type Read = Callable[[Request], Sequence[Any]]
"""The values of a request that has one candidate."""


class _Measure:
    """One distribution of the summary's, and the counts since the last report."""

    def __init__(self, name: str, aspect: str, bins: Bins, read: Read, is_shared: bool, entries: float = 1) -> None:
        """`entries` is the length of a list that weighs as much as a whole request. No list weighs more."""
        self.name, self._aspect, self._bins, self._read, self._entries = name, aspect, bins, read, max(entries, 1)
        self._counts = {source: np.zeros(len(bins.names)) for source in ("any", "best")[: 1 if is_shared else 2]}
        self._packs = [
            (judged, ",".join(compress(bins.names, chosen)), np.flatnonzero(chosen))
            for judged, chosen in (("yes", bins.judged), ("no", ~bins.judged))
            if chosen.any()
        ]

    def count(self, candidates: Sequence[Request], unknown: Collection[Any]) -> None:
        """`candidates` are a random one and the best, or just one that is both."""
        gain: Any = 0
        for place, counts in enumerate(self._counts.values()):
            if place < len(candidates):
                values = self._read(candidates[place])
                drawn = values[:: len(values) // _MOST_ENTRIES + 1]
                weight = min(len(values) / self._entries, 1)
                gain = self._bins.count(drawn, unknown) * (weight / len(drawn)) if weight else 0
            counts += gain

    def drain(self, version: str) -> Iterator[tuple[Series, list[float]]]:
        for source, counts in (("summary", self._bins.expected * self._counts["any"].sum()), *self._counts.items()):
            for judged, names, places in self._packs:
                yield ("skew_samples", version, self.name, self._aspect, source, judged, names), counts[places].tolist()
            counts.fill(0)


def _as_numbers(histograms: Sequence[Histogram | None]) -> list[Distribution]:
    return [Distribution(numbers=each) for each in histograms if each]


def _ages(name: str, request: Request) -> Any:
    return (request.now or 0) - np.array(request.columns[name], np.float64)


def _column(name: str, request: Request) -> list[Any]:
    return request.columns[name]


def _length(read: Read, request: Request) -> list[int]:
    return [len(read(request))]


def _score_column(place: int) -> str:
    return f"scores[{place}]"


def _measures(features: Features, summary: Summary) -> Iterator[_Measure]:
    periods = [each for each in (summary.training, summary.test) if each]
    hits = {hit.map: hit for hit in features.hits.values()}
    history_of = {name: history for history in features.histories for name in history.list_names}
    for name, training in summary.training.features.items():
        known = [each.features[name] for each in periods]
        feature, history = features.by_name.get(name), history_of.get(name)
        read: Read = partial(ids_of, feature) if isinstance(feature, MultiIdFeature) else partial(_column, name)
        bins: Bins
        if name in hits:
            bins, read = NumberBins(known, grows=True), partial(hit_counts, hits[name])
        elif history and not feature:
            bins, read = NumberBins(known, grows=True), partial(_ages, name)
        elif isinstance(feature, IdFeature) and feature.coding.kind != "buckets":
            bins = IdBins(known)
        elif feature:
            bins = NumberBins(known)
        else:
            continue
        lengths = summary.training.features[history.features[0].name].lengths if history else training.lengths
        yield _Measure(name, "values", bins, read, bool(history), lengths.quantile(0.9) if lengths else 1)
        if training.lengths and (not history or name == history.features[0].name):
            bins = NumberBins(_as_numbers([each.lengths for each in known]), grows=bool(history))
            yield _Measure(name, "lengths", bins, partial(_length, read), bool(history))
    for place, name in enumerate(features.output_names or ["score"]):
        if place < len(summary.training.scores):
            bins = NumberBins(_as_numbers([each.scores[place] for each in periods]))
            yield _Measure(name, "scores", bins, partial(_column, _score_column(place)), is_shared=False)


class SkewCounter:
    """The summary is of impressions, and a request has candidates, of which few are shown.

    So two of each request are counted, a random one and the best. Impressions lie between them, and a fault is in both.
    """

    def __init__(self, features: Features, summary: Summary) -> None:
        self._features, self._measures = features, list(_measures(features, summary))
        self._last_users: dict[int, None] = {}
        self._has_counts = False

    def count(self, request: Request, reply: Mapping[str, Any]) -> Iterator[None]:
        """Of an answered request, or its first part. It yields after each feature, for the caller to pause."""
        if not request.count or self._is_too_soon(request):
            return
        outputs = list(reply["outputs"].values()) if "outputs" in reply else [reply["scores"]]
        places = dict.fromkeys([random.randrange(request.count), int(outputs[0][: request.count].argmax())])
        candidates = [self._one(request, outputs, place) for place in places]
        unknown = reply.get("unknown", {})
        for measure in self._measures:
            measure.count(candidates, unknown.get(measure.name, ()))
            self._has_counts = True
            yield

    def drain(self, version: str) -> dict[Series, list[float]]:
        """What the counters have gained since the last call."""
        had_counts, self._has_counts = self._has_counts, False
        return {series: gain for each in self._measures if had_counts for series, gain in each.drain(version)}

    def _one(self, request: Request, outputs: Sequence[Any], place: int) -> Request:
        own = {_score_column(at): [scores[place]] for at, scores in enumerate(outputs)}
        for name in (each.name for each in self._features.sent_inputs):
            if len(column := request.columns[name]) > 1:
                own[name] = [column[place]]
        return replace(request, count=1, columns=request.columns | own)

    def _is_too_soon(self, request: Request) -> bool:
        """Whether its user is among the last that were counted. Only hashes are kept.

        Without a key, the history counts beside the user's id, so that a fault in that one column can't hide the rest.
        """
        features, columns = self._features, request.columns
        user: tuple[Any, ...] = (request.user_key,) if request.user_key else ()
        if not user:
            user = tuple(columns[features.user_id][:1]) if features.user_id else ()
            user += tuple(entry for each in features.histories for entry in columns[each.features[0].name])
        if not any(each is not None for each in user):
            return False
        if (digest := hash(user)) in self._last_users:
            return True
        self._last_users[digest] = None
        if len(self._last_users) > _USERS_BETWEEN:
            del self._last_users[next(iter(self._last_users))]
        return False
