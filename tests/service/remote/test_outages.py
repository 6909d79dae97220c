"""Whatever happens to Redis, a score is right or flagged."""

import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.models import assert_close, by_ids, spelt_out
from tests.servers import wait_for

LOGS_KERNELS = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}


def outages(redis_server, deployment):
    """For each, what starts it and what brings the data back."""
    client, publish = redis_server.client, partial(deployment.publish, "--min-rows", 0)

    def evict():
        keys = sorted(client.keys("dinserve:[0-9a-f]*:*:[0-9]*"))
        client.unlink(*random.Random(0).sample(keys, len(keys) // 3))

    return {
        "frozen": (
            lambda: redis_server.process.send_signal(signal.SIGSTOP),
            lambda: redis_server.process.send_signal(signal.SIGCONT),
        ),
        "killed": (redis_server.kill, lambda: (redis_server.start(), publish())),
        "flushed": (client.flushall, publish),
        "evicting": (evict, publish),
    }


@pytest.mark.parametrize("thin", [True, False])
def test_under_load_no_score_is_wrong_and_service_returns(deployment, redis_server, traffic, thin):
    server = deployment.publish("--min-rows", 0).serve("--cache-rows", 500, thin=thin, timeout_ms=50, env=LOGS_KERNELS)
    stop, outcomes = threading.Event(), []

    def ask(offset):
        for request, expected in itertools.cycle(traffic[offset:]):
            if stop.is_set():
                return
            reply = server.client.post("/predict", json=request, timeout=10)
            if reply.status_code == 503:
                assert thin
                assert (reply.json()["error"]["code"], reply.headers["Retry-After"]) == ("unavailable", "1")
                outcomes.append("refused")
                continue
            got = reply.json()
            outcomes.append("stale" if got.get("degraded", {}).pop("stale:updates", None) else "full")
            assert {key: value for key, value in got.items() if value} == expected

    def back_in_full():
        outcomes.clear()
        wait_for(lambda: len(outcomes) >= 60 or any(each.done() for each in askers))
        return set(outcomes) == {"full"}

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(ask, offset * 20) for offset in range(4)]
        try:
            for name, (begin, end) in outages(redis_server, deployment).items():
                begin()
                outcomes.clear()
                symptom = "refused" if thin else "full" if name == "evicting" else "stale"
                wait_for(lambda symptom=symptom: outcomes.count(symptom) > 60 or any(each.done() for each in askers))
                end()
                print(name, "back in full after", wait_for(back_in_full, 5))
        finally:
            stop.set()
            for each in askers:
                each.result()
    assert "Traceback" not in server.log
    assert "[cache]" not in server.log.partition("startup complete")[2], "a request had to load a kernel"


def test_cached_rows_keep_serving_and_a_frozen_redis_is_not_waited_for(deployment, redis_server, from_files):
    server = deployment.publish().serve("--cache-rows", 100, timeout_ms=300)
    cached, other = by_ids([3000, 3001]), by_ids([3500])
    server.client.post("/predict", json=cached)
    redis_server.process.send_signal(signal.SIGSTOP)
    start = time.monotonic()
    assert {server.client.post("/predict", json=other).status_code for _ in range(40)} == {503}
    assert time.monotonic() - start < 40 * 0.3 / 2
    reply = server.client.post("/predict", json=cached).json()
    assert reply == from_files(cached) | {"degraded": {"stale:updates": [0, 1]}}
    assert server.client.get("/readyz").status_code == 200
    redis_server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("store", ["catalogue", "item rows", "vocabulary"])
def test_what_redis_lost_is_not_an_unknown_id(deployment, redis_server, stocked_shop, store):
    deployment.publish("--min-rows", 0)
    servers = [deployment.serve("--cache-rows", 0, "--unavailable-rows", choice) for choice in ("error", "zeros")]
    number = {"catalogue": 0, "item rows": 2, "vocabulary": 4}[store]
    redis_server.client.unlink(*redis_server.client.keys(f"dinserve:*:{number}:*"))
    request = by_ids([1, 2], []) if store == "catalogue" else spelt_out([1, 2], [])
    name = "brand" if store == "vocabulary" else "item_id"

    refusal, reply = (server.client.post("/predict", json=request) for server in servers)
    assert (refusal.status_code, refusal.json()["error"]["field"]) == (503, name)
    assert reply.json()["degraded"] == {f"unavailable:{name}": [0, 1]}
    assert "unknown" not in reply.json()
    if store == "item rows":
        assert_close(reply.json()["scores"], stocked_shop.torch_scores(spelt_out([1, 2], [], item_id=[-1, -1])))


def test_a_full_bundle_starts_without_redis_and_joins_it_later(deployment, redis_server, from_files):
    redis_server.kill()
    server, request = deployment.serve(thin=False), by_ids([1])
    assert server.client.get("/readyz").status_code == 200
    assert server.client.post("/predict", json=request).json() == from_files(request) | {
        "degraded": {"stale:updates": [0]}
    }
    redis_server.start()
    deployment.publish()
    wait_for(lambda: server.client.get("/cache").json(), 5)
    assert server.client.post("/predict", json=request).json() == from_files(request)
