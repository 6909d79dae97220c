"""A lean HTTP client that keeps every reply, for load tests that check scores or keep to a schedule."""

import asyncio
import gc
import itertools
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import orjson
import uvloop

from dinserve.bundle.reader import Bundle
from dinserve.engines.probes import TOLERANCE
from dinserve.scoring.model import Model
from tests.servers import Server

CONNECTIONS = 8


class Outcome(NamedTuple):
    request: int
    due: float
    """When it was to be sent. Latency counts from then, so that a late start hides nothing."""
    seconds: float
    status: int
    """0 if the connection failed."""
    reply: bytes


def message(body: bytes, path: str = "/predict", /, **headers: object) -> bytes:
    lines = "".join(
        f"{name.replace('_', '-')}: {value}\r\n" for name, value in ({"Content_Length": len(body)} | headers).items()
    )
    return f"POST {path} HTTP/1.1\r\nHost: test\r\n{lines}\r\n".encode() + body


class Driver:
    """It opens another connection whenever none is free."""

    def __init__(self, server: Server, messages: Sequence[bytes], keeps_replies: bool = True) -> None:
        self._keeps_replies = keeps_replies
        self._port, self._messages = int(server.url.rpartition(":")[2]), messages
        self._free: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._writers: list[asyncio.StreamWriter] = []
        self.outcomes: list[Outcome] = []

    @property
    def connections_opened(self) -> int:
        return len(self._writers)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for writer in self._writers:  # Even those being closed: one may still be sending a refused body.
            writer.transport.abort()
        await asyncio.gather(*(writer.wait_closed() for writer in self._writers), return_exceptions=True)
        await asyncio.sleep(0.05)  # uvloop frees a closed transport a turn later, and can't stop before that.

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**20)
        self._writers.append(writer)
        return reader, writer

    async def send(self, request: int, due: float | None = None) -> None:
        due, status, reply = due or time.monotonic(), 0, b""
        while self._free and self._free[-1][0].at_eof():  # The server closed it for being idle.
            self._free.pop()
        reader, writer = self._free.pop() if self._free else await self.connect()
        try:
            writer.write(self._messages[request % len(self._messages)])
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            reply = await reader.readexactly(int(head.partition(b"\ncontent-length: ")[2].partition(b"\r")[0]))
            status = int(head[9:12])
        except (OSError, asyncio.IncompleteReadError):
            pass
        if status and b"connection: close" not in head:
            self._free.append((reader, writer))
        else:
            writer.close()
        reply = reply if self._keeps_replies else b""
        self.outcomes.append(Outcome(request % len(self._messages), due, time.monotonic() - due, status, reply))

    async def closed_loop(self, connections: int, go_on: Callable[[], bool]) -> None:
        async def user() -> None:
            while go_on():
                await self.send(next(numbers))

        numbers = itertools.count()
        await asyncio.gather(*(user() for _ in range(connections)))

    async def open_loop(self, phases: Sequence[tuple[float, float]]) -> None:
        """Poisson arrivals at each (rate, seconds) in turn, whatever the server does."""
        random, start, times = np.random.default_rng(0), time.monotonic(), []
        for rate, seconds in phases:
            times += sorted(random.uniform(start, start := start + seconds, int(rate * seconds)).tolist())
        async with asyncio.TaskGroup() as group:
            for number, due in enumerate(times):
                if (early := due - time.monotonic()) > 0 or number % 50 == 0:
                    await asyncio.sleep(max(early, 0.001) if early > 0 else 0)
                group.create_task(self.send(number, min(due, time.monotonic())))


def run_load[Result](load: Coroutine[Any, Any, Result]) -> Result:
    """Without garbage collections, which would count as the server's time."""
    gc.disable()
    try:
        return uvloop.run(load)
    finally:
        gc.enable()


def send_all(server: Server, messages: Sequence[bytes], connections: int) -> list[Outcome]:
    """Each message once, and each must succeed. The outcomes are in the messages' order."""

    async def send() -> list[Outcome]:
        async with Driver(server, messages) as driver:
            await driver.closed_loop(connections, partial(next, itertools.repeat(True, len(messages)), False))
        return driver.outcomes

    outcomes = sorted(run_load(send()))
    if failed := next((each for each in outcomes if each.status != 200), None):
        raise RuntimeError(f"a request got {failed.status} {failed.reply[:500]!r}:\n{server.log}")
    return outcomes


def seconds_each(server: Server, messages: Sequence[bytes], connections: int = CONNECTIONS) -> float:
    """From the first message to the last reply, divided among them."""
    outcomes = send_all(server, messages, connections)
    return (max(each.due + each.seconds for each in outcomes) - outcomes[0].due) / len(outcomes)


def replies(server: Server, messages: Sequence[bytes]) -> list[bytes]:
    return [each.reply for each in send_all(server, messages, 1)]


def wrong_replies(outcomes: Sequence[Outcome], bodies: Sequence[bytes], bundles: Sequence[Bundle]) -> int:
    """How many of the 200s lack the scores that the version they name gives to their own request."""
    models = {each.manifest.model_version: each for each in bundles}
    by_version: dict[str, list[tuple[int, Any]]] = {}
    for outcome in outcomes:
        if outcome.status == 200:
            reply = orjson.loads(outcome.reply)
            by_version.setdefault(reply["model_version"], []).append((outcome.request, np.float32(reply["scores"])))
    wrong = 0
    for version, replies in by_version.items():
        model = Model(models[version])
        expected = {request: model.predict(bodies[request])["scores"] for request in {each for each, _ in replies}}
        wrong += sum(
            scores.shape != expected[request].shape or not np.abs(scores - expected[request]).max() <= TOLERANCE
            for request, scores in replies
        )
    return wrong
