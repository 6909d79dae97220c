"""What it costs to leave the history to the event store: the standard workload by `user_key`, and with it sent.

    python -m loadtest.by_user [--seconds 2] [--rounds 3] [--users 1000000]
    python -m loadtest.by_user --run RUN --data DIR    # a trained model, for users with a thousand events

Needs Linux, two idle cores, wrk and redis-server. Servers take turns on one core; wrk and Redis share the other.
Every request of a round is another user's.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import psutil

from dinexport import export_model
from dinexport.offline.as_sent import events_by_user
from dinexport.training.data.raw_rows import request_by_user
from dinserve.bundle.reader import Bundle
from dinserve.events.event import CLICKED, NOT_CLICKED, SECOND, Event, validate_events
from dinserve.events.record import Past
from dinserve.events.store import load_events
from dinserve.request.pacing import without_waiting
from dinserve.scoring.model import Model
from loadtest.benchmarks.model import benchmark_din
from loadtest.benchmarks.reporting import figure, heading, ratio, row, with_range
from loadtest.by_user.replay import STORES, empty_store, read_run
from loadtest.traffic.driver import message, replies
from loadtest.traffic.workloads import WORKLOADS, requests
from loadtest.traffic.wrk import requests_per_second
from tests.servers import DINSERVE, Server, on_core, running

_SENT = "History sent"
_MOST_PER_SECOND = 1500
_START = 1_767_225_600 * SECOND
_SKIPS, _EVENTS_OF_OTHERS = 50, 2
_LONG_PASTS, _LONG_PAST = 200, 1000


class Traffic(NamedTuple):
    bundle: Path
    events: list[Event]
    by_user: list[dict[str, Any]]
    sent: list[dict[str, Any]]


def standard_traffic(folder: Path, count: int, candidates: int) -> Traffic:
    """The model has no catalogue, so each event carries its category. Users have skips too, which it doesn't read."""
    export_model(benchmark_din(), folder)
    workload = WORKLOADS["standard"]._replace(candidates=candidates)
    sent = requests(Bundle.open(folder).manifest.features, workload, count, seed=0)
    events, by_user = [], []
    for number, body in enumerate(sent):
        clicks = list(zip(*body["history"].values(), strict=True))
        shown = [(CLICKED, *each) for each in clicks] + [(NOT_CLICKED, *clicks[0])] * _SKIPS
        events += [
            Event(f"user {number}", item, _START + at * SECOND, action, values={"cate_id": category})
            for at, (action, item, category) in enumerate(shown)
        ]
        by_user.append({"user_key": f"user {number}", "user": body["user"], "candidates": body["candidates"]})
    return Traffic(folder, events, by_user, sent)


def long_pasts(run: Path, data: Path, candidates: int) -> Traffic:
    """Each user has a thousand of the log's events, and the items of some test rows, all drawn at random."""
    _, config, dataset = read_run(run, data)
    logged = [event for own in events_by_user(config, dataset.events) for event in own]
    model, random = Model(Bundle.open(run / "bundle")), np.random.default_rng(0)
    traffic, now = Traffic(run / "bundle", [], [], []), int(dataset.events.times.max()) / SECOND + 1
    for user in dataset.events.users.texts[:_LONG_PASTS]:
        drawn = [logged[place] | {"user": user} for place in random.choice(len(logged), _LONG_PAST, replace=False)]
        events = validate_events(sorted(drawn, key=lambda each: each["time"]))
        rows = random.choice(dataset.splits.test, candidates)
        first, *_ = shown = [request_by_user(config, dataset, each)["candidates"] for each in rows]
        body = {
            "user_key": user,
            "now": now,
            "candidates": {config.log.item: [each[config.log.item][0] for each in shown]},
        }
        body["user"] = {name: values[0] for name, values in first.items() if name != config.log.item}
        traffic.events.extend(events)
        traffic.by_user.append(body)
        traffic.sent.append(_with_its_history(model, body, Past.of(events)))
    return traffic


def _with_its_history(model: Model, body: dict[str, Any], past: Past) -> dict[str, Any]:
    async def read_events(_: str) -> Past:
        return past

    _, notes = without_waiting(model.prepare(model.parse(body), read_events))
    assert notes.recalled
    return notes.recalled.laid_over(body)


def _others(count: int) -> Iterator[Event]:
    for number in range(count):
        for at in range(_EVENTS_OF_OTHERS):
            yield Event(f"other {number}", number, _START + at * SECOND, CLICKED, values={"cate_id": 1})


def _messages(bodies: Iterable[dict[str, Any]]) -> list[bytes]:
    return [message(orjson.dumps(each)) for each in bodies]


def _round(server: Server, messages: Sequence[bytes], seconds: int) -> tuple[float, float]:
    """The rate, and the server's processor time for a request in microseconds."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    rate = requests_per_second(server, messages, seconds)
    return rate, 1e6 * (sum(process.cpu_times()[:2]) - before) / (rate * seconds)


def compare(traffic: Traffic, populations: Sequence[int], seconds: int, rounds: int) -> None:
    serve, by_user = [*on_core(0), *DINSERVE, "serve", traffic.bundle], _messages(traffic.by_user)
    with ExitStack() as stack:
        sides = {_SENT: (stack.enter_context(running(serve)), _messages(traffic.sent))}
        for kind in STORES:
            for users in populations:
                store = stack.enter_context(empty_store(kind, on_core(1)))
                for events in (traffic.events, _others(users - len(by_user))):
                    load_events(store, batched(events, 20_000))
                sides[f"{kind}, {users:,} users"] = stack.enter_context(running([*serve, "--events", store])), by_user
        answers = [
            [orjson.loads(each)["scores"] for each in replies(server, messages[:20])]
            for server, messages in sides.values()
        ]
        assert all(each == answers[0] for each in answers), "the scores differ"
        found = [{name: _round(*side, seconds) for name, side in sides.items()} for _ in range(rounds + 1)][1:]
    heading("One core", "History from", "Requests a second", "Share", "Processor time for a request, us")
    for name in sides:
        rates, costs = zip(*(each[name] for each in found), strict=True)
        share = ratio(rates, [each[_SENT][0] for each in found])
        row(name, with_range(rates), f"{share:.0%}", figure(statistics.median(costs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=2, help="of each round")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    parser.add_argument("--users", type=int, default=1_000_000, help="in the larger stores, or 0 for none")
    text = "with 1, little hides what the store adds"
    parser.add_argument("--candidates", type=int, default=WORKLOADS["standard"].candidates, help=text)
    parser.add_argument("--run", type=Path, help="an --out of dinserve train")
    parser.add_argument("--data", type=Path, help="where the files of its config are")
    arguments = parser.parse_args()
    if bool(arguments.run) != bool(arguments.data):
        parser.error("--run and --data go together")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.run:
            traffic, populations = long_pasts(arguments.run, arguments.data, arguments.candidates), [_LONG_PASTS]
        else:
            count = _MOST_PER_SECOND * arguments.seconds
            traffic = standard_traffic(Path(folder, "bundle"), count, arguments.candidates)
            populations = [count, *[arguments.users] * (arguments.users > count)]
        compare(traffic, populations, arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
