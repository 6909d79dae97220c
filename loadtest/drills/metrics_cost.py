"""What collecting metrics costs."""

import statistics
from contextlib import ExitStack

from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.settings import Settings
from loadtest.drills import Figures, workload_bodies
from loadtest.traffic.driver import message
from loadtest.traffic.wrk import requests_per_second
from tests.servers import DINSERVE, on_core, running


def metrics(bundle: Bundle, seconds: float = 5, rounds: int = 9) -> Figures:
    """The small workload through wrk, with and without metrics in turn."""
    return _in_turn(bundle, ("--metrics", "--no-metrics"), seconds, rounds)


def skew(seconds: float = 3, rounds: int = 9) -> Figures:
    """The same with and without the sample for skew, on the demo's model, since the benchmark's has no summary."""
    flags = (f"--skew-time={Settings.model_fields['skew_time'].default}", "--skew-time=0")
    return _in_turn(Bundle.open(DEMO_BUNDLE), flags, seconds, rounds)


def _in_turn(bundle: Bundle, flags: tuple[str, str], seconds: float, rounds: int) -> Figures:
    rates: dict[str, list[float]] = {flag: [] for flag in flags}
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
