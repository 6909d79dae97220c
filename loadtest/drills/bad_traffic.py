"""Good requests among malformed, oversized and abandoned ones."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import uvloop

from dinserve.bundle.reader import Bundle
from loadtest.drills import Figures, megabytes, with_two_workers, workload_bodies
from loadtest.traffic.driver import Driver, Outcome, message, wrong_replies
from tests.servers import Server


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
    bodies = [
        *workload_bodies(bundle, "small", 150),
        *workload_bodies(bundle, "standard", 50),
        *workload_bodies(bundle, "large", 2),
    ]
    good, bad = list(map(message, bodies)), _bad_messages(bodies, random.Random(0))
    statuses: dict[bool, Counter[int]] = {True: Counter(), False: Counter()}
    memory: list[float] = []
    wrong, end = 0, time.monotonic() + seconds
    with ExitStack() as stack:
        server = with_two_workers(stack, bundle.path)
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
    """Chaos, for long enough to show a leak."""
    return chaos(bundle, seconds)
