"""Latency under Poisson arrivals that don't wait for the server."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from loadtest.benchmarks.contenders import Contender
from loadtest.benchmarks.interfaces import Body
from loadtest.traffic.driver import Driver, run_load

P99_LIMITS = {"small": 0.05, "standard": 0.05, "large": 1.0}
_SHARES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
_FEWEST_REQUESTS = 100


class Point(NamedTuple):
    rate: float
    p99: float
    """In seconds. A request that fails never ends."""


Curves = dict[str, list[Point]]


async def _p99(contender: Contender, messages: Sequence[bytes], rate: float, seconds: float) -> float:
    async with Driver(contender.server, messages) as driver:
        await driver.open_loop([(rate, max(seconds, _FEWEST_REQUESTS / rate))])
    latencies = [each.seconds if each.status == 200 else math.inf for each in driver.outcomes]
    return float(np.quantile(latencies, 0.99, method="higher"))


def climb(
    contenders: Mapping[str, Contender],
    bodies: Sequence[Body],
    capacities: Mapping[str, float],
    limit: float,
    seconds: float,
) -> Curves:
    """The servers take turns at rising shares of their own capacities, each until it has passed the limit twice."""
    curves: Curves = {name: [] for name in contenders}
    messages = {name: each.messages(bodies) for name, each in contenders.items()}
    for share in _SHARES:
        for name, curve in curves.items():
            if sum(point.p99 > limit for point in curve) < 2:
                rate = share * capacities[name]
                curve.append(Point(rate, run_load(_p99(contenders[name], messages[name], rate, seconds))))
    return curves


def highest_rate(curve: Sequence[Point], limit: float) -> float:
    return max((point.rate for point in curve if point.p99 <= limit), default=0)


def plot(by_workload: Mapping[str, Curves], out: Path) -> None:
    figure = Figure(figsize=(4 * len(by_workload), 3.4), layout="constrained")
    for axes, (workload, curves) in zip(
        figure.subplots(1, len(by_workload), squeeze=False)[0], by_workload.items(), strict=True
    ):
        for name, curve in curves.items():
            axes.loglog([each.rate for each in curve], [1000 * each.p99 for each in curve], ".-", label=name)
        axes.axhline(1000 * P99_LIMITS[workload], color="grey", linestyle=":", label="Limit")
        axes.set(title=workload, xlabel="Requests per second", ylabel="p99, ms")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axis.set_minor_formatter(NullFormatter())
    figure.axes[0].legend()
    figure.savefig(out, dpi=100)
