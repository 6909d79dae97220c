"""More traffic than a core can score."""

import gc
import os
import time
from collections import Counter

import uvloop

from dinserve.bundle.reader import Bundle
from loadtest.drills import Figures, milliseconds, workload_bodies
from loadtest.traffic.driver import Driver, Outcome, message, wrong_replies
from tests.servers import DINSERVE, Server, on_core, running


def overload(bundle: Bundle, seconds: float = 60, deadline_ms: float = 100) -> Figures:
    """Open loop on one core: half of capacity, then three times capacity for `seconds`, then half again.

    A deadline of 0 sends none.
    """
    bodies, calm = workload_bodies(bundle, "standard", 500), min(seconds, 5)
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
        "served ms: p50, p99, most": [milliseconds(served, each) for each in (50, 99, 100)],
        "served late, by the client's clock": sum(1000 * each.seconds > (deadline_ms or 10_000) for each in served),
        "refused ms: p50, p99": [milliseconds(refused, each) for each in (50, 99)] if refused else None,
        "p99 ms before, and from 2 s after": [milliseconds(before, 99), milliseconds(after, 99)],
        "failed from 2 s after": sum(each.status != 200 for each in after),
        "wrong": wrong_replies(outcomes, bodies, [bundle]),
    }
