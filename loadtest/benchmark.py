"""Us beside the baseline and NVIDIA's Triton server. They take turns on one core, and the load comes from another.

    make bench ARGS='--seconds 5 --rounds 5'

Needs Linux, two idle cores and wrk.
"""

import argparse
import math
import os
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dinserve.bundle.reader import Bundle
from loadtest.benchmarks import lone_request, open_loop
from loadtest.benchmarks.contenders import BASELINE, OURS, TRITON, Contender, check_same_scores, contenders, in_turns
from loadtest.benchmarks.interfaces import Body
from loadtest.benchmarks.model import BUNDLE, FOLDER, build
from loadtest.benchmarks.reporting import figure, heading, ratio, row, with_range
from loadtest.traffic.driver import seconds_each
from loadtest.traffic.workloads import WORKLOADS, Workload, requests
from loadtest.traffic.wrk import requests_per_second
from tests.servers import CORES

_DISTINCT_REQUESTS = {"small": 5000, "standard": 500, "large": 20}
_NAMES = (BASELINE, TRITON, OURS)

Contenders = Mapping[str, Contender]
Traffic = Mapping[str, list[Body]]


def traffic_for(folder: Path, workloads: list[str]) -> dict[str, list[Body]]:
    features = Bundle.open(folder / BUNDLE).manifest.features
    return {name: requests(features, WORKLOADS[name], _DISTINCT_REQUESTS[name], 0) for name in workloads}


def busy_rate(contender: Contender, bodies: list[Body], seconds: int) -> float:
    """wrk leaves out what is unfinished at the end, which wrongs a slow server. Large requests go in whole passes."""
    server, messages = contender.server, contender.messages(bodies)
    if len(messages) > _DISTINCT_REQUESTS["large"]:
        return requests_per_second(server, messages, seconds)
    passes = math.ceil(seconds / seconds_each(server, messages) / len(messages))
    return 1 / seconds_each(server, messages * passes)


def closed_loop(servers: Contenders, traffic: Traffic, seconds: int, rounds: int) -> dict[str, dict[str, float]]:
    heading("Requests per second", "Workload", *_NAMES, "To the best peer")
    capacities = {}
    for workload, bodies in traffic.items():
        rates = in_turns(servers, rounds, lambda one: busy_rate(one, bodies, seconds))
        capacities[workload] = {name: statistics.median(each) for name, each in rates.items()}
        gain = min(ratio(rates[OURS], rates[peer]) for peer in (BASELINE, TRITON))
        row(workload, *(with_range(rates[name]) for name in _NAMES), f"{gain:.1f}x")
    return capacities


def under_load(
    servers: Contenders, traffic: Traffic, capacities: Mapping[str, Mapping[str, float]], seconds: int, plot: Path
) -> None:
    heading("The highest open-loop rate within the limit", "Workload", "p99 under", *_NAMES)
    curves = {}
    for workload, bodies in traffic.items():
        limit = open_loop.P99_LIMITS[workload]
        curves[workload] = open_loop.climb(servers, bodies, capacities[workload], limit, seconds)
        rates = [open_loop.highest_rate(curves[workload][name], limit) for name in _NAMES]
        row(workload, f"{1000 * limit:,.0f} ms", *map(figure, rates))
    open_loop.plot(curves, plot)
    print(f"\nThe plot is {plot}")


def alone(servers: Contenders, traffic: Traffic, bundle: Path, rounds: int) -> None:
    heading("Milliseconds for a lone request", "Workload", *_NAMES)
    for workload, bodies in traffic.items():
        times = in_turns(servers, rounds, lambda one: lone_request.milliseconds(one, bodies))
        row(workload, *(with_range(times[name]) for name in _NAMES))
    heading("Where our microseconds go", "Workload", *lone_request.PARTS)
    for workload, bodies in traffic.items():
        parts = [lone_request.breakdown(servers[OURS], bundle, bodies) for _ in range(rounds)]
        row(workload, *(f"{each:,.0f}" for each in np.median(parts, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("triton", type=Path, help="an environment with nvidia-pytriton and onnxruntime")
    parser.add_argument("--seconds", type=int, default=5, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--folder", type=Path, default=FOLDER, help="for the model and the plot")
    arguments = parser.parse_args()
    folder, seconds, rounds = arguments.folder, arguments.seconds, arguments.rounds
    build(folder)
    traffic = traffic_for(folder, arguments.workloads)
    tiny = requests(Bundle.open(folder / BUNDLE).manifest.features, Workload(1, 1), 2000, 0)
    os.sched_setaffinity(0, CORES[1:2])
    with contenders(folder, arguments.triton) as servers:
        difference = max(check_same_scores(servers, bodies[:20]) for bodies in traffic.values())
        print(f"The servers' scores differ by at most {difference:.1g}. Figures are medians, with their range.")
        capacities = closed_loop(servers, traffic, seconds, rounds)
        alone(servers, {"1 x 1": tiny} | traffic, folder / BUNDLE, rounds)
        under_load(servers, traffic, capacities, seconds, folder / "latency.png")


if __name__ == "__main__":
    main()
