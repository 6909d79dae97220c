"""What release 0.1.0 stored in Redis and in its update log."""

import json
import shutil

import numpy as np
import polars as pl
import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli.demo import DEMO_BUNDLE
from dinserve.scoring.model import Model
from dinserve.updates import Updater
from tests.models import assert_close
from tests.released.test_files import EXPECTED, SAMPLES, assert_replies
from tests.servers import wait_for
from tests.service.remote.days import dinserve


@pytest.fixture
def stored(tmp_path, redis_server, monkeypatch):
    """The samples, with Redis started from its snapshot."""
    shutil.copy(SAMPLES / "dump.rdb", redis_server.client.config_get("dir")["dir"])
    redis_server.kill()
    redis_server.start()
    monkeypatch.setenv("DINSERVE_REDIS_URL", redis_server.url)
    monkeypatch.setenv("DINSERVE_REDIS_TIMEOUT_MS", "2000")
    return shutil.copytree(SAMPLES, tmp_path / "stored")


def test_a_snapshot_and_a_thin_bundle_serve_and_the_log_goes_on(stored, serve, redis_server):
    def scores():
        reply = client.post("/predict", json=EXPECTED["requests"][0]).json()
        return None if "stale:updates" in reply.get("degraded", {}) else reply["scores"]

    client = serve(stored / "thin").client
    assert_replies(client, "updated")
    before, updater = scores(), Updater(stored / "models" / "v1", redis_server.url)
    assert updater.update(items={3: {"price": 9}}) == 4
    wait_for(lambda: scores() not in (None, before), 5)
    updater.update(items={3: {"price": 1}})
    wait_for(lambda: scores() == before, 5)
    assert_replies(client, "updated")


def test_the_log_refills_redis_and_a_calibration_gets_its_rows(stored, serve, redis_server, tmp_path):
    redis_server.client.flushall()
    apart = shutil.copy(stored / "models" / "dinserve-updates.sqlite", tmp_path)
    with pytest.raises(SystemExit, match=r"from release 0\.1\.0.*publish its latest full bundle first"):
        dinserve("publish", stored / "fb-palm", "--update-log", apart)
    dinserve("publish", stored / "models" / "v2")
    dinserve("publish", stored / "models" / "v1", "--min-rows", 0, "--thin", tmp_path / "thin")
    assert Bundle.open(tmp_path / "thin").manifest.model_version == EXPECTED["updated"][0]["model_version"]
    assert_replies(serve(stored / "thin").client, "updated")

    reply = serve(stored / "models" / "v2").client.post("/predict", json=EXPECTED["requests"][0]).json()
    raw = np.array(EXPECTED["updated"][0]["scores"])
    logits = Bundle.open(stored / "models" / "v2").calibrations()[0](np.log(raw / (1 - raw)))
    assert_close(reply["scores"], 1 / (1 + np.exp(-logits)))


def test_the_first_retraining_continues_the_model_with_no_flag(stored, serve):
    dinserve("update", stored / "thin" / "v1", "--update-log", stored / "models" / "dinserve-updates.sqlite")
    items = pl.read_csv(stored / "items.csv")
    items.with_columns(price=pl.when(pl.col("item") == 3).then(7.5).otherwise("price")).write_csv(stored / "items.csv")
    dinserve("train", stored / "din.toml", "--out", stored / "run")
    dinserve("publish", bundle := (stored / "run" / "bundle").rename(stored / "models" / "v3"))

    asked = EXPECTED["requests"][1] | {"candidates": {"item": [900, 3]}}
    told = {"item": [900, 3], "kind": [2, None], "price": [4.5, 7.5], "tags": [["t1"], None]}
    expected = Model(Bundle.open(bundle)).predict(json.dumps(asked | {"candidates": told}).encode())
    assert_close(serve(bundle).client.post("/predict", json=asked).json()["scores"], expected["scores"])


def test_a_named_model_is_new_beside_one_that_had_no_updates(redis_server, tmp_path, capsys):
    """As when compose starts this release's demo on the volume of the last one's."""
    record = {"format_version": 1, "complete": True, "time": "2027-01-01T00:00:00Z", "description": "", "tables": []}
    redis_server.client.hset("dinserve:versions", "9fac79c0c391", json.dumps(record))
    dinserve("publish", DEMO_BUNDLE, "--redis-url", redis_server.url, "--update-log", tmp_path / "log.sqlite")
    assert "the first version of dinserve-demo" in capsys.readouterr().out
