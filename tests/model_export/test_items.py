"""Item files as people save them."""

import gzip
import json
from decimal import Decimal

import polars
import pytest

from dinexport.tables.items import read_items
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.errors import ExportError
from dinserve.scoring.model import Model
from tests.cases import DICE, case_folder, case_lines
from tests.models import SHOP, assert_close

CLEAN = """\
item_id,cate_id,brand,tags,price,title
1,4,0104257,1|2,0.5,"Shoes, red"
2,,9223372036854775809,,12,#1 hat
3,19,#商品,7,,
"""
ENTRIES = {"1": [4, "0104257", [1, 2], 0.5], "2": [None, "9223372036854775809", [], 12], "3": [19, "#商品", [7], None]}


def read(tmp_path, content, name="items [new].csv", key=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_items(tmp_path / name, SHOP, key, 0)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        "Items of January\n\n" + CLEAN,
        "Items of January,,,,,\n" + CLEAN,
        CLEAN.replace("\n2", "\n\n,,,,,\n2") + "\n",
        CLEAN.replace("item_id,cate_id", "Item ID, CATE_ID "),
        CLEAN.replace(",4,", ",4.0,").replace(",19,", ", 19 ,").replace("2,,9", "2,NA,9"),
        CLEAN.replace("\n2", "\r\n   \n2"),
        CLEAN.replace('"Shoes, red"', "'90s hits").replace("#1 hat", "for kids'"),
        CLEAN.replace("1|2", '"[1, 2]"'),
        CLEAN.replace("1|2", "1 2") + "3,19,#商品,7,,again\n",
    ],
)
def test_the_ways_of_saving_one_table(tmp_path, content):
    items = read(tmp_path, content)
    assert (items.catalogue.key, items.catalogue.attributes) == ("item_id", ("cate_id", "brand", "tags", "price"))
    assert items.entries == ENTRIES


def test_gzip_and_parquet(tmp_path):
    assert read(tmp_path, gzip.compress(CLEAN.encode()), "items.csv.gz").entries == ENTRIES
    columns = {
        "item_id": [1, 2, 3],
        "cate_id": [4.0, float("nan"), 19],
        "brand": [each[1] for each in ENTRIES.values()],
    }
    columns |= {"tags": [[1, 2], [], [7]], "price": [Decimal("0.50"), Decimal(12), None]}
    polars.DataFrame(columns).write_parquet(tmp_path / "items.parquet")
    assert read_items(tmp_path / "items.parquet", SHOP, None, 0).entries == ENTRIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item_id;price\n1;1,250\n", "price is '1,250' in row 1"),
        ("item_id,price\n1,inf\n", "finite"),
        ("item_id,price\n1,$3\n", r"price is '\$3' in row 1"),
        ("item_id,cate_id\n1,007\n", "only row numbers"),
        ("item_id,tags\n1,1|2|3|4\n", "at most 3"),
        ("item_id,price\n1,2\n1,3\n", "different rows for item_id 1"),
        ("item_id,price\n,2\n", "no item_id"),
        ("item_id,price,Price\n1,2,3\n", "more than one column that may be price"),
        ("id,cost\n1,2\n", "no header line"),
        ("item_id,price\n", "no items"),
        ("item_id,price\n1,2\n2,3,4\n3,4\n", "2 cells in its header, and 3 in line 3"),
        ("item_id,price\n1,2\nitem_id,price,colour\n2,3,4\n", "2 cells in its header"),
        ("item_id,cate_id,price\n1,2,3\n2,3\n", "3 cells in its header, and 2 in line 3"),
        ("id,cate_id,price\n1,2,3\n", "expected item_id"),
        ("item_id,brand\n1,café\n".encode("cp1252"), "can't read"),
    ],
)
def test_an_ambiguous_or_bad_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ExportError, match=message):
        read(tmp_path, content)


def test_late_quotes_and_ids_written_as_floats(tmp_path):
    rows = "".join(f"{item},a,{item % 5}.0\n" for item in range(60_000))
    assert read(tmp_path, f'item_id,brand,site\n{rows}60000,"b",4.0\n').entries["60000"] == ["b", "4"]


def test_the_key_can_be_chosen(tmp_path):
    assert read(tmp_path, "item_id,cate_id\n5,1\n5,2\n", key="cate_id").entries == {"1": [5], "2": [5]}


def test_export_with_items_lets_callers_send_only_ids(tmp_path, capsys):
    case, line = case_folder(DICE), case_lines(DICE)[8]
    history, candidates = line["request"]["history"], line["request"]["candidates"]
    rows = [*zip(*candidates.values(), strict=True), *((*each, 0) for each in zip(*history.values(), strict=True))]
    (tmp_path / "items.csv").write_text("\n".join(",".join(map(str, row)) for row in [candidates, *rows]))
    options = ["--config", case / "model.json", "--items", tmp_path / "items.csv", "--out", tmp_path / "bundle"]
    main(list(map(str, ["export", case / "weights.pt", "--unverified", *options])))
    main(["inspect", str(tmp_path / "bundle")])
    printed = capsys.readouterr().out
    assert "cate_id, price for 7 values of item_id" in printed
    assert "by hist_item_id  hist_cate_id" in printed
    request = line["request"] | {
        "history": {"hist_item_id": history["hist_item_id"]},
        "candidates": {"item_id": candidates["item_id"]},
    }
    assert_close(
        Model(Bundle.open(tmp_path / "bundle")).predict(json.dumps(request).encode())["scores"], line["scores"]
    )
