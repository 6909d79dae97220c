"""A hand-written ranker through the real commands, against its own forward pass."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import torch

from dinexport import export_model
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.scoring.model import Model
from dinserve.scoring.sampling import example_request
from dinserve.updates import Updater
from loadtest.gpu.hand_written import CATEGORIES, ITEMS, LENGTH, TAGS, USERS, two_tasks
from tests.models import as_rows, assert_close
from tests.servers import DINSERVE, running, wait_for

MODEL, OPTIONS = two_tasks()


def stocked(item):
    return {"cate_id": item % CATEGORIES, "price": item / 4}


def rows_of(count, user=3, tags=(2, 5), seen=(7, 99, 4)):
    """With item numbers, which are sent as text."""
    items = [1 + (user + 7 * place) % (ITEMS - 1) for place in range(count)]
    shared = {"user_id": user, "tags": list(tags), "seen": list(seen)}
    return [shared | {"item_id": item} | stocked(item) for item in items]


def padded(ids, length, filler=0):
    return [*ids, *[filler] * (length - len(ids))]


@torch.no_grad()
def forward(rows, model=MODEL):
    rows = [
        row | {"tags": padded(row["tags"], 3), "seen": padded(row["seen"], LENGTH), "price": row["price"] / 50}
        for row in rows
    ]
    return {
        name: each.numpy() for name, each in model({k: torch.tensor([r[k] for r in rows]) for k in rows[0]}).items()
    }


def raw(rows):
    return [row | {"item_id": f"ad{row['item_id']}", "seen": [f"ad{each}" for each in row["seen"]]} for row in rows]


def request_of(rows, user=("user_id", "tags"), left_out=()):
    columns = pl.DataFrame(raw(rows)).drop(left_out).to_dict(as_series=False)
    history, shared = {"seen": columns.pop("seen")[0]}, {name: columns.pop(name)[0] for name in user}
    return {"user": shared, "history": history, "candidates": columns}


def assert_outputs(reply, expected):
    assert reply.get("outputs", {}).keys() == expected.keys(), reply
    for name, scores in expected.items():
        assert_close(np.ravel(reply["outputs"][name]), scores)


def predict(server, request, path="/predict"):
    return server.client.post(path, json=request, headers={"X-Deadline-Ms": "100000"}).json()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("two-tasks"), rows_of(20)
    pl.DataFrame([{"item_id": f"ad{item}"} | stocked(item) for item in range(1, ITEMS)]).write_csv(folder / "items.csv")
    encoders = {"item_id": {"vocabulary": {f"ad{item}": item for item in range(1, ITEMS)}}, "price": {"divide": 50}}
    check = pl.DataFrame(raw(rows)).with_columns(**{f"score_{name}": each for name, each in forward(rows).items()})
    options = {"encoders": encoders, "check": check, "items": folder / "items.csv", "item_key": "item_id"}
    export_model(MODEL, folder / "models" / "1", **OPTIONS | options | {"keeps": None})
    return Bundle.open(folder / "models" / "1")


@pytest.fixture(scope="module")
def server(bundle):
    with running([*DINSERVE, "serve", bundle.path.parent, "--max-queue-ms", 60_000]) as started:
        yield started


def test_raw_values_and_the_catalogue_give_the_models_scores_in_every_form(server):
    rows = rows_of(5)
    for user in [("user_id", "tags"), ("tags",), ()]:
        for request in (request_of(rows, user), request_of(rows, user, left_out=["cate_id", "price"])):
            assert_outputs(predict(server, request), forward(rows))
            assert_outputs(predict(server, as_rows(request)), forward(rows))
    same_price = [row | {"price": 3.0} for row in rows]
    assert_outputs(predict(server, request_of(same_price, ("user_id", "price"))), forward(same_price))


def test_its_attention_is_fused_and_explained(server):
    assert list(server.client.get("/model").json()["attention"].values()) == ["fused"]
    (unit,) = predict(server, request_of(rows_of(2)), "/explain")["attention"].values()
    given = []
    with MODEL.attention.register_forward_hook(lambda _, __, weights: given.append(weights[:, :3, 0])):
        forward(rows_of(2))
    assert_close(unit["weights"], given[0])


def test_mixed_traffic_shares_batches_and_no_request_gets_anothers_user(server):
    random, traffic = np.random.default_rng(0), []
    for count in [1, 3, 40, 2500, 200, 2] * 4:
        tags, seen = (
            random.integers(1, most, random.integers(size)).tolist() for most, size in [(TAGS, 4), (ITEMS, 9)]
        )
        rows = rows_of(count, int(random.integers(USERS)), tags, seen)
        if varies := len(traffic) % 5 > 2:
            rows = [row | {"user_id": place % 4} for place, row in enumerate(rows)]
        traffic.append((request_of(rows, ("tags",) if varies else ("user_id", "tags")), forward(rows)))
    with ThreadPoolExecutor(12) as pool:
        for reply, (_, expected) in zip(pool.map(lambda each: predict(server, each[0]), traffic), traffic, strict=True):
            assert_outputs(reply, expected)


def test_the_standard_protocols_take_padded_rows_of_several_users(server):
    rows = [*rows_of(2), *rows_of(2, user=9), *rows_of(1, tags=(), seen=range(1, 9))]
    instances = [
        row | {"tags": padded(row["tags"], 3), "seen": padded(row["seen"], LENGTH, ""), "seen_length": len(row["seen"])}
        for row in raw(rows)
    ]
    columns = {name: [row[name] for row in instances] for name in instances[0]}
    assert_outputs(predict(server, {"inputs": columns}, "/v1/models/din:predict"), forward(rows))
    inputs = [
        each | {"shape": [len(rows), *each["shape"][1:]], "data": columns[each["name"]]}
        for each in server.client.get("/v2/models/din").json()["inputs"]
    ]
    outputs = predict(server, {"inputs": inputs}, "/v2/models/din/infer")["outputs"]
    assert_outputs({"outputs": {each["name"]: each["data"] for each in outputs}}, forward(rows))


def test_a_din_and_an_own_graph_replace_each_other(server, bundle):
    def wait_until_serving(version):
        wait_for(lambda: server.client.get("/model").json()["model_version"] == version.manifest.model_version)

    din, folder = Model(Bundle.open(DEMO_BUNDLE)), bundle.path.with_name("2")
    (pin := folder.with_name(".pin.json")).write_text('{"format_version": 1, "name": "2"}')  # To overrule the gate
    shutil.copytree(DEMO_BUNDLE, folder.with_name(".next")).rename(folder)
    wait_until_serving(din)
    assert_close(predict(server, request := example_request(din.features))["scores"], din.predict(request)["scores"])
    shutil.rmtree(folder), pin.unlink()
    wait_until_serving(bundle)
    assert_outputs(predict(server, request_of(rows_of(3))), forward(rows_of(3)))


def test_a_thin_bundle_reads_redis_and_follows_updates(bundle, redis_server, serve, tmp_path):
    log, options = tmp_path / "updates.sqlite", ["--redis-url", redis_server.url]
    main(
        ["publish", str(bundle.path), "--thin", str(tmp_path / "thin"), "--min-rows=0", f"--update-log={log}", *options]
    )
    server, rows = serve(tmp_path / "thin", *options, "--redis-timeout-ms", 5000), rows_of(3, seen=(4, 11))
    request = request_of(rows, left_out=["cate_id", "price"])
    assert_outputs(before := predict(server, request), forward(rows))

    updated = copy.deepcopy(MODEL).requires_grad_(False)
    updated.item.weight[4], updated.user.weight[3], updated.category.weight[2], updated.wide.weight[2] = 1, 0.5, -1, 2
    vectors = {"item_id": {"ad4": [1] * 4}, "user_id": {3: [0.5] * 4}, "cate_id": {2: [-1, -1, -1, -1, 2]}}
    Updater(bundle.path, redis_server.url, update_log=log).update(items={"ad18": {"price": 9}}, rows=vectors)
    wait_for(lambda: predict(server, request)["scores"] != before["scores"])
    assert_outputs(predict(server, request), forward([*rows[:2], rows[2] | {"price": 9.0}], updated))


def test_score_reads_a_table_of_several_users(bundle, tmp_path):
    rows = [*rows_of(3), *rows_of(3, user=9), *rows_of(2, seen=[5])]
    pl.DataFrame(raw(rows)).write_parquet(tmp_path / "rows.parquet")
    main(["score", str(bundle.path), str(tmp_path / "rows.parquet"), "--out", str(tmp_path / "scored.parquet")])
    scored, expected = pl.read_parquet(tmp_path / "scored.parquet"), forward(rows)
    assert_close(scored["score_click"], expected["click"])
    assert_close(scored["score_buy"], expected["buy"])
