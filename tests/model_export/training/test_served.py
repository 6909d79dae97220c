"""Each model and option, from files to a server that is sent raw rows. The rows are read here without the trainer."""

import asyncio
import json
import time
from collections import Counter, defaultdict

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from dinexport.offline.scoring import scored
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.engines.cpu.engine import CpuEngine
from dinserve.errors import InvalidRequest
from dinserve.runtime.service import Service
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring.model import Model
from dinserve.settings import Settings
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, impressions, write
from tests.models import assert_close, assert_weights_give_the_interest

LENGTH = 9
SHOP = {
    "items": {"file": "items.csv"},
    "users": {"file": "users.csv"},
    "features": {"category": "id", "tags": {"kind": "ids"}, "price": "number", "age": "buckets", "site": {"hash": 7}},
    "history": {"max_length": LENGTH, "cross_max_length": 2 * LENGTH},
}
WITH_FEEDBACK = {
    "features": SHOP["features"] | {"user": {"min_count": 20}, "seconds": {"kind": "buckets", "history_only": True}},
    "hits": {"liked": {"key": "category"}, "passed": {"key": "site", "action": "not_clicked", "gives": "value"}},
}
MODELS = {
    "din": {
        "history": SHOP["history"] | {"time_aware": True},
        "neighbours": {"count": 3, "visit_minutes": 600},
        "item_vectors": {"file": "vectors.csv"},
        "network": {"category_loss": "category", "softmax": True},
        "training": {"negative_rate": 0.5},
    },
    "palm": {"hits": WITH_FEEDBACK["hits"], "item_vectors": {"file": "vectors.csv", "trainable": True}},
    "fb-palm": WITH_FEEDBACK | {"training": {"precision": "bf16"}, "network": {"activation": "prelu"}},
    "gla": WITH_FEEDBACK
    | {
        "history": SHOP["history"] | {"time_aware": True},
        "events": [{"file": "hotels.csv", "action": "hotel"}],
        "network": {"convolutions": [2, 3], "transformer_heads": 3},
    },
}


def item_name(number):
    return f"0{number}" if number % 2 else str(2**63 + number)


@pytest.fixture(scope="module")
def shop_files(tmp_path_factory):
    folder, (log, random) = tmp_path_factory.mktemp("shop"), impressions(1800, 70, 60)
    log["item"] = np.where(log["time"] < FIRST_DAY + 5 * DAY, log["item"] % 55, log["item"])  # New on the last day
    log["click"] = clicks(random, (log["item"] % 4 == log["user"] % 4) * 2 + log["item"] / 30 - 2)
    log |= {"item": list(map(item_name, log["item"].tolist())), "site": random.choice(["a", "b", "0"], 1800)}
    log["seconds"] = random.integers(90, size=1800)
    items = {"item": list(map(item_name, range(58))), "category": [f"c{each % 4}" for each in range(57)] + [None]}
    items |= {"tags": ["x|y", "y", None] * 19 + ["z"], "price": [None, *random.lognormal(0, 2, 57).round(2)]}
    hotels, _ = impressions(200, 70, 1, seed=1)
    write(
        folder,
        log=log,
        items=items,
        users={"user": range(68), "age": random.integers(18, 80, 68)},
        vectors={"item": list(map(item_name, range(3, 60)))} | {f"v{at}": random.normal(size=57) for at in range(3)},
        hotels={"user": hotels["user"], "time": hotels["time"], "category": ["inn", "c1"] * 100},
    )
    return folder


@pytest.fixture(scope="module")
def run_of(shop_files):
    def run(model):
        if not (out := shop_files / model).exists():
            (shop_files / "config.toml").write_text(as_toml(SHOP | MODELS[model] | {"model": model}))
            main(["train", str(shop_files / "config.toml"), "--out", str(out)])
        return out

    return run


def last_days_requests(folder, model):
    """One for every model, each of which ignores what it doesn't take."""
    log, hotels = (pl.read_csv(folder / f"{name}.csv", infer_schema=False).to_dicts() for name in ("log", "hotels"))
    categories, ages = (
        dict(pl.read_csv(folder / f"{name}.csv", infer_schema=False).select(columns).rows())
        for name, columns in [("items", ["item", "category"]), ("users", ["user", "age"])]
    )
    by_user = defaultdict(list)
    for row in hotels * (model == "gla") + log:
        action = {"1": "clicked", "0": "not_clicked", None: "hotel"}[row.get("click")]
        seconds = row.get("seconds") and int(row["seconds"])
        event = {"category": categories.get(row.get("item"))} | row | {"action": action, "time": int(row["time"])}
        by_user[row["user"]].append(event | {"seconds": seconds})
    for row in log:
        if (now := int(row["time"])) >= FIRST_DAY + 5 * DAY:
            past = [each for each in by_user[row["user"]] if each["time"] < now]
            past.sort(key=lambda each: (each["time"], each.get("item", ""), each["seconds"] or 0))  # As training does
            clicked, skipped = ([each for each in past if each["action"] == one] for one in ("clicked", "not_clicked"))
            history = {
                f"{name}_{key}": [each.get(key) for each in events]
                for name, events in {"hist": clicked, "skipped": skipped, "cross": past}.items()
                for key in ("item", "category", "seconds", "action", "time")
            }
            user = {"user": row["user"], "age": (age := ages.get(row["user"])) and int(age), "site": row["site"]}
            user["liked"] = Counter(each["category"] for each in clicked if each["category"])
            user["passed"] = Counter(each["site"] for each in skipped)
            yield {"user": user, "history": history, "candidates": {"item": [row["item"]]}, "now": now}, row


@pytest.mark.parametrize("model", MODELS)
def test_the_servers_figures_on_raw_test_rows_are_the_trainers(shop_files, run_of, serve, model):
    out = run_of(model)
    server, report = serve(out / "bundle"), json.loads((out / "report.json").read_text())
    assert "doesn't cover" not in server.log
    assert "the trainer's scores of raw test rows" in server.client.get("/model").json()["verified_against"]
    requests, rows = zip(*last_days_requests(shop_files, model), strict=True)
    scores = np.array([server.client.post("/predict", json=each).json()["scores"][0] for each in requests])
    labels, users = np.array([int(row["click"]) for row in rows]), np.array([row["user"] for row in rows])
    mixed = [users == each for each in set(users) if len(set(labels[users == each])) == 2]
    gauc = np.average([roc_auc_score(labels[each], scores[each]) for each in mixed], weights=np.sum(mixed, axis=1))
    measured = {"auc": roc_auc_score(labels, scores), "gauc": gauc, "logloss": log_loss(labels, scores)}
    assert measured == pytest.approx({key: report["test"][key] for key in measured}, abs=1e-6)
    bundle = Bundle.open(out / "bundle")
    for request in (requests[0], requests[-1]):
        assert_weights_give_the_interest(bundle, Model(bundle), request)
    assert report["slices"]["new items"]["model"]["rows"] > 0
    assert {path.name for path in out.iterdir()} == {
        "bundle",
        "report.json",
        "report.html",
        "test_sample.jsonl",
        "state.pt",
    }


def test_encoders_run_once_for_a_request_of_many_slices(shop_files, run_of, monkeypatch):
    calls, (request, row) = Counter(), list(last_days_requests(shop_files, "gla"))[-1]
    for name in ("encode", "logits"):
        method = getattr(CpuEngine, name)
        monkeypatch.setattr(CpuEngine, name, lambda *given, m=method: calls.update([m.__name__]) or m(*given))

    monkeypatch.setattr("dinserve.runtime.batching.queue.BATCH_SECONDS", 1e-4)

    async def scores_of(*counts):
        service = Service(Settings(bundle=run_of("gla") / "bundle"), shop_files)
        await service.start()
        for count in counts:
            calls.clear()
            body = json.dumps(request | {"candidates": {"item": [row["item"]] * count}}).encode()
            service.pacer.begin(deadline := time.monotonic() + 60, bool)
            yield (await service.score(service.model, service.model.parse(body), Caller(deadline, bool), []))[0][
                "scores"
            ]
        await service.stop()

    async def check():
        alone, many = [each async for each in scores_of(1, 10_000)]
        assert_close(many, alone.repeat(10_000))

    asyncio.run(check())
    assert calls["encode"] == 1 < calls["logits"]


def test_times_are_required_in_seconds_and_doubts_are_flagged(shop_files, run_of):
    model, (request, _) = Model(Bundle.open(run_of("din") / "bundle")), list(last_days_requests(shop_files, "din"))[-1]

    def predict(**changes):
        return model.predict(json.dumps(request | changes).encode())

    for now, message in [(None, "now: missing"), (request["now"] * 1000, "not milliseconds")]:
        with pytest.raises(InvalidRequest, match=message):
            predict(now=now)
    assert predict(now=request["now"] + DAY)["scores"] != predict()["scores"]
    assert predict(now=FIRST_DAY)["degraded"]["future:hist_time"] == [0]
    assert predict(history=request["history"] | {"hist_time": None})["degraded"]["null:hist_time"] == [0]
    assert len(predict(history={}, now=None)["scores"]) == 1


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_table_is_scored_as_the_server_scores_it(shop_files, run_of, tmp_path, capsys, suffix):
    def cell(value):
        return json.dumps(value) if isinstance(value, dict) or (isinstance(value, list) and suffix == ".csv") else value

    out, rows = run_of("gla"), []
    for request, row in last_days_requests(shop_files, "gla"):
        values = request["user"] | request["history"] | {"item": row["item"], "now": request["now"], "Y": row["click"]}
        rows.append({name: cell(each) for name, each in values.items()})
    table = pl.DataFrame(rows, infer_schema_length=None)
    (table.write_csv if suffix == ".csv" else table.write_parquet)(path := tmp_path / f"rows{suffix}")
    capsys.readouterr()
    main(["score", str(out / "bundle"), str(path), "--label", "y", "--group", "user", "--out", str(tmp_path / "s.csv")])
    test = json.loads((out / "report.json").read_text())["test"]
    assert f"AUC {test['auc']:.4f}, GAUC {test['gauc']:.4f}, log loss {test['logloss']:.4f}" in capsys.readouterr().out
    assert pl.read_csv(tmp_path / "s.csv").shape == (len(rows), 2)


def test_a_request_log_is_scored(run_of):
    sample = run_of("palm") / "test_sample.jsonl"
    frame = scored(Model(Bundle.open(sample.with_name("bundle"))), sample).rows
    records = [json.loads(line) for line in sample.read_text().splitlines()]
    assert_close(frame["score"], [each["scores"][0] for each in records])
    assert frame["label"].to_list() == [each["labels"][0] for each in records]


def test_the_gpu_engine_serves_encoders_and_ages(shop_files, run_of, hardware):
    from tests.service.gpu.test_gpu_engine import on_card

    bundle, (request, _) = Bundle.open(run_of("gla") / "bundle"), list(last_days_requests(shop_files, "gla"))[-1]
    body = json.dumps(request).encode()
    assert_close(Model(bundle, on_card(bundle)).predict(body)["scores"], Model(bundle).predict(body)["scores"])


def test_a_trained_model_scores_the_same_from_redis_and_from_padded_rows(
    shop_files, run_of, serve, redis_server, tmp_path
):
    bundle, url = run_of("gla") / "bundle", redis_server.url
    main(["publish", str(bundle), "--redis-url", url, "--min-rows", "0", "--thin", str(tmp_path / "thin")])
    client, model = serve(tmp_path / "thin", "--redis-url", url).client, Model(Bundle.open(bundle))
    requests, instances = [each for each, _ in last_days_requests(shop_files, "gla")][-20:], []
    for request in requests:
        row = {name: json.dumps(each) if isinstance(each, dict) else each for name, each in request["user"].items()}
        for history in model.features.histories:
            for name in (*(each.name for each in history.features), history.times.name):
                kept = request["history"][name][-history.max_length :]
                row[name] = kept + [0] * (history.max_length - len(kept))
            row[model.features.length_inputs[history.features[0].name]] = len(kept)
        instances.append(row | {"item": request["candidates"]["item"], "now": request["now"]})
    reply = client.post("/v1/models/din:predict", json={"instances": instances}).json()
    assert_close(reply["predictions"], [model.predict(json.dumps(each).encode())["scores"] for each in requests])
