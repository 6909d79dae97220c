"""What a server goes through in production, each as a drill that returns its figures.

    python -m loadtest.drills swaps|overload|chaos|soak|metrics [--seconds N]

They use the benchmark's model, and need Linux and two idle cores. The tests run short forms on the demo model.
They may use `benchmarks` and the layers below.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from loadtest.benchmarks.model import BUNDLE, FOLDER, build
from loadtest.traffic.driver import Driver, Outcome, message, wrong_replies
from loadtest.traffic.workloads import WORKLOADS, request_bodies
from loadtest.traffic.wrk import requests_per_second
from tests.servers import DINSERVE, Server, on_core, running, wait_for

Figures = dict[str, Any]


def variant(bundle: Bundle, number: int, out: Path) -> Bundle:
    """Another version of the model, whose embeddings are scaled."""
    manifest = bundle.manifest
    with BundleWriter(out) as writer:
        for role in manifest.files:
            scaled = role.startswith(("table/", "special_rows/"))
            data = bundle.read(role)
            writer.add(role, np.frombuffer(data, np.float32) * np.float32(1 + number / 50) if scaled else data)
        writer.seal(manifest.features, f"variant {number}", None)
        return writer.commit()


def megabytes(server: Server) -> float:
    """Of all its processes, with shared pages counted once."""
    parent = psutil.Process(server.process.pid)
    return round(sum(int(each.memory_full_info().pss) for each in (parent, *parent.children())) / 1e6, 1)


def _milliseconds(outcomes: Sequence[Outcome], percentile: float) -> float:
    return round(1000 * float(np.percentile([each.seconds for each in outcomes], percentile)), 1)


def _bodies(bundle: Bundle, workload: str, count: int) -> list[bytes]:
    return request_bodies(bundle.manifest.features, WORKLOADS[workload], count, seed=0)


def _with_two_workers(stack: ExitStack, path: Path, *options: object) -> Server:
    server = stack.enter_context(running([*DINSERVE, "serve", path, "--workers", 2, *options]))
    wait_for(lambda: server.log.count("startup complete") == 2)
    return server


def swaps(bundle: Bundle, seconds: float = 40, count: int = 20) -> Figures:
    """Eight busy connections to two workers, for `seconds` with no swap and then as long with `count` of them."""
    bodies = _bodies(bundle, "standard", 100)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundles = [variant(bundle, number, folder / f".v{number}") for number in range(count + 1)]
        (folder / "v0").symlink_to(".v0")
        server = _with_two_workers(stack, folder)

        def swap_all() -> None:
            for number in range(1, count + 1):
                (folder / f"v{number}").symlink_to(f".v{number}")
                time.sleep(seconds / count)
                wait_for(lambda number=number: server.log.count(f"Serving v{number},") == 2)  # type: ignore[misc]

        async def under_load(action: Any, *arguments: Any) -> list[Outcome]:
            async with Driver(server, list(map(message, bodies))) as driver:
                acting = asyncio.ensure_future(asyncio.to_thread(action, *arguments))
                await driver.closed_loop(8, lambda: not acting.done())
                acting.result()
                return driver.outcomes

        steady, before = uvloop.run(under_load(time.sleep, seconds)), megabytes(server)
        swapping = uvloop.run(under_load(swap_all))
        time.sleep(1)
        workers = psutil.Process(server.process.pid).children()
        mapped = {
            Path(each.path).parent.name for one in workers for each in one.memory_maps() if str(folder) in each.path
        }
        return {
            "requests": len(swapping),
            "failed": sum(each.status != 200 for each in steady + swapping),
            "versions seen": len({json.loads(each.reply).get("model_version") for each in swapping}),
            "p99 ms, steady and swapping": [_milliseconds(steady, 99), _milliseconds(swapping, 99)],
            "MB before and after": [before, megabytes(server)],
            "versions still mapped": len(mapped),
            "wrong": wrong_replies(swapping, bodies, bundles),
        }


def overload(bundle: Bundle, seconds: float = 60, deadline_ms: float | None = 100) -> Figures:
    """Open loop on one core: half of capacity, then three times capacity for `seconds`, then half again."""
    bodies, calm = _bodies(bundle, "standard", 500), min(seconds, 5)
    headers = {"X_Deadline_Ms": deadline_ms} if deadline_ms else {}

    async def drive(server: Server) -> tuple[float, float, list[Outcome]]:
        async with Driver(server, list(map(message, bodies))) as driver:
            end = time.monotonic() + calm
            await driver.closed_loop(8, lambda: time.monotonic() < end)
            capacity = len(driver.outcomes) / calm
        async with Driver(server, [message(body, **headers) for body in bodies]) as driver:
            start = time.monotonic()
            await driver.open_loop([(capacity / 2, calm), (3 * capacity, seconds), (capacity / 2, 2 + calm)])
            return capacity, start + calm, driver.outcomes

    with running([*on_core(0), *DINSERVE, "serve", bundle.path]) as server:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(cores)[1:] or cores)
        gc.disable()  # A collection here would read as the server's delay.
        try:
            capacity, start, outcomes = uvloop.run(drive(server))
        finally:
            gc.enable()
            os.sched_setaffinity(0, cores)
    before = [each for each in outcomes if each.due < start]
    during = [each for each in outcomes if start <= each.due < start + seconds]
    after = [each for each in outcomes if each.due >= start + seconds + 2]
    served, refused = ([each for each in during if each.status == status] for status in (200, 503))
    return {
        "capacity": round(capacity),
        "statuses": dict(Counter(each.status for each in during)),
        "share of capacity served": round(len(served) / seconds / capacity, 2),
        "served ms: p50, p99, most": [_milliseconds(served, each) for each in (50, 99, 100)],
        "served late, by the client's clock": sum(1000 * each.seconds > (deadline_ms or 10_000) for each in served),
        "refused ms: p50, p99": [_milliseconds(refused, each) for each in (50, 99)] if refused else None,
        "p99 ms before, and from 2 s after": [_milliseconds(before, 99), _milliseconds(after, 99)],
        "failed from 2 s after": sum(each.status != 200 for each in after),
        "wrong": wrong_replies(outcomes, bodies, [bundle]),
    }


def _bad_messages(bodies: Sequence[bytes], draw: random.Random) -> list[bytes]:
    request = json.loads(bodies[0])
    first = next(iter(request["candidates"]))
    changes = [[True], ["?"] * 10_001, [1.5], 7, [[]], [{}], [1e999]]
    bad = [json.dumps(request | {"candidates": request["candidates"] | {first: each}}).encode() for each in changes]
    bad += [body[: draw.randrange(len(body))] for body in bodies[:10]]
    bad += [
        b"[" * 100_000,
        b"\xff\xfe",
        b"null",
        b'{"candidate": []}',
        json.dumps(request | {"model_version": "?"}).encode(),
    ]
    return [
        *map(message, bad),
        message(b" " * (8 * 2**20 + 1)),
        b"\x00 nonsense\r\n\r\n",
        message(bodies[0], X_Deadline_Ms="?"),
    ]


async def _mixed_traffic(
    server: Server, good: Sequence[bytes], bad: Sequence[bytes], count: int, seed: int
) -> list[Outcome]:
    """On 32 connections: 70% good requests, 20% malformed or oversized, and 10% abandoned part-way or once sent."""
    draw, remaining = random.Random(seed), iter(range(count))
    async with Driver(server, [*good, *bad]) as driver:

        async def user() -> None:
            for _ in remaining:
                if (kind := draw.random()) < 0.9:
                    await driver.send(draw.randrange(len(good)) if kind < 0.7 else len(good) + draw.randrange(len(bad)))
                    continue
                _, writer = await driver.connect()
                whole = draw.choice(good)
                writer.write(whole[: draw.choice([len(whole), draw.randrange(len(whole))])])
                writer.close()

        await asyncio.gather(*(user() for _ in range(32)))
        return driver.outcomes


def chaos(bundle: Bundle, seconds: float = 0, count: int = 10_000) -> Figures:
    """Rounds of `count` mixed requests of all sizes to two workers, for at least `seconds`."""
    bodies = [*_bodies(bundle, "small", 150), *_bodies(bundle, "standard", 50), *_bodies(bundle, "large", 2)]
    good, bad = list(map(message, bodies)), _bad_messages(bodies, random.Random(0))
    statuses: dict[bool, Counter[int]] = {True: Counter(), False: Counter()}
    memory: list[float] = []
    wrong, end = 0, time.monotonic() + seconds
    with ExitStack() as stack:
        server = _with_two_workers(stack, bundle.path)
        while not memory or time.monotonic() < end:
            outcomes = uvloop.run(_mixed_traffic(server, good, bad, count, seed=len(memory)))
            for outcome in outcomes:
                statuses[outcome.request < len(good)][outcome.status] += 1
            wrong += wrong_replies([each for each in outcomes if each.request < len(good)], bodies, [bundle])
            memory.append(megabytes(server))
        tracebacks = server.log.count("Traceback")
    tenths = [round(float(np.median(part))) for part in np.array_split(memory, min(10, len(memory)))]
    figures = {"good": dict(statuses[True]), "bad": dict(statuses[False]), "wrong": wrong, "tracebacks": tracebacks}
    return figures | {"MB in each tenth of the run": tenths}


def soak(bundle: Bundle, seconds: float = 1200) -> Figures:
    return chaos(bundle, seconds)


def metrics(bundle: Bundle, seconds: float = 5, rounds: int = 9) -> Figures:
    """The small workload through wrk, with and without metrics in turn."""
    rates: dict[str, list[float]] = {"--metrics": [], "--no-metrics": []}
    with ExitStack() as stack:
        messages = list(map(message, _bodies(bundle, "small", 5000)))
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


def main() -> None:
    drills: dict[str, Any] = {each.__name__: each for each in (swaps, overload, chaos, soak, metrics)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drill", choices=list(drills))
    parser.add_argument("--seconds", type=float, default=argparse.SUPPRESS)
    parser.add_argument("--deadline-ms", type=float, default=argparse.SUPPRESS, help="for overload; 0 sends none")
    options = vars(parser.parse_args())
    build(FOLDER)
    for name, value in drills[options.pop("drill")](Bundle.open(FOLDER / BUNDLE), **options).items():
        print(f"{name}: {value}")
