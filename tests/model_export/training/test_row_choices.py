"""Several labels, row weights and row filters."""

import numpy as np
import polars as pl
import pytest

from dinexport.tables.row_filter import matching
from dinexport.training.data.designing import prepare
from dinexport.training.data.events import read_events
from dinexport.training.data.raw_rows import raw_request
from dinexport.training.resuming import fingerprint
from dinserve.cli import main
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, config_of, write

ROWS = 12
LOG = {
    "time": [FIRST_DAY + each * DAY // 4 for each in range(ROWS)],
    "user": ["ann"] * ROWS,
    "item": [f"i{each}" for each in range(ROWS)],
    "click": [1, 0, 1, 1] * 3,
    "tab": ["home", "home", "search", "home"] * 3,
    "bought": ["yes", "0", "", "NULL"] * 3,
    "seconds": [40, 3, None, 30] * 3,
    "count": [2, 6, 0, 4] * 3,
}


def prepared(folder, changes=(), **settings):
    write(folder, log=LOG | dict(changes))
    return (config := config_of(**settings)), prepare(config, folder)


def test_other_labels_are_unknown_where_they_are_blank(tmp_path):
    labels = {"bought": {}, "long": {"column": "seconds", "positive_from": 30, "loss_weight": 0.5}}
    config, dataset = prepared(tmp_path, labels=labels)
    assert (config.label_names, config.loss_weights) == (("click", "bought", "long"), (1, 1, 0.5))
    expected = np.array([[1, 1, 1], [0, 0, 0], [1, np.nan, np.nan], [1, np.nan, 1]], np.float32)
    np.testing.assert_array_equal(dataset.targets(dataset.splits.test), expected, strict=True)
    assert dataset.weights(dataset.splits.test) is None


def test_a_label_may_describe_earlier_entries(tmp_path):
    settings = {"model": "fb-palm", "labels": {"bought": {}}, "features": {"bought": {"history_only": True}}}
    config, dataset = prepared(tmp_path, **settings)
    request = raw_request(config, dataset, 4)
    assert (request["history"]["hist_bought"], request["candidates"]) == (["yes", None, "NULL"], {"item": ["i4"]})


def test_the_unit_of_weights_does_not_matter(tmp_path):
    for unit in (1, 1e-6):
        _, dataset = prepared(tmp_path, {"count": np.array(LOG["count"]) * unit}, log={"weight": "count"})
        assert dataset.weights(dataset.splits.test) == pytest.approx([2 / 3, 2, 0, 4 / 3])


def test_rows_that_are_not_trained_on_stay_in_histories_and_hits(tmp_path):
    log, changes = {"train_on": {"tab": "home"}, "weight": "count"}, {"count": [2, 6, None, 4] * 3}
    config, dataset = prepared(tmp_path, changes, log=log, features={"tab": "id"}, hits={"liked": {"key": "tab"}})
    assert [each.tolist() for each in dataset.splits] == [[0, 1, 3], [4, 5, 7], [8, 9, 11]]
    request = raw_request(config, dataset, 4)
    assert (request["history"]["hist_item"], request["user"]["liked"]) == (["i0", "i2", "i3"], {"home": 2, "search": 1})


def test_a_row_with_no_label_that_is_not_trained_on_is_no_event(tmp_path):
    write(tmp_path, log=LOG | {"click": [1, 0, None, 1] * 3})
    events = read_events(config_of(log={"train_on": {"tab": "home"}}), tmp_path)
    assert events.labels.tolist() == [1, 0, 1] * 3


def test_dropped_rows_leave_no_trace_and_are_not_read(tmp_path):
    spoilt = {"time": [("never" if at % 4 == 2 else str(each)) for at, each in enumerate(LOG["time"])]}
    dropped = fingerprint(*prepared(tmp_path, spoilt, log={"drop": {"tab": "search"}}), 0)
    without = pl.DataFrame(LOG).filter(tab="home").to_dict()
    assert dropped == fingerprint(*prepared(tmp_path, without), 0) != fingerprint(*prepared(tmp_path), 0)


@pytest.mark.parametrize(
    ("cells", "condition", "rows"),
    [
        (["1", "1.0", "1,00", "TRUE", "10", "0.1", "01", None], 1, [0, 1, 2, 3]),
        (["1", "1.0", " 1 ", "2"], "1", [0, 1, 2]),
        ([1.0, 2.5, float("nan"), 100.0], [2.5, 100], [1, 3]),
        (["0,5", "0.50", "5", "0.05"], 0.5, [0, 1]),
        (["Yes", "1", "true", "no", "0.0", None, "NULL"], True, [0, 1, 2]),
        ([True, False, None], False, [1]),
        (["no", "se", "0"], "NO", [0]),
        (["NA", "na", None, "EU"], "NA", [0, 1]),
        (["NULL", " ", None, "a", "0"], "", [0, 1, 2]),
        (["9223372036854775806", "9223372036854775807"], 9223372036854775807, [1]),
        ([2**63 - 2, 2**63 - 1], "9223372036854775807", [1]),
        (["007", "7"], "007", [0]),
        (["Home", "search", None], {"other_than": "home"}, [1, 2]),
        (["Home", "search", None], {"other_than": ["home", ""]}, [1]),
        (["2", "3", "9,5", "10", None], {"at_least": 3, "below": 10}, [1, 2]),
    ],
)
def test_a_filter_reads_cells_however_they_are_spelt(cells, condition, rows):
    given = config_of(log={"drop": {"column": condition}}).log.drop
    assert matching(pl.DataFrame({"column": cells}), given, "log.drop").arg_true().to_list() == rows


def test_a_table_needs_all_its_conditions_and_a_list_any_table(caplog):
    given = config_of(log={"drop": [{"tab": ["home", "hoem"], "click": 0}, {"item": "i2"}]}).log.drop
    assert matching(pl.DataFrame(LOG), given, "log.drop").arg_true().to_list() == [1, 2, 5, 9]
    assert 'log.drop: no row\'s tab is "hoem"' in caplog.text


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({}, {"labels": {"sold": {}}}, "has no column sold"),
        ({}, {"labels": {"click": {}}}, "labels.click has the name of log.label"),
        ({}, {"labels": {"seconds": {}}}, "seconds is '40' in row 1: expected 0 or 1, or else set positive_from"),
        ({}, {"labels": {"bought": {"loss_weight": 0}}}, "labels.bought.loss_weight"),
        (
            {},
            {"labels": {"long": {"column": "Seconds", "positive_from": 9}}, "features": {"seconds": "number"}},
            "features.seconds is the label long, which isn't known",
        ),
        ({"count": [1, 1, -2] * 4}, {"log": {"weight": "count"}}, "count is '-2' in row 3: expected a weight of 0 or"),
        ({"count": ["1", "NaN"] * 6}, {"log": {"weight": "count"}}, "in row 2: expected a weight in every row"),
        ({"count": ["1e39"] * 12}, {"log": {"weight": "count"}}, "float32"),
        (
            {"count": [1] * 7 + [None] * 5},
            {"log": {"weight": "count", "drop": {"tab": "search"}}},
            "count is None in row 8",
        ),
        ({}, {"log": {"drop": {"bot": True}}}, "has no column bot. It has time, user"),
        ({}, {"log": {"train_on": {"tab": "feed"}}}, r'matches no row: tab has values such as \["home", "search"\]'),
        ({}, {"log": {"drop": {"tab": "search", "click": 0}}}, "conditions on tab and click at once"),
        ({}, {"log": {"drop": {"user": "ann"}}}, "log.drop leaves no row to train on"),
        ({}, {"log": {"drop": {"tab": True}}}, "tab is 'home' in row 1: expected true or false, for log.drop"),
        ({}, {"log": {"drop": {"tab": {"below": 3}}}}, "tab is 'home' in row 1: expected a finite number"),
        ({}, {"log": {"drop": {"tab": {}}}}, "expected a value, a list, or some of"),
        ({}, {"log": {"drop": "tab == 1"}}, "log.drop.*as in { is_bot = true }"),
    ],
)
def test_what_is_in_doubt_is_refused_with_its_cause(tmp_path, changes, settings, message):
    write(tmp_path, log=LOG | changes)
    (tmp_path / "config.toml").write_text(as_toml(settings))
    with pytest.raises(SystemExit, match=message):
        main(["train", str(tmp_path / "config.toml"), "--out", str(tmp_path / "out")])
