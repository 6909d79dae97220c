"""More traffic than a core can score, or nearly as much. The server has one core, and the load comes from the other."""

import asyncio
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import orjson

from dinserve.bundle.reader import Bundle
from dinserve.scoring.sampling import RequestSampler
from loadtest.drills import Figures, milliseconds, workload_bodies
from loadtest.traffic.driver import CONNECTIONS, Driver, Outcome, message, run_load, wrong_replies
from tests.servers import DINSERVE, Server, on_core, running

_DEFAULT_DEADLINE_MS = 10_000
_SECONDS_TO_RECOVER = 2


@contextmanager
def _on_a_core_of_its_own(bundle: Bundle) -> Iterator[Server]:
    with running([*on_core(0), *DINSERVE, "serve", bundle.path]) as server:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(cores)[1:] or cores)
        try:
            yield server
        finally:
            os.sched_setaffinity(0, cores)


def _messages(bodies: Sequence[bytes], deadline_ms: float = 0, **headers: object) -> list[bytes]:
    return [message(body, **headers, **({"X_Deadline_Ms": deadline_ms} if deadline_ms else {})) for body in bodies]


def _closed_loop(server: Server, messages: Sequence[bytes], connections: int, seconds: float) -> list[Outcome]:
    async def drive() -> list[Outcome]:
        async with Driver(server, messages) as driver:
            end = time.monotonic() + seconds
            await driver.closed_loop(connections, lambda: time.monotonic() < end)
        return driver.outcomes

    return run_load(drive())


def _open_loop(server: Server, messages: Sequence[bytes], phases: Sequence[tuple[float, float]]) -> Driver:
    async def drive() -> Driver:
        async with Driver(server, messages) as driver:
            await driver.open_loop(phases)
        return driver

    return run_load(drive())


def _capacity(server: Server, bodies: Sequence[bytes], seconds: float) -> float:
    return len(_closed_loop(server, _messages(bodies), CONNECTIONS, seconds)) / seconds


def _stall(server: Server, seconds: float) -> None:
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    server.process.send_signal(signal.SIGCONT)


def _statuses(outcomes: Sequence[Outcome]) -> dict[int, int]:
    return dict(Counter(each.status for each in outcomes))


def overload(bundle: Bundle, seconds: float = 60, deadline_ms: float = 100) -> Figures:
    """Open loop: half of capacity, then three times capacity for `seconds`, then half again.

    A deadline of 0 sends none.
    """
    bodies, calm = workload_bodies(bundle, "standard", 500), min(seconds, 5)
    with _on_a_core_of_its_own(bundle) as server:
        capacity = _capacity(server, bodies, calm)
        phases = [(capacity / 2, calm), (3 * capacity, seconds), (capacity / 2, _SECONDS_TO_RECOVER + calm)]
        outcomes = _open_loop(server, _messages(bodies, deadline_ms), phases).outcomes
    start = min(each.due for each in outcomes) + calm
    before = [each for each in outcomes if each.due < start]
    during = [each for each in outcomes if start <= each.due < start + seconds]
    after = [each for each in outcomes if each.due >= start + seconds + _SECONDS_TO_RECOVER]
    served, refused = ([each for each in during if each.status == status] for status in (200, 503))
    late = sum(1000 * each.seconds > (deadline_ms or _DEFAULT_DEADLINE_MS) for each in served)
    return {
        "capacity": round(capacity),
        "statuses": _statuses(during),
        "share of capacity served": round(len(served) / seconds / capacity, 2),
        "served ms: p50, p99, most": [milliseconds(served, each) for each in (50, 99, 100)],
        "served late, by the client's clock": late,
        "refused ms: p50, p99": [milliseconds(refused, each) for each in (50, 99)] if refused else None,
        "p99 ms before, and from 2 s after": [milliseconds(before, 99), milliseconds(after, 99)],
        "failed from 2 s after": sum(each.status != 200 for each in after),
        "wrong": wrong_replies(outcomes, bodies, [bundle]),
    }


def storm(
    bundle: Bundle,
    seconds: float = 20,
    connections: int = 2000,
    deadline_ms: float = 0,
    workload: str = "standard",
    connection_header: str = "keep-alive",
) -> Figures:
    """Each connection sends a request as soon as its last is answered or refused, for `seconds`.

    Useful replies are scores that came within the storm, and within their deadline by the client's clock. A deadline
    of 0 sends none. With `close` as the header, each request takes a new connection.
    """
    bodies, calm = workload_bodies(bundle, workload, 500), min(seconds / 4, 3)

    async def drive(server: Server, rate: float) -> tuple[float, list[Outcome], list[Outcome]]:
        messages = _messages(bodies, deadline_ms, Connection=connection_header)
        async with Driver(server, messages) as stormy, Driver(server, messages) as polite, asyncio.TaskGroup() as group:
            end = time.monotonic() + seconds
            group.create_task(stormy.closed_loop(connections, lambda: time.monotonic() < end))
            await asyncio.sleep(seconds + _SECONDS_TO_RECOVER)
            await polite.open_loop([(rate, calm)])
        return end, stormy.outcomes, polite.outcomes

    with _on_a_core_of_its_own(bundle) as server:
        capacity = _capacity(server, bodies, calm)
        before = _open_loop(server, _messages(bodies, deadline_ms), [(capacity / 2, calm)]).outcomes
        end, during, after = run_load(drive(server, capacity / 2))
        tracebacks = server.log.count("Traceback")
    allowed = (deadline_ms or _DEFAULT_DEADLINE_MS) / 1000
    served, refused = ([each for each in during if each.status == status] for status in (200, 503))
    useful = sum(each.seconds <= min(allowed, end - each.due) for each in served)
    return {
        "capacity": round(capacity),
        "statuses": _statuses(during),
        "useful share of capacity": round(useful / seconds / capacity, 2),
        "served ms: p50, p99": [milliseconds(served, each) for each in (50, 99)],
        "refused ms: p50, p99": [milliseconds(refused, each) for each in (50, 99)] if refused else None,
        "p50 ms before, and from 2 s after": [milliseconds(before, 50), milliseconds(after, 50)],
        "p99 ms before, and from 2 s after": [milliseconds(before, 99), milliseconds(after, 99)],
        "failed from 2 s after": sum(each.status != 200 for each in after),
        "tracebacks": tracebacks,
        "wrong": wrong_replies([*during, *after], bodies, [bundle]),
    }


def open_loop(bundle: Bundle, seconds: float = 10, share: float = 0.85, stall_ms: float = 0) -> Figures:
    """Small requests, open loop, at `share` of their closed-loop rate. The server may be stopped once, early on."""
    bodies = workload_bodies(bundle, "small", 2000)
    with _on_a_core_of_its_own(bundle) as server:
        capacity = _capacity(server, bodies, min(seconds, 3))
        if stall_ms:
            threading.Timer(seconds / 10, _stall, (server, stall_ms / 1000)).start()
        driver = _open_loop(server, _messages(bodies), [(share * capacity, seconds)])
    return {
        "closed-loop rate": round(capacity),
        "statuses": _statuses(driver.outcomes),
        "ms: p50, p99, most": [milliseconds(driver.outcomes, each) for each in (50, 99, 100)],
        "connections opened": driver.connections_opened,
        "wrong": wrong_replies(driver.outcomes, bodies, [bundle]),
    }


def explain_flood(
    bundle: Bundle, seconds: float = 10, callers: int = 16, candidates: int = 999, history: int = 1000
) -> Figures:
    """Small requests, 50 a second, beside callers that each ask for one large explanation after another."""
    bodies = workload_bodies(bundle, "small", 500)
    large = orjson.dumps(RequestSampler(bundle.manifest.features, 0).request(candidates, history))

    async def drive(server: Server) -> tuple[list[Outcome], list[Outcome]]:
        flooding = Driver(server, [message(large, "/explain")], keeps_replies=False)
        async with flooding, Driver(server, _messages(bodies)) as small:
            sending = asyncio.ensure_future(small.open_loop([(50, seconds)]))
            await flooding.closed_loop(callers, lambda: not sending.done())
            sending.result()
        return flooding.outcomes, small.outcomes

    with _on_a_core_of_its_own(bundle) as server:
        explained, small = run_load(drive(server))
    return {
        "explanations": _statuses(explained),
        "their ms: p50": milliseconds(explained, 50),
        "small requests": _statuses(small),
        "their ms: p50, p99, most": [milliseconds(small, each) for each in (50, 99, 100)],
        "wrong": wrong_replies(small, bodies, [bundle]),
    }
