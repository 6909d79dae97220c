"""`kill -9` while the real server is taking events."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import psutil
import pytest

from dinserve.cli.demo import DEMO_BUNDLE
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, running, wait_for
from tests.service.events.opening import in_a_loop, items_of, opened

USERS, WRITERS = range(20), 4


def keep_sending(url, acknowledged, writer):
    with httpx.Client(base_url=url, trust_env=False) as client, suppress(httpx.TransportError):
        for number in itertools.count(writer, WRITERS):
            events = [{"user": user, "item": number, "time": 1e9 + number, "action": "clicked"} for user in USERS]
            if client.post("/events", json={"events": events}).is_success:
                acknowledged.append(number)


@pytest.mark.parametrize("kind", ["file", "redis"])
def test_a_crash_under_writes_loses_no_acknowledged_event(kind, tmp_path, needs_redis):
    acknowledged = []
    with ExitStack() as stack:
        redis = kind == "redis" and stack.enter_context(RedisServer("--appendonly", "yes", "--appendfsync", "always"))
        location = redis.url if redis else tmp_path / "events.db"
        command = [*DINSERVE, "serve", DEMO_BUNDLE, "--events", location, "--events-per-action", 100_000]
        with ThreadPoolExecutor(WRITERS) as pool, running(command) as server:
            writing = pool.map(partial(keep_sending, server.url, acknowledged), range(WRITERS))
            wait_for(lambda: len(acknowledged) > 100)  # By then each user has been folded several times.
            if redis:
                redis.kill()
            for process in (*psutil.Process(server.process.pid).children(recursive=True), server.process):
                process.kill()
        list(writing)
        if redis:
            redis.start()
            wait_for(lambda: not redis.client.info("persistence")["loading"])

        @in_a_loop
        async def check():
            async with opened(location, create=False) as store:
                for user in USERS:
                    items = await items_of(store, user)
                    assert items == sorted(set(items))
                    assert set(items) >= set(acknowledged)

        check()
