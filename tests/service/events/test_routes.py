"""Events and users over HTTP and through the client, on real servers."""

import asyncio
import csv
import gzip
import json
import os
import shutil
import time
from datetime import UTC, datetime

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from dinserve.api.access import Access
from dinserve.bundle.features import Features, Hashed, IdFeature, Recall, Table, Vocabulary
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_CLICKS, DEMO_EXAMPLE, DEMO_REQUEST
from dinserve.client import AccessDenied, AsyncClient, Client, RequestRejected
from dinserve.errors import Forbidden, Overloaded, RequestError, StoreError
from dinserve.rows.hiding import Hider
from dinserve.runtime.event_intake import Intake
from dinserve.runtime.event_keeper import EventKeeper
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from dinserve.telemetry.metrics import Metrics
from tests.cases import ROOT
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, running, wait_for
from tests.service.relabelled import relabelled

DEMO = Model(Bundle.open(DEMO_BUNDLE))
ADMIN, WRITER, SCORER = ({"X-API-Key": key} for key in ("admin-key", "event-key", "scoring-key"))
KEYS = {"DINSERVE_ADMIN_KEY": "admin-key", "DINSERVE_EVENT_KEYS": "event-key", "DINSERVE_API_KEYS": "scoring-key"}
CANDIDATES = {"item_id": [154, 143, 134]}
EARLIER = 1_768_000_000


def click(user, item=143, seconds=0):
    return {"user": user, "item": item, "time": EARLIER + seconds, "action": "clicked"}


def by_user(key):
    return {"user_key": key, "user": {"gender": 1}, "candidates": CANDIDATES}


def with_history(user, items=()):
    return {"user": {"user_id": user, "gender": 1}, "history": {"hist_item_id": list(items)}, "candidates": CANDIDATES}


def scores_of(request):
    return pytest.approx(DEMO.predict(request)["scores"].tolist(), abs=1e-6)


def metrics_of(server):
    """Without the samples for skew, which are counted some time after their requests."""
    families = text_string_to_metric_families(server.client.get("/metrics", headers=SCORER).text)
    families = (each for each in families if each.name != "dinserve_skew_samples")
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.copytree(DEMO_BUNDLE, (folder := tmp_path_factory.mktemp("events")) / "versions" / "1")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    """Two workers that share a file, with every kind of key."""
    options = ["--events", folder / "events.db", "--workers", 2, "--example", DEMO_EXAMPLE, "--access-log"]
    command = [*DINSERVE, "serve", folder / "versions", *options, "--max-body-bytes", 20_000]
    with running(command, os.environ | KEYS) as server:
        wait_for(lambda: server.log.count("startup complete") == 2)
        yield server


@pytest.fixture(scope="module")
def workers(server):
    """A connection to each. A worker is known by how its request ids begin."""
    found = {}

    def connect():
        client = httpx.Client(base_url=server.url, headers=SCORER, trust_env=False)
        worker = client.post("/predict", json=DEMO_REQUEST).headers["X-Request-Id"].partition("-")[0]
        if found.setdefault(worker, client) is not client:
            client.close()
        return len(found) == 2

    wait_for(connect)
    yield list(found.values())
    for each in found.values():
        each.close()


@pytest.fixture(scope="module")
def admin(server):
    with Client(server.url, api_key="admin-key", deadline=30, trust_env=False) as client:
        yield client


def test_the_next_request_to_either_worker_sees_an_event(workers):
    for count, sender in enumerate(workers, 1):
        reply = sender.post("/events", json={"events": [click(7, 140 + count, count)]}, headers=WRITER)
        assert reply.json() == {"stored": 1}
        for each in workers:
            expected = scores_of(with_history(7, range(141, 141 + count)))
            assert each.post("/predict", json=by_user("7")).json()["scores"] == expected


def test_each_key_does_only_its_own_work(server):
    def statuses(method, path, body=None):
        keys = ({}, SCORER, WRITER, ADMIN)
        return [server.client.request(method, path, json=body, headers=each).status_code for each in keys]

    assert statuses("POST", "/events", {"events": []}) == [401, 401, 200, 200]
    assert statuses("POST", "/predict", by_user(8)) == [401, 200, 401, 200]
    assert statuses("GET", "/users/8") == statuses("DELETE", "/users/8") == [401, 401, 401, 200]
    server.client.post("/events", json={"events": [click(11)]}, headers=WRITER)
    for key, sees_events in ((SCORER, False), (ADMIN, True)):
        [unit] = server.client.post("/explain", json=by_user(11), headers=key).json()["attention"].values()
        assert ("events" in unit, len(unit["weights"][0])) == (sees_events, 1)
    assert statuses("GET", "/events") == [401, 405, 401, 405]
    with pytest.raises(Forbidden, match="no event key"):
        Access(Settings(bundle=DEMO_BUNDLE, api_keys="k")).check_writing([(b"x-api-key", b"k")])
    for keys in ({"api_keys": "k"}, {"admin_key": "k"}):
        with pytest.raises(ValidationError, match="own"):
            Settings(bundle=DEMO_BUNDLE, event_keys="j,k", **keys)


@pytest.mark.parametrize(
    ("origin", "host", "is_taken"),
    [
        (None, "127.0.0.1:8000", True),
        ("http://127.0.0.1:8000", "127.0.0.1:8000", True),
        ("http://localhost:8000", "localhost:8000", True),
        ("http://[::1]:8000", "[::1]:8000", True),
        ("https://other.example", "127.0.0.1:8000", False),
        ("http://localhost:3000", "localhost:8000", False),
        ("http://rebound.example:8000", "rebound.example:8000", False),
        ("null", "127.0.0.1:8000", False),
        ("http://[", "[", False),
    ],
)
def test_a_server_without_keys_refuses_other_sites_pages(origin, host, is_taken):
    access = Access(Settings(bundle=DEMO_BUNDLE, events="events.db"))
    headers = [(b"host", host.encode()), *([(b"origin", origin.encode())] if origin else [])]
    for check in (access.check_writing, access.check_scoring):
        try:
            check(headers)
        except Forbidden:
            assert not is_taken
        else:
            assert is_taken
    assert Access(Settings(bundle=DEMO_BUNDLE)).check_scoring is None


def test_a_bad_batch_is_refused_whole_and_counted_apart_from_scoring(server, admin):
    before = metrics_of(server)
    reply = server.client.post("/events", json={"events": [click(9), click(9, seconds=1e12)]}, headers=WRITER)
    assert (reply.status_code, reply.json()["error"]["field"]) == (422, "events[1].time")
    assert server.client.post("/events", content=b" " * 20_001, headers=WRITER).status_code == 413
    late = server.client.post("/events", json={"events": [click(9)]}, headers=WRITER | {"X-Deadline-Ms": "0"})
    assert late.status_code == 504
    assert admin.show_user(9)["events"] == []
    assert admin.send_events([click(9), click(9)]) == 2
    gains = {key: value - before[key] for key, value in metrics_of(server).items() if value != before[key]}
    assert {key: gain for key, gain in gains.items() if key[0].endswith("_total")} == {
        ("dinserve_events_total",): 2,
        **{
            ("dinserve_event_requests_total", code): 1
            for code in ("ok", "invalid_request", "body_too_large", "deadline_passed")
        },
    }


def test_any_id_can_be_shown_and_erased_and_none_is_logged(server):
    keys = ["private", "private\n", "private/", "/private/../x", "private?é 用#%2F", "..", ".", 2**70]

    async def run():
        async with AsyncClient(server.url, api_key="admin-key", deadline=30, trust_env=False) as client:
            await client.send_events(click(key, item) for item, key in enumerate(keys))
            for item, key in enumerate(keys):
                held = await client.show_user(key)
                assert (held["user"], [each["item"] for each in held["events"]]) == (str(key), [item])
            await asyncio.gather(*map(client.erase_user, keys[1:]))
            assert [len((await client.show_user(key))["events"]) for key in keys] == [1] + [0] * 7
            [unit] = (await client.explain(CANDIDATES, user_key="private", user={"gender": 1})).attention.values()
            assert unit.events["item"] == [0]

    asyncio.run(run())
    assert [server.client.delete(path, headers=ADMIN).status_code for path in ("/users/", "/users/%FF")] == [422, 422]
    assert "private" not in server.log + server.client.get("/metrics", headers=SCORER).text


def test_the_client_sends_any_table_in_batches_that_fit(server, admin):
    moments = [datetime.fromtimestamp(EARLIER + each, UTC) for each in range(600)]
    columns = {"user": [10] * 600, "item": range(600), "time": moments, "action": ["clicked"] * 600, "id": [None] * 600}
    for events in (columns, pl.DataFrame(columns), pd.DataFrame(columns), pl.DataFrame(columns).iter_rows(named=True)):
        assert admin.send_events(events) == 600
    held = admin.show_user(10)["events"]
    assert [(each["item"], each["time"]) for each in held] == [(each, EARLIER + each) for each in range(600)]
    with pytest.raises(RequestRejected, match=r"events\[1\].action") as caught:
        admin.send_events([click(10)] * 501 + [click(10) | {"action": 1}])
    assert caught.value.__notes__ == ["The first 500 events are stored. Positions count from there."]
    with pytest.raises(RequestRejected, match="a list of events"):
        admin.send_events(click(10))
    with Client(server.url, api_key="scoring-key", trust_env=False) as scorer, pytest.raises(AccessDenied):
        scorer.send_events([click(10)])


def test_an_erased_user_is_unknown_to_every_worker_protocol_and_version(server, workers, admin, folder):
    def examples(client):
        inputs = client.get("/model").json()["features"]["inputs"]
        return next(each["coding"]["examples"] for each in inputs if each["name"] == "user_id")

    shown = examples(workers[0])
    user, as_unknown = shown[0], scores_of(with_history("nobody", [143]))
    rows = {
        "user_id": [user] * 3,
        "gender": [1] * 3,
        "hist_item_id": [[143] + [0] * 49] * 3,
        "hist_item_id_length": [1] * 3,
        **CANDIDATES,
    }
    admin.send_events([click(user)])
    assert workers[0].post("/predict", json=by_user(user)).json()["scores"] != as_unknown
    assert workers[0].get("/model").json()["example"] == DEMO_REQUEST
    assert admin.erase_user(user) == {"user": str(user), "hidden_in": ["user_id"]}
    admin.erase_user(DEMO_REQUEST["user"]["user_id"])
    admin.send_events([click(user)])  # A retry from before

    def check(client):
        reply = client.post("/predict", json=with_history(user, [143])).json()
        assert (reply["scores"], reply["unknown"]) == (as_unknown, {"user_id": [user]})
        assert client.post("/predict", json=by_user(user)).json()["scores"] == scores_of(with_history("nobody"))
        reply = client.post("/v1/models/din:predict", json={"inputs": rows})
        assert (reply.headers["X-Dinserve-Notes"], np.ravel(reply.json()["outputs"]).tolist()) == (
            "unknown",
            as_unknown,
        )
        assert examples(client) == [each for each in shown if str(each) not in (str(user), "52")]
        example = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]["content"]
        assert example["application/json"]["example"]["user"]["user_id"] in examples(client)

    for each in workers:
        check(each)
    later = relabelled(
        folder / "versions" / "2", 0, name=DEMO.manifest.name, verified_against="a test"
    ).manifest.model_version
    for each in workers:
        wait_for(lambda each=each: each.get("/readyz").json()["model_version"] == later)
        check(each)


def test_openapi_describes_events_and_users(server):
    paths = server.client.get("/openapi.json", headers=SCORER).json()["paths"]
    assert set(paths["/users/{key}"]) == {"get", "delete"}
    example = paths["/events"]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert server.client.post("/events", json=example, headers=WRITER).json() == {"stored": 1}


def test_a_thin_bundle_with_live_updates_and_a_store_that_is_lost(needs_redis, serve, tmp_path):
    with RedisServer("--appendonly", "yes", "--appendfsync", "always", password="hunter2") as redis:
        rows = ["--redis-url", redis.url]
        log = [*rows, "--update-log", str(tmp_path / "log")]
        main(["publish", str(DEMO_BUNDLE), "--thin", str(tmp_path / "thin"), *log])
        (tmp_path / "update").write_text(json.dumps({"rows": {"user_id": {"53": [1, 2, 3, 4]}}}))
        main(["update", str(DEMO_BUNDLE), str(tmp_path / "update"), *log])
        main(["demo", "--only-load", "--events", redis.url])
        options = ["--events", redis.url, "--admin-key", "admin-key", "--events-timeout-ms", 5000]
        thin = serve(tmp_path / "thin", *rows, "--redis-timeout-ms", 5000, *options)
        flagging = serve(DEMO_BUNDLE, *options, "--unavailable-events", "flag")

        def score(server, request):
            return server.client.post("/predict", json=request)

        with gzip.open(DEMO_CLICKS, "rt") as file:
            clicked = [int(row["item_id"]) for row in csv.DictReader(file) if row["user_id"] == "52"]
        assert score(thin, by_user(52)).json()["scores"] == scores_of(with_history(52, clicked))
        assert score(thin, with_history(53)).json()["scores"] != scores_of(with_history(53))
        for user in (52, 53):  # Through the other replica
            assert flagging.client.delete(f"/users/{user}", headers=ADMIN).is_success
            reply = score(thin, by_user(user)).json()
            assert reply["scores"] == scores_of(with_history("nobody"))
            assert list(map(int, reply["unknown"]["user_id"])) == [user]
        foreign = thin.client.post("/events", json={"events": [click(1)]}, headers={"Origin": "https://other.example"})
        assert foreign.status_code == 403

        redis.client.flushall()
        wait_for(lambda: flagging.client.get("/readyz").json()["event_store"] != "ok")
        assert score(thin, by_user(1)).status_code == 503
        assert score(flagging, by_user(1)).json()["degraded"] == {"unavailable:history": [0, 1, 2]}
        assert flagging.client.post("/events", json={"events": [click(1)]}).status_code == 503
        assert score(flagging, with_history(52)).json()["scores"] == scores_of(with_history("nobody"))
        assert metrics_of(flagging)["dinserve_event_store_down_workers",] == 1
        assert flagging.client.get("/readyz").is_success
        assert "hunter2" not in thin.log + flagging.log + flagging.client.get("/readyz").text


def test_a_worker_that_replaces_another_makes_no_store(tmp_path):
    async def start(**settings):
        keeper = EventKeeper(
            Settings(bundle=DEMO_BUNDLE, events=str(tmp_path / "events.db"), **settings), Metrics(), int
        )
        await keeper.start(tmp_path)
        await keeper.stop()

    with pytest.raises(StoreError, match="doesn't exist"):
        asyncio.run(start(create_events=False))
    asyncio.run(start())
    (tmp_path / "events.db").unlink()
    with pytest.raises(StoreError, match="doesn't exist"):
        asyncio.run(start())


@pytest.mark.parametrize(("coding", "shared"), [(Vocabulary(name="people"), None), (Hashed(), 52)])
def test_an_id_is_hidden_wherever_it_means_the_user(coding, shared):
    tables = {"user_id": "people", "author": "people", "wide_user": "wide", "item": "items"}
    features = Features(
        tables=dict.fromkeys(tables.values(), Table(rows=99, width=2)),
        inputs=[
            IdFeature(name=name, table=table, coding=coding if table == "people" else Hashed())
            for name, table in tables.items()
        ],
        copies={"wide_user": "user_id"},
        recall=Recall(user="user_id"),
    )
    ids = {name: [52, 53] for name in tables}
    Hider(features, lambda each: each == 52).hide(ids)
    assert ids == {"user_id": [None, 53], "author": [shared, 53], "wide_user": [None, 53], "item": [52, 53]}


def test_a_flood_goes_in_by_rounds_and_its_excess_is_refused():
    async def run():
        intake, inside, most_inside = Intake(0.05, time.monotonic), [], []

        async def send():
            async with intake.admitted(10_000, Caller(time.monotonic() + 60)):
                inside.append(None)
                most_inside.append(len(inside))
                await asyncio.sleep(0.01)
                inside.pop()

        async def flood(count):
            return await asyncio.gather(*(send() for _ in range(count)), return_exceptions=True)

        assert await flood(50) == [None] * 50
        outcomes = await flood(1000)
        assert outcomes[0] is None
        assert isinstance(outcomes[-1], Overloaded)
        assert all(each is None or isinstance(each, RequestError) for each in outcomes)
        assert max(most_inside) <= 14
        assert await flood(1) == [None]

    asyncio.run(run())


def test_the_demos_clicks_are_its_logs():
    log = pl.read_csv(ROOT / "examples/demo/log.csv.gz").filter(click=1)
    assert pl.read_csv(DEMO_CLICKS).equals(log.select("time", "user_id", "item_id"))


def test_an_explanation_tells_only_the_admin_key_that_a_user_was_erased(server):
    def origin(key):
        reply = server.client.post("/explain", json=by_user(33), headers=key).json()
        return reply["values"]["user"]["user_id"]["embedding"].get("reason")

    assert origin(ADMIN) is None
    server.client.delete("/users/33", headers=ADMIN).raise_for_status()
    wait_for(lambda: origin(ADMIN) == "erased")
    assert origin(SCORER) == "unknown"
