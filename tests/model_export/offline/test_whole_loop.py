"""Load, serve, join, score and train on, through the commands."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from dinserve.events.event import validate_events
from dinserve.events.store import open_store
from dinserve.telemetry.request_log import RequestLog, read_request_log
from tests.model_export.offline.shop import ITEMS, USERS, config_with
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, write
from tests.servers import DINSERVE, running


def held(location, user, adding=()):
    async def read():
        store = await open_store(location)
        await store.add(validate_events(list(adding)))
        past = await store.read(user)
        await store.close()
        return [(each["item"], each["time"] - FIRST_DAY, each["action"]) for each in past.describe()["events"]]

    return asyncio.run(read())


@pytest.mark.parametrize("ids", [{}, {"id": "impression"}])
def test_loading_again_or_beside_live_events_doubles_nothing(run, tmp_path, ids):
    log = {"user": [1] * 4 + [None], "item": [5, 5, 6, 7, 8], "click": [0, 0, 1, 1, 1], "impression": list("abcde")}
    write(tmp_path, log=log | {"time": FIRST_DAY + np.array([0, 0, 10, 20, 30])})
    (config := tmp_path / "log.toml").write_text(as_toml({"log": ids}))
    live = {"user": 1, "item": 6, "time": FIRST_DAY + 14, "action": "clicked", "id": "c"}
    held(store := tmp_path / "events", 1, [live, live | {"id": "z", "item": 7, "time": FIRST_DAY + DAY}])
    expected = [(5, 0, "not_clicked")] * 2 + [(6, 14, "clicked"), (7, 20, "clicked"), (7, DAY, "clicked")]
    for _ in range(2):
        said = run("events", "load", config, "--events", store)
        assert held(store, 1) == expected
    assert "3 were there already" in said
    assert "1 were left out, since they have no user" in said


def test_only_what_can_be_the_same_impression_stands_for_a_row(run, tmp_path):
    def loaded(name, rows, live=(), **settings):
        times, items, labels = zip(*rows, strict=True)
        log = {"user": [1] * len(rows), "item": items, "click": labels, "time": FIRST_DAY + np.array(times)}
        write(tmp_path, log=log | {"row": times}, earlier={"user": [2], "item": [1], "time": [FIRST_DAY - DAY]})
        (config := tmp_path / "log.toml").write_text(as_toml({"events": [{"file": "earlier.csv"}]} | settings))
        held(tmp_path / name, 1, [{"user": 1, "item": 5, "action": "not_clicked"} | each for each in live])
        run("events", "load", config, "--events", tmp_path / name)
        return [time for _, time, _ in held(tmp_path / name, 1)]

    loaded("days", [(DAY - 600, 5, 0), (DAY - 1, 6, 0)])
    assert loaded("days", [(DAY + 600, 5, 0)]) == [DAY - 600, DAY - 1, DAY + 600]
    assert loaded("after the end", [(0, 5, 0)], [{"time": FIRST_DAY + 600}]) == [0, 600]
    rows, live = [(0, 5, 0), (900, 6, 0)], {"time": FIRST_DAY + 600}
    assert loaded("twin", rows, [live]) == [600, 900]
    assert loaded("other id", rows, [live | {"id": "z"}], log={"id": "row"}) == [0, 600, 900]
    assert loaded("click", [(0, 5, 1), (900, 6, 0)], [live]) == [0, 600, 900]


def test_a_user_is_sampled_whole_and_alike_on_every_server(tmp_path):
    samples = []
    for name in "ab":
        log = RequestLog(tmp_path / name, 0.25, 2**22, 1)
        for user in list(map(str, range(400))) * 2:
            notes = SimpleNamespace(user_key=user, is_of_erased=False, recalled=None, last_update=None)
            log.offer(user.encode(), b"{}", {}, notes)
        log.close()
        samples.append([(each["request_id"], each["sampled_by"]) for each in read_request_log(tmp_path / name)])
    assert samples[0] == samples[1] == 2 * list(dict.fromkeys(samples[0]))
    assert 70 < len(set(samples[0])) < 130
    assert samples[0][0][1] == "user"


def test_the_loop_closes(shop, run, tmp_path, monkeypatch):
    bundle, requests, random = shop / "run/bundle", tmp_path / "requests", np.random.default_rng(0)
    monkeypatch.setenv("DINSERVE_EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("DINSERVE_ADMIN_KEY", "admin-key")
    assert "Loaded 1,549 events" in run("events", "load", shop / "shop.toml")
    clicks, flags = [], ["--workers", 1, "--request-log", requests, "--request-log-rate", 1]
    with running([*DINSERVE, "serve", bundle, *flags]) as server:
        for now in FIRST_DAY + 6 * DAY + 0.125 + 1500 * np.arange(110):
            user, items = int(random.integers(USERS + 1)), random.permutation(ITEMS)[:8].tolist()
            body = {"user_key": user, "user": {"age": 20 + user, "tab": "007"}, "candidates": {"item": items}}
            reply = server.client.post("/predict", json=body | {"now": now, "top_k": 3}).raise_for_status()
            events = []
            for item in (items[at] for at in reply.json()["order"]):
                action, request_id = (
                    "clicked" if random.random() < 0.4 else "not_clicked",
                    reply.headers["x-request-id"],
                )
                event = {"user": user, "item": item, "time": now + 1, "action": action, "id": f"{request_id} {item}"}
                events.append(event | {"values": {"tab": "007", "stay": 3}})
                outcomes = ["clicked", "bought"][: (action == "clicked") * (1 + item % 2)]
                clicks += [
                    {"request_id": request_id, "item": item, "time": now + 5, "action": each} for each in outcomes
                ]
            server.client.post("/events", json={"events": events}).raise_for_status()
        server.client.delete("/users/3", headers={"X-API-Key": "admin-key"}).raise_for_status()
        body = {"user_key": 3, "user": {"age": 23, "tab": "a"}, "candidates": {"item": [1]}, "now": 0}
        server.client.post("/predict", json=body).raise_for_status()
        user = {"user": 3, "liked": {}, "skipped_tabs": {}} | body["user"]
        server.client.post("/predict", json=body | {"user_key": None, "user": user}).raise_for_status()
    assert len(list(read_request_log(requests))) == 110
    pl.DataFrame(clicks).write_csv(tmp_path / "clicks.csv")

    for name in ("joined.parquet", "joined.jsonl", "joined.csv"):
        assert "rows of erased users" in run(
            "join", bundle, requests, tmp_path / "clicks.csv", "--out", tmp_path / name
        )
        keep = "--keep", "logged_score", "--keep", "user_key"
        said = run("score", bundle, tmp_path / name, "--out", tmp_path / "scores.parquet", *keep)
        rows = pl.read_parquet(tmp_path / "scores.parquet")
        np.testing.assert_allclose(rows["score"], rows["logged_score"].cast(pl.Float32), atol=1e-6)
        assert "3" not in rows["user_key"]
        assert "with labels for bought" in said
    assert "After, on these" in run("calibrate", bundle, tmp_path / name, "--out", tmp_path / "calibrated")

    config = config_with(tmp_path, log={"joined": str(tmp_path / name)})
    said = run("events", "load", config, "--data", shop)
    assert "Loaded 0 events" in said
    assert f"{len(rows)} were left out, since the store has another event" in said
    run("train", config, "--data", shop, "--from", shop / "run", "--out", tmp_path / "next")
    splits = json.loads((tmp_path / "next/report.json").read_text())["splits"]
    assert splits["validation"]["rows"] + splits["test"]["rows"] == len(rows)
