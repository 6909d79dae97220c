"""New versions under load."""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import uvloop

from dinserve.bundle.reader import Bundle
from loadtest.drills import Figures, megabytes, milliseconds, variant, with_two_workers, workload_bodies
from loadtest.traffic.driver import Driver, Outcome, message, wrong_replies
from tests.servers import mapped_copies, wait_for


def swaps(bundle: Bundle, seconds: float = 40, count: int = 20) -> Figures:
    """Eight busy connections to two workers, for `seconds` with no swap and then as long with `count` of them."""
    bodies = workload_bodies(bundle, "standard", 100)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundles = [variant(bundle, number, folder / f".v{number}") for number in range(count + 1)]
        (folder / "v0").symlink_to(".v0")
        server = with_two_workers(stack, folder)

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
        held = mapped_copies(server)
        tables = [[file for role, file in each.manifest.files.items() if role.startswith("table/")] for each in bundles]
        mapped = [files for files in tables if any(file.checksum in held for file in files)]
        return {
            "requests": len(swapping),
            "failed": sum(each.status != 200 for each in steady + swapping),
            "versions seen": len({json.loads(each.reply).get("model_version") for each in swapping}),
            "p99 ms, steady and swapping": [milliseconds(steady, 99), milliseconds(swapping, 99)],
            "MB before and after": [before, megabytes(server)],
            "versions still mapped": len(mapped),
            "wrong": wrong_replies(swapping, bodies, bundles),
        }
