"""Whether one request that names two models is faster than a request for each, and has the same scores.

    python -m loadtest.several_models [--rounds 5] [--requests 300]

Needs Linux and two idle cores: the server has one, and the caller the other. The sides take turns.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson
import torch

from dinexport import export_model
from dinserve.bundle.reader import Bundle
from loadtest.benchmarks.model import benchmark_din
from loadtest.benchmarks.reporting import figure, heading, ratio, row, with_range
from loadtest.traffic.driver import CONNECTIONS, message, replies, seconds_each
from loadtest.traffic.workloads import WORKLOADS, requests
from tests.servers import CORES, DINSERVE, Server, on_core, running

_NAMES = ["ctr", "cvr"]


def _export(folder: Path) -> Bundle:
    """The benchmark's model, and one with other weights."""
    model = benchmark_din()
    for name in _NAMES:
        export_model(model, folder / name / "v1")
        with torch.no_grad():
            model.dnn_linear.weight *= 0.5
    return Bundle.open(folder / _NAMES[0] / "v1")


def compare(server: Server, bodies: Sequence[dict[str, Any]], rounds: int, connections: int) -> list[list[float]]:
    """Each round's milliseconds for both models' scores, as two requests and as one. Exits if the scores differ."""
    apart = [message(orjson.dumps({"model": name} | each)) for each in bodies for name in _NAMES]
    together = [message(orjson.dumps({"model": _NAMES} | each)) for each in bodies]
    joint = [each["outputs"][name] for each in map(orjson.loads, replies(server, together)) for name in _NAMES]
    if joint != [each["scores"] for each in map(orjson.loads, replies(server, apart))]:
        sys.exit("The scores differ.")
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for own, messages in zip(times, (apart, together), strict=True):
            own.append(1000 * seconds_each(server, messages, connections) * len(messages) / len(bodies))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=300, help="in each round")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        features = _export(Path(folder)).manifest.features
        with running([*on_core(0), *DINSERVE, "serve", folder]) as server:
            os.sched_setaffinity(0, CORES[-1:])
            columns = "Workload", "Connections", "Two requests", "One request", "Times as fast"
            heading("Milliseconds for both models' scores: the median of the rounds, and their range", *columns)
            for name in ("small", "standard"):
                bodies = requests(features, WORKLOADS[name], arguments.requests, seed=0)
                for connections in (1, CONNECTIONS):
                    apart, together = compare(server, bodies, arguments.rounds, connections)
                    row(name, connections, with_range(apart), with_range(together), figure(ratio(apart, together)))


if __name__ == "__main__":
    main()
