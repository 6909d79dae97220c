"""How long one request can keep a worker from answering others."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from loadtest.drills import Figures
from loadtest.drills.large_bodies import Case, cases, export_every_kind
from tests.servers import DINSERVE, Server, on_core, running


class Hold(NamedTuple):
    status: int
    reply: bytes
    seconds: float
    waits: list[float]
    """Of each call to /healthz meanwhile."""


def _post(address: str, case: Case) -> tuple[int, bytes]:
    connection = HTTPConnection(address)
    try:
        connection.request("POST", case.path, case.body, {name: str(each) for name, each in case.headers.items()})
        return (response := connection.getresponse()).status, response.read()
    finally:
        connection.close()


def hold_of(server: Server, case: Case) -> Hold:
    """Asks for /healthz, one call after another, until the body has been answered and what it left is freed."""
    health, waits = HTTPConnection(address := server.url.removeprefix("http://")), []
    with ThreadPoolExecutor(1) as pool:
        started, posting, is_over = time.monotonic(), pool.submit(_post, address, case), False
        while not is_over:
            is_over, asked = posting.done(), time.monotonic()
            health.request("GET", "/healthz")
            health.getresponse().read()
            waits.append(time.monotonic() - asked)
            time.sleep(0.001)
    health.close()
    return Hold(*posting.result(), time.monotonic() - started, waits)


def holds(share: float = 1, only: str = "") -> Figures:
    """The longest wait for /healthz beside each of the costliest bodies, with one worker on one core.

    `share` scales the bodies, and `only` picks those with this in their name.
    """
    figures: Figures = {}
    longest = 0.0
    with tempfile.TemporaryDirectory() as folder:
        bundle = export_every_kind(Path(folder) / "bundle")
        with running([*on_core(0), *DINSERVE, "serve", bundle.path]) as server:
            for case in (each for each in cases(share) if only in each.name):
                status, reply, seconds, waits = hold_of(server, case)
                outcome = status if status == case.status else f"{status}, and not {case.status} ({reply[:200]!r})"
                figures[case.name] = (
                    f"{len(case.body) / 2**20:.1f} MiB, {outcome} in {seconds:.2f} s, waited {1000 * max(waits):.0f} ms"
                )
                longest = max(longest, *waits)
    return figures | {"longest wait in ms": round(1000 * longest)}
