"""Made-up requests with a model's own scores, which prove a bundle and are then stored in it."""

import json
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from dinexport.export.checks import Expected
from dinexport.nn.model import Batch
from dinexport.nn.padding import padded_batch
from dinserve.bundle.features import Features
from dinserve.engines.probes import probes_to_bytes
from dinserve.errors import ExportError, RequestError
from dinserve.options import Limits
from dinserve.request.parsing import Request, RequestParser
from dinserve.rows.tables import Tables
from dinserve.scoring.model import Preparer, without_waiting

Score = Callable[[Batch, Request], torch.Tensor]
"""[rows], or [rows, outputs]."""


class Probes:
    def __init__(self, features: Features, tables: Tables, bodies: Iterable[bytes]) -> None:
        self._features, self._tables, self._bodies = features, tables, list(bodies)
        self._parse = RequestParser(features, Limits())

    def scored_by(self, score: Score) -> list[Expected]:
        return [Expected(f"probe {index}", body, self._scores(body, score)) for index, body in enumerate(self._bodies)]

    def keep(self, score: Score, wanted: Callable[[NDArray[np.float64]], NDArray[np.bool_]]) -> None:
        """Only the candidates that are `wanted`, by their [candidates, outputs]. Unless that would leave none."""
        bodies = []
        for _, body, scores in self.scored_by(score):
            request, places = json.loads(body), np.flatnonzero(wanted(scores.reshape(len(scores), -1)))
            request["candidates"] = {name: [each[at] for at in places] for name, each in request["candidates"].items()}
            bodies += [json.dumps(request).encode()] * bool(len(places))
        self._bodies = bodies or self._bodies

    def to_bytes(self, expected: list[Expected], preparer: Preparer) -> bytes:
        jobs, job_scores = [], []
        for _, body, scores in expected:
            if not np.isfinite(scores).all():
                raise ExportError("the model's own scores aren't finite")
            assembled, _ = without_waiting(preparer.prepare(self._parse(body)))
            jobs += assembled.jobs
            job_scores.append(scores if assembled.order is None else scores[assembled.order])
        return probes_to_bytes(jobs, np.concatenate(job_scores, dtype=np.float32))

    @torch.no_grad()
    def _scores(self, body: bytes, score: Score) -> NDArray[np.float64]:
        try:
            request = self._parse(body)
            batch = padded_batch(self._features, self._tables, request)
        except RequestError as error:
            raise ExportError(f"a request that the model takes would be refused: {error}") from None
        return score(batch, request).double().reshape(request.count, -1).squeeze(1).cpu().numpy()
