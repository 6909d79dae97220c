"""How many events a second one core takes through POST /events, and the bytes that they are stored in.

The server has the first core. The load and Redis, which syncs every write, share the second.

python -m loadtest.event_writes [--stores file redis cluster] [--users 1000000] [--ids]
"""

import argparse
import asyncio
import itertools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import orjson
import psutil

from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.events.event import CLICKED, NOT_CLICKED, user_digest, validate_events
from dinserve.events.record import Past, tail_entry
from dinserve.events.storage import Fold, Stored
from dinserve.events.store import LONG_TAIL_BYTES, load_events, open_store, storage_at
from loadtest.benchmarks.contenders import ours
from loadtest.benchmarks.reporting import figure, heading, ratio, row, with_range
from loadtest.traffic.driver import message, seconds_each
from tests.redis_servers import RedisServer, cluster
from tests.servers import CORES, Server, wait_for

_BATCH, _BATCHES_IN_A_ROUND = 100, 300
_FEW_USERS, _EVENTS_EACH = 10_000, 20
_BUSY_USERS, _EVENTS_OF_THE_BUSY = 1000, 5000  # Enough to fill both actions
_SIZED_USERS, _SIZED_EVENTS = 5000, (20, 100)


class Traffic:
    """New events in time order. One in five is a click, and items have up to six digits."""

    def __init__(self, with_ids: bool) -> None:
        self.random, self._with_ids = Random(0), with_ids
        self._times = itertools.count(time.time() - 86400, 0.001)

    def events(self, users: Iterable[int]) -> list[dict[str, Any]]:
        random = self.random
        return [
            {"user": user, "item": random.randrange(10**6), "time": round(next(self._times), 3)}
            | {"action": CLICKED if random.random() < 0.2 else NOT_CLICKED}
            | ({"id": random.randbytes(8).hex()} if self._with_ids else {})
            for user in users
        ]

    def batch(self, users: int) -> bytes:
        return message(orjson.dumps({"events": self.events(self.random.sample(range(users), _BATCH))}), "/events")


class Place(NamedTuple):
    location: str
    nodes: Sequence[RedisServer] = ()

    def size(self) -> int:
        """Of a file, once nobody has it open."""
        sizes = [int(each.client.info("memory")["used_memory"]) for each in self.nodes]
        return sum(sizes) if sizes else Path(self.location).stat().st_size

    def make_durable(self) -> None:
        for node in self.nodes:
            node.client.config_set("appendonly", "yes")
        for node in self.nodes:
            wait_for(lambda: not node.client.info("persistence")["aof_rewrite_in_progress"], 600)
        os.sync()

    def bring_into_memory(self) -> None:
        """Some kernels drop a file's pages after a few idle seconds, however much memory is free."""
        if not self.nodes:
            with Path(self.location).open("rb", buffering=0) as file:
                while file.read(2**20):
                    pass


@contextmanager
def _empty_place(kind: str) -> Iterator[Place]:
    with ExitStack() as stack:
        if kind == "file":
            yield Place(f"{stack.enter_context(tempfile.TemporaryDirectory())}/events.db")
        else:
            options = "--appendfsync", "always"
            if kind == "cluster":
                nodes = stack.enter_context(cluster(*options))
            else:
                nodes = [stack.enter_context(RedisServer(*options))]
            yield Place(nodes[0].url, nodes)


async def _fill(location: str, traffic: Traffic, users: int, events_each: int) -> None:
    """As after long use: tails have every length up to the longest, so folds are due from the first batch on.

    All users get copies of one record, since adding a million users' events would take ten minutes.
    """
    await (await open_store(location)).close()
    base = Past.of(validate_events(traffic.events([0] * events_each))).as_base()
    entries = [tail_entry(each, int(time.time())) for each in validate_events(traffic.events([0] * 100))]
    tails = [each for each in itertools.accumulate(entries, initial=b"") if len(each) < LONG_TAIL_BYTES]
    await (storage := storage_at(location)).open(create=False)
    for digests in itertools.batched(sorted(map(user_digest, range(users))), 2000):
        # Folding part of each tail away leaves the file's pages with the room that they have in use.
        chosen = zip(digests, traffic.random.choices(tails, k=len(digests)), strict=True)
        await storage.append({digest: tails[2] + tail for digest, tail in chosen}, 2**30)
        await storage.fold([Fold(each, Stored(b"", tails[2]), base) for each in digests])
    await storage.close()


def _cpu_seconds(server: Server) -> float:
    parent = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (parent, *parent.children()))


def _rates(kind: str, traffic: Traffic, many_users: int, rounds: int) -> None:
    cases = {
        f"{_FEW_USERS:,} users": (_FEW_USERS, _EVENTS_EACH),
        f"{many_users:,} users": (many_users, _EVENTS_EACH),
        f"{_BUSY_USERS:,} users at the bound": (_BUSY_USERS, _EVENTS_OF_THE_BUSY),
    }
    rates, costs = ({title: list[float]() for title in cases} for _ in range(2))
    with ExitStack() as stack:
        places, servers = {}, {}
        for title, sizes in cases.items():
            places[title] = place = stack.enter_context(_empty_place(kind))
            asyncio.run(_fill(place.location, traffic, *sizes))
            place.make_durable()
            servers[title] = stack.enter_context(ours(DEMO_BUNDLE, "--events", place.location)).server
        for _, (title, server) in itertools.product(range(rounds), servers.items()):
            batches = [traffic.batch(cases[title][0]) for _ in range(_BATCHES_IN_A_ROUND)]
            places[title].bring_into_memory()
            before = _cpu_seconds(server)
            rates[title].append(_BATCH / seconds_each(server, batches))
            costs[title].append(1e6 * (_cpu_seconds(server) - before) / (_BATCH * len(batches)))
    for title, each in rates.items():
        share = ratio(each, next(iter(rates.values())))
        row(kind, title, with_range(each), f"{share:.0%}", figure(statistics.median(costs[title])))


def _sizes(kind: str, traffic: Traffic) -> None:
    """Users are drawn at random for each event, so the pages and the tails are as full as in use."""
    with _empty_place(kind) as place:
        load_events(place.location, [])
        empty, sizes = place.size(), []
        for before, after in itertools.pairwise((0, *_SIZED_EVENTS)):
            drawn = (traffic.random.choices(range(_SIZED_USERS), k=_SIZED_USERS) for _ in range(after - before))
            load_events(place.location, map(validate_events, map(traffic.events, drawn)))
            sizes.append((place.size() - empty) / _SIZED_USERS)
    each_event = (sizes[1] - sizes[0]) / (_SIZED_EVENTS[1] - _SIZED_EVENTS[0])
    row(kind, *map(figure, (*sizes, sizes[0] - _SIZED_EVENTS[0] * each_event, each_event)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stores", nargs="+", choices=["file", "redis", "cluster"], default=["file", "redis"])
    parser.add_argument("--users", type=int, default=1_000_000, help="in the large store")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only the bytes")
    parser.add_argument("--ids", action="store_true", help="give each event an id of 16 characters")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    os.sched_setaffinity(0, CORES[1:2] or CORES)
    traffic = Traffic(given.ids)
    if given.rounds:
        columns = "Store", "Holding", "Events per second", "Of the first", "Server's CPU us for each"
        heading(f"In batches of {_BATCH} different users", *columns)
        for kind in given.stores:
            _rates(kind, traffic, given.users, given.rounds)
    heading("Bytes", "Store", *(f"A user with {each} events" for each in _SIZED_EVENTS), "Each user", "Each event")
    for kind in given.stores:
        _sizes(kind, traffic)


if __name__ == "__main__":
    main()
