"""`score` and `calibrate` on the log that `train` takes, and what `score` writes."""

import csv
import gzip
import json

import numpy as np
import polars as pl
import pytest

from dinexport.evaluation import evaluate, summary
from dinexport.offline.calibrating import fit
from dinexport.tables.writing import write_table
from dinserve.bundle.reader import Bundle
from tests.model_export.offline.shop import SETTINGS, config_with
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml


def test_a_configs_test_rows_get_the_reports_figures(shop, run, tmp_path):
    keep = "--keep", "weight", "--keep", "note"
    said = run("score", shop / "run/bundle", shop / "shop.toml", "--out", out := tmp_path / "s.parquet", *keep)
    rows, report = pl.read_parquet(out), json.loads((shop / "run/report.json").read_text())
    found = evaluate(*(rows[name].cast(pl.Float64).to_numpy() for name in ("label", "score", "user", "weight")))
    for key in ("auc", "gauc", "logloss", "predicted_over_observed", "rows"):
        assert found[key] == pytest.approx(report["test"][key], abs=1e-6)
    for name, figures in report["labels"].items():
        assert f"for {name}, weighted: {summary(figures['test'] | {'frozen_gauc': None})}" in said
    log = pl.read_csv(shop / "log.csv").filter(pl.col("time") >= FIRST_DAY + 5 * DAY)
    assert rows["note"].to_list() == log["note"].to_list()


def test_calibrating_takes_only_rows_that_taught_nothing_unless_a_period_is_named(shop, run, tmp_path):
    test = json.loads((shop / "run/report.json").read_text())["test"]
    command = "calibrate", shop / "run/bundle", shop / "shop.toml", "--out", tmp_path / "new"
    said = run(*command)
    after = next(line for line in said.splitlines() if line.startswith("After"))
    assert f"these {test['rows']} weighted rows for click" in after
    assert float(after.split()[-1]) == pytest.approx(1, abs=2e-3)
    assert "training period" not in said
    assert len(Bundle.open(tmp_path / "new").calibrations()) == 2

    said = run(*command, "--since", "2026-01-04", "--until", "2026-01-06", "--no-weight")
    days = (pl.read_csv(shop / "log.csv")["time"] - FIRST_DAY) // DAY
    assert f"these {days.is_in([3, 4]).sum()} rows for click" in said
    assert f"{(days == 3).sum()} of them are from the model's training period" in said
    with pytest.raises(SystemExit, match="there are none from 2026-02-01"):
        run(*command, "--since", "2026-02-01")


def test_a_weight_counts_as_so_many_rows():
    random = np.random.default_rng(0)
    logits = random.normal(size=500)
    labels = (random.random(500) < 1 / (1 + np.exp(1 - logits))) * 1
    weights = np.where(labels, 1, 4)
    repeated = fit(logits.repeat(weights), labels.repeat(weights))
    for unit in (1, 1e-3):
        np.testing.assert_allclose(fit(logits, labels, weights=weights * unit)(logits), repeated(logits), atol=1e-3)


def test_a_config_that_does_not_fit_the_model_is_refused(shop, run, tmp_path):
    command = "score", shop / "run/bundle", tmp_path / "changed.toml", "--data", shop
    config_with(tmp_path, features={"age": "id"})
    with pytest.raises(SystemExit, match="takes age as a number, and the config has it as an id"):
        run(*command)
    features = {name: each for name, each in SETTINGS["features"].items() if name != "stay"}
    command[2].write_text(as_toml(SETTINGS | {"features": features}))
    with pytest.raises(SystemExit, match="needs stay, which isn't among the config's features"):
        run(*command)
    with pytest.raises(SystemExit, match="--out would replace"):
        run(*command, "--out", shop / "items.csv")


def test_a_request_log_carries_its_values_through_and_has_weights(shop, run, tmp_path):
    sample, out = shop / "run/test_sample.jsonl", tmp_path / "s.jsonl"
    said = run("score", shop / "run/bundle", sample, "--out", out, "--keep", "tab", "--keep", "logged_score")
    records, rows = ([json.loads(line) for line in each.read_text().splitlines()] for each in (sample, out))
    assert [each["tab"] for each in rows] == [each["request"]["candidates"]["tab"][0] for each in records]
    assert [each["score"] for each in rows] == pytest.approx([float(each["logged_score"]) for each in rows], abs=1e-5)
    assert "for click, weighted" in said
    with pytest.raises(SystemExit, match="--keep colour: no record"):
        run("score", shop / "run/bundle", sample, "--keep", "colour")


def test_text_stays_text_in_a_spreadsheet_and_is_exact_elsewhere(tmp_path):
    texts = ["=1+1", "@a", "+a", "-a", "-5", "007", "9007199254740993", "1e5", 'a,"b"\nc', None]
    table = pl.DataFrame({"=name": texts, "list": [["é", None]] * 9 + [None], "score": [0.5] * 9 + [float("nan")]})
    for name in ("t.csv.gz", "t.jsonl", "t.parquet"):
        write_table(table, tmp_path / name)
    with gzip.open(tmp_path / "t.csv.gz", "rt", encoding="utf-8", newline="") as file:
        cells, lists, _ = zip(*csv.reader(file), strict=True)
    assert cells == ("'=name", "'=1+1", "'@a", "'+a", "'-a", *texts[4:-1], "")
    assert lists[-2:] == ('["é",null]', "")
    lines = [json.loads(line) for line in (tmp_path / "t.jsonl").read_bytes().splitlines()]
    assert lines == table.fill_nan(None).to_dicts()
    assert pl.read_parquet(tmp_path / "t.parquet").equals(table)
