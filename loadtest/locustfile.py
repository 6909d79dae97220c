"""Load for whatever model a server holds, which it asks for at GET /model.

locust -f loadtest/locustfile.py --host http://127.0.0.1:8000 [--workload small|standard|large]
"""

import random
from typing import Any, ClassVar

import orjson
from locust import FastHttpUser, events, task

from dinserve.features import Features
from loadtest.workloads import WORKLOADS, request_bodies

_DISTINCT_REQUESTS = 500


def _add_options(parser: Any) -> None:
    parser.add_argument("--workload", choices=list(WORKLOADS), default="standard", help="the size of requests")


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]


class AdRanker(FastHttpUser):
    """Sends its next request as soon as it has a reply."""

    host = "http://127.0.0.1:8000"
    _bodies_by_run: ClassVar[dict[tuple[str, str], list[bytes]]] = {}

    def on_start(self) -> None:
        name = self.environment.parsed_options.workload
        model = self.client.get("/model").json()
        self._workload, run = WORKLOADS[name], (model["model_version"], name)
        if run not in self._bodies_by_run:
            features = Features.model_validate(model["features"])
            self._bodies_by_run[run] = request_bodies(features, self._workload, _DISTINCT_REQUESTS, seed=None)
        self._bodies = self._bodies_by_run[run]

    @task
    def predict(self) -> None:
        body, headers = random.choice(self._bodies).decode(), {"Content-Type": "application/json"}
        with self.client.post("/predict", data=body, headers=headers, catch_response=True) as reply:
            if reply.status_code == 200 and len(orjson.loads(reply.content)["scores"]) != self._workload.candidates:
                reply.failure("not one score per candidate")
