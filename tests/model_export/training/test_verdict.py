"""The verdict, on scores whose worth is known, and what the report and the terminal make of it."""

import json
from pathlib import Path

import numpy as np
import pytest

from dinexport.training.data.designing import prepare
from dinexport.training.judging.figures import figures
from dinexport.training.judging.leaks import find_leaks
from dinexport.training.judging.report import closing_lines, report_page
from dinexport.training.trainer import Progress
from dinserve.cli import main
from tests.model_export.training.logs import as_toml, clicks, config_of, impressions, write

ROWS = 6000
LEAKS = {
    "dwell": "number",
    "middling": "buckets",
    "parity": "number",
    "missing": "number",
    "page": {"hash": 50},
    "order": "id",
    "steps": "ids",
    "bought": "id",
}
HONEST = {"user": "id", "row": "id", "noise": "number", "tags": "ids", "of_item": "number", "of_user": "number"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (log, random) = tmp_path_factory.mktemp("verdict"), impressions(ROWS, 120, 30)
    log |= {"of_item": log["item"] / 10 - 1.5, "of_user": log["user"] / 40 - 1.5, "noise": random.normal(size=ROWS)}
    log["click"] = click = clicks(random, log["of_item"] + log["of_user"] + log["noise"])
    log["coin"], row = random.integers(2, size=ROWS), np.arange(ROWS)
    tags = [f"t{a}|t{b}" for a, b in random.integers(900, size=(ROWS, 2))]
    log |= {
        "row": row,
        "tags": tags,
        "dwell": random.normal(click * 3),
        "middling": random.random(ROWS) + np.where(click, 0, random.choice([-1, 1], ROWS)),
        "parity": 2 * random.integers(300, size=ROWS) + click,
        "missing": [each if is_click else None for each, is_click in zip(random.random(ROWS), click, strict=True)],
        "page": 2 * random.integers(400, size=ROWS) + click,
        "order": [f"o{each}" if click[each] else None for each in row],
        "steps": [each + "|checkout" * is_click for each, is_click in zip(tags, click, strict=True)],
        "bought": click * (random.random(ROWS) < 0.8),
        "coin_again": log["coin"],
    }
    write(folder, log=log)
    return folder


def test_each_kind_of_leak_is_found_and_nothing_else(folder, caplog):
    config = config_of(model="palm", features=LEAKS | HONEST | {"coin_again": "id"}, labels={"coin": {}})
    found = {(each.feature, each.label) for each in find_leaks(config, prepare(config, folder))}
    assert found == {(name, "click") for name in LEAKS} | {("coin_again", "coin")}
    assert "The feature dwell nearly gives click away" in caplog.text


def test_an_outcome_that_only_histories_show_is_no_leak(folder):
    config = config_of(model="fb-palm", features={"bought": {"history_only": True}})
    assert not find_leaks(config, prepare(config, folder))


def report_of(folder, weights, features=(), **settings):
    """Of a model whose logit is the weighted sum of some columns, for every label."""
    numbers = dict.fromkeys(("of_item", "of_user", "noise", *features), "number")
    dataset = prepare(config := config_of(model="palm", features=numbers, **settings), folder)

    def scorer(dataset, rows):
        logits = sum(dataset.events.columns[name][rows] * weight for name, weight in weights.items())
        return np.tile(1 / (1 + np.exp(-logits[:, None])), len(config.label_names))

    progress = Progress([{"epoch": 1, "train_logloss": 0.6, "validation": {"logloss": 0.6, "auc": 0.7}}])
    scores, leaks = scorer(dataset, dataset.splits.test), find_leaks(config, dataset)
    report = figures(config, dataset, progress, scores, scorer, leaks)
    report |= {"model": "palm", "model_version": "abc", "config": config.model_dump(mode="json")}
    return json.loads(json.dumps(report, allow_nan=False))


TRUTH = {"of_item": 1, "of_user": 1, "noise": 1}
CASES = {
    "the truth": (TRUTH, {}, "ahead"),
    "level within a user, and ahead across users": ({"of_item": 1, "of_user": 1}, {}, "ahead"),
    "popularity itself": ({"of_item": 1}, {}, "unproven"),
    "right across users, and wrong within one": ({"of_user": 1, "of_item": -0.001}, {}, "behind"),
    "upside down": ({"of_item": -1}, {}, "behind"),
    "a leak, however good": ({"dwell": 1}, {"features": ["dwell"]}, "leak"),
    "a second label that is noise": (TRUTH, {"labels": {"coin": {}}}, "unproven"),
    "too few users": (TRUTH, {"log": {"user": "coin"}}, "unproven"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_verdict_against_the_model_comes_first_and_last_and_invites_nothing(folder, case):
    weights, settings, outcome = CASES[case]
    verdict = (report := report_of(folder, weights, **settings))["verdict"]
    assert (verdict["outcome"], verdict["passed"]) == (outcome, outcome == "ahead"), verdict["reasons"]
    lines = closing_lines(report, Path("report.html"), Path("bundle")).splitlines()
    assert lines[0] == verdict["headline"]
    assert ("dinserve serve" in "".join(lines)) == verdict["passed"] == (lines[-1] != verdict["headline"])


def test_scores_that_rank_well_and_add_up_wrongly_get_a_caution(folder):
    assert not report_of(folder, TRUTH)["verdict"]["cautions"]
    report = report_of(folder, TRUTH, labels={"rare": {"column": "dwell", "positive_from": 4}})
    said = f"in the test period they add up to {report['labels']['rare']['test']['predicted_over_observed']:.2f} times"
    assert [each.split(":")[0] for each in report["verdict"]["cautions"]] == [
        "Don't bid with the scores of rare yet"
    ] * 2
    assert said in closing_lines(report, Path("report.html"), Path("bundle")) and said in report_page(report)


def test_the_page_shows_every_label_and_says_which_model_it_is_of(folder):
    report = report_of(folder, TRUTH, labels={"coin": {}})
    page = report_page(report | {"warm_start": {"model_version": "old"}, "trained_through": "Friday"})
    assert page.index("serve this model") < page.index("<table>") < page.rindex("</table>") < page.rindex("serve this")
    for text in ("Figures for click", "Figures for coin", "the run that made old", "trained on through Friday"):
        assert text in page
    assert "Known users" in page
    assert "New users" not in page


def test_a_pipeline_gets_a_failing_status_and_no_bundle(folder, capsys):
    (config := folder / "config.toml").write_text(as_toml({"model": "palm", "features": {"dwell": "number"}}))
    with pytest.raises(SystemExit) as stop:
        main(["train", str(config), "--out", str(folder / "run"), "--require-pass"])
    said = capsys.readouterr()
    assert stop.value.code == 3
    assert said.err.index("dwell nearly gives click away") < said.err.index("Epoch 1")
    assert said.out.splitlines()[-1].startswith("Don't serve this model")
    assert "no bundle was written" in (folder / "run" / "report.html").read_text()
    assert not (folder / "run" / "bundle").exists()
