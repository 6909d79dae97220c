"""A worker's metrics. The request path only appends to lists, which are counted in bulk a few times a second."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dinserve.arrays import Floats
from dinserve.bundle.features import Features
from dinserve.scoring.reply_notes import Notes

STAGES = ("read", "parse", "look_up", "score", "reply")
_SECONDS = (*(scale * step for scale in (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1) for step in (1, 2.5, 5)), 10)
_SCORES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_VALUES = (0, *(step * 10**power for power in range(-2, 6) for step in (1, 3)))
_BY_SIDE = ("version", "side")


class Family(NamedTuple):
    kind: str
    description: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()
    is_packed: bool = False
    """Its last label lists values with commas, and it has a count for each. That is cheaper to sum than many series."""


FAMILIES = {
    "requests": Family("counter", "Requests to score, by outcome", ("code",)),
    "stage_seconds": Family("histogram", "Time in each stage of a successful request", ("stage",), _SECONDS),
    "engine_seconds": Family("histogram", "Time of each engine call", (), _SECONDS),
    "batch_requests": Family("histogram", "Requests in each engine call", (), tuple(2**n for n in range(9))),
    "batch_candidates": Family("histogram", "Candidates in each engine call", (), tuple(4**n for n in range(9))),
    "queue_requests": Family("gauge", "Requests waiting for the engine or in it"),
    "queue_seconds": Family("gauge", "Their estimated work"),
    "score": Family("histogram", "Scores sent", ("version",), _SCORES),
    "output_probability": Family("histogram", "Named outputs sent: probabilities", ("version", "output"), _SCORES),
    "output_value": Family("histogram", "Named outputs sent: other values", ("version", "output"), _VALUES),
    "ids": Family("counter", "Ids looked up", ("version", "feature")),
    "unknown_ids": Family("counter", "Ids listed under unknown", ("version", "feature")),
    "skew_samples": Family(
        "counter",
        "Sampled requests in each bin, and how many the training summary expects there",
        ("version", "feature", "aspect", "source", "judged", "bin"),
        is_packed=True,
    ),
    "degraded_requests": Family("counter", "Replies that list degraded candidates", ("reason",)),
    "cache_hits": Family("counter", "Ids found in the cache of Redis's rows", ("store",)),
    "cache_misses": Family("counter", "Ids not found there", ("store",)),
    "model_requests": Family("counter", "Requests to one of several models, by that model's outcome", ("code",)),
    "model_down_workers": Family("gauge", "Workers that can't serve one of several models"),
    "workers": Family("gauge", "Live workers"),
    "serving_workers": Family("gauge", "Workers whose current version this is", ("version",)),
    "gpu_fallback_workers": Family("gauge", "Workers that score on the CPU because the card failed its start-up proof"),
    "refused_versions": Family("gauge", "Versions that were tried and refused, summed over workers"),
    "held_versions": Family("gauge", "Bundles that may be meant to serve but aren't promoted, summed over workers"),
    "rollout_requests": Family("counter", "Requests that each side of a version's rollout scored", _BY_SIDE),
    "rollout_errors": Family("counter", "Requests that it refused or failed", _BY_SIDE),
    "rollout_seconds": Family("counter", "Time that it took over those that it scored", _BY_SIDE),
    "rollout_keyless_requests": Family("counter", "Requests during a canary that named no user", ("version",)),
    "rollout_compared": Family("counter", "Requests that both sides scored", ("version",)),
    "rollout_shed": Family("counter", "Requests that were to be compared, and were dropped", ("version",)),
    "rollout_candidates": Family("counter", "Candidates of the compared requests", ("version",)),
    "rollout_scores": Family("counter", "The sum of each side's scores for them", _BY_SIDE),
    "rollout_ids": Family("counter", "Ids that each side looked up for them", _BY_SIDE),
    "rollout_unknown_ids": Family("counter", "Those that it listed under unknown", _BY_SIDE),
    "rollout_pairs": Family("counter", "Pairs of one request's candidates that were compared", ("version",)),
    "rollout_agreeing_pairs": Family("counter", "Those that both sides put in the same order", ("version",)),
    "rollout_rankings": Family("counter", "Compared requests that had candidates to rank", ("version",)),
    "rollout_agreeing_tops": Family("counter", "Those in which both sides put the same one first", ("version",)),
    "rollout_suspended_workers": Family("gauge", "Workers that can't run the rollout that is stored"),
    "event_requests": Family("counter", "Requests that send events, by outcome", ("code",)),
    "event_request_seconds": Family("histogram", "Time of a successful one, until its events are stored", (), _SECONDS),
    "events": Family("counter", "Events acknowledged, with any repeats"),
    "event_reads": Family("counter", "Reads of a user's events for scoring, by what they found", ("found",)),
    "event_store_down_workers": Family("gauge", "Workers that can't reach the event store"),
    "erasures": Family("counter", "Requests that erased a user"),
}

Series = tuple[str, ...]
"""A family's name, then its labels' values, and last the model's name if it is one of several."""


class Outcomes(NamedTuple):
    """Where one kind of request is counted."""

    family: str
    """Of its refusals, by their codes."""
    success: Callable[[Sequence[float]], None]


def _histogram(series: Series, values: NDArray[Any]) -> list[float]:
    """Its buckets' counts, then the overflow, then the sum."""
    at_most = np.sort(values).searchsorted(np.array(FAMILIES[series[0]].buckets, values.dtype), "right")
    return [*np.diff(at_most, prepend=0, append=len(values)).tolist(), float(values.sum(dtype=np.float64))]


class Metrics:
    """For the event loop's thread only."""

    def __init__(self, enabled: bool = True, model: str | None = None) -> None:
        """With a `model` they are those of one among several, and each series is given its name as a last label."""
        self.enabled, self.model = enabled, model
        self.counts: Counter[Series] = Counter()
        self.gauges: dict[Series, float] = {}
        self._times: list[float] = []
        self._batches: list[float] = []
        self._event_seconds: list[float] = []
        self._replies: defaultdict[str, tuple[list[Floats], list[tuple[int, ...]]]] = defaultdict(lambda: ([], []))
        self._outputs: defaultdict[str, list[dict[str, Floats]]] = defaultdict(list)
        self._features: dict[str, Features] = {}
        self._loads: Counter[str] = Counter()

    def describe_version(self, version: str, features: Features) -> None:
        """Its series are reported until each such call is matched by `retire_version`."""
        self._features[version] = features
        self._loads[version] += 1

    def retire_version(self, version: str) -> None:
        self._loads -= Counter([version])
        if not self.enabled and version not in self._loads:  # Otherwise `drain` does it, after the last counts.
            del self._features[version]

    def batch(self, seconds: float, requests: int, candidates: int) -> None:
        if self.enabled:
            self._batches += (seconds, requests, candidates)

    def success(self, times: Sequence[float]) -> None:
        """`times` are the request's arrival and the end of each stage."""
        if self.enabled:
            self._times += times

    def events_stored(self, times: Sequence[float]) -> None:
        if self.enabled:
            self._event_seconds.append(times[-1] - times[0])

    def scored(self, reply: dict[str, Any], notes: Notes) -> None:
        if not self.enabled:
            return
        all_scores, id_counts = self._replies[version := reply["model_version"]]
        all_scores.append(reply["scores"])
        if "outputs" in reply:
            self._outputs[version].append(reply["outputs"])
        if notes.id_counts:
            id_counts.append(notes.id_counts)
        for name, ids in notes.unknown.items():
            self.counts["unknown_ids", version, name] += len(ids)
        if notes.degraded:
            self.counts.update({("degraded_requests", label.partition(":")[0]) for label in notes.degraded})

    def drain(self) -> dict[Series, Any]:
        """What each counter and histogram has gained since the last call, with `gauges` as they are now."""
        observed = {} if self.model else self._drain_worker()
        for version in dict.fromkeys([*self._features, *self._replies]):
            scores, id_counts = self._replies[version]
            observed["score", version] = np.concatenate(scores) if scores else np.empty(0)
            if not (features := self._features.get(version)):
                continue
            totals = map(sum, zip(*id_counts, strict=True))
            for feature in features.id_features:
                self.counts["ids", version, feature.name] += next(totals, 0)
                self.counts["unknown_ids", version, feature.name] += 0
            for output in features.outputs:
                sent = [each[output.name] for each in self._outputs[version]]
                family = "output_probability" if output.is_probability else "output_value"
                observed[family, version, output.name] = np.concatenate(sent) if sent else np.empty(0)
        gains = {**self.counts, **{series: _histogram(series, values) for series, values in observed.items()}}
        self._replies.clear()
        self._outputs.clear()
        self.counts.clear()
        self._features = {version: self._features[version] for version in self._loads}
        return self.labelled(gains | self.gauges)

    def labelled[Value](self, values: dict[Series, Value]) -> dict[Series, Value]:
        return {(*series, self.model): each for series, each in values.items()} if self.model else values

    def _drain_worker(self) -> dict[Series, NDArray[Any]]:
        """What the models share."""
        times = np.array(self._times).reshape(-1, len(STAGES) + 1).T
        self.counts["requests", "ok"] += times.shape[1]
        self.counts["event_requests", "ok"] += len(self._event_seconds)
        observed: dict[Series, NDArray[Any]] = {("event_request_seconds",): np.array(self._event_seconds)}
        for stage, seconds in zip((*STAGES, "total"), (*np.diff(times, axis=0), times[-1] - times[0]), strict=True):
            observed["stage_seconds", stage] = seconds
        batches = np.array(self._batches).reshape(-1, 3).T
        for name, values in zip(("engine_seconds", "batch_requests", "batch_candidates"), batches, strict=True):
            observed[name,] = values
        self._times, self._batches, self._event_seconds = [], [], []
        return observed

    def start_at_zero(self, series: Iterable[Series]) -> None:
        """Prometheus can't see the first increase of a counter that appears with it."""
        self.counts.update(dict.fromkeys(series, 0))
