"""One loaded version of a model."""

import math
from typing import Any

import numpy as np

from dinserve.arrays import Floats
from dinserve.assembly import Assembled, Assembler, ids_of
from dinserve.bundle import Bundle
from dinserve.engine import AttentionChoice, Engine
from dinserve.errors import InvalidRequest
from dinserve.probes import replay_probes
from dinserve.request import Request, RequestParser
from dinserve.request_schema import Limits
from dinserve.tables import Tables

_DEFAULT_LIMITS = Limits()


class Model:
    """Immutable, and proven on its probes. A request holds one from start to end."""

    def __init__(self, bundle: Bundle, attention: AttentionChoice = "fused", limits: Limits = _DEFAULT_LIMITS) -> None:
        self.manifest = bundle.manifest
        self.features = bundle.manifest.features
        self.limits = limits
        self.parse = RequestParser(self.features, limits)
        self.engine = Engine(bundle, attention)
        replay_probes(bundle, self.engine)
        self._tables = Tables.open(bundle)
        self._assemble = Assembler(self.features, self._tables)

    def prepare(self, request: Request) -> Assembled:
        if not request.count:
            return Assembled(0)
        look_up = self._tables.look_up
        rows = {each.name: look_up(each, ids_of(each, request)) for each in self.features.id_features}
        return self._assemble(request, rows)

    def reply(self, request: Request, assembled: Assembled, job_scores: list[Floats]) -> dict[str, Any]:
        scores = job_scores[0] if job_scores else np.empty(0, np.float32)
        if assembled.order is not None:
            scores = np.empty(request.count, np.float32)
            scores[assembled.order] = np.concatenate(job_scores)
        if math.isnan(scores.dot(scores)):
            position = int(np.isnan(scores).argmax())
            message = "its score isn't finite; expected numbers of the size that the model was trained on"
            raise InvalidRequest(message, f"candidates[{position}]")
        reply = {"scores": scores, "model_version": self.manifest.model_version}
        if assembled.unknown:
            reply["unknown"] = assembled.unknown
        if request.ignored:
            reply["ignored"] = request.ignored
        if assembled.degraded:
            reply["degraded"] = assembled.degraded
        return reply

    def predict(self, body: bytes) -> dict[str, Any]:
        """The reply to a /predict body, computed on this thread."""
        request = self.parse(body)
        assembled = self.prepare(request)
        return self.reply(request, assembled, [self.engine.run([job]) for job in assembled.jobs])
