"""A canary under load, and what a shadow costs."""

import asyncio
import math
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import orjson

from dinserve.bundle.reader import Bundle
from loadtest.benchmarks.reporting import ratio, with_range
from loadtest.drills import Figures, variant, with_two_workers, workload_bodies
from loadtest.traffic.driver import Driver, Outcome, message, run_load, wrong_replies
from loadtest.traffic.wrk import requests_per_second
from tests.servers import DINSERVE, Server, on_core, running

ADMIN_KEY = "drill"
_SHARES = (0.1, 0.5, 1)
_CONNECTIONS = 8
_LOADS = {"1 connection": 1, "8 connections": _CONNECTIONS, "overload, 512 connections": 512}


def pinned_pair(bundle: Bundle, folder: Path) -> list[Bundle]:
    """v1 is pinned, and v2 waits above it."""
    (folder / ".pin.json").write_text('{"format_version": 1, "name": "v1"}')
    return [variant(bundle, number, folder / f"v{number}") for number in (1, 2)]


def bodies_by_user(bundle: Bundle, users: int) -> list[bytes]:
    """Each has its own `user_key`, which is also its id if the model has a feature for that."""
    bodies, user_id = workload_bodies(bundle, "small", users), bundle.manifest.features.user_id
    requests = [orjson.loads(body) | {"user_key": user} for user, body in enumerate(bodies, 1)]
    for request in requests:
        request["user"].pop(user_id, None)
    return list(map(orjson.dumps, requests))


def tell(server: Server, action: str, **body: object) -> Any:
    reply = server.client.post(f"/admin/{action}", json=body or None, headers={"X-API-Key": ADMIN_KEY})
    if reply.is_error:
        raise RuntimeError(reply.text)
    return reply.json()


def _sides(outcomes: Sequence[Outcome], new: str) -> dict[int, list[bool]]:
    """For each user, whether each reply came from the new version, in order."""
    sides = defaultdict(list)
    for each in outcomes:
        sides[each.request].append(orjson.loads(each.reply).get("model_version") == new)
    return sides


def rollout(bundle: Bundle, seconds: float = 5, users: int = 2000) -> Figures:
    """Eight busy connections to two workers, while a canary goes to 10%, 50% and 100% of users and is rolled back.

    Each stage lasts `seconds`, and until every user has been answered in it. A user has one request at a time, and
    those go to either worker.
    """
    bodies = bodies_by_user(bundle, users)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bundles = pinned_pair(bundle, folder)
        server = with_two_workers(stack, folder, "--admin-key", ADMIN_KEY)
        driver, stages, marks = Driver(server, list(map(message, bodies))), dict[str, slice](), dict[str, Any]()
        rounds = [0] * _CONNECTIONS

        def hold(stage: str) -> None:
            start, before = len(driver.outcomes), rounds.copy()
            time.sleep(seconds)
            while any(now < then + 2 for now, then in zip(rounds, before, strict=True)):
                time.sleep(0.01)
            stages[stage] = slice(start + _CONNECTIONS, len(driver.outcomes))

        def steer() -> None:
            hold("0")
            for share in _SHARES:
                tell(server, "rollout", version="v2", share=share)
                hold(f"{share:g}")
            marks["rollout"] = server.client.get("/versions").json()["rollout"]
            marks["rolled back at"] = len(driver.outcomes)
            tell(server, "rollback")
            hold("rolled back")

        async def load() -> None:
            async def call(place: int) -> None:
                while not steering.done():
                    for user in range(place, users, _CONNECTIONS):
                        await driver.send(user)
                    rounds[place] += 1

            async with driver:
                steering = asyncio.ensure_future(asyncio.to_thread(steer))
                await asyncio.gather(steering, *map(call, range(_CONNECTIONS)))

        run_load(load())
        outcomes, new = driver.outcomes, bundles[1].manifest.model_version
        by_stage = {stage: _sides(outcomes[span], new).values() for stage, span in stages.items()}
        shares = {stage: sum(each[0] for each in sides) / len(sides) for stage, sides in by_stage.items()}
        errors = [abs(shares[f"{each:g}"] - each) / math.sqrt(each * (1 - each) / users) for each in _SHARES[:-1]]
        while_rising = _sides(outcomes[: marks["rolled back at"]], new).values()
        return {
            "requests": len(outcomes),
            "failed": sum(each.status != 200 for each in outcomes),
            "shares of users": shares,
            "furthest from its share, in standard errors": round(max(errors), 2),
            "users on both sides in a stage": sum(len(set(each)) > 1 for sides in by_stage.values() for each in sides),
            "users moved back as the share rose": sum(each != sorted(each) for each in while_rising),
            "workers": marks["rollout"]["workers"],
            "wrong": wrong_replies(outcomes, bodies, bundles),
        }


def _as_at(commit: str, folder: Path) -> dict[str, str]:
    """The environment in which `dinserve` is that commit's."""
    archive = subprocess.run(["git", "archive", commit, "service"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return os.environ | {"PYTHONPATH": str(folder / "service")}


def shadow(bundle: Bundle, seconds: int = 1, rounds: int = 5, commit: str = "", workload: str = "small") -> Figures:
    """Requests a second through wrk on one core, with and without a shadow at 10%, in turn.

    With `commit`, the server of that commit takes its turn too, at 8 connections. `shadowed` includes the 32 samples
    that are still waiting when a turn ends.
    """
    messages = list(map(message, workload_bodies(bundle, workload, 2000)))
    with ExitStack() as stack:
        root, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), dict[str, Server]()
        for side in ("off", "shadow", *filter(None, [commit])):
            (folder := root / side / "versions").mkdir(parents=True)
            pinned_pair(bundle, folder)
            command = [*on_core(0), *DINSERVE, "serve", folder, "--admin-key", ADMIN_KEY]
            servers[side] = stack.enter_context(running(command, _as_at(commit, root) if side == commit else None))
        tell(servers["shadow"], "rollout", version="v2", share=0.1, shadow=True)

        def shadowed() -> tuple[int, int]:
            shown = servers["shadow"].client.get("/versions").json()["rollout"]
            return shown["compared"], shown["current"]["requests"]

        figures: Figures = {}
        for load, connections in _LOADS.items():
            rates: dict[str, list[float]] = {side: [] for side in servers if side != commit or connections == 8}
            before = shadowed()
            for number in range(rounds):
                for side in list(rates)[:: -1 if number % 2 else 1]:
                    rates[side].append(requests_per_second(servers[side], messages, seconds, connections))
            compared, requests = (after - then for after, then in zip(shadowed(), before, strict=True))
            figures[load] = {side: with_range(each) for side, each in rates.items()}
            figures[load]["the shadow's cost"] = f"{1 - ratio(rates['shadow'], rates['off']):.1%}"
            figures[load]["shadowed"] = f"{compared / requests:.1%}"
            if commit in rates:
                figures[load][f"cost since {commit}"] = f"{1 - ratio(rates['off'], rates[commit]):.1%}"
        return figures
