"""`dinserve join`, on logs that are written by hand."""

import json

import polars as pl
import pytest

from dinexport.training.config import read_config
from dinexport.training.data.events import read_events
from dinserve.errors import TrainingError
from tests.model_export.offline.shop import config_with
from tests.model_export.training.logs import DAY, FIRST_DAY

START = FIRST_DAY + 7 * DAY


def record(request_id, second, items, user="1", order=None, **more):
    request = {"user_key": user, "candidates": {"item": items}, "now": START + second}
    request["user"] = {"age": 30, "tab": "a", "liked": {}, "skipped_tabs": {}}
    reply = {"scores": [0.5] * len(items), "model_version": "v"} | ({"order": order} if order else {})
    request |= {"top_k": len(order)} if order else {}
    logged = {"format_version": 1, "time": START + second, "request_id": request_id, "sampled_by": "none"}
    return {name: each for name, each in (logged | reply | {"request": request} | more).items() if each is not None}


@pytest.fixture
def join(shop, run, tmp_path):
    """Gives the table and what was printed."""

    def joined(records, clicks, *flags, out="joined.parquet"):
        (tmp_path / "log.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        (tmp_path / "clicks.csv").write_text(clicks)
        files = tmp_path / "log.jsonl", tmp_path / "clicks.csv", "--out", tmp_path / out
        said = run("join", shop / "run/bundle", *files, *flags)
        return pl.read_parquet(tmp_path / out), said

    return joined


def labels(table, name="label"):
    return {f"{request} {item}": label for request, item, label in table.select("request_id", "item", name).rows()}


def test_each_shown_candidate_counts_once(join):
    records = [
        record("ranked", 0, [1, 2, 3], order=[2, 0]),
        record("retried", 1, [4, 5], order=[0]),
        record("retried", 2, [4, 5.0], order=[1]),
        record("parts", 3, [6], user="1"),
        record("parts", 3, ["007", "007"], user="2"),
        record("shared", 4, [7], user="1"),
        record("shared", 4, [7], user="2"),
        record("reused", 5, [8]),
        record("reused", 5000, [9]),
        record("looked at", 6, [1], explained=True),
    ]
    clicks = "request_id,item\nranked,3\nranked,3\nranked,2\nretried,5\nparts,007\nshared,7\nelsewhere,1\n"
    table, said = join(records, clicks, "--wait", 0)
    assert labels(table) == {"ranked 3": 1, "ranked 1": 0, "retried 5": 1, "parts 6": 0, "parts 007": 1}
    assert table["user"].to_list() == table["user_key"].to_list() == ["1"] * 4 + ["2"]
    for note in ("1 clicks repeat", "1 clicks are on an item", "2 clicks have no request", "4 rows whose request id"):
        assert note in said


def test_a_file_of_impressions_says_what_was_shown(join, tmp_path):
    records = [record("a", 0, [1, 2, 3], order=[0]), record("b", 1, [1, 2])]
    (shown := tmp_path / "shown.csv").write_text("request_id,item,slot\na,2,top\na,3,side\n")
    table, _ = join(records, "request_id,item\na,3\n", "--wait", 0, "--shown", shown, "--keep", "slot")
    assert labels(table) == {"a 2": 0, "a 3": 1}
    assert table["slot"].to_list() == ["top", "side"]
    for clicks in (
        "request_id,item,clicked\na,2,0\na,3,0\na,3,1\n",
        "request_id,item,action\na,2,Not clicked\na,3,CLICKED\n",
    ):
        assert labels(join(records, clicks, "--wait", 0)[0]) == {"a 2": 0, "a 3": 1}
    assert "though tapped has only 0 and 1" in join(records, "request_id,item,tapped\na,1,0\nb,1,1\n", "--wait", 0)[1]


def test_a_label_is_unknown_until_its_wait_is_over(join):
    records = [
        record(name, second, [1, 2]) for name, second in {"old": 0, "day": 2 * DAY, "new": 2 * DAY + 7000}.items()
    ]
    rows = [
        ("old", "clicked", 9),
        ("old", "bought", 99),
        ("day", "clicked", 2 * DAY + 9),
        ("day", "bought", 2 * DAY + 99),
    ]
    rows += [("new", "clicked", 2 * DAY + 7009)]
    clicks = "request_id,item,action,time\n" + "".join(f"{name},1,{action},{START + at}\n" for name, action, at in rows)
    table, _ = join(records, clicks)
    assert labels(table) == {"old 1": 1, "old 2": 0, "day 1": 1, "day 2": 0}
    assert labels(table, "label_bought") == {"old 1": 1, "old 2": 0, "day 1": None, "day 2": None}
    assert join(records, clicks, "--wait", "bought=60")[0]["label_bought"].to_list() == [1, 0, 1, 0]
    with pytest.raises(SystemExit, match="its clicks may be still to come"):
        join(records[-1:], "request_id,item\nnew,1\n")
    renamed = join(records, clicks.replace("bought", "shared"), "--new-label", "shared")[0]
    assert labels(renamed, "label_shared") == labels(table, "label_bought")
    assert "raise --wait" in join(records, clicks, "--wait", 0.1)[1]


def test_a_period_that_the_clicks_lack_is_left_out(join):
    records = [record(f"r{at}", at, [1]) for at in range(400)]
    clicks = "request_id,item\n" + "".join(f"r{at},1\n" for at in range(0, 400, 3) if not 100 < at < 297)
    table, said = join(records, clicks, "--wait", 0)
    assert table["request_id"].to_list() == [f"r{at}" for at in range(400) if not 99 < at < 297]
    assert "seem to lack that period" in said
    table, _ = join(records, clicks, "--wait", 0.5)
    assert table["request_id"].to_list() == [f"r{at}" for at in (*range(70), *range(327, 370))]


@pytest.mark.parametrize(
    ("clicks", "flags", "error"),
    [
        ("request_id,item\nA,1\n", (), r"no click in .* the clicks have \[\('A', '1'\)\]"),
        ("request_id,ad\na,1\n", (), "no column item"),
        ("request_id,item,action\na,1,view\n", (), "'view' in row 1: expected clicked, click, bought, not_clicked"),
        ("request_id,item\na,1\n", ("--wait", "sold=5"), "no such label"),
        ("request_id,item\na,1\n", ("--keep", "slot"), "neither the clicks nor --shown"),
    ],
)
def test_files_that_do_not_go_together_are_refused(join, clicks, flags, error):
    with pytest.raises(SystemExit, match=error):
        join([record("a", 0, [1])], clicks, "--wait", 0, *flags)


def test_a_csv_is_never_written_with_a_formula_or_a_changed_id(join):
    with pytest.raises(SystemExit, match="would run '=A1' as a formula"):
        join([record("a", 0, ["=A1"])], "request_id,item\na,=A1\n", "--wait", 0, out="joined.csv")


def test_training_builds_no_histories_from_a_sample_of_requests(join, shop, tmp_path, caplog):
    config = read_config(config_with(tmp_path, log={"joined": str(tmp_path / "joined.parquet")}))
    join([record("a", 0, [1], sampled_by="request")], "request_id,item\na,1\n", "--wait", 0)
    with pytest.raises(TrainingError, match="joined from a sample of requests"):
        read_events(config, shop)
    join([record("a", 0, [1], sampled_by=None)], "request_id,item\na,1\n", "--wait", 0)  # As release 0.1.0 logs
    read_events(config, shop)
    assert "doesn't say how it was sampled" in caplog.text


def test_joined_days_follow_the_log_with_each_row_once(join, run, shop, tmp_path):
    records = [record("early", -3 * DAY, [1]), record("a", 0, [1, 2]), record("b", 1, [3])]
    records[2]["request"]["candidates"]["tags"] = [["own"]]
    join(records[:2], "request_id,item\na,1\n", "--wait", 0, out="day-1.parquet")
    join(records[1:], "request_id,item\na,2\n", "--wait", 0, out="day-2.parquet")
    said = run("score", shop / "run/bundle", tmp_path / "day-*", "--out", tmp_path / "scores.csv")
    assert "Scored 6 candidates" in said
    assert "On the 3 with labels" in said
    before = read_events(read_config(shop / "shop.toml"), shop)
    events = read_events(read_config(config_with(tmp_path, log={"joined": str(tmp_path / "day-*")})), shop)
    new = events.times >= START * 10**6
    assert len(events.times) - len(before.times) == 3
    assert events.labels[new].tolist() == [0, 1, 0]
    assert events.weights[new].tolist() == [1, 1, 1]
    assert events.columns["age"][new].tolist() == [30] * 3
    assert events.columns["age"][~new].tolist() == before.columns["age"].tolist()
    tags = events.ids("tags")
    assert [[tags.texts[code] for code in each if code >= 0] for each in tags.codes[new]] == [
        ["x", "1"],
        ["x", "2"],
        ["own"],
    ]
