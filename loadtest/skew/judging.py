"""Playing requests through a server, and its metrics through the real alert rules. Needs Prometheus's promtool."""

import asyncio
import json
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from loadtest.traffic.driver import Driver, message, run_load
from tests.servers import Server

STEP_MINUTES = 5
_RULES = Path(__file__).parents[2] / "deploy/prometheus/alerts.yml"
_PAUSE_SECONDS = 0.001  # A worker takes samples only while it is idle.
_QUERIES = {
    "highest": 'max_over_time(job:dinserve_skew:ratio1h{{judged="yes"}}[{span}])',
    "firing": 'count_over_time(ALERTS{{alertname="DinserveSkew", alertstate="firing"}}[{span}])',
    "judged": 'count_over_time(job:dinserve_skew:ratio1h{{judged="yes", aspect="scores"}}[{span}])',
    "sampled": 'sum by (feature, aspect) (dinserve_skew_samples_total{{source="any", aspect="scores"}})',
}

type Scrape = dict[str, float]


class Verdict(NamedTuple):
    """Features are named as `price`, `hist_item_id lengths` and `score scores`."""

    highest: dict[str, float]
    """The most that the alert's figure reached."""
    firing: dict[str, float]
    """For how many minutes the alert fired."""
    minutes_judged: float
    """Those in which the sample was large enough."""
    sampled: float


def scrape(server: Server) -> Scrape:
    lines = server.client.get("/metrics").raise_for_status().text.splitlines()
    pairs = (each.rpartition(" ") for each in lines if each.startswith("dinserve_skew"))
    return {series: float(value) for series, _, value in pairs}


def play(server: Server, steps: Iterable[Sequence[dict[str, Any]]]) -> list[Scrape]:
    """Each step has the requests of five minutes. The result has what was gained from the start until its end."""

    async def send(step: Sequence[dict[str, Any]]) -> None:
        async with Driver(server, [message(orjson.dumps(each)) for each in step]) as driver:
            for number in range(len(step)):
                await driver.send(number)
                await asyncio.sleep(_PAUSE_SECONDS)
        if failed := next((each for each in driver.outcomes if each.status != 200), None):
            raise RuntimeError(f"a request got {failed.status} {failed.reply[:500]!r}")

    before, scrapes = scrape(server), list[Scrape]()
    for step in steps:
        run_load(send(step))
        scrapes.append({series: value - before.get(series, 0) for series, value in scrape(server).items()})
    return scrapes


def judge(scrapes: Sequence[Scrape]) -> Verdict:
    """promtool has no command to evaluate rules but its test, which prints a result that it didn't expect."""
    minutes = STEP_MINUTES * len(scrapes)
    series = [
        {"series": name, "values": " ".join(f"{each.get(name, 0):f}" for each in (dict[str, float](), *scrapes))}
        for name in scrapes[-1]
    ]
    queries = [
        {"expr": f'label_replace({query.format(span=f"{minutes}m")}, "query", "{name}", "", "")'}
        for name, query in _QUERIES.items()
    ]
    case = {
        "interval": f"{STEP_MINUTES}m",
        "input_series": series,
        "promql_expr_test": [each | {"eval_time": f"{minutes}m"} for each in queries],
    }
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"rule_files": [str(_RULES)], "evaluation_interval": f"{STEP_MINUTES}m", "tests": [case]}, file)
        file.flush()
        printed = subprocess.run(["promtool", "test", "rules", file.name], capture_output=True, text=True)
    found: dict[str, dict[str, float]] = {name: {} for name in _QUERIES}
    for text, value in re.findall(r'\{([^{}]*query="[^{}]*)\} ([\d.E+-]+)', printed.stdout + printed.stderr):
        labels = dict(re.findall(r'(\w+)="([^"]*)"', text))
        found[labels["query"]]["{feature} {aspect}".format(**labels).removesuffix(" values")] = float(value)
    if not found["sampled"]:
        raise RuntimeError(f"promtool found no sample:\n{printed.stdout}{printed.stderr}")
    return Verdict(
        found["highest"],
        {name: STEP_MINUTES * count for name, count in found["firing"].items()},
        STEP_MINUTES * max(found["judged"].values(), default=0),
        max(found["sampled"].values()),
    )
