"""A training run's test days over HTTP, as events and as requests that hold the user, the context and the item.

    python -m loadtest.by_user.replay RUN... --data DIR [--stores file redis]

Each RUN is an --out of `dinserve train`. It fails unless the served scores have the report's AUC. Needs redis-server.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from dinexport.evaluation import evaluate
from dinexport.offline.as_sent import Sent, events_by_user
from dinexport.tables.times import SECOND
from dinexport.training.config import Config
from dinexport.training.data.dataset import Dataset
from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import request_by_user
from dinserve.events.event import MAX_EVENTS
from loadtest.benchmarks.reporting import heading, row
from loadtest.traffic.driver import CONNECTIONS, message, send_all
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, Server, running

STORES = ("file", "redis")
_TOLERANCE = 1e-6
_STEPS = 72


class Step(NamedTuple):
    """A stretch of time. Its events are sent first, so each request must ignore its own and those after it."""

    events: list[bytes]
    places: list[int]
    """Of its requests, among the test rows."""
    requests: list[bytes]


@contextmanager
def empty_store(kind: str, launcher: Sequence[str] = ()) -> Iterator[str]:
    """What `--events` takes."""
    if kind == "redis":
        with RedisServer("--appendonly", "yes", "--appendfsync", "always", launcher=launcher) as redis:
            yield redis.url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/events.db"


def read_run(run: Path, data: Path) -> tuple[dict[str, Any], Config, Dataset]:
    report = json.loads((run / "report.json").read_bytes())
    return report, (config := Config.model_validate(report["config"])), prepare(config, data)


def steps_of(config: Config, dataset: Dataset, count: int = _STEPS) -> list[Step]:
    """The first also has all the events before the test days."""
    rows = dataset.splits.test
    times = dataset.events.times[rows] / SECOND
    bounds = np.linspace(times.min(), times.max(), count + 1)[1:-1]
    events = [event for own in events_by_user(config, dataset.events) for event in own]
    by_step = defaultdict[int, list[Sent]](list)
    for event, step in zip(events, bounds.searchsorted([each["time"] for each in events]).tolist(), strict=True):
        by_step[step].append(event)
    steps = []
    for step in range(count):
        batches = [orjson.dumps({"events": each}) for each in batched(by_step[step], MAX_EVENTS)]
        places = np.flatnonzero(bounds.searchsorted(times) == step).tolist()
        requests = [message(orjson.dumps(request_by_user(config, dataset, rows[place]))) for place in places]
        steps.append(Step([message(each, "/events") for each in batches], places, requests))
    return steps


def replay(server: Server, steps: Sequence[Step]) -> list[dict[str, Any]]:
    """The reply for each test row."""
    replies: dict[int, dict[str, Any]] = {}
    for step in steps:
        send_all(server, step.events, 2)
        outcomes = send_all(server, step.requests, CONNECTIONS)
        replies |= {place: orjson.loads(each.reply) for place, each in zip(step.places, outcomes, strict=True)}
    return [replies[place] for place in range(len(replies))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--data", type=Path, required=True, help="where the files of the runs' configs are")
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    arguments, worst = parser.parse_args(), 0.0
    heading("Test AUC", "Model", "Store", "Requests", "Report", "Served", "Difference", "Degraded")
    for run in arguments.runs:
        report, config, dataset = read_run(run, arguments.data)
        steps, rows, expected = steps_of(config, dataset), dataset.splits.test, report["test"]["auc"]
        for kind in arguments.stores:
            serve = [*DINSERVE, "serve", run / "bundle", "--workers", 1, "--events"]
            with empty_store(kind) as store, running([*serve, store]) as server:
                replies = replay(server, steps)
            scores = np.array([each["scores"][0] for each in replies], np.float32)
            auc = evaluate(dataset.events.labels[rows], scores, weights=dataset.weights(rows))["auc"]
            flags = Counter(label for each in replies for label in each.get("degraded", ()))
            figures = f"{len(rows):,}", f"{expected:.9f}", f"{auc:.9f}", f"{abs(auc - expected):.1e}"
            row(config.model, kind, *figures, dict(flags) or "none")
            worst = max(worst, abs(auc - expected))
    if worst > _TOLERANCE:
        sys.exit(f"An AUC differs from its report's by more than {_TOLERANCE}")


if __name__ == "__main__":
    main()
