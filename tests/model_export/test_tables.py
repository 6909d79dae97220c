"""A table gives all its rows, or says which it doesn't, in whatever form it comes."""

import csv
import gzip
import json
import os
import random
from datetime import UTC, datetime

import polars as pl
import pytest

from dinexport.tables.items import read_items, written_at
from dinexport.tables.table_file import read_every_row, read_table
from dinexport.tables.table_requests import table_requests
from dinexport.tables.times import SECOND, as_times
from dinserve.errors import TableError
from tests.models import SHOP

NAMES = ["id", "title", "shop"]


def read(folder, content, name="table.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder / name, NAMES, **options).rows()


@pytest.mark.parametrize("separator", [",", "\t", ";", "|", "::"])
@pytest.mark.parametrize("marks", [['14" wide'], ['14" wide', '9"'], ['"Al" B', 'a "b" c'], ['"Best'], ['"a', '"b']])
def test_a_quote_inside_a_cell_is_text(tmp_path, caplog, separator, marks):
    rows = [(str(at), title, "north") for at, title in enumerate(each for mark in marks for each in (mark, "a", "b"))]
    assert read(tmp_path, "\n".join(map(separator.join, [NAMES, *rows]))) == rows
    assert not caplog.messages


def test_quotes_that_enclose_whole_rows_swallow_none(tmp_path):
    content = 'id,title,shop\n1,"Best,a\n2,b,c\n3,14",d\n'
    assert read(tmp_path, content.replace(",", "\t")) == [("1", '"Best', "a"), ("2", "b", "c"), ("3", '14"', "d")]
    with pytest.raises(TableError, match="lines 2 to 4 could be 3 rows, or one"):
        read(tmp_path, content)


def test_quoted_cells_stand_beside_stray_quotes(tmp_path, caplog):
    content = 'id,title,shop\n1,14" wide,"a,b"\n2, "c, ""d""" ,"e\n\nf"\n3,9",""\n'
    assert read(tmp_path, content) == [("1", '14" wide', "a,b"), ("2", 'c, "d"', "e\n\nf"), ("3", '9"', None)]
    assert "a cell with line breaks, the first from line 3" in caplog.text
    with pytest.raises(TableError, match="3 cells in its header, and 2 in line 7: '4,5\"'"):
        read(tmp_path, content + '4,5"')


@pytest.mark.parametrize("separator", [",", "\t", ";"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_what_a_csv_writer_wrote_is_read_back(tmp_path, separator, end):
    choose = random.Random(1).choices
    rows = [(str(at), *("é" + "".join(choose(f'a "\n{separator}', k=4)) + "z" for _ in "ab")) for at in range(300)]
    rows = [row for row in rows if not any("\n" in each and each.count(separator) > 1 for each in row)]
    rows.append(("0", f"a{separator} b\nc", f"d{separator} e"))
    with (path := tmp_path / "table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=end, quoting=csv.QUOTE_ALL).writerows([NAMES, *rows])
    assert read_table(path, NAMES).rows() == rows


@pytest.mark.parametrize(
    ("content", "options", "note"),
    [
        ("id,title\n1,a\nid,title,shop\n2,b,c\n", {}, "skipped 2 lines above line 3 as a title, from 'id,title'"),
        ("1,a\n2,b,c\n", {"header": NAMES}, "skipped 1 lines above line 2 as a title, from '1,a'"),
        ("id,title,shop,note\n2,b,c,\n,,,Total\n", {}, "skipped 1 rows with nothing in id, title, shop"),
    ],
)
def test_lines_that_are_left_out_are_told_of(tmp_path, caplog, content, options, note):
    assert read(tmp_path, content, **options) == [("2", "b", "c")]
    assert note in caplog.text


def test_recboles_types_are_no_part_of_a_name(tmp_path):
    assert read(tmp_path, "id:token\ttitle:token_seq\tshop:float\n1\ta b\t2\n", "a.inter") == [("1", "a b", "2")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id title shop\n1 2 3\n", "no header line .* It begins 'id title shop"),
        ("a.txt", '{"id": 1}\n', """It begins '{"id": 1}'"""),
        ("a.csv", "id,title,shop\n1,café,3\n".encode("cp1252"), "save it as UTF-8"),
        ("a.csv", ("id,title,shop\n" + "1,2,3\n" * 200 + "1,café,3\n").encode("cp1252"), "(?i)utf-?8"),
        ("a.csv.gz", gzip.compress(b"id,title,shop\n1,2,3\n")[:-9], "can't read .* ended before"),
        ("a.jsonl", '{"id": 1, "title": 2, "shop": 3}\n{"id": 1, "ti', "line 2: expected one JSON value"),
        ("a.json", '[{"id": 1}]', "line 1: expected one object on each line"),
        ("a.jsonl", '{"id": 1, "Name": 2}', "has no column title. It has id, Name"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_refusal_shows_what_was_found(tmp_path, name, content, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, content, name)


def test_json_lines_keep_exact_ids_and_late_keys(tmp_path):
    rows = [{"item_id": at, "brand": 2**63 + at} for at in range(200)]
    rows.append({"item_id": 200, "brand": "007", "tags": [1, 2], "Price": 0.1, "cate_id": float("nan")})
    (path := tmp_path / "items.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    entries = read_items(path, SHOP, None, 0).entries
    assert (entries["1"], entries["200"]) == ([None, str(2**63 + 1), [], None], [None, "007", [1, 2], 0.1])


@pytest.mark.parametrize("kind", ["csv", "parquet", "ndjson"])
def test_parts_are_read_in_order_with_the_columns_of_their_folders(tmp_path, kind):
    folder = tmp_path / "out [1]"
    for number in (10, 2, 1):
        (part := folder / f"shop=a%2Fb{number // 10}" / f"part-{number}.{kind}").parent.mkdir(
            parents=True, exist_ok=True
        )
        getattr(pl.DataFrame({"id": [str(number)], "title": ["a"]}), f"write_{kind}")(part)
        os.utime(part, (2e9 - number, 2e9 - number))
    for name, content in (("_SUCCESS", "{}"), (".part-1.crc", "x"), (f"part-0.{kind}", "")):
        (folder / name).write_text(content)
    for path in (folder, folder / "*", folder / f"**/*.{kind}"):
        assert read_table(path, NAMES).rows() == [("1", "a", "a/b0"), ("2", "a", "a/b0"), ("10", "a", "a/b1")]
        assert written_at(path).timestamp() == 2e9 - 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.csv", "id,tilte\n1,2\n", r"b\.csv has no column title, which other parts have"),
        ("b.csv", "3,4\n", r"b\.csv has no header line"),
        ("b.jsonl", '{"id": 1}', r"b\.jsonl would be read as JSON Lines, and .*a\.csv is CSV"),
    ],
)
def test_a_part_that_doesnt_fit_is_named(tmp_path, name, content, message):
    (tmp_path / "a.csv").write_text("title,id\n1,2\n")
    (tmp_path / name).write_text(content)
    with pytest.raises(TableError, match=message):
        read_every_row(tmp_path, ["id"], ["title"])
    with pytest.raises(TableError, match=r"No such file .*\*\.tsv"):
        read_every_row(tmp_path / "*.tsv", ["id"])


HOURS = [1_700_301_600 + 3600 * each for each in range(100)]


def spelt(form, times=HOURS):
    return pl.Series("time", [datetime.fromtimestamp(each, UTC).strftime(form) for each in times])


@pytest.mark.parametrize("form", ["%y%m%d%H", "%Y%m%d%H", "%y%m%d%H%M", "%y%m%d%H%M%S", "%y%m%d", "%d%m%Y", "%m%d%y"])
def test_digits_that_could_be_dates_or_unix_time_need_a_format(form):
    cells = spelt(form)
    for each in (cells, cells.cast(pl.Int64), cells + ".0", cells.clone().scatter(50, "0")):
        with pytest.raises(TableError, match=f'could be a date .*"{form}".* or Unix time'):
            as_times(each)
    step = 3600 if "%H" in form else 86_400
    for each in (cells, cells.cast(pl.Int64), cells.cast(pl.Float64)):
        assert (as_times(each, form) // SECOND).to_list() == [time // step * step for time in HOURS]


@pytest.mark.parametrize("form", ["%y%m%d%H%M%S.250", "%Y%m%d%H%M%S.250", "%Y%m%d.5", "%Y%m%d%H%M%S%f"])
def test_dates_in_digits_with_a_fraction_are_not_taken_for_unix_time(form):
    with pytest.raises(TableError, match=r"time_format|a time as %Y%m%d"):
        as_times(spelt(form))


def test_times_that_have_one_reading_or_a_format():
    assert as_times(spelt("%Y-%m-%d %I %p"), "%Y-%m-%d %I %p").equals(as_times(pl.Series(HOURS)))
    assert as_times(spelt("%Y%m%d") + ".0")[0] == 1_700_265_600 * SECOND
    assert as_times(pl.Series([23111810]), "%s")[0] == 23111810 * SECOND
    assert as_times(pl.Series([1_701_011_200]), unix_expected=True)[0] == 1_701_011_200 * SECOND
    with pytest.raises(TableError, match="could be a date"):
        as_times(pl.Series([20110512, 20110513]))  # Days of 2011, or hours of 2020
    with pytest.raises(TableError, match="'2311181' in row 2"):
        as_times(pl.Series([23111810, 2311181]), "%y%m%d%H")


def requests_of(features=SHOP, **columns):
    plain = {each.name: ["1"] * 3 for each in (*features.sent_inputs, *features.history_features)}
    return [each.request for each in table_requests(pl.DataFrame(plain | columns), features)]


def test_lists_are_cut_as_the_bundle_says(tmp_path):
    features = SHOP.model_copy(update={"separators": {"tags": "^", "hist_item_id": "~"}})
    (request,) = requests_of(features, tags=["1^2", "3", "4|5"], hist_item_id=["6~7"] * 3)
    assert request["candidates"]["tags"] == [["1", "2"], ["3"], ["4", "5"]]
    assert request["history"]["hist_item_id"] == ["6", "7"]
    (tmp_path / "items.csv").write_text("item_id,tags\n1,2^3\n")
    assert read_items(tmp_path / "items.csv", features, None, 0).entries == {"1": [[2, 3]]}


@pytest.mark.parametrize("name", ["tags", "hist_item_id"])
@pytest.mark.parametrize(
    "cells", [["1|2", "1|2", "3|1.2E+18"], ["[1]", "[1]", "['a']"], [[1.0, 2], [1.0, 2], [3, 0.5]]]
)
def test_a_bad_value_in_a_list_is_reported_with_its_row(name, cells):
    with pytest.raises(TableError, match=f"{name} is .* in row 3: expected"):
        requests_of(**{name: pl.Series(cells, strict=False)})
