"""What a second core gives on the large workload. The load's own process shares the two, and needs little.

python -m loadtest.core_scaling
"""

import os
from contextlib import ExitStack

from dinserve.bundle.reader import Bundle
from loadtest.benchmarks.contenders import Contender, in_turns
from loadtest.benchmarks.model import BUNDLE, FOLDER, build
from loadtest.benchmarks.reporting import heading, ratio, row, with_range
from loadtest.traffic.driver import CONNECTIONS, seconds_each
from loadtest.traffic.workloads import WORKLOADS, requests
from tests.servers import CORES, DINSERVE, running, wait_for

_ROUNDS = 7
_SETTINGS = {"One worker with one thread": (1, 1), "Two workers with one thread each": (2, 1), "The default": (0, 0)}


def main() -> None:
    build(FOLDER)
    bodies = requests(Bundle.open(FOLDER / BUNDLE).manifest.features, WORKLOADS["large"], 100, 0)
    os.sched_setaffinity(0, CORES[:2])
    with ExitStack() as stack:
        servers = {}
        for title, (workers, threads) in _SETTINGS.items():
            command = [
                *DINSERVE,
                "serve",
                FOLDER / BUNDLE,
                "--device",
                "cpu",
                "--workers",
                workers,
                "--threads",
                threads,
            ]
            server = stack.enter_context(running(command))
            wait_for(lambda: server.log.count("startup complete") == (workers or 2))
            servers[title] = Contender(server)
        rates = in_turns(
            servers, _ROUNDS, lambda one: 1 / seconds_each(one.server, 3 * one.messages(bodies), 2 * CONNECTIONS)
        )
        alone = in_turns(servers, _ROUNDS, lambda one: 1000 * seconds_each(one.server, one.messages(bodies), 1))
    heading("On two cores", "", "Requests per second", "Gain", "Milliseconds for a lone request", "Gain")
    first = next(iter(servers))
    for title in servers:
        gains = ratio(rates[title], rates[first]), ratio(alone[first], alone[title])
        row(title, with_range(rates[title]), f"{gains[0]:.2f}x", with_range(alone[title]), f"{gains[1]:.2f}x")


if __name__ == "__main__":
    main()
