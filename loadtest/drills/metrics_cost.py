"""What collecting metrics costs."""

import statistics
from contextlib import ExitStack

from dinserve.bundle.reader import Bundle
from loadtest.drills import Figures, workload_bodies
from loadtest.traffic.driver import message
from loadtest.traffic.wrk import requests_per_second
from tests.servers import DINSERVE, on_core, running


def metrics(bundle: Bundle, seconds: float = 5, rounds: int = 9) -> Figures:
    """The small workload through wrk, with and without metrics in turn."""
    rates: dict[str, list[float]] = {"--metrics": [], "--no-metrics": []}
    with ExitStack() as stack:
        messages = list(map(message, workload_bodies(bundle, "small", 5000)))
        servers = {
            flag: stack.enter_context(running([*on_core(0), *DINSERVE, "serve", bundle.path, flag])) for flag in rates
        }
        for _ in range(rounds):
            for flag, server in servers.items():
                rates[flag].append(requests_per_second(server, messages, int(seconds)))
    on, off = map(statistics.median, rates.values())
    spread = {
        flag: [round(min(each)), round(statistics.median(each)), round(max(each))] for flag, each in rates.items()
    }
    return spread | {"cost": f"{1 - on / off:.1%}"}
