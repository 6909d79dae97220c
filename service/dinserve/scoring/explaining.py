"""The attention weights behind a request's scores."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import orjson

from dinserve.arrays import Floats, Ints
from dinserve.bundle.features import Features
from dinserve.bundle.job import POSITION, Job
from dinserve.engines.cost import CPU_CLOCK, Cost, Step
from dinserve.engines.cpu.attention import attention_stages
from dinserve.engines.engine import AttentionStage, Engine, bounds_of
from dinserve.errors import TooManyCandidates
from dinserve.request.parsing import Request
from dinserve.scoring.assembly import Assembled

MAX_WEIGHTS = 1_000_000


class _Part(NamedTuple):
    """One unit's weights for some candidates."""

    rows: list[orjson.Fragment]
    """Already JSON, since a million numbers would hold the event loop for too long if they were written at once."""
    padding: Floats


def _json_rows(weights: Floats) -> list[orjson.Fragment]:
    return [orjson.Fragment(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)) for row in weights]


class Explainer:
    """It runs on the CPU, whatever the engine."""

    def __init__(self, features: Features, engine: Engine) -> None:
        self._features, self._engine = features, engine

    @cached_property
    def _stages(self) -> list[AttentionStage]:
        return attention_stages(self._engine.network, self._engine.paths, self._engine.precision_on_cpu)

    @cached_property
    def _cost(self) -> Cost:
        def run(jobs: Sequence[Job]) -> object:
            return [_json_rows(self._weights(unit, job)) for job in jobs for unit in range(len(self._stages))]

        return Cost.measured(run, self._engine.network, CPU_CLOCK)

    def check_size(self, request: Request) -> None:
        entries = sum(request.sent_lengths[unit.history] + 1 for unit in self._features.attention)
        if request.count * entries > MAX_WEIGHTS:
            raise TooManyCandidates(f"over the limit of {MAX_WEIGHTS} weights to explain; send fewer", "candidates")

    def step(self, request: Request) -> Step:
        """For the request's jobs, once they are encoded. Its results are for `joined`."""
        columns = []
        for unit in self._features.attention:
            history, sent = self._features.history_of(unit), request.sent_lengths[unit.history]
            kept = (request.orders or {}).get(history.name, range(sent))[history.kept_part]
            column_at = np.full(history.max_length, sent)  # By position in the padded history; `sent` is padding.
            column_at[history.first_position(len(kept)) :][: len(kept)] = kept
            columns.append((sent, column_at))
        return Step(lambda jobs: list(map(partial(self._parts, columns), jobs)), self._cost.of)

    def joined(self, assembled: Assembled, results: Sequence[Sequence[_Part]]) -> dict[str, Any]:
        """By unit."""
        explained = {}
        for index, unit in enumerate(self._features.attention):
            rows = [row for parts in results for row in parts[index].rows]
            padding = np.concatenate([np.empty(0, np.float32), *(parts[index].padding for parts in results)])
            if assembled.order is not None:
                places = np.argsort(assembled.order)
                rows, padding = [rows[place] for place in places], padding[places]
            names = [each.name for each in self._features.history_of(unit).features]
            explained[unit.name] = {"features": names, "weights": rows, "padding": padding}
        return explained

    def _parts(self, columns: Sequence[tuple[int, Ints]], job: Job) -> list[_Part]:
        parts, job = [], self._engine.with_rows(job)
        for index, (unit, (sent, column_at)) in enumerate(zip(self._features.attention, columns, strict=True)):
            history, weights = self._features.history_of(unit), np.zeros((len(job.inputs), sent + 1), np.float32)
            if len(entries := job.histories[self._engine.network.units[index].history]):
                weights[:, column_at[entries[:, POSITION].astype(int)]] = self._weights(index, job)
            elif unit.softmax and not history.encoder_outputs:
                weights[:] = np.bincount(column_at, minlength=sent + 1) / history.max_length
            parts.append(_Part(_json_rows(weights[:, :-1]), weights[:, -1].copy()))
        return parts

    def _weights(self, unit: int, job: Job) -> Floats:
        stream, stage = self._engine.network.units[unit].history, self._stages[unit]
        weights = np.empty((len(job.inputs), len(job.histories[stream])), np.float32)
        stage.run(weights.reshape(-1), job.inputs.copy(), job.histories[stream], stage.plan(bounds_of([job], stream)))
        return weights
