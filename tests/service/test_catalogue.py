import json

import pytest

from dinserve.errors import InvalidRequest
from dinserve.scoring.model import Model
from tests.models import as_rows, assert_close, by_ids, spelt_out


@pytest.fixture(scope="module")
def predict(stocked_shop):
    model = Model(stocked_shop.bundle)

    def call(request):
        reply = model.predict(json.dumps(request).encode())
        return reply | {"scores": reply["scores"].tolist()}

    return call


def test_ids_alone_score_as_the_full_request(stocked_shop, predict):
    items = [45, 7, 3999, 1, 4, 45]  # Item 7's brand needs more than 64 bits.
    reply = predict(by_ids(items))
    assert_close(reply["scores"], stocked_shop.torch_scores(spelt_out(items)))
    assert set(reply) == {"scores", "model_version"}
    assert predict(as_rows(by_ids(map(str, items)))) == reply


def test_a_value_in_the_request_wins_and_null_does_not(predict):
    request = by_ids([1, 2, 3])
    request["candidates"]["price"] = [9, None, 0]
    request["user"]["brand"] = "acme"
    request["history"]["hist_cate_id"] = [None, 5]
    assert predict(request) == predict(
        spelt_out([1, 2, 3], price=[9, 2 / 4000, 0], brand=["acme"] * 3, hist_cate_id=[17, 5])
    )


def test_rows_may_each_leave_out_what_they_like(predict):
    request = by_ids([]) | {"candidates": [{"item_id": 1, "price": 9}, {"item_id": 2, "tags": [8]}]}
    assert predict(request) == predict(spelt_out([1, 2], price=[9, 2 / 4000], tags=[[2, 3], [8]]))


def test_one_item_for_all_candidates(predict):
    request = by_ids([]) | {"candidates": {"price": [1, None]}}
    request["user"]["item_id"] = 8
    assert predict(request) == predict(spelt_out([8, 8], price=[1, 8 / 4000]))


def test_an_item_that_is_missing_has_unknown_attributes_and_is_listed(stocked_shop, predict):
    reply = predict(by_ids([1, 4500, 90210], history=[4600, 2]))
    stand_ins = {
        "cate_id": [1, -1, -1],
        "brand": [123, "?", "?"],
        "tags": [[2, 3], [], []],
        "price": [1 / 4000, 0.25, 0.25],
    }
    assert_close(
        reply["scores"],
        stocked_shop.torch_scores(spelt_out([1, 4500, 90210], [4600, 2], hist_cate_id=[-1, 2], **stand_ins)),
    )
    assert reply["unknown"] == {"item_id": [4500, 90210], "hist_item_id": [4600]}
    assert "degraded" not in reply


def test_an_item_that_brings_its_attributes_needs_no_entry(predict):
    assert set(predict(spelt_out([4500], [4600]))) == {"scores", "model_version"}


def test_a_null_that_the_catalogue_cannot_fill_is_degraded(predict):
    reply = predict(spelt_out([1, 4500, 2], item_id=[1, 4500, None], price=[None] * 3))
    assert reply["degraded"] == {"null:item_id": [2], "null:price": [1, 2]}
    assert reply["unknown"] == {"item_id": [4500]}


@pytest.mark.parametrize(
    ("changes", "field"),
    [({"item_id": ...}, "item_id"), ({"site": ...}, "site"), ({"hist_item_id": ...}, "history.hist_item_id")],
)
def test_what_the_catalogue_cannot_supply_is_still_required(predict, changes, field):
    with pytest.raises(InvalidRequest) as refusal:
        predict(spelt_out([1, 2], **changes))
    assert refusal.value.field == field
