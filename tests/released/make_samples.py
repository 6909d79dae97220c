"""Stores a small sample of everything that a release keeps on disk or in Redis, with the scores that it gave.

Run it from a checkout of that release, with its packages first on the path:

    PYTHONPATH=.:service:model_export python PATH/make_samples.py FOLDER
"""

import json
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

from dinserve.cli import main
from tests.redis_servers import RedisServer
from tests.servers import DINSERVE, running

CONFIG = """model = "din"
log = { file = "log.csv.gz", user = "user", item = "item", time = "time", label = "click" }
items = { file = "items.csv" }
features = { user = "id", kind = "id", tags = "ids", price = { kind = "number", log = false } }
hits = { liked = { key = "kind" } }
network = { width = 4, attention = [6], head = [8] }
training = { epochs = 2, warmup_steps = 5, learning_rate = 0.01, embedding_learning_rate = 0.03 }
"""
UPDATES = [
    {"items": {"900": {"kind": 2, "price": 4.5, "tags": ["t1"]}}, "rows": {"item": {"900": [0.4, -0.3, 0.2, 0.1]}}},
    {"items": {"3": {"price": 60}, "4": None}, "rows": {"user": {"5": None}}},
    {"items": {"3": {"price": 1}}, "rows": {"item": {"6": [-0.5, 0.5, 0.5, -0.5]}}},
]
REQUESTS = [
    {
        "user": {"user": user, "liked": {"2": 3}},
        "history": {"hist_item": history},
        "candidates": {"item": [900, 3, 4, 6, 7]},
    }
    for user, history in [(5, [1, 900, 6]), (8, []), (9, [3, 4])]
]


def dinserve(*arguments):
    main(list(map(str, arguments)))


def write_data(out):
    random = np.random.default_rng(0)
    items = {"item": np.arange(30), "kind": random.integers(4, size=30), "price": random.integers(1, 10, 30)}
    pl.DataFrame(items | {"tags": [f"t{each % 3}|t{each % 5}" for each in range(30)]}).write_csv(out / "items.csv")
    user, item = random.integers(20, size=1500), random.integers(30, size=1500)
    click = random.random(1500) < np.where(items["kind"][item] == user % 4, 0.9, 0.5) - 0.04 * items["price"][item]
    log = {"time": 1_767_225_600 + 400 * np.arange(1500), "user": user, "item": item, "click": click * 1}
    pl.DataFrame(log).write_csv(out / "log.csv.gz", compression="gzip")
    (out / "din.toml").write_text(CONFIG)
    (out / "fb-palm.toml").write_text('extends = "din.toml"\nmodel = "fb-palm"\nhistory.time_aware = true\n')


def replies(*options):
    with running([*DINSERVE, "serve", *options, "--workers", 1]) as server:
        return [server.client.post("/predict", json=each).json() for each in REQUESTS]


def make(out, scratch):
    write_data(out)
    with mock.patch("pathlib.Path.unlink"):  # As if the run had been killed after its last epoch
        dinserve("train", out / "din.toml", "--out", scratch / "din")
    dinserve("train", out / "fb-palm.toml", "--out", scratch / "fb-palm")
    for name in ("checkpoint.pt", "report.json"):
        shutil.copy(scratch / "din" / name, out)
    shutil.copytree(scratch / "fb-palm" / "bundle", out / "fb-palm")
    for name in ("din", "fb-palm"):
        (out / f"{name}.jsonl").write_text("".join(list((scratch / name / "test_sample.jsonl").open())[::20]))
    models, requests = out / "models", scratch / "requests"
    shutil.copytree(scratch / "din" / "bundle", models / "v1")
    dinserve("calibrate", models / "v1", scratch / "din" / "test_sample.jsonl", "--out", models / "v2")
    (updates := scratch / "updates.jsonl").write_text("".join(json.dumps(each) + "\n" for each in UPDATES))
    expected = {"requests": REQUESTS, "calibrated": replies(models)}
    with running([*DINSERVE, "serve", models, "--admin-key", "k"]) as server:
        server.client.post("/admin/rollback", headers={"X-API-Key": "k"}).raise_for_status()
    expected["pinned"] = replies(models, "--request-log", requests, "--request-log-rate", 1)
    with RedisServer() as redis:
        url = "--redis-url", redis.url
        dinserve("publish", models / "v1", "--thin", out / "thin" / "v1", "--min-rows", 0, *url)
        dinserve("update", models / "v1", updates, *url)
        time.sleep(1)
        expected["updated"] = replies(out / "thin", *url, "--request-log", requests, "--request-log-rate", 1)
        redis.client.save()
        shutil.copy(Path(redis.client.config_get("dir")["dir"]) / "dump.rdb", out)
    shutil.copytree(requests, out / "requests")
    (out / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    from tempfile import TemporaryDirectory

    (folder := Path(sys.argv[1]).resolve()).mkdir(parents=True)
    with TemporaryDirectory() as name:
        make(folder, Path(name))
