"""Attributes that change: each row has those of its own time, and the catalogue has the latest."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest

from dinexport.training.data.designing import prepare
from dinexport.training.data.events import read_events
from dinexport.training.data.raw_rows import raw_requests
from dinserve.errors import DinserveError
from tests.model_export.training.logs import DAY, FIRST_DAY, clicks, config_of, impressions, write

DATED = {"items": {"file": "items.csv", "time": "since"}, "features": {"shelf": "id", "price": "number"}}
NOON = FIRST_DAY + DAY // 2
LOG = {"time": [NOON - 1, NOON, NOON + DAY], "user": [1] * 3, "item": ["a"] * 3, "click": [1, 0, 1]}
YEAR_2100 = 4_102_444_800


def as_of(table, key, id_, time, name):
    rows = [each for each in table if each[key] == id_ and each["since"] <= time]
    return max(rows, key=lambda each: each["since"])[name] if rows else None


def texts(ids):
    return [ids.text(code) for code in ids.codes.ravel()]


@pytest.mark.parametrize("seed", range(3))
def test_rows_and_their_histories_have_what_a_search_of_the_files_finds(tmp_path, seed):
    log, random = impressions(250, 8, 12, seed)
    log["click"] = clicks(random, log["item"] * 0)

    def dated(key, ids, **choices):
        pairs = {
            (int(random.integers(ids)), int(random.choice(log["time"]) - random.choice([0, DAY]))) for _ in range(40)
        }
        rows = [{key: id_, "since": since} for id_, since in sorted(pairs, key=lambda each: each[1] % 7)]
        return [
            each | {name: values[random.integers(len(values))] for name, values in choices.items()} for each in rows
        ]

    items, users = dated("item", 11, shelf=["x", "y", "z", None], price=[1.0, 2.0]), dated("user", 7, plan=["p", "q"])
    write(tmp_path, log=log, items=items, users=users)
    settings = {"users": {"file": "users.csv", "time": "since"}, "features": DATED["features"] | {"plan": "id"}}
    dataset = prepare(config_of(model="gla", history={"max_length": 4}, **DATED | settings), tmp_path)
    events, everything = dataset.events, np.arange(250)
    shown, times = list(map(int, texts(events.ids("item")))), (events.times // 10**6).tolist()
    pairs = list(zip(shown, times, strict=True))

    assert texts(events.ids("shelf")) == [as_of(items, "item", *each, "shelf") for each in pairs]
    prices = np.array([as_of(items, "item", *each, "price") for each in pairs], float)
    np.testing.assert_array_equal(events.columns["price"], prices)
    by_user = zip(map(int, texts(events.users)), times, strict=True)
    assert texts(events.ids("plan")) == [as_of(users, "user", *each, "plan") for each in by_user]
    latest = {
        each["item"]: [as_of(items, "item", each["item"], np.inf, name) for name in ("shelf", "price")]
        for each in items
    }
    assert dataset.coded.items.entries == {str(item): values for item, values in latest.items()}

    # The catalogue supplies the item histories, as it is when a row is scored. The third has no item ids.
    batch, vocabulary = dataset.batch(everything, "cpu"), dataset.coded.vocabularies["shelf"]
    for history in ("hist", "skipped", "cross"):
        for row, entries, length in zip(everything, *dataset.coded.windows[history].padded(everything), strict=True):
            moments = [(shown[each], times[each if history == "cross" else row]) for each in entries[:length]]
            expected = [vocabulary.get(as_of(items, "item", *each, "shelf"), len(vocabulary) + 1) for each in moments]
            assert batch.values[f"{history}_shelf"][row, :length].tolist() == expected


def prices(folder, items, log=(), /, **settings):
    """Of the log's three rows, and of the catalogue."""
    write(folder, log=LOG | dict(log), items=items)
    events = read_events(config_of(**DATED | {"features": {"price": "number"}} | settings), folder)
    return np.nan_to_num(events.columns["price"], nan=-1).tolist(), list(events.item_table.get("price", ()))


@pytest.mark.parametrize(
    "spell",
    [
        int,
        lambda time: time * 1000,
        lambda time: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}",
        lambda time: datetime.fromtimestamp(time, timezone(timedelta(hours=-8))).isoformat(),
        lambda time: f"{datetime.fromtimestamp(time, UTC):%d %b %Y %H:%M}",
    ],
)
def test_a_row_holds_from_its_very_moment_however_that_is_spelt(tmp_path, spell, caplog):
    since = [NOON + 9 * DAY, NOON, YEAR_2100, NOON, NOON + DAY + 60]
    items = {"item": ["a"] * 5, "since": list(map(spell, since)), "price": [9, 2, 100, 2, 3]}
    assert prices(tmp_path, items) == ([-1, 2, 2], [9])
    assert "left out 1 rows that are dated in the future, such as item a at 2100-01-01" in caplog.text
    assert "no row early enough for 1 of 3 rows" in caplog.text


@pytest.mark.parametrize(
    ("since", "settings", "message"),
    [
        ([NOON, NOON], {}, "has different rows for item a at 2026-01-01 12:00:00 UTC"),
        (["2026-01-01 12:00Z", "2026-01-01 14:00+02:00"], {}, "has different rows for item a at 2026-01-01 12:00"),
        ([NOON, NOON + 1], {"items": {"file": "items.csv"}}, "If they are dated, name that column as time"),
        ([NOON, None], {}, "items.csv: since is None in row 2: expected a time"),
        (["01/02/2025", "03/04/2025"], {}, "whether the day or the month comes first"),
        ([46022, 46023], {}, "its times are all read as seconds in 1970"),
        ([YEAR_2100, YEAR_2100 + 1], {}, "every row is dated in the future"),
        ([NOON + 2 * DAY, NOON + 3 * DAY], {}, "begins after the log's rows: 'a' is shown at 2026-01-01 11:59:59"),
        ([NOON, NOON + 1], {"items": {"file": "items.csv", "time": "day"}}, "has no column day"),
        ([NOON, NOON + 1], {"features": {"price": {"log_only": True}}}, "log.csv has no such column"),
    ],
)
def test_dates_in_doubt_are_refused(tmp_path, since, settings, message):
    with pytest.raises(DinserveError, match=message):
        prices(tmp_path, {"item": ["a", "a"], "since": since, "price": [1, 2]}, **settings)


def test_a_column_in_both_is_the_logs_in_training_and_the_files_in_the_catalogue(tmp_path, caplog):
    undated, logged = {"items": {"file": "items.csv"}}, {"price": [None, 2, None]}
    assert prices(tmp_path, {"item": ["a"], "price": [3]}, logged, **undated) == ([3, 2, 2], [3])
    assert not caplog.text
    assert prices(tmp_path, {"item": ["a"], "price": [700]}, logged, **undated) == ([700, 2, 2], [700])
    assert "price is like what the log last showed for only 0 of 1 items" in caplog.text
    dated = {"item": ["a", "a"], "since": [NOON, NOON + DAY], "price": [5, 6]}
    assert prices(tmp_path, dated, logged) == ([-1, 2, 6], [6])
    assert prices(tmp_path, dated, logged, features={"price": {"kind": "number", "log_only": True}}) == (
        [-1, 2, -1],
        [],
    )


def test_a_users_country_stays_out_of_the_catalogue_and_the_histories(tmp_path):
    log, random = impressions(300, 20, 6)
    shelves = np.array(list("xyzxyz"))
    log |= {"click": random.integers(2, size=300), "country": np.where(log["user"] % 5, "us", "fr")}
    log["shelf"] = np.where((log["item"] == 0) & (log["time"] < FIRST_DAY + DAY), "y", shelves[log["item"]])
    write(tmp_path, log=log, items={"item": range(6), "country": ["de"] + ["us"] * 5, "shelf": shelves})
    dataset = prepare(config_of(items={"file": "items.csv"}, features={"country": "id", "shelf": "id"}), tmp_path)
    assert dataset.from_catalogue == {"shelf": "shelf", "hist_shelf": "shelf"}
    assert [each.name for each in dataset.features.history_features] == ["hist_item", "hist_shelf"]
    assert not prepare(config_of(items={"file": "items.csv"}, features={"country": "id"}), tmp_path).coded.items


def test_an_items_author_is_not_the_logs_user(tmp_path):
    write(tmp_path, log=LOG, items={"item": ["a"], "user": [7], "price": [1]})
    events = read_events(config_of(items={"file": "items.csv"}, features={"user": "id", "price": "number"}), tmp_path)
    assert list(events.item_table) == ["item", "price"]


@pytest.mark.parametrize("is_logged", [False, True])
def test_a_raw_request_leaves_to_the_catalogue_only_what_has_not_changed(tmp_path, is_logged):
    times = FIRST_DAY + DAY // 2 * np.arange(6)
    log = {"time": times, "user": [1] * 6, "item": list("abcaab"), "click": [1, 0, 1, 0, 0, 1]}
    if is_logged:  # The log then tells of the change, and the file has only the present.
        items, settings = {"item": list("abc"), "shelf": ["new", "b", "c"]}, {"file": "items.csv"}
        log["shelf"] = ["old", None, "c", "sale", "sale", "b"]
    else:
        items = {"item": list("aaabc"), "since": times[[0, 3, 5, 2, 0]] + [0, 0, 1, 0, 0]}
        items, settings = items | {"shelf": ["old", "sale", "new", "b", "c"]}, DATED["items"]
    write(tmp_path, log=pl.DataFrame(log), items=items)
    dataset = prepare(config := config_of(items=settings, features={"shelf": "id"}), tmp_path)
    requests = raw_requests(config, dataset, np.arange(6), 6)
    assert [requests[row]["candidates"].get("shelf") for row in (0, 2, 4, 5)] == [["old"], None, ["sale"], None]
    assert requests[2]["history"] == {"hist_item": ["a"], "hist_shelf": ["old"]}
    assert requests[5]["history"] == {"hist_item": ["a", "c"], "hist_shelf": ["sale", None]}
    assert requests[1]["candidates"].get("shelf") == (None if is_logged else ["not yet known 0"])


def test_a_row_that_no_request_can_express_is_passed_over(tmp_path):
    log = {"time": FIRST_DAY + DAY // 2 * np.arange(6), "user": [1] * 6, "item": list("aaaaba"), "click": [1, 0] * 3}
    write(tmp_path, log=log, items={"item": ["a", "b"], "since": [FIRST_DAY, FIRST_DAY + 9 * DAY], "price": [1, 2]})
    dataset = prepare(config := config_of(model="palm", **DATED | {"features": {"price": "buckets"}}), tmp_path)
    assert list(raw_requests(config, dataset, dataset.splits.test, 2)) == [5]
    with pytest.raises(DinserveError, match="no test row can be checked"):
        raw_requests(config, dataset, np.array([4]), 2)
