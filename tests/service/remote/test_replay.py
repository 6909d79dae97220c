"""`dinserve score` and `calibrate` on requests that were answered after live updates."""

import json
import shutil

import polars as pl
import pytest

from dinserve.rows.update_log import changes as update_log
from dinserve.updates import Updater
from tests.models import assert_close
from tests.released.test_files import EXPECTED, SAMPLES
from tests.servers import DINSERVE, running, wait_for
from tests.service.remote.days import dinserve


def scores(bundle, file, *options):
    dinserve("score", bundle, file, "--out", out := bundle.parent / "scores.csv", *options)
    return pl.read_csv(out)["score"]


def logged(folder):
    return [json.loads(line) for file in sorted(folder.glob("*.jsonl")) for line in file.read_text().splitlines()]


def test_a_request_log_scores_as_it_did(redis_server, tmp_path, capsys, monkeypatch):
    bundle, requests, url = (
        shutil.copytree(SAMPLES / "models" / "v1", tmp_path / "v1"),
        tmp_path / "log",
        redis_server.url,
    )
    dinserve("publish", bundle, "--redis-url", url)
    updater, options = Updater(bundle, url), ["--request-log", requests, "--request-log-rate", 1, "--access-log"]
    with running([*DINSERVE, "serve", bundle, "--redis-url", url, "--redis-timeout-ms", 2000, *options]) as server:

        def ask():
            return server.client.post("/predict", json=EXPECTED["requests"][0]).json()["scores"]

        for update in (
            {"items": {3: {"price": 1}}},
            {"rows": {"item": {6: [1, 1, 1, 1]}}},
            {"items": {3: {"price": 4}}},
        ):
            before = ask()
            updater.update(**update)
            wait_for(lambda before=before: ask() != before, 5)
        assert '"last_update":3' in server.log.replace(" ", "")
    records = logged(requests)[::-1]  # As from several workers, whose files overlap in time
    assert {each["last_update"] for each in records} == {0, 1, 2, 3}
    (file := tmp_path / "records.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    assert_close(scores(bundle, file), [score for each in records for score in each["scores"]])
    said = capsys.readouterr()
    assert "Live updates up to 3 were applied" in said.out
    assert "differ" not in said.err
    assert_close(scores(bundle, file, "--no-updates")[:5], records[-1]["scores"])
    assert "Records whose logged scores differ" in capsys.readouterr().err

    (table := tmp_path / "rows.csv").write_text('user,liked,hist_item,item\n5,"{""2"": 3}",1|900|6,3\n')
    assert_close(scores(bundle, table), records[-1]["scores"][1:2])
    assert_close(scores(bundle, table, "--updates"), records[0]["scores"][1:2])

    scores(shutil.copytree(SAMPLES / "models" / "v2", tmp_path / "unpublished"), file)
    assert "scored without the live updates that their server had" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"can't apply the live updates: the update log .* isn't there"):
        scores(shutil.copytree(bundle, tmp_path / "elsewhere" / "v1"), file)
    monkeypatch.setattr(update_log, "KEPT_REPLACED_CHANGES", 0)
    for price in (5, 6):
        updater.update(items={3: {"price": price}})
    with pytest.raises(SystemExit, match="has been compacted"):
        dinserve("calibrate", bundle, file, "--out", tmp_path / "calibrated")


def test_a_request_log_of_release_0_1_0_says_that_it_differs(tmp_path, capsys):
    stored = shutil.copytree(SAMPLES, tmp_path / "stored")
    bundle, requests = stored / "models" / "v1", stored / "requests"
    exported, updated = (
        [score for each in EXPECTED[name] for score in each["scores"]] for name in ("pinned", "updated")
    )
    assert_close(scores(bundle, requests), exported * 2)
    assert "Records whose logged scores differ from these" in capsys.readouterr().err
    assert_close(scores(bundle, requests, "--updates"), updated * 2)
