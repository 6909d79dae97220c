import copy
import json
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch

from dinserve import updates
from dinserve.cli import main
from dinserve.updates import UpdateError, Updater
from tests.models import assert_close, attributes_of, by_ids, export_shop, shop_items, spelt_out
from tests.servers import mapped_copies, wait_for


def predict(server, request):
    return server.client.post("/predict", json=request).json()


def like(shop, item, new_id):
    """An update that makes `new_id` the twin of an exported item."""
    row = shop.torch_model.tables["item"][item].detach().numpy()
    return {"items": {new_id: attributes_of(item)}, "rows": {"item_id": {new_id: row}}}


@pytest.fixture(scope="module")
def next_shop(tmp_path_factory):
    return export_shop(tmp_path_factory.mktemp("next"), seed=1, items=shop_items())


def test_a_new_ad_reaches_every_replica_as_candidate_and_in_history(deployment, stocked_shop, from_files):
    deployment.publish()
    servers = [deployment.serve(), deployment.serve(thin=False)]
    request = by_ids([90210, 5], [37, 90210])
    assert [predict(each, request) for each in servers] == [from_files(request)] * 2
    assert deployment.updater.update(**like(stocked_shop, 7, np.int64(90210))) == 1
    expected = from_files(by_ids([7, 5], [37, 7]))
    wait_for(lambda: all(predict(each, request) == expected for each in servers), 5)
    assert predict(deployment.serve(), request) == expected


def test_changing_and_deleting_what_was_exported(deployment, stocked_shop, from_files, tmp_path):
    server = deployment.publish("--min-rows", 0).serve()
    predict(server, by_ids([1, 2, 3]))
    brand = stocked_shop.torch_model.tables["brand"][1].tolist()
    lines = [
        {"items": {"1": {"price": 3}}},
        {"items": {"1": {"brand": "fresh"}, "2": None}, "rows": {"brand": {"fresh": brand}}},
        {"rows": {"hist_item_id": {"3": None}, "site": {"news": [1, 2]}}},
    ]
    (tmp_path / "new.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    options = ["--redis-url", deployment.url, "--update-log", str(deployment.log)]
    main(["update", str(deployment.thin), str(tmp_path / "new.jsonl"), *options])
    wait_for(lambda: predict(server, by_ids([1, 2, 3])).get("unknown") == {"item_id": [2, 3]}, 5)

    model = copy.deepcopy(stocked_shop.torch_model)
    with torch.no_grad():
        model.tables["site"][:] = torch.tensor([1, 2])
    columns = {"cate_id": [1, -1, 3], "brand": ["acme", "?", 2**53], "tags": [[2, 3], [], [4, 3]]}
    same = spelt_out([1, 2, 3], item_id=[1, 2, -1], price=[3, 0.25, 3 / 4000], **columns)
    assert_close(
        predict(server, by_ids([1, 2, 3]))["scores"], stocked_shop._replace(torch_model=model).torch_scores(same)
    )

    deployment.updater.update(items={2: {"price": 1}})
    wait_for(lambda: "unknown" not in predict(server, by_ids([2])), 5)
    assert set(predict(server, by_ids([2]))["degraded"]) == {"null:cate_id", "null:brand", "null:tags", "empty:tags"}


def test_rows_of_a_multi_valued_feature(deployment, stocked_shop, from_files):
    server, row = deployment.publish().serve(), stocked_shop.torch_model.tables["tag"][9].tolist()
    deployment.updater.update(rows={"tags": {5: row, 777: row}})
    expected = from_files(spelt_out([1, 2, 3], tags=[[9], [2, 9], [None]]))
    wait_for(lambda: predict(server, spelt_out([1, 2, 3], tags=[[5], [2, 777], [None]])) == expected, 5)


def test_large_updates_are_read_once_and_in_parts(deployment, redis_server):
    server = deployment.publish().serve()
    for start in (100_000, 110_000, 120_000):
        deployment.updater.update(rows={"item_id": dict.fromkeys(range(start, start + 10_000), [0.123456789] * 16)})
    wait_for(lambda: "unknown" not in predict(server, spelt_out([100_000, 129_999])), 10)
    before = redis_server.client.info("stats")["total_net_output_bytes"]
    time.sleep(0.5)
    assert redis_server.client.info("stats")["total_net_output_bytes"] - before < 50_000
    assert "unknown" not in predict(deployment.serve(), spelt_out([100_000, 129_999]))


def test_no_log_is_started_while_redis_cannot_vouch_for_it(deployment, redis_server):
    for _ in ("empty", "down"):
        with pytest.raises(UpdateError, match="nothing was recorded"):
            deployment.updater.update(items={1: None})
        redis_server.kill()
    assert not deployment.log.exists()


def test_a_request_sees_all_of_an_update_or_none(deployment, stocked_shop, from_files):
    server, updater, stop = (
        deployment.publish("--min-rows", 0).serve("--cache-rows", 0),
        deployment.updater,
        threading.Event(),
    )
    request = by_ids([50, 8, 50], [50, 9])
    whole = [from_files(by_ids([item, 8, item], [item, 9])) for item in (50, 61, 72)]

    def ask():
        seen = []
        while not stop.is_set():
            seen.append(whole.index(predict(server, request)))
        return seen

    with ThreadPoolExecutor(6) as pool:
        askers = [pool.submit(ask) for _ in range(6)]
        try:
            for state in [1, 2] * 8:
                updater.update(**like(stocked_shop, (50, 61, 72)[state], 50))
                wait_for(lambda state=state: predict(server, request) == whole[state], 5)
        finally:
            stop.set()
    assert {1, 2} <= {state for each in askers for state in each.result()}


def test_updates_survive_the_loss_of_redis_and_a_replica_catches_up(deployment, redis_server, stocked_shop, from_files):
    server = deployment.publish().serve()
    deployment.updater.update(**like(stocked_shop, 7, 90001))
    wait_for(lambda: "unknown" not in predict(server, by_ids([90001])), 5)
    server.process.send_signal(signal.SIGSTOP)
    redis_server.kill()
    with pytest.raises(UpdateError, match="update 2 is recorded"):
        deployment.updater.update(**like(stocked_shop, 8, 90002))
    redis_server.start()
    deployment.publish()
    lines = [json.dumps({"items": {"9": {"price": price}}}) for price in [*range(1200), 9 / 4000]]
    (deployment.folder / "many.jsonl").write_text("\n".join(lines))
    assert deployment.updater.update_from_file(deployment.folder / "many.jsonl") == 1203

    time.sleep(1)  # For as long as this, a replica may lag without saying so.
    server.process.send_signal(signal.SIGCONT)
    request, expected = by_ids([90001, 90002, 9]), from_files(by_ids([7, 8, 9]))
    first = predict(server, request)
    assert first == expected or "stale:updates" in first["degraded"]
    wait_for(lambda: predict(server, request) == expected, 5)
    assert predict(deployment.serve(), request) == expected


def test_a_redis_that_went_back_in_time_is_not_believed(deployment, redis_server, stocked_shop, from_files):
    server = deployment.publish().serve()
    redis_server.client.save()
    deployment.updater.update(**like(stocked_shop, 7, 90001))
    expected = from_files(by_ids([7]))
    wait_for(lambda: predict(server, by_ids([90001])) == expected, 5)
    redis_server.kill()
    redis_server.start()
    wait_for(lambda: "Redis has lost live updates" in server.log, 5)
    assert predict(server, by_ids([90001])) == expected | {"degraded": {"stale:updates": [0]}}
    deployment.updater.update(items={1: {"price": 1}})
    wait_for(lambda: predict(server, by_ids([90001])) == expected, 5)


def test_a_log_that_lacks_what_a_server_has_is_refused_until_the_operator_starts_afresh(
    deployment, redis_server, stocked_shop, from_files
):
    server = deployment.publish().serve()
    deployment.updater.update(**like(stocked_shop, 7, 90001))
    wait_for(lambda: "unknown" not in predict(server, by_ids([90001])), 5)
    redis_server.client.flushall()
    deployment.log.unlink()
    wait_for(lambda: redis_server.client.exists("dinserve:seen"), 5)
    with pytest.raises(SystemExit, match="a server has an update 1 that isn't in"):
        deployment.publish()
    deployment.publish("--new-model")
    wait_for(lambda: predict(server, by_ids([90001])) == from_files(by_ids([90001])), 5)
    deployment.publish("--new-model").updater.update(**like(stocked_shop, 8, 90002))
    wait_for(lambda: predict(server, by_ids([90001, 90002])) == from_files(by_ids([90001, 8])), 5)


def test_a_new_version_keeps_new_ads_and_not_their_rows(deploy, redis_server, stocked_shop, next_shop):
    old, new = deploy(redis_server.url).publish(), deploy(redis_server.url, next_shop.bundle)
    old.updater.update(**like(stocked_shop, 7, 90001))
    server = new.publish().serve()
    old.updater.update(**like(stocked_shop, 8, 50))
    expected = next_shop.torch_scores(spelt_out([7, 8], item_id=[90001, 50]))
    wait_for(lambda: np.allclose(predict(server, by_ids([90001, 50]))["scores"], expected, atol=1e-6), 5)
    assert predict(server, by_ids([90001, 50]))["unknown"] == {"item_id": [90001]}


def test_a_version_is_swapped_in_only_once_it_is_published(deploy, redis_server, next_shop, serve, tmp_path):
    old, new, folder = (
        deploy(redis_server.url).publish(),
        deploy(redis_server.url, next_shop.bundle),
        tmp_path / "models",
    )
    folder.mkdir()
    (folder / "v1").symlink_to(old.thin)
    server = serve(folder, "--redis-url", redis_server.url, "--redis-timeout-ms", 2000)
    before = mapped_copies(server).keys()
    (folder / "v2").symlink_to(new.bundle.path)
    wait_for(lambda: "is it published?" in server.client.get("/versions").text)
    assert predict(server, by_ids([1]))["model_version"] == old.bundle.manifest.model_version
    new.publish()
    wait_for(lambda: predict(server, by_ids([1]))["model_version"] == new.bundle.manifest.model_version)
    own = {each.checksum for each in new.bundle.manifest.files.values()}
    assert before - own
    wait_for(lambda: mapped_copies(server).keys() <= own)
    assert 'dinserve_cache_hits_total{store="table/item"}' in server.client.get("/metrics").text


def test_a_catalogue_as_of_an_update_is_not_overridden_by_older_ones(deploy, redis_server, from_files, tmp_path):
    old = deploy(redis_server.url).publish()
    new = deploy(redis_server.url, export_shop(tmp_path / "new", items=shop_items(as_of_update=1)).bundle)
    with pytest.raises(SystemExit, match="as of update 1, which isn't in"):
        new.publish()
    old.updater.update(items={1: {"price": 5}})
    old.updater.update(items={2: {"price": 6}})
    assert (
        predict(new.publish().serve(), by_ids([1, 2]))["scores"]
        == from_files(spelt_out([1, 2], price=[1 / 4000, 6]))["scores"]
    )


def test_the_wrong_log_is_refused_before_anything_is_lost(deploy, redis_server, next_shop, tmp_path):
    deployment = deploy(redis_server.url).publish()
    deployment.updater.update(items={1: None})
    other, stray = tmp_path / "other.sqlite", tmp_path / "stray.sqlite"
    with pytest.raises(SystemExit, match="Redis has an update 1 that isn't in"):
        deploy(redis_server.url, next_shop.bundle).publish("--update-log", other)
    with pytest.raises(UpdateError, match="Redis has an update 1 that isn't in"):
        Updater(deployment.thin, deployment.url, update_log=stray).update(items={2: None})
    assert not stray.exists()

    with closing(sqlite3.connect(deployment.log)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(SystemExit, match="format version 3"):
        deployment.publish()


def test_concurrent_writers_lose_nothing(deployment):
    server = deployment.publish().serve()
    items = range(90000, 90040)
    with ThreadPoolExecutor(4) as pool:
        numbers = pool.map(
            lambda item: deployment.updater.update(
                items={item: attributes_of(item)}, rows={"item_id": {item: [0] * 16}}
            ),
            items,
        )
    assert sorted(numbers) == list(range(1, 41))
    wait_for(lambda: set(predict(server, by_ids(items))) == {"scores", "model_version"}, 5)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({}, "expected 1 to"),
        ({"items": dict.fromkeys(range(10_001))}, "expected 1 to 10000"),
        ({"items": {1: {"prize": 1}}}, "items.1.prize: the model has no such thing"),
        ({"items": {1: {"price": float("nan")}}}, "items.1.price: expected a number"),
        ({"items": {"shoe": {"price": 1}}}, "items.shoe: expected an integer"),
        ({"items": {None: {"price": 1}}}, "can't be None"),
        ({"rows": {"item_id": {1: [0] * 15}}}, "at least 16"),
        ({"rows": {"item_id": {1: [None] * 16}}}, "expected a number"),
        ({"rows": {"item_id": {"0": [0] * 16}}}, "padding"),
        ({"rows": {"price": {1: [0]}}}, "rows.price: the model has no such thing"),
    ],
)
def test_a_bad_update_is_named_and_not_recorded(deploy, redis_server, update, message):
    deployment = deploy(redis_server.url)
    with pytest.raises(UpdateError, match=message):
        deployment.updater.update(**update)
    assert not deployment.log.exists()


def test_a_file_with_a_bad_line_changes_nothing(deployment, tmp_path):
    (tmp_path / "new.jsonl").write_text('{"items": {"1": null}}\n{"items": \n')
    with pytest.raises(UpdateError, match=r"new\.jsonl line 2"):
        deployment.updater.update_from_file(tmp_path / "new.jsonl")
    assert not deployment.log.exists()


def test_past_the_limit_for_a_version_updates_are_refused(deployment, monkeypatch):
    monkeypatch.setattr(updates, "MAX_CHANGES_PER_VERSION", 3)
    updater = deployment.publish().updater
    updater.update(items={1: None, 2: None})
    with pytest.raises(UpdateError, match="limit of 3"):
        updater.update(items={3: None, 4: None})
    assert updater.update(items={3: {"price": 1, "cate_id": 2}}) == 2
    assert [updater.update(items={3: {"price": price}, 1: {"price": price}}) for price in range(3)] == [3, 4, 5]
