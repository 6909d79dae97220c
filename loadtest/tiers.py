"""What serving through Redis costs, on the benchmark's model and the standard workload.

    python -m loadtest.tiers [--seconds 10] [--rounds 5]

Needs Linux, two idle cores, wrk and redis-server. Servers take turns on one core; wrk and Redis share the other.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import orjson
import psutil

from dinexport import export_model
from dinserve.bundle.features import Features
from dinserve.bundle.reader import Bundle
from dinserve.updates import Updater
from loadtest.benchmarks.contenders import Contender, check_same_scores
from loadtest.benchmarks.interfaces import PREDICT, Body
from loadtest.benchmarks.model import ITEMS, WIDTH, benchmark_din
from loadtest.traffic.workloads import WORKLOADS, requests
from loadtest.traffic.wrk import requests_per_second
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, Server, on_core, running, wait_for

_MOST_PER_SECOND = 2000  # A round has this many distinct requests for each second, so that none repeats.


def publish(folder: Path, redis: RedisServer, items: int) -> list[object]:
    """Returns the command that serves the thin bundle."""
    export_model(benchmark_din(items), folder / "full")
    before, start = redis.client.info("memory")["used_memory"], time.monotonic()
    command = [*DINSERVE, "publish", str(folder / "full"), "--redis-url", redis.url, "--thin", str(folder / "thin")]
    subprocess.run(command, check=True, capture_output=True)
    seconds, used = time.monotonic() - start, redis.client.info("memory")["used_memory"] - before
    rows = sum(table.rows for table in Bundle.open(folder / "full").manifest.features.tables.values())
    print(f"{rows:,} rows of {4 * WIDTH} bytes: published in {seconds:.1f} s, {used / rows:.1f} bytes each in Redis")
    return [*on_core(0), *DINSERVE, "serve", folder / "thin", "--redis-url", redis.url]


def _counts(server: Server) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = server.client.get("/cache").json()
    return counts


def _bodies(features: Features, seconds: int, seed: int) -> list[Body]:
    return requests(features, WORKLOADS["standard"], _MOST_PER_SECOND * seconds, seed)


def compare_rates(folder: Path, thin: list[object], seconds: int, rounds: int) -> None:
    features = Bundle.open(folder / "full").manifest.features
    files = [*on_core(0), *DINSERVE, "serve", folder / "full"]
    commands = {"files": files, "default cache": thin, "no cache": [*thin, "--cache-rows", 0]}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for seed in range(rounds + 1):
            bodies = _bodies(features, seconds, seed)
            check_same_scores({name: Contender(server) for name, server in servers.items()}, bodies[-5:])
            messages = list(map(PREDICT.message, bodies))
            for name, server in servers.items():
                rates[name].append(requests_per_second(server, messages, seconds))
        median = {name: statistics.median(each[1:]) for name, each in rates.items()}  # The first round warms up.
        for name, each in rates.items():
            spread = f"{min(each[1:]):,.0f} to {max(each[1:]):,.0f}"
            print(f"{name}: {median[name]:,.0f} requests per second ({spread}), {median[name] / median['files']:.0%}")

        bodies = _bodies(features, 1, seed=rounds + 1)
        for name in ("default cache", "no cache"):
            before = _counts(servers[name])
            replies = [servers[name].client.post("/predict", json=body) for body in bodies]
            if refused := [reply.text for reply in replies if not reply.is_success]:
                print(f"{name}: {len(refused)} of {len(bodies)} requests were refused: {refused[0]}")
            grown = {
                store: {key: value - before[store][key] for key, value in counts.items()}
                for store, counts in _counts(servers[name]).items()
            }
            fetched, hits, misses = (sum(each[key] for each in grown.values()) for key in ("fetched", "hits", "misses"))
            by_store = ", ".join(f"{store} {n['hits'] / (n['hits'] + n['misses']):.0%}" for store, n in grown.items())
            print(f"{name}: {fetched / len(bodies):.0f} rows a request, {hits / (hits + misses):.0%} hits ({by_store})")


def measure_replica(folder: Path, thin: list[object], label: str) -> None:
    messages = list(map(PREDICT.message, _bodies(Bundle.open(folder / "full").manifest.features, 5, seed=99)))
    for _ in range(2):  # The first leaves its hot keys for the second.
        with running(thin) as server:
            requests_per_second(server, messages, 5)
            memory = psutil.Process(server.process.pid).memory_info().rss
    print(f"{label}: ready in {server.seconds_to_ready:.2f} s, {memory / 1e6:.0f} MB resident after load")


def measure_updates(folder: Path, thin: list[object], url: str) -> None:
    updater, delays = Updater(folder / "thin", url), []
    with running(thin) as first, running(thin) as second:
        for item in range(ITEMS, ITEMS + 50):
            body = orjson.dumps({"user": {"user_id": 1, "cate_id": 1, "price": 1}, "candidates": {"item_id": [item]}})

            def known_to_both(body: bytes = body) -> bool:
                return all(
                    "unknown" not in each.client.post("/predict", content=body).json() for each in (first, second)
                )

            time.sleep(item % 10 / 100)
            start = time.monotonic()
            updater.update(rows={"item_id": {item: [0.5] * WIDTH}})
            wait_for(known_to_both)
            delays.append(1000 * (time.monotonic() - start))
    print(f"An update reaches two replicas in {statistics.median(delays):.0f} ms (at most {max(delays):.0f} ms of 50)")

    lines = [orjson.dumps({"rows": {"item_id": {str(2 * ITEMS + item): [0.5] * WIDTH}}}) for item in range(100_000)]
    (folder / "updates.jsonl").write_bytes(b"\n".join(lines))
    start = time.monotonic()
    updater.update_from_file(folder / "updates.jsonl")
    print(f"100,000 updates of one row each are delivered in {time.monotonic() - start:.1f} s")
    measure_replica(folder, thin, "With those updates")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="of each round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for items in (ITEMS, 10 * ITEMS):
        with tempfile.TemporaryDirectory() as name, RedisServer(launcher=on_core(1)) as redis:
            thin = publish(folder := Path(name), redis, items)
            measure_replica(folder, thin, f"With {items:,} items")
            if items == ITEMS:
                compare_rates(folder, thin, arguments.seconds, arguments.rounds)
                measure_updates(folder, thin, redis.url)


if __name__ == "__main__":
    main()
