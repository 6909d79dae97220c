"""Load for whatever model a server holds, which it asks for at GET /model.

locust -f loadtest/locustfile.py --host http://127.0.0.1:8000 [--workload small|standard|large]
    [--replay LOG] [--model NAME] [--api-key KEY]
"""

import json
import random
from pathlib import Path
from typing import Any, ClassVar

import orjson
from locust import FastHttpUser, events, task

from dinserve.bundle.features import Features
from dinserve.telemetry.request_log import read_request_log
from loadtest.traffic.workloads import WORKLOADS, requests

_DISTINCT_REQUESTS = 500


def _add_options(parser: Any) -> None:
    parser.add_argument("--workload", choices=list(WORKLOADS), default="standard", help="the size of requests")
    parser.add_argument("--replay", default="", help="a request log's folder or file, to send instead")
    parser.add_argument("--model", default="", help="which one, on a server that has several")
    parser.add_argument("--api-key", default="", env_var="LOCUST_API_KEY", is_secret=True)


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]


class AdRanker(FastHttpUser):
    """Sends its next request as soon as it has a reply."""

    host = "http://127.0.0.1:8000"
    _traffic: ClassVar[dict[tuple[str, str], list[tuple[str, int]]]] = {}
    """Bodies with their numbers of candidates, which all users of a run share."""

    def on_start(self) -> None:
        options = self.environment.parsed_options
        self._headers = {"Content-Type": "application/json", "X-API-Key": options.api_key}
        named = {"model": options.model} if options.model else {}
        model = self.client.get("/model", params=named, headers=self._headers).json()
        run = f"{options.model} {model['model_version']}", options.replay or options.workload
        if run not in self._traffic:
            if options.replay:
                records = read_request_log(Path(options.replay))
                records = (each for each in records if each.get("model", options.model) == options.model)
                self._traffic[run] = [(_for_any_version(each["request"]), len(each["scores"])) for each in records]
            else:
                features, workload = Features.model_validate(model["features"]), WORKLOADS[options.workload]
                bodies = requests(features, workload, _DISTINCT_REQUESTS, seed=None)
                self._traffic[run] = [(orjson.dumps(named | each).decode(), workload.candidates) for each in bodies]
        self._requests = self._traffic[run]

    @task
    def predict(self) -> None:
        body, candidates = random.choice(self._requests)
        with self.client.post("/predict", data=body, headers=self._headers, catch_response=True) as reply:
            if reply.status_code == 200 and len(orjson.loads(reply.content)["scores"]) != candidates:
                reply.failure("not one score per candidate")


def _for_any_version(request: dict[str, Any]) -> str:
    return json.dumps({key: value for key, value in request.items() if key != "model_version"})
