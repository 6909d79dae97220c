"""Requests per second beside the baseline: the servers take turns on one core, and wrk runs on another.

    python -m loadtest.benchmark [--seconds 10] [--rounds 3]

Needs Linux, two idle cores and wrk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from dinserve.bundle import Bundle
from dinserve.probes import TOLERANCE
from loadtest.benchmark_model import BUNDLE, FOLDER, STOCK_GRAPH, build
from loadtest.servers import DINSERVE, Server, running
from loadtest.workloads import WORKLOADS, request_bodies

# Few enough large requests that the slowest server gets through them all in a round, and so meets the same mix.
_DISTINCT_REQUESTS = {"small": 5000, "standard": 500, "large": 20}


def on_core(index: int) -> list[str]:
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[index])]


def requests_per_second(server: Server, bodies: Path, seconds: int, connections: int, path: str = "/predict") -> float:
    script = Path(__file__).with_name("bodies.lua")
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", f"--script={script}"]
    command = [*on_core(1), "wrk", *options, server.url + path, "--", str(bodies)]
    result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])
    if result["failures"]:
        sys.exit(f"{result['failures']} requests failed:\n{server.log}")
    # Waits out the requests that wrk abandoned, which would take the core from the next server.
    with bodies.open("rb") as file:
        server.client.post(path, content=file.readline())
    time.sleep(0.5)
    return float(result["rate"])


def check_same_scores(servers: dict[str, Server], bodies: list[bytes]) -> None:
    for body in bodies:
        scores = [each.client.post("/predict", content=body).json()["scores"] for each in servers.values()]
        if (difference := np.ptp(scores, axis=0).max()) > TOLERANCE:
            sys.exit(f"the servers' scores differ by {difference:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for the model and requests")
    arguments = parser.parse_args()
    folder = arguments.folder
    build(folder)
    features = Bundle.open(folder / BUNDLE).manifest.features
    commands = {
        "baseline": [sys.executable, "-m", "loadtest.baseline", folder / STOCK_GRAPH],
        "dinserve": [*DINSERVE, "serve", folder / BUNDLE, "--device", "cpu"],
    }

    with ExitStack() as stack:
        servers = {name: stack.enter_context(running([*on_core(0), *each])) for name, each in commands.items()}
        print("Requests per second: median (lowest to highest)\n")
        print("| workload | baseline | dinserve | ratio |\n| --- | --- | --- | --- |")
        for workload in arguments.workloads:
            bodies = request_bodies(features, WORKLOADS[workload], _DISTINCT_REQUESTS[workload], seed=0)
            check_same_scores(servers, bodies[:10])
            path = folder / f"{workload}.jsonl"
            path.write_bytes(b"\n".join(bodies))
            rates: dict[str, list[float]] = {name: [] for name in servers}
            for _ in range(arguments.rounds):
                for name, server in servers.items():
                    rates[name].append(requests_per_second(server, path, arguments.seconds, arguments.connections))
            median = {name: statistics.median(each) for name, each in rates.items()}
            cells = [f"{median[name]:,.1f} ({min(each):,.1f} to {max(each):,.1f})" for name, each in rates.items()]
            print(f"| {workload} | {' | '.join(cells)} | {median['dinserve'] / median['baseline']:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
