"""`dinserve compare`, and what /explain shows of a trained model's derived inputs."""

import json
import re

import numpy as np
import polars as pl
import pytest

from dinexport.evaluation import evaluate
from dinserve.bundle.reader import Bundle
from dinserve.bundle.writer import BundleWriter
from dinserve.cli.demo import DEMO_BUNDLE, DEMO_REQUEST
from dinserve.scoring.model import Model
from tests.explained import as_sent, values_of
from tests.model_export.training.logs import DAY, FIRST_DAY
from tests.models import assert_close
from tests.service.events.test_requests_by_user import NOW, clicks, past_of
from tests.service.remote.days import calibrated

DEMO = Bundle.open(DEMO_BUNDLE)


def rewritten(bundle, out, features=None, **files):
    with BundleWriter(out) as writer:
        for role in bundle.manifest.files:
            writer.add(role, files.get(role) or bundle.read(role))
        writer.seal(features or bundle.manifest.features, "rewritten", None)
        return writer.commit().path


def trained_until(bundle, out, moment):
    summary = bundle.summary()
    later = summary.model_copy(update={"test": None, "training": summary.training.model_copy(update={"last": moment})})
    return rewritten(bundle, out, summary=later.to_bytes())


def figures(said, title):
    return list(map(float, re.findall(r"[-+]?\d+\.\d+", next(each for each in said.splitlines() if title in each))))


def write_log(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def test_a_config_gives_the_reports_figures_and_a_miscalibrated_version_is_worse(shop, run, tmp_path):
    a, out = shop / "run/bundle", tmp_path / "both.parquet"
    b = calibrated(Bundle.open(a), tmp_path / "b", shift=3).path
    said = run("compare", a, b, shop / "shop.toml", "--out", out, "--keep", "click", "--keep", "weight")
    rows, report = pl.read_parquet(out), json.loads((shop / "run/report.json").read_text())["test"]
    worse = evaluate(*(rows[each].cast(pl.Float64).to_numpy() for each in ("click", "b_score", "user", "weight")))
    before, after, lead, low, high = figures(said, "log loss")
    assert_close([before, after], [report["logloss"], worse["logloss"]], 1e-4)
    assert 0 < low < lead < high and lead == pytest.approx(after - before, abs=2e-4)
    assert figures(said, "AUC")[2:] == [0, 0, 0] and "each user's rows: 100.0% of pairs" in said
    assert said.count("Counting the") == 1 and "isn't dated" not in said
    assert "Don't switch: B is worse than A, by log loss of click. B's scores are" in said
    assert rows["a_score_bought"].equals(rows["b_score_bought"])

    assert "B is better than A, by log loss of click" in run("compare", b, a, shop / "shop.toml", "--require-pass")
    with pytest.raises(SystemExit) as stopped:
        run("compare", a, b, shop / "shop.toml", "--require-pass")
    assert stopped.value.code == 3


def test_only_rows_that_are_new_to_both_are_taken(shop, run, tmp_path):
    a, moment = shop / "run/bundle", FIRST_DAY + 5.5 * DAY
    b, count = (
        trained_until(Bundle.open(a), tmp_path / "b", moment),
        (pl.read_csv(shop / "log.csv")["time"] > moment).sum(),
    )
    for pair in ((a, b), (b, a)):
        said = run("compare", *pair, shop / "shop.toml")
        assert f"the {count} candidates that both scored" in said and "A and B give the same scores." in said
    assert "from the model's training period" in run("compare", a, b, shop / "shop.toml", "--since", "2026-01-06")


def test_a_dated_logs_labels_count_only_after_both_were_trained(run, tmp_path):
    count = len(Model(DEMO).predict(DEMO_REQUEST)["scores"])
    labels, last = [1] + [0] * (count - 1), 2 * 10**9
    log = write_log(
        tmp_path / "log.jsonl",
        ({"request": DEMO_REQUEST, "labels": labels, "time": last + each} for each in range(-5, 4)),
    )
    b = trained_until(calibrated(DEMO, tmp_path / "c"), tmp_path / "b", last)
    said = run("compare", DEMO_BUNDLE, b, log)
    assert f"On the {9 * count} candidates" in said and f"On the {3 * count} with labels" in said
    assert "too few users" in said and "it takes labels of at least 10 users" in said


def test_a_version_that_ranks_requests_worse_is_called_so_and_gauc_has_no_say(run, tmp_path):
    b = rewritten(DEMO, tmp_path / "b", **{"table/item_id": np.roll(DEMO.table("item_id"), 1, axis=0).tobytes()})
    model, records = Model(DEMO), []
    for first in range(1, 400, 10):
        request = DEMO_REQUEST | {"candidates": {"item_id": list(range(first, first + 10))}}
        scores = model.predict(request)["scores"]
        records.append({"request": request, "labels": (scores > np.median(scores)).tolist(), "group": first // 20})
    said = run("compare", DEMO_BUNDLE, b, write_log(tmp_path / "log.jsonl", records))
    before, _, lead, low, high = figures(said, "AUC within requests")
    assert before == 1 and low < lead < high < 0 and figures(said, "GAUC ")[-1] < 0
    assert "B is worse than A, by AUC, log loss, AUC within requests." in said and "GAUC decides nothing" in said
    assert "isn't dated" in said


def test_refusals_are_counted_by_cause_and_the_rest_is_compared(run, tmp_path):
    features = DEMO.manifest.features
    inputs = [each.model_copy(update={"whole": True}) if each.kind == "dense" else each for each in features.inputs]
    b = rewritten(DEMO, tmp_path / "b", features.model_copy(update={"inputs": tuple(inputs)}))
    prices = [[1, 2], [0.5, 2], [1, 2.5], ["cheap", 1]]
    requests = (DEMO_REQUEST | {"candidates": {"item_id": [154, 90210], "price": each}} for each in prices)
    said = run("compare", DEMO_BUNDLE, b, write_log(tmp_path / "log.jsonl", ({"request": each} for each in requests)))
    assert re.search(r"Requests answered +3 +1\nRequests refused +1 +3\n", said)
    assert re.search(r"B refuses \d for: candidates.price\[\]: ", said) and "On the 2 candidates" in said
    assert figures(said, "Unknown ids")[0] > 0
    assert said.rstrip().endswith("Don't switch: B refuses 2 of the requests that A answers.")


def test_a_log_by_user_has_only_the_past_that_its_own_version_read(run, tmp_path):
    features = DEMO.manifest.features
    histories = tuple(each.model_copy(update={"max_length": 2}) for each in features.histories)
    short = rewritten(DEMO, tmp_path / "short", features.model_copy(update={"histories": histories}))
    request = {"user_key": 52, "now": NOW, "user": {"gender": 2}, "candidates": {"item_id": [154, 163]}}
    _, notes = Model(Bundle.open(short)).answer_here(request, past_of(clicks([34, 69, 3, 4])))
    log = write_log(tmp_path / "log.jsonl", [{"request": notes.recalled.laid_over(request)}])
    assert "B reads a user's past in another way than A" in run("compare", short, DEMO_BUNDLE, log).splitlines()[-1]
    assert "another way" not in run("compare", short, short, log)
    with pytest.raises(SystemExit, match="3"):
        run("compare", short, DEMO_BUNDLE, log, "--require-pass")


def test_rank_agreement_and_the_largest_changes_in_a_table(run, tmp_path):
    table, items = DEMO.table("item_id"), list(range(130, 160))
    b = rewritten(DEMO, tmp_path / "b", **{"table/item_id": np.roll(table, 1, axis=0).tobytes()})
    rows = {"user_id": 52, "gender": 2, "hist_item_id": "34|69", "item_id": items, "group": np.arange(30) % 3}
    pl.DataFrame(rows).write_csv(file := tmp_path / "rows.csv")
    said = run("compare", DEMO_BUNDLE, b, file, "--out", out := tmp_path / "out.csv")
    first, second = pl.read_csv(out).select("a_score", "b_score").to_numpy().T
    pairs = [second[i] > second[j] for i in range(30) for j in range(i % 3, 30, 3) if first[i] > first[j]]
    assert figures(said, "Rank agreement")[0] == pytest.approx(100 * np.mean(pairs), abs=0.05) != 100
    most = np.abs(first - second).argmax()
    assert f"for candidate {most + 1} (item_id {items[most]})" in said.partition("largest changes")[2].splitlines()[1]
    assert "it takes labels that count" in said
    with pytest.raises(SystemExit, match="--out would replace"):
        run("compare", DEMO_BUNDLE, b, file, "--out", file)


def test_explaining_shows_hits_ages_and_scaled_numbers_but_only_to_those_who_may_see_events(shop):
    model = Model(Bundle.open(shop / "run/bundle"))
    past = past_of(clicks([3, 3, 4], stay=[1.0, 7.5, None], tab=["a"] * 3) + clicks([5], "not_clicked", tab=["b"]))
    candidates = {"item": [3, 5], "tab": ["a", "b"]}
    request = {"user_key": "3", "now": NOW, "user": {"age": 25}, "candidates": candidates}
    values, features = values_of(model, request, past), model.features
    counts = {hit.map: [row[name]["value"] for row in values["candidates"]] for name, hit in features.hits.items()}
    assert sorted(counts.values()) == [[0, 1], [2, 0]]
    assert {values["user"][name]["from"] for name in counts} == {"events"} and "scaled" in values["user"]["age"]
    times = values["history"][features.histories[0].times.name]
    assert [each["value"] for each in times] == [NOW - 3, NOW - 2, NOW - 1]
    assert_close(
        model.predict(as_sent(values, features) | {"now": NOW})["scores"], model.predict(request, past)["scores"]
    )

    hidden = values_of(model, request, past, sees_events=False)
    assert hidden == values_of(model, request, past_of([]), sees_events=False)
    assert hidden["candidates"][0]["kind"] == values["candidates"][0]["kind"]
