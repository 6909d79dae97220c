"""Rows through the LRU and Redis."""

import asyncio
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.rows.remote.redis_source import RedisSource
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from tests.models import assert_close, by_ids, spelt_out
from tests.redis_servers import RedisServer, cluster
from tests.servers import DINSERVE, free_port, wait_for

PASSWORD = "s3cret-word"


def assert_parity(server, traffic):
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda each: server.client.post("/predict", json=each[0]).json(), traffic))
    assert replies == [expected for _, expected in traffic]


def trips(redis_server):
    return redis_server.client.info("commandstats").get("cmdstat_mget", {"calls": 0})["calls"]


@pytest.mark.parametrize(
    ("min_rows", "thin", "cache_rows"),
    [(1000, True, 100_000), (0, True, 10), (0, True, 0), (0, True, 3000), (0, False, 10)],
)
def test_scores_are_those_of_the_files_whatever_the_cache_holds(deployment, traffic, min_rows, thin, cache_rows):
    server = deployment.publish("--min-rows", min_rows).serve("--cache-rows", cache_rows, thin=thin)
    for _ in ("cold", "warm"):
        assert_parity(server, traffic)
    caches = server.client.get("/cache").json()
    assert len(caches) == (2 if min_rows else 7)
    assert max(each["rows"] for each in caches.values()) == min(cache_rows, 5000)
    assert caches["catalogue"]["fetched"] > 0


@pytest.mark.parametrize("secure", [False, True])
def test_a_cluster_gives_the_same_scores_and_takes_updates(deploy, traffic, tls, secure, capsys):
    options, trust = tls if secure else ([], "")
    with cluster(*options, password=PASSWORD, tls=secure) as nodes:
        deployment = deploy(nodes[1].url + trust).publish("--min-rows", 0)
        assert all(node.client.dbsize() > 100 for node in nodes)
        server = deployment.serve("--cache-rows", 10)
        assert_parity(server, traffic)
        deployment.updater.update(items={90210: {"price": 1}})
        wait_for(lambda: "null:cate_id" in server.client.post("/predict", json=by_ids([90210])).text)

        nodes[2].kill()
        wait_for(lambda: server.client.post("/predict", json=by_ids(range(1, 500))).status_code == 503)
        nodes[2].start()
        wait_for(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        deployment.publish("--min-rows", 0)
        wait_for(lambda: server.client.post("/predict", json=traffic[0][0]).json() == traffic[0][1], 5)
        assert_parity(server, traffic)

        main(["versions", "--redis-url", deployment.url, "--remove", deployment.bundle.manifest.model_version])
        assert [node.client.keys("dinserve:[0-9a-f]*") for node in nodes] == [[]] * 3
        assert PASSWORD not in server.log + str(capsys.readouterr())


def test_tls_and_a_password_and_no_password_in_any_message(deploy, traffic, tls):
    with RedisServer(*tls[0], password=PASSWORD, tls=True) as redis_server:
        url = redis_server.url + tls[1]
        assert_parity(deploy(url).publish().serve(), traffic[:10])
        for wrong, cause in [
            (url.replace(PASSWORD, PASSWORD * 2), "invalid username-password"),
            (redis_server.url, "certificate"),
        ]:
            server = deploy(wrong).serve()
            texts = [
                server.client.get("/readyz").text,
                server.client.post("/predict", json=by_ids([1])).text,
                server.log,
            ]
            with pytest.raises(SystemExit) as stopped:
                deploy(wrong).publish()
            for text in [*texts, str(stopped.value)]:
                assert cause in text
                assert PASSWORD not in text


@pytest.mark.parametrize(
    "url",
    [
        f"redis://:{PASSWORD}/x@127.0.0.1",
        f"redis://:12#{PASSWORD}@127.0.0.1",
        f"redis://:{PASSWORD}@127.0.0.1?x=1",
        PASSWORD,
    ],
)
def test_a_malformed_url_is_not_repeated(stocked_shop, url):
    command = [*DINSERVE, "serve", stocked_shop.bundle.path, "--port", str(free_port()), "--redis-url", url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "percent-encoded" in result.stderr
    assert PASSWORD not in result.stderr + result.stdout


def test_misses_travel_together_and_once(deployment, redis_server):
    bundle = Bundle.open(deployment.publish("--min-rows", 0).thin)
    source = RedisSource(bundle, Settings(bundle=bundle.path, cache_rows=1000, redis_timeout_ms=2000), deployment.url)
    model = Model(bundle, source=source)

    async def cost(*requests):
        """In round trips, and in item rows fetched."""
        before = trips(redis_server), source.statistics()["table/item"]["fetched"]
        await asyncio.gather(*(model.prepare(model.parse(json.dumps(each).encode())) for each in requests))
        return trips(redis_server) - before[0], source.statistics()["table/item"]["fetched"] - before[1]

    async def scenario():
        await source.start()
        try:
            assert await cost(spelt_out(range(2100, 2200), range(2300, 2350))) == (1, 150)
            assert await cost(by_ids(range(2400, 2500), range(2600, 2650))) == (2, 150)
            assert await cost(*[spelt_out(range(2700, 2720), [2700])] * 20) == (1, 20)
            absent = by_ids([90210], [])
            absent["user"]["brand"] = "never heard of"
            assert (await cost(absent))[0] == 2
            assert await cost(absent) == (0, 0)
        finally:
            await source.stop()

    asyncio.run(scenario())


def test_very_many_misses_are_fetched_in_parts(deployment, redis_server, worker, from_files):
    serving, items = worker(Bundle.open(deployment.publish().thin)), list(range(1, 4900))
    serving.predict([1])
    before = trips(redis_server)
    assert_close(serving.predict(items)["scores"], from_files(by_ids(items, []))["scores"], 1e-6)
    assert trips(redis_server) - before == 4  # Two each for the catalogue and the rows


def test_a_new_replica_starts_with_the_rows_that_were_hot(deployment, redis_server):
    request = by_ids(range(3000, 3050), range(3500, 3520))
    first = deployment.publish().serve("--cache-rows", 2000)
    before = trips(redis_server)
    expected = first.client.post("/predict", json=request).json()
    assert trips(redis_server) > before
    first.process.terminate()
    first.process.wait()

    second = deployment.serve("--cache-rows", 3000)
    before = trips(redis_server)
    assert second.client.post("/predict", json=request).json() == expected
    assert trips(redis_server) == before


def test_a_full_bundle_can_take_only_updates_from_redis(deployment, redis_server, traffic):
    server = deployment.publish().serve("--rows-from", "files", thin=False)
    assert_parity(server, traffic[:20])
    deployment.updater.update(items={5: None})
    wait_for(lambda: "unknown" in server.client.post("/predict", json=by_ids([5])).json())
    assert trips(redis_server) == 0
