"""The attention weights behind a request's scores."""

from functools import cached_property
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.bundle.features import Features
from dinserve.bundle.job import POSITION, Job
from dinserve.engines.cpu.attention import attention_stages
from dinserve.engines.engine import AttentionStage, Engine, bounds_of
from dinserve.errors import TooManyCandidates
from dinserve.request.parsing import Request
from dinserve.scoring.assembly import Assembled

MAX_WEIGHTS = 1_000_000


class Explainer:
    """It runs on the CPU, whatever the engine."""

    def __init__(self, features: Features, engine: Engine) -> None:
        self._features, self._engine = features, engine

    @cached_property
    def _stages(self) -> list[AttentionStage]:
        return attention_stages(self._engine.network, self._engine.paths, self._engine.precision_on_cpu)

    def check_size(self, request: Request) -> None:
        entries = sum(request.sent_lengths[unit.history] + 1 for unit in self._features.attention)
        if request.count * entries > MAX_WEIGHTS:
            raise TooManyCandidates(f"over the limit of {MAX_WEIGHTS} weights to explain; send fewer", "candidates")

    def __call__(self, request: Request, assembled: Assembled) -> dict[str, Any]:
        """By unit. The jobs must have been encoded."""
        explained, jobs = {}, [self._engine.with_rows(job) for job in assembled.jobs]
        for index, unit in enumerate(self._features.attention):
            history, sent = self._features.history_of(unit), request.sent_lengths[unit.history]
            weights, start = np.zeros((request.count, sent + 1), np.float32), 0  # The last column is the padding's.
            kept = (request.orders or {}).get(history.name, range(sent))[history.kept_part]
            column_at = np.full(history.max_length, sent)  # By position in the padded history
            column_at[history.first_position(len(kept)) :][: len(kept)] = kept
            for job in jobs:
                part = weights[start : (start := start + len(job.inputs))]
                if len(entries := job.histories[self._engine.network.units[index].history]):
                    part[:, column_at[entries[:, POSITION].astype(int)]] = self._weights(index, job)
                elif unit.softmax and not history.encoder_outputs:
                    part[:] = np.bincount(column_at, minlength=sent + 1) / history.max_length
            if assembled.order is not None:
                weights[assembled.order] = weights.copy()
            explained[unit.name] = {
                "features": [each.name for each in history.features],
                "weights": weights[:, :-1].copy(),
                "padding": weights[:, -1].copy(),
            }
        return explained

    def _weights(self, unit: int, job: Job) -> Floats:
        stream, stage = self._engine.network.units[unit].history, self._stages[unit]
        weights = np.empty((len(job.inputs), len(job.histories[stream])), np.float32)
        stage.run(weights.reshape(-1), job.inputs.copy(), job.histories[stream], stage.plan(bounds_of([job], stream)))
        return weights
