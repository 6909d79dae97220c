"""The bundle's summary of its training data, and a price that is right in training and still updated live."""

import json

import numpy as np
import pytest

from dinexport.training.data.designing import prepare
from dinexport.training.data.summarising import summarise
from dinserve.bundle.reader import Bundle
from dinserve.bundle.summary import Histogram, Summary
from dinserve.scoring.model import Model
from dinserve.updates import Updater
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, config_of, impressions, write
from tests.models import assert_close
from tests.servers import wait_for
from tests.service.remote.days import dinserve

SALE, TEST_FROM = FIRST_DAY + 2 * DAY, FIRST_DAY + 5 * DAY


def test_a_histogram_has_a_bin_for_a_common_value_and_beyond_each_end():
    training = Histogram.of(np.array([0] * 98 + [1] * 2))
    assert (training.edges[:2], training.shares) == ((0, 1), (0, 0.98, 0.02, 0))
    assert Histogram.of(np.array([-1, 0, 1, 100]), training).shares == (0.25, 0.25, 0.25, 0.25)
    assert [Histogram.of(np.arange(1, 101)).quantile(each) for each in (0, 0.05, 0.5, 0.95, 1)] == [1, 5, 50, 95, 100]


def test_a_later_format_is_passed_over():
    assert Summary.from_bytes(b'{"format_version": 2, "other": 1}') is None


def summary_of(folder, **log):
    """Twelve users each have these six rows, the first four of them in the training period."""
    rows = {
        "time": [FIRST_DAY, FIRST_DAY + 10, FIRST_DAY + 20, FIRST_DAY + 30, FIRST_DAY + DAY, FIRST_DAY + 2 * DAY],
        "item": ["a", "a", "a", "b", "a", "new"],
        "tags": ["x|y", "x", None, "x", "x", "z|x"],
        "price": [1, 1, None, 3, 1, 300],
        "count": [1, 1, 1, 5, 1, 1],
    }
    columns = {name: each * 12 for name, each in rows.items()} | {"user": np.arange(12).repeat(6)}
    columns |= {"click": [1, 1, 0, 0, 1, 1] * 6 + [1, 1, 0, 0, 0, 0] * 6, "device": np.arange(4).repeat(18)}
    write(folder, log=columns)
    features = {"user": "id", "device": "id", "tags": "ids", "price": "number"}
    config = config_of(log=log, features=features, hits={"liked": {"key": "item"}}, history={"time_aware": True})
    return summarise(config, prepare(config, folder), lambda rows: np.float32(rows[:, None] % 6 / 8))


def filled(histogram):
    """The share of each bin that has any, by its lower edge."""
    return {edge: share for edge, share in zip((None, *histogram.edges), histogram.shares, strict=True) if share}


def test_every_figure_of_a_small_log(tmp_path):
    summary = summary_of(tmp_path)
    training, test = summary.training.features, summary.test.features
    assert (summary.training.rows, summary.training.last, summary.test.rows) == (48, FIRST_DAY + 30, 12)
    assert (training["item"].ids, training["item"].unknown) == ({"a": 0.75, "b": 0.25}, 0)
    assert (test["item"].ids, test["item"].unknown) == ({"a": 0, "b": 0}, 1)
    assert (training["tags"].ids, test["tags"].unknown) == ({"x": 0.75, "y": 0.25}, 0.5)
    assert filled(training["tags"].lengths) == {0: 0.25, 1: 0.5, 2: 0.25}
    assert (training["price"].null, filled(training["price"].numbers)) == (0.25, {1: 2 / 3, 3: 1 / 3})
    assert test["price"].numbers.shares == (0, 0, 0, 1)
    assert filled(training["hist_item"].lengths) == {0: 0.25, 1: 0.25, 2: 0.5}
    assert filled(training["hist_time"].numbers) == {10: 0.4, 20: 0.4, 30: 0.2}
    assert filled(training["liked"].numbers) == {0: 0.5, 1: 0.25, 2: 0.25}
    assert filled(summary.training.scores[0]) == {0: 0.25, 0.125: 0.25, 0.25: 0.25, 0.375: 0.25}
    assert (training["user"].ids, training["device"].ids) == ({}, {})
    assert Summary.from_bytes(summary.to_bytes()) == summary


def test_weights_count(tmp_path):
    shares = summary_of(tmp_path, weight="count").training.features["item"].ids
    assert shares == pytest.approx({"b": 5 / 8, "a": 3 / 8}, abs=0.002)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Cheap items are clicked. Prices and shelves change twice, the second time after the log's end."""
    folder, (log, random) = tmp_path_factory.mktemp("dated"), impressions(3000, 60, 20)
    log["price"] = np.where((log["time"] < SALE) == log["item"] % 2, 1, 9)
    log["click"] = clicks(random, 2.5 - log["price"] / 2)
    log["bought"] = log["click"] * random.integers(2, size=3000)
    items = [
        {"item": item, "since": since, "shelf": f"s{(item + step) % 3}", "price": price}
        for item in range(20)
        for step, (since, price) in enumerate([(FIRST_DAY, 9), (SALE, 9), (FIRST_DAY + 9 * DAY, 9)])
        if (item, step) not in [(0, 0), (0, 1), (1, 2), (2, 2)]
    ]
    write(folder, log=log, items=items)
    settings = {
        "items": {"file": "items.csv", "time": "since"},
        "labels": {"bought": {}},
        "features": {"shelf": "id", "price": "number", "user": "id"},
        "network": {"multi_task": "esmm"},
        "training": {"epochs": 3, "batch_size": 64},
    }
    (folder / "config.toml").write_text(as_toml(settings))
    dinserve("train", folder / "config.toml", "--out", folder)
    return folder


def request(**columns):
    return {"user": {"user": 5}, "history": {"hist_item": [1, 3]}, "candidates": {"item": [4]} | columns}


def test_a_price_from_the_log_is_updated_live_and_the_summary_stays_with_a_thin_bundle(run, redis_server, serve):
    bundle = Bundle.open(run / "bundle")
    assert "raw test rows" in bundle.manifest.verified_against
    dear, cheap = (Model(bundle).predict(json.dumps(request(price=[each])).encode())["scores"] for each in (9, 1))
    assert dear[0] < 0.3 < 0.7 < cheap[0]  # The items file has only ever said 9.

    dinserve("publish", bundle.path, "--redis-url", redis_server.url, "--thin", run / "thin")
    client = serve(run / "thin", "--redis-url", redis_server.url, "--redis-timeout-ms", 2000).client

    def served():
        return client.post("/predict", json=request()).json()["scores"]

    assert_close(served(), dear)
    Updater(bundle.path, redis_server.url).update(items={4: {"price": 1}})
    wait_for(lambda: served()[0] > 0.5)
    assert_close(served(), cheap)
    assert Bundle.open(run / "thin").summary() == bundle.summary()
    assert "shares" not in client.get("/model").text


def test_the_summary_has_the_scores_that_are_served_before_and_after_calibration(run, capsys):
    dinserve("calibrate", run / "bundle", run / "test_sample.jsonl", "--out", run / "calibrated")
    records = list(map(json.loads, (run / "test_sample.jsonl").read_text().splitlines()))
    summaries = []
    for bundle in map(Bundle.open, (run / "bundle", run / "calibrated")):
        model, test = Model(bundle), (summary := bundle.summary()).test
        replies = [model.predict(json.dumps(each["request"]).encode())["outputs"] for each in records]
        for name, stored in zip(["click", "bought", "bought_given_click"], test.scores, strict=True):
            found = Histogram.of(np.concatenate([each[name] for each in replies]), stored)
            assert np.cumsum(found.shares) == pytest.approx(np.cumsum(stored.shares), abs=0.02)
        summaries.append(summary.training)
    assert summaries[0].features == summaries[1].features
    assert summaries[0].scores[0].edges != summaries[1].scores[0].edges

    capsys.readouterr()
    dinserve("inspect", run / "calibrated")
    lines = [" ".join(each.split()) for each in capsys.readouterr().out.splitlines()]
    assert any(each.startswith("price 1 / ") and each.endswith(" / 9") for each in lines)
    assert any(each.startswith("scores of bought_given_click 0.") for each in lines)
