"""A server whose files are overwritten, and one that has seen many versions."""

import asyncio
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import uvloop

from dinserve.bundle.reader import Bundle
from loadtest.drills import Figures, megabytes, milliseconds, variant, with_two_workers, workload_bodies
from loadtest.traffic.driver import Driver, Outcome, message, send_all, wrong_replies
from tests.servers import Server, mapped_copies, wait_for


def copies(bundle: Bundle, seconds: float = 20, count: int = 20) -> Figures:
    """`cp -r` of the same bundle over the served one, `count` times in `seconds`, under eight busy connections."""
    bodies = workload_bodies(bundle, "standard", 100)
    with ExitStack() as stack:
        served = shutil.copytree(bundle.path, Path(stack.enter_context(tempfile.TemporaryDirectory()), "served"))
        server = with_two_workers(stack, served)

        def copy_all() -> None:
            for _ in range(count):
                subprocess.run(["cp", "-r", f"{bundle.path}/.", served], check=True)
                time.sleep(seconds / count)

        async def under_load() -> list[Outcome]:
            async with Driver(server, list(map(message, bodies))) as driver:
                copying = asyncio.ensure_future(asyncio.to_thread(copy_all))
                await driver.closed_loop(8, lambda: not copying.done())
                copying.result()
                return driver.outcomes

        outcomes = uvloop.run(under_load())
        wait_for(lambda: "dinserve_refused_versions 0" in server.client.get("/metrics").text)
        return {
            "requests": len(outcomes),
            "failed": sum(each.status != 200 for each in outcomes),
            "wrong": wrong_replies(outcomes, bodies, [bundle]),
            "p99 ms": milliseconds(outcomes, 99),
            "workers replaced": server.log.count("Replacing worker"),
            "loads": server.log.count("Loaded model"),
        }


def _footprint(server: Server, current: Bundle) -> Figures:
    """Once the versions before the current one are freed, and the connections closed."""
    own = {file.checksum for file in current.manifest.files.values()}
    wait_for(lambda: mapped_copies(server).keys() <= own)
    lines = server.client.get("/metrics", headers={"Connection": "close"}).text.splitlines()
    workers = psutil.Process(server.process.pid).children()
    wait_for(lambda: not any(each.raddr for worker in workers for each in worker.net_connections()))
    samples = [sum(each.num_fds() for each in workers) for _ in range(20)]  # A look at the folder opens a few.
    return {
        "MB": megabytes(server),
        "descriptors": min(samples),
        # Only the versions that happened to be sampled have series of skew.
        "series": sum(not line.startswith(("#", "dinserve_skew_")) for line in lines),
        "versions with series": len(set(re.findall(r'[{,]version="(\w+)"', "".join(lines)))),
        "threads": sum(each.num_threads() for each in workers),
        "mappings": sum(len(each.memory_maps(grouped=False)) for each in workers),
    }


def many_swaps(bundle: Bundle, count: int = 1000, first: int = 10, every: int = 100) -> Figures:
    """What two workers hold after `first` swaps, after each `every`, and at the end.

    Each version is new, and answers some requests.
    """
    messages, footprints = list(map(message, workload_bodies(bundle, "standard", 8))), {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variant(bundle, 0, folder / "v0")
        server = with_two_workers(stack, folder)
        for number in range(1, count + 1):
            current = variant(bundle, number, folder / f"v{number}")
            wait_for(lambda number=number: server.log.count(f"Serving v{number},") == 2)  # type: ignore[misc]
            shutil.rmtree(folder / f"v{number - 1}")
            send_all(server, messages, 4)
            if number in (first, count) or not number % every:
                footprints[number] = {"swaps": number} | _footprint(server, current)
    return {name: [each[name] for each in footprints.values()] for name in footprints[count]}
