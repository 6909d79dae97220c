"""The stock export as a model for Triton's Python back end. triton_server.py installs it as model.py."""

import json
import sys
from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        settings = {name: each["string_value"] for name, each in config["parameters"].items()}
        sys.path.append(settings["project"])  # The back end ignores PYTHONPATH.
        from loadtest.peers.stock_session import open_stock_session

        self._session = open_stock_session(settings["graph"])

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{each.name(): each.as_numpy()[0] for each in request.inputs()} for request in requests]
        return [
            triton.InferenceResponse([triton.Tensor("scores", self._session.run(None, feed)[0][None])])
            for feed in feeds
        ]
