"""The attention weights behind a request's scores."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Attention, Features, FusedUnit, History
from dinserve.bundle.job import POSITION, Job
from dinserve.bundle.network import Unit
from dinserve.engines.cost import CPU_CLOCK, Cost, Step
from dinserve.engines.cpu.attention import attention_stages
from dinserve.engines.cpu.engine import Queries, feed_of
from dinserve.engines.engine import AttentionStage, Engine, bounds_of
from dinserve.errors import TooManyCandidates
from dinserve.request.parsing import Request
from dinserve.scoring.assembly import Assembled
from dinserve.scoring.recall.recalled import Recalled

MAX_WEIGHTS = 1_000_000


class Explain(NamedTuple):
    """That a request is to be explained, and for whom."""

    sees_events: bool
    """Whether the caller may be shown what was read off the user's stored events."""


class _Part(NamedTuple):
    """One unit's weights for some candidates."""

    rows: list[orjson.Fragment]
    """Already JSON, since a million numbers would hold the event loop for too long if they were written at once."""
    padding: Floats


class _Explained(NamedTuple):
    """A unit whose weights belong to the entries of one history."""

    number: int
    unit: Unit
    history: History


def _json_rows(weights: Floats) -> list[orjson.Fragment]:
    return [orjson.Fragment(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)) for row in weights]


class Explainer:
    """It runs on the CPU, whatever the engine."""

    def __init__(self, features: Features, engine: Engine) -> None:
        self._engine, histories = engine, {each.name: each for each in features.histories}
        described: Sequence[Attention | FusedUnit] = features.graph.units if features.graph else features.attention
        self._units = [
            _Explained(index, unit, histories[each.history])
            for index, (unit, each) in enumerate(zip(engine.network.units, described, strict=True))
            if each.history
        ]
        self._averages_when_empty = not features.graph

    @cached_property
    def _queries(self) -> Queries | None:
        queries = self._engine.network.queries
        return queries and Queries(*queries)

    @cached_property
    def _stages(self) -> list[AttentionStage]:
        return attention_stages(self._engine.network, self._engine.paths, self._engine.precision_on_cpu)

    @cached_property
    def _cost(self) -> Cost:
        def run(jobs: Sequence[Job]) -> object:
            return [_json_rows(self._weights(unit, job)) for job in map(self._ready, jobs) for unit in self._units]

        return Cost.measured(run, self._engine.network, CPU_CLOCK)

    def check_size(self, request: Request) -> None:
        entries = sum(request.sent_lengths[each.history.name] + 1 for each in self._units)
        if request.count * entries > MAX_WEIGHTS:
            raise TooManyCandidates(f"over the limit of {MAX_WEIGHTS} weights to explain; send fewer", "candidates")

    def step(self, request: Request) -> Step:
        """For the request's jobs, once they are encoded. Its results are for `joined`."""
        columns = []
        for _, _, history in self._units:
            sent = request.sent_lengths[history.name]
            kept = (request.orders or {}).get(history.name, range(sent))[history.kept_part]
            column_at = np.full(history.max_length, sent)  # By position in the padded history; `sent` is padding.
            column_at[history.first_position(len(kept)) :][: len(kept)] = kept
            columns.append((sent, column_at))
        return Step(lambda jobs: list(map(partial(self._parts, columns), jobs)), self._cost.of)

    def joined(
        self, assembled: Assembled, results: Sequence[Sequence[_Part]], recalled: Recalled | None = None
    ) -> dict[str, Any]:
        """By unit. Entries that came from the store are named, since the caller hasn't seen them."""
        explained = {}
        for index, (_, unit, history) in enumerate(self._units):
            rows = [row for parts in results for row in parts[index].rows]
            padding = np.concatenate([np.empty(0, np.float32), *(parts[index].padding for parts in results)])
            if assembled.order is not None:
                places = np.argsort(assembled.order)
                rows, padding = [rows[place] for place in places], padding[places]
            names = [each.name for each in history.features]
            explained[unit.name] = {"features": names, "weights": rows, "padding": padding}
            if recalled:
                explained[unit.name]["events"] = recalled.events_of(history.name)
        return explained

    def _ready(self, job: Job) -> Job:
        """A copy that attention can run on."""
        job = self._engine.with_rows(job)
        job = job._replace(inputs=job.inputs.copy())
        if self._queries:
            self._queries.fill(feed_of([job]))
        return job

    def _parts(self, columns: Sequence[tuple[int, Ints]], job: Job) -> list[_Part]:
        parts, job = [], self._ready(job)
        for each, (sent, column_at) in zip(self._units, columns, strict=True):
            weights = np.zeros((len(job.inputs), sent + 1), np.float32)
            if len(entries := job.histories[each.unit.history]):
                own, places = self._weights(each, job), column_at[entries[:, POSITION].astype(int)]
                weights[:, places] = own
                weights[:, sent] = own[:, places == sent].sum(axis=1)
            elif self._averages_when_empty and each.unit.softmax and not each.history.encoder_outputs:
                weights[:] = np.bincount(column_at, minlength=sent + 1) / each.history.max_length
            parts.append(_Part(_json_rows(weights[:, :-1]), weights[:, -1].copy()))
        return parts

    def _weights(self, explained: _Explained, job: Job) -> Floats:
        stream, stage = explained.unit.history, self._stages[explained.number]
        weights = np.empty((len(job.inputs), len(job.histories[stream])), np.float32)
        stage.run(weights.reshape(-1), job.inputs, job.histories[stream], stage.plan(bounds_of([job], stream)))
        return weights
