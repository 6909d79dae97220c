"""Requests by `user_key` for models that were exported, and the rules of such a request."""

import asyncio
import time

import pytest

from dinexport.importers.event_sources import recall_of
from dinserve.bundle.features import Features, Recall
from dinserve.bundle.features.recall import in_words
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.errors import ExportError, InvalidRequest
from dinserve.events.event import validate_events
from dinserve.events.record import Past, Retention
from dinserve.options import Limits
from dinserve.request.pacing import Pacer, without_waiting
from dinserve.request.parsing import RequestParser
from dinserve.scoring.model import Model, run_here
from dinserve.scoring.recall.recaller import Recaller
from tests.cases import ROOT, case_checkpoints, case_lines
from tests.models import SHOP, by_ids, shop_request
from tests.own_graphs import FEED, feed_request

NOW = 1_767_225_600


def clicks(items, action="clicked", **values):
    """One a second, up to the second before NOW."""
    return [
        {"user": "ann", "item": item, "time": NOW - len(items) + at, "action": action}
        | {"values": {name: each[at] for name, each in values.items()}}
        for at, item in enumerate(items)
    ]


def past_of(events, retention=None):
    return Past.of(validate_events(events), retention)


def by_user(request, **more):
    return {key: each for key, each in request.items() if key != "history"} | {"user_key": "ann"} | more


def plain(reply):
    return reply | {"scores": reply["scores"].tolist()}


def changed(features, **changes):
    return Features(**features.model_dump() | changes)


@pytest.fixture(scope="module")
def model(stocked_shop):
    return Model(stocked_shop.bundle)


def test_a_lone_history_has_the_clicks_strictly_before_now_which_is_the_clock_by_default(model):
    past, request = past_of(clicks([37, "99", 4]) + clicks([8], "not_clicked")), by_ids([1, 2])
    for more, history in [({}, [37, 99, 4]), ({"now": NOW - 1}, [37, 99]), ({"now": 0, "history": None}, [])]:
        assert plain(model.predict(by_user(request, **more), past)) == plain(model.predict(by_ids([1, 2], history)))


def test_a_sent_history_is_used_and_the_store_is_not_needed(model):
    request = by_ids([1, 2], [5])
    assert plain(model.predict(request | {"user_key": 7})) == plain(model.predict(request))


def test_the_catalogue_comes_first_and_the_event_describes_an_item_that_it_lacks(model):
    past = past_of(clicks([37, 4600, 4700], cate_id=[1, 6, None]))
    expected = by_ids([1], [37, 4600, 4700])
    expected["history"]["hist_cate_id"] = [17, 6, None]
    reply = plain(model.predict(by_user(by_ids([1])), past))
    assert reply["scores"] == model.predict(expected)["scores"].tolist()
    assert reply["unknown"] == {"hist_item_id": [4700]}


def test_without_a_catalogue_events_carry_the_attributes_and_what_they_lack_is_flagged(shop):
    model, body = Model(shop.bundle), by_user(shop_request())
    whole = model.predict(body, past_of(clicks([37, 99, 4], cate_id=[4, "18", 2.0])))
    assert plain(whole) == plain(model.predict(shop_request()))
    assert list(model.predict(body, past_of(clicks([37])))["degraded"]) == ["null:hist_cate_id"]
    assert list(model.predict(body, past_of(clicks(["sku-1"], cate_id=[4])))["degraded"]) == ["null:hist_item_id"]


def test_actions_and_values_that_the_model_does_not_read_are_listed(shop):
    model, body = Model(shop.bundle), by_user(shop_request())
    events = clicks([37], cate_id=[4]) + clicks([8], "not_clicked", colour=["red"])
    assert "ignored" not in model.predict(body, past_of(events))
    events += clicks([9], "tapped") + clicks([99, 4], category=[18, 2])
    assert model.predict(body, past_of(events))["ignored"] == ["action:tapped", "values:category"]


def test_a_history_that_is_short_for_a_dropped_event_is_flagged(model):
    past = past_of(clicks([37, 99, 4]), Retention(most_events=2))
    assert model.predict(by_user(by_ids([1, 2])), past)["degraded"] == {"forgotten:hist_item_id": [0, 1]}


def answered(model, body, past):
    """As on a server, where a large request is prepared in parts."""
    reads = []

    async def read_events(user):
        reads.append(user)
        return past

    async def run(engine, assembled):
        return run_here(engine, assembled)

    async def answer():
        Pacer(2**23).begin(time.monotonic() + 600, bool)
        return await model.answer(model.parse(body), run, read_events)

    reply, _, assembled = asyncio.run(answer())
    return plain(reply), reads, assembled


def test_a_large_request_reads_the_store_once(model):
    items = [each % 3999 + 1 for each in range(6000)]
    reply, reads, assembled = answered(model, by_user(by_ids(items)), past_of(clicks([37, 99])))
    assert reads == ["ann"]
    assert assembled.order is not None  # It was in parts.
    assert reply == plain(model.predict(by_ids(items, [37, 99])))


def test_an_unreadable_store_that_the_operator_allows_is_flagged(model):
    reply, _, _ = answered(model, by_user(by_ids([1, 2])), None)
    assert reply == plain(model.predict(by_ids([1, 2], []))) | {"degraded": {"unavailable:history": [0, 1]}}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "user_key: there is no event store"),
        ({"now": NOW * 1000}, "now: expected Unix time in seconds"),
        ({"user_key": ""}, "user_key: expected an integer, or text of 1 to"),
        ({"user_key": 1.5}, "user_key: expected an integer"),
    ],
)
def test_bad_requests_by_user_are_refused(model, more, message):
    with pytest.raises(InvalidRequest, match=message):
        model.predict(by_user(by_ids([1]), **more))


def test_the_key_fills_the_users_id_only_where_it_is_known_to_be_that():
    assert SHOP.user_id is None  # It takes row numbers.
    parse = RequestParser(changed(SHOP, recall=recall_of(SHOP, None, "user_id", None)), Limits())
    assert parse(shop_request(user_id=...) | {"user_key": "7"}).columns["user_id"] == [7]
    assert parse(shop_request(user_id="7") | {"user_key": 7}).columns["user_id"] == [7]
    with pytest.raises(InvalidRequest, match="user_id: differs from user_key"):
        parse(shop_request() | {"user_key": 8})
    with pytest.raises(InvalidRequest, match="user_key: it is the model's user_id: expected an integer"):
        parse(shop_request(user_id=...) | {"user_key": "ann"})


def recalled(features, events):
    request = RequestParser(features, Limits())(by_user(feed_request()))
    without_waiting(Recaller(features, None).complete(request, past_of(events), None))
    return request.columns["seen"], request.columns["dwell"], request.doubts


@pytest.mark.parametrize(
    ("keeps", "kept", "doubts"), [("last", slice(2, 8), []), ("first", slice(6), []), (None, slice(2, 8), ["cut:seen"])]
)
def test_an_own_graphs_history_is_cut_as_a_sent_one_is(keeps, kept, doubts):
    histories = [FEED.histories[0].model_dump() | {"keeps": keeps}]
    features = changed(FEED, histories=histories, recall=recall_of(FEED, {"seen": "played+liked"}, None, None))
    items, dwell = list(range(1, 9)), [each / 2 for each in range(8)]
    events = clicks(items, "played", dwell=dwell) + clicks([400])
    events[3]["action"] = "liked"
    assert recalled(features, events) == (items[kept], dwell[kept], doubts)


def test_what_a_bundle_does_not_say_is_an_error_that_names_it():
    released = Bundle.open(ROOT / "tests/released/0.1.0/fb-palm").manifest.features
    for features, reason in [(FEED, "whether seen holds the events' items"), (released, "events")]:
        with pytest.raises(InvalidRequest, match=f"can't be scored from stored events: .*{reason}.*--history-action"):
            RequestParser(features, Limits())({"user_key": 1, "candidates": {}})


def test_a_history_of_categories_is_not_taken_for_one_of_items():
    history = SHOP.histories[0].model_dump()
    history["features"] = history["features"][1:]
    features = changed(SHOP, histories=[history], attention=[SHOP.attention[0].model_dump() | {"query": ["cate_id"]}])
    assert in_words(features).startswith("It can't be scored by user_key")
    assert "hist_cate_id has the cate_id" in in_words(changed(features, recall=Recall(item="item_id")))


@pytest.mark.parametrize(
    ("action", "user_id", "message"),
    [
        ({"nothing": "clicked"}, None, "names 'nothing': expected one of hist_item_id, hist_cate_id"),
        ({"hist_item_id": "a", "hist_cate_id": "b"}, None, "two actions"),
        ("click", None, "expected clicked for 'click'"),
        ("clicked+", None, "no action"),
        (None, "price", "--user-id is 'price'"),
    ],
)
def test_an_export_refuses_what_cannot_be_true_of_the_model(action, user_id, message):
    with pytest.raises(ExportError, match=message):
        recall_of(SHOP, action, user_id, None)


def test_several_histories_need_their_action_at_export(case_bundle, tmp_path, capsys):
    case = "torch-rechub/tutorial_dice"
    assert "several histories" in in_words(Bundle.open(case_bundle(case)).manifest.features)
    checkpoint = case_checkpoints(case)[0]
    options = ["--config", checkpoint.with_name("model.json"), "--unverified", "--history-action", "liked"]
    main(list(map(str, ["export", checkpoint, *options, "--out", tmp_path / "bundle"])))
    assert "hist_item_id has the item of liked events" in capsys.readouterr().out

    model = Model(Bundle.open(tmp_path / "bundle"))
    line = next(
        each for each in case_lines(case) if len(each["request"].get("history", {}).get("hist_item_id", ())) > 2
    )
    items, categories = line["request"]["history"].values()
    past = past_of(clicks(items, "liked", target_cate_id=categories))
    assert model.predict(by_user(line["request"]), past)["scores"] == pytest.approx(line["scores"], abs=1e-5)
