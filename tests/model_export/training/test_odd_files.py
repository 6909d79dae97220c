"""Odd but ordinary tables, in training and in scoring."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError

from dinexport.offline.scoring import scored
from dinexport.tables.table_file import read_table
from dinexport.training.data.designing import prepare
from dinexport.training.resuming import fingerprint
from dinserve.errors import TableError
from tests.model_export.training.logs import clicks, config_of, impressions, trained

COLUMNS, RANDOM = impressions(150, 20, 9)
LOG = pl.DataFrame(COLUMNS | {"click": clicks(RANDOM, COLUMNS["item"] * 0)})


def prepared(folder, frame, log=(), **settings):
    frame.write_parquet(folder / "log.parquet")
    return prepare(config_of(log={"file": "log.parquet"} | dict(log), **settings), folder)


def echoed(folder, content, frame=LOG, **settings):
    """By a model whose score is the item's id. Also the requests that it got."""
    requests = []

    def answer_here(body):
        requests.append(json.loads(body))
        scores = np.array(requests[-1]["candidates"]["item"], np.float32)
        return {"scores": scores}, SimpleNamespace(id_counts=(), unknown={}, degraded={})

    features = prepared(folder, frame, **{"model": "palm"} | settings).features
    (path := folder / "rows.csv").write_text(content)
    return scored(SimpleNamespace(features=features, answer_here=answer_here), path)[0], requests


@pytest.mark.parametrize(
    ("content", "scores"),
    [
        ("note,item\na,1\nb,\nc,3\n", [1, np.nan, 3]),
        ('note,item\n\n"a\n\nb",1\n \n,\n\nc,3\n\n', [1, np.nan, 3]),
        ("Rows\r\nnote,item\r\n\r\n,\r\na,1\r\n\r\n,\r\n", [np.nan, 1, np.nan]),
        ("item\n1\n\n3\n", [1, np.nan, 3]),
    ],
)
def test_each_score_stays_beside_its_row(tmp_path, content, scores):
    np.testing.assert_array_equal(echoed(tmp_path, content)[0]["score"], scores)


def test_neighbouring_rows_with_one_history_make_one_request(tmp_path):
    content = "item,hist_item\n1,\n2,\n3,4|5\n4,4|5\n5,4| 5\n6,7\n7,\n8,4|5\n"
    _, requests = echoed(tmp_path, content, model="din")
    assert [(each["history"]["hist_item"], "".join(each["candidates"]["item"])) for each in requests] == [
        ([], "12"), (["4", "5"], "345"), (["7"], "6"), ([], "7"), (["4", "5"], "8"),
    ]  # fmt: skip


def test_an_empty_row_needs_no_time_and_any_row_may_lack_a_label(tmp_path):
    content = "item,hist_item,hist_time,now,label\n,,,,\n1,,,60,\n2,,,70,1\n"
    frame, requests = echoed(tmp_path, content, model="din", history={"time_aware": True})
    assert frame["label"].to_list() == [None, None, 1]
    assert [each["now"] for each in requests] == [60, 70]


def test_features_are_not_mistaken_for_labels_groups_or_floats(tmp_path):
    log = LOG.with_columns(label=pl.lit("a"), group=pl.lit("b"), version=pl.format("2.{}", pl.col("item") % 2))
    features = dict.fromkeys(("label", "group", "version"), "id")
    frame, (request,) = echoed(tmp_path, "item,label,group,version\n1,a,b,2.0\n", log, features=features)
    assert frame.columns == ["score"]
    assert request["candidates"]["version"] == ["2.0"]


def test_a_first_row_with_an_empty_cell_is_no_title(tmp_path):
    (path := tmp_path / "log.csv").write_text("Clicks,,\n,5,1\n2,6,0\n")
    assert read_table(path, ["user", "item"], header=["user", "item", "click"]).rows() == [(None, "5"), ("2", "6")]


def test_a_column_may_be_spelt_two_ways_but_the_label_is_never_a_feature(tmp_path):
    assert len(prepared(tmp_path, LOG, {"user": "User"}, features={"user": "id"}).coded.vocabularies["user"]) > 1
    with pytest.raises(ValidationError, match="is the label"):
        config_of(log={"label": "is click"}, features={"is_click": "id"})


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_rows_with_an_empty_user_share_no_history(tmp_path, dtype):
    dataset = prepared(tmp_path, LOG.with_columns(user=pl.lit("", dtype)), model="palm")
    assert len(set(dataset.events.users.codes)) == len(LOG)


@pytest.mark.parametrize(
    ("cell", "ids"), [([1.0, 2.0, np.nan], {"1", "2"}), ("Sci Fi, Drama", {"Sci Fi", "Drama"})], ids=["floats", "text"]
)
def test_a_lists_ids_are_those_that_callers_send(tmp_path, cell, ids):
    log = LOG.with_columns(tags=pl.Series([cell] * len(LOG)))
    dataset = prepared(tmp_path, log, features={"tags": {"kind": "ids", "separator": ", "}})
    assert set(dataset.coded.vocabularies["tags"]) == ids


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.col("time").cast(pl.Float32), "float32 has rounded"),
        (pl.lit("x" * 1025).alias("item"), "at most 1024 characters"),
        (pl.duration(seconds="item").alias("item"), r"log\.parquet: .*Duration"),
    ],
)
def test_a_column_that_cant_be_served_is_refused(tmp_path, column, message):
    with pytest.raises(TableError, match=message):
        prepared(tmp_path, LOG.with_columns(column))


def test_gla_trains_on_batches_with_no_history(tmp_path):
    LOG.with_columns(user=pl.when(pl.col("user") < 3).then("user")).write_csv(tmp_path / "log.csv")
    assert np.isfinite(trained(tmp_path, model="gla", training={"batch_size": 4})[2]).all()


def test_a_checkpoint_is_of_one_choice_of_regularised_tables(tmp_path):
    one, other = (prepared(tmp_path, LOG, features={"item": {"regularise": each}}) for each in (True, False))
    assert fingerprint(config_of(), one, 0) != fingerprint(config_of(), other, 0)
