"""However a log is saved, it gives the same data or an error that names the cause."""

import gzip
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from dinexport.training.config import read_config
from dinexport.training.data.designing import prepare
from dinexport.training.resuming import fingerprint
from dinserve.cli import main
from tests.cases import ROOT, outside_data
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, config_of, impressions, write

ITEMS = ["0104257", "104257", "9223372036854775809", "9223372036854775810", "NA"]
FEATURES = {"price": "number"}
LOG, RANDOM = impressions(300, 12, len(ITEMS), days=16)
ROWS = [
    [time, user, ITEMS[item], click, user / 4]
    for time, user, item, click in zip(
        *(each.tolist() for each in (*LOG.values(), clicks(RANDOM, LOG["item"] * 0))), strict=True
    )
]


def text(separator=",", header="time,user,item,click,price", rows=ROWS, **spellings):
    def line(row):
        cells = [
            spellings.get(name, str)(each)
            for name, each in zip(["time", "user", "item", "click", "price"], row, strict=True)
        ]
        return separator.join(cells) + "\n"

    return header.replace(",", separator) + "\n" * bool(header) + "".join(map(line, rows))


def dates(form, hours=0):
    return lambda time: datetime.fromtimestamp(time + 3600 * hours, UTC).strftime(form)


def data_of(folder, content, name="log.csv", **log):
    """Equal fingerprints give the same model."""
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    dataset = prepare(config := config_of(log={"file": name} | log, features=FEATURES), folder)
    return fingerprint(config, dataset, 0), dataset.coded.vocabularies


VARIANTS = {
    "tabs": text("\t"),
    "semicolons and decimal commas": text(";", price=lambda each: str(each).replace(".", ",")),
    "pipes and spaces": text(" | "),
    "double colons": text("::"),
    "windows": "\ufeff" + text().replace("\n", "\r\n"),
    "header case": text(header="Time,USER, Item ,Click,PRICE"),
    "a title": 'Clicks by user, "January"\n\n' + text(),
    "empty rows": text().replace("\n", "\n\n,,,,\n", 9) + "\n \n",
    "trailing separators": text().replace("\n", ",\n"),
    "quotes": text(item='"{}"'.format, time='"{}"'.format),
    "words for labels": text(click=lambda each: str(bool(each)).upper()),
    "floats for integers": text(user="{}.0".format, click="{}.0".format, time="{}.0".format),
    "milliseconds": text(time="{}000".format),
    "nanoseconds": text(time="{}000000000".format),
    "iso": text(time=dates("%Y-%m-%dT%H:%M:%SZ")),
    "a zone": text(time=dates("%Y-%m-%d %H:%M:%S.000+02:00", 2)),
    "day first": text(time=dates("%d/%m/%Y %H:%M")),
    "month first": text(time=dates("%-m/%-d/%Y %-I:%M:%S %p")),
    "dots": text(time=dates("%d.%m.%Y %H:%M:%S")),
    "names": text(time=dates("%d %b %Y %H:%M")),
    "digits": text(time=dates("%Y%m%d%H%M%S")),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_ways_of_saving_one_log(tmp_path, variant):
    clean = data_of(tmp_path, text())
    assert set(clean[1]["item"]) == set(ITEMS)
    assert data_of(tmp_path, VARIANTS[variant]) == clean


def test_gzip_parquet_no_header_and_a_format_of_ones_own(tmp_path):
    clean = data_of(tmp_path, text())
    assert data_of(tmp_path, gzip.compress(VARIANTS["a title"].encode()), "log.csv.gz") == clean
    assert data_of(tmp_path, "\ufeff" + text(header=""), header=["time", "user", "item", "click", "price"]) == clean
    assert data_of(tmp_path, text(time=dates("%y%m%d-%H%M")), time_format="%y%m%d-%H%M") == clean
    frame = pl.DataFrame(ROWS, ["Time", "user", "item", "click", "price"], orient="row")
    moments = pl.from_epoch("Time").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    frame.with_columns(moments, pl.col("click") == 1, pl.col("user").cast(float)).write_parquet(tmp_path / "l.parquet")
    assert data_of(tmp_path, None, "l.parquet") == clean


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (text(header="time,user,item,clicked,price"), {}, "has no column click. It has time, user, item, clicked"),
        (text(), {"features": {"cost": "number"}}, "there is no column cost in log.csv"),
        (text(click=lambda _: "0"), {}, "the label click has one class"),
        (text(click=lambda each: str(each + 3)), {}, "or else set positive_from"),
        (text(), {"split": {"test_from": "2027-01-01"}}, "the test split is empty: the log runs from 2026-01-01"),
        (text(time=lambda each: str(each % DAY)), {}, "the train split is empty"),
        (text(rows=ROWS[:150], time=dates("%d/%m/%Y %H:%M")), {}, "whether the day or the month comes first"),
        (text(time=dates("%d/%m/%y %H:%M")), {}, "four-digit year"),
        (text(time="{:.5E}".format), {}, "a spreadsheet has rounded"),
        (text(item=lambda each: "9.22337E+18"), {}, "a spreadsheet has rounded"),
        (text() + f"{FIRST_DAY}000,1,1,1,1\n", {}, "in row 301: expected Unix time in the same unit"),
        (text() + ",1,1,1,1\n", {}, "time is None in row 301"),
        (text()[:-7], {}, "5 cells in its header, and [34] in line 301"),
        (text(price="${}".format), {"features": FEATURES}, r"log.csv: price is '\$"),
        (text(rows=[]), {}, "has no rows"),
        (text(), {"features": {"click": "id"}}, "features.click is the label"),
        (text(), {"network": {"widht": 3}}, "network.widht"),
        (text(), {"history": {"attributes": ["brand"]}}, "history.attributes is 'brand'"),
        (text(), {"items": {"file": "items.csv"}, "features": {"brand": "id"}}, "has none of the log's ids"),
    ],
    ids=lambda each: each[:40] if isinstance(each, str) and "\n" not in each else "",
)
def test_a_log_or_config_in_doubt_is_refused_before_training(tmp_path, content, settings, message):
    (tmp_path / "log.csv").write_text(content)
    (tmp_path / "items.csv").write_text("item,brand\n7,a\n")
    (tmp_path / "config.toml").write_text(as_toml(settings))
    with pytest.raises(SystemExit, match=message):
        main(["train", str(tmp_path / "config.toml"), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_nothing_is_fitted_on_later_rows_and_no_row_sees_its_own_time(tmp_path):
    def prepared(changed_from):
        log, random = impressions(2000, 20, 40)
        log |= {"click": clicks(random, log["item"] * 0), "price": random.lognormal(0, 2, 2000)}
        late = log["time"] >= changed_from
        log |= {"item": log["item"] + 30 * late, "click": log["click"] ^ late, "price": log["price"] * (1 + 9 * late)}
        write(tmp_path, log=log)
        features = {"price": "number", "band": {"kind": "buckets", "column": "price"}, "user": "id"}
        settings = {"hits": {"own": {"key": "user"}}, "neighbours": {}, "history": {"time_aware": True}}
        return prepare(config_of(model="gla", features=features, **settings), tmp_path)

    plain, changed = prepared(np.inf), prepared(FIRST_DAY + 4 * DAY)
    fitted = [each.features.model_dump(exclude={"seen"}) for each in (plain, changed)]  # That decides only notes.
    assert (fitted[0], plain.coded.vocabularies) == (fitted[1], changed.coded.vocabularies)
    assert plain.coded.items == changed.coded.items

    times = plain.events.times[plain.splits.test]
    moment = np.bincount(times // 10**6 - FIRST_DAY).argmax() + FIRST_DAY
    rows = plain.splits.test[times == moment * 10**6]
    one, other = (each.batch(rows, "cpu") for each in (plain, prepared(moment)))
    for name in [*(each.name for each in plain.features.history_features), "own_hit"]:
        real = (
            np.arange(one.values[name].shape[-1]) < one.lengths[name].numpy()[:, None] if name in one.lengths else ...
        )
        assert np.array_equal(one.values[name].numpy()[real], other.values[name].numpy()[real])


@pytest.mark.parametrize(
    ("name", "rows", "positives", "entries"),
    [
        ("kuairand-pure", [154_235, 30_942, 43_152], [68_341, 13_581, 18_978], [3_304_755, 733_542, 1_051_109]),
        ("movietweetings-100k", [79_995, 10_098, 9_907], [40_750, 4_851, 4_941], [495_705, 107_404, 89_028]),
        ("ml-latest-small", [80_639, 10_098, 10_099], [39_228, 5_210, 4_142], [3_002_037, 420_111, 398_694]),
    ],
)
def test_the_examples_follow_the_protocol(name, rows, positives, entries):
    folder = outside_data("data", name)
    for model in ("gla", "din"):
        dataset = prepare(read_config(ROOT / "examples" / name / f"{model}.toml"), folder)
        assert [len(each) for each in dataset.splits] == rows
        assert [dataset.events.labels[each].sum(dtype=int) for each in dataset.splits] == positives
        assert [dataset.coded.windows["hist"].lengths[each].sum() for each in dataset.splits] == entries


def test_rows_with_no_user_share_no_history(tmp_path):
    blank = data_of(tmp_path, text(user=lambda each: str(each or "")))
    assert data_of(tmp_path, text(user=lambda each: str(each or "NULL"))) == blank != data_of(tmp_path, text())
