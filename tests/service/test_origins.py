"""What /explain says the model saw, and where each value came from."""

import pytest

from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.client import Client
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.scoring import origins
from dinserve.scoring.model import Model
from dinserve.updates import Updater
from tests.cases import SYNTHETIC_CASES, case_lines
from tests.explained import as_sent, values_of
from tests.models import as_rows, assert_close, attributes_of, by_ids, shop_request
from tests.own_graphs import feed_request
from tests.servers import wait_for
from tests.service.events.test_requests_by_user import by_user, clicks, past_of

OWN_ROW = {"embedding": {"from": "model"}}
NULL, UNKNOWN, UNAVAILABLE = ({"from": "stand_in", "reason": each} for each in ("null", "unknown", "unavailable"))


class Updated(Source):
    def __init__(self, bundle):
        super().__init__(bundle)
        self._overlay = Overlay(bundle.manifest.features)

    overlay = property(lambda self: self._overlay)


@pytest.fixture
def model(stocked_shop):
    return Model(stocked_shop.bundle, source=Updated(stocked_shop.bundle))


def column(values, name):
    return [row[name] for row in values["candidates"]]


def test_a_value_comes_from_the_request_the_catalogue_or_a_stand_in(model):
    request = by_ids([45, 22, 4500, 90210, None])
    request["candidates"] |= {"price": [9.5, None, None, None, None], "brand": [2**70, "new", None, None, None]}
    request["user"]["place"] = [0.5, None]
    values = values_of(model, request)
    assert column(values, "price") == [
        {"value": 9.5, "from": "request"},
        {"value": pytest.approx(22 / 4000), "from": "catalogue"},
        *[{"value": 0.25} | each for each in (UNKNOWN, UNKNOWN, NULL)],
    ]
    assert [each["embedding"] for each in column(values, "item_id")] == [{"from": "model"}] * 3 + [UNKNOWN, NULL]
    assert column(values, "brand")[:2] == [
        {"value": 2**70, "from": "request"} | OWN_ROW,
        {"value": "new", "from": "request", "embedding": UNKNOWN},
    ]
    assert column(values, "tags")[0] == {"value": [17, 3], "from": "catalogue", "embedding": [{"from": "model"}] * 2}
    assert values["user"]["place"] == {"value": [0.5, 0], "from": "request", "reason": "null"}
    assert values["history"]["hist_cate_id"] == [{"value": each, "from": "catalogue"} | OWN_ROW for each in (17, 19)]
    assert_close(model.predict(as_sent(values, model.features))["scores"], model.predict(request)["scores"])


@pytest.mark.parametrize("case", SYNTHETIC_CASES)
def test_the_values_that_are_shown_give_the_same_scores_when_they_are_sent(case_bundle, case):
    model = Model(Bundle.open(case_bundle(case)))
    for line in case_lines(case)[:8]:
        values = values_of(model, request := line["request"])
        assert all(
            row.keys() | values["user"].keys() == {each.name for each in model.features.inputs}
            for row in values["candidates"]
        )
        assert_close(
            model.predict(request | as_sent(values, model.features))["scores"], model.predict(request)["scores"]
        )


def test_a_feature_is_shown_on_the_side_that_it_was_sent_however_many_candidates_there_are(model):
    for items in ([1], [1, 2]):
        values = values_of(model, as_rows(by_ids(items)))
        assert list(values["user"]) == ["user_id", "site", "place"]
        assert [list(row) for row in values["candidates"]] == [["item_id", *attributes_of(1)]] * len(items)
    assert values_of(model, {"candidates": []}) == {"user": {}, "history": {}, "candidates": []}


def test_each_attribute_and_row_has_the_number_of_its_own_last_update(model):
    updates = [
        {"items": {"4": {"price": 4.0}}},  # As a compacted log gives it
        {"items": {"1": {"price": 7.0, "cate_id": 3}, "2": None, "37": {"cate_id": 5}}},
        {"items": {"1": {"price": 8.0}, "3": {"price": None}}},
        {"rows": {"item_id": {"1": [0.5] * 16, "3": None}}},
    ]
    for number, update in enumerate(updates):
        model.source.overlay.apply(update, number)
    values = values_of(model, by_ids([1, 2, 3, 4], [37, 1]))
    assert column(values, "price") == [
        {"value": 8.0, "from": "update", "update": 2},
        {"value": 0.25, "update": 1} | UNKNOWN,
        {"value": 0.25, "update": 2} | NULL,
        {"value": 4.0, "from": "update", "update": None},
    ]
    first = values["candidates"][0]
    assert (first["cate_id"]["update"], first["brand"]["from"]) == (1, "catalogue")
    assert first["item_id"]["embedding"] == {"from": "update", "update": 3}
    assert values["history"]["hist_item_id"][1]["embedding"] == {"from": "update", "update": 3}
    assert values["candidates"][2]["item_id"]["embedding"] == UNKNOWN | {"update": 3}
    assert values["history"]["hist_cate_id"][0] == {"value": 5, "from": "update", "update": 1} | OWN_ROW


def test_a_request_in_parts_is_explained_as_a_whole_one_is_up_to_the_limit(model, monkeypatch):
    request = by_ids(range(3000, 7000))
    request["candidates"]["price"] = [None if each % 3 else each for each in range(4000)]
    model.source.overlay.apply({"items": {"6999": {"cate_id": 1}}}, 5)
    taken, take = [], model.divider.take
    monkeypatch.setattr(model.divider, "take", lambda *arguments: taken.append(1) or take(*arguments))
    whole = values_of(model, request)
    assert values_of(model, request, paced=True) == whole and len(taken) > 1
    assert whole["candidates"][-1]["cate_id"]["update"] == 5
    monkeypatch.setattr(origins, "MAX_BYTES", 10_000)
    cut = values_of(model, request, paced=True)["candidates"]
    assert 10 < (shown := cut.index(None)) < 30 and cut == whole["candidates"][:shown] + [None] * (4000 - shown)


def test_an_event_describes_only_an_item_that_the_catalogue_lacks(model):
    past = past_of(clicks([37, 4600, 4700], cate_id=[1, 6, None]))
    history = values_of(model, by_user(by_ids([1])), past)["history"]
    assert [(each["value"], each["from"]) for each in history["hist_cate_id"]] == [
        (17, "catalogue"), (6, "events"), (None, "stand_in")
    ]  # fmt: skip
    assert {each["from"] for each in history["hist_item_id"]} == {"events"}


def test_a_model_with_its_own_graph_shows_its_derived_inputs_and_its_historys_numbers(feed):
    values = values_of(Model(feed.bundle), feed_request(dwell=[1.0, None, 0.0, 3.5]))
    assert values["user"]["likes_count"] == {"value": 1, "from": "derived"}
    assert values["history"]["dwell"][:2] == [{"value": 1, "from": "request"}, {"value": 0} | NULL]


def test_a_thin_server_with_updates_events_and_keys(stocked_shop, redis_server, serve, tmp_path):
    redis, log = ["--redis-url", redis_server.url], tmp_path / "updates.sqlite"
    main(
        list(map(str, ["publish", stocked_shop.bundle.path, *redis, "--thin", tmp_path / "thin", "--update-log", log]))
    )
    updater = Updater(stocked_shop.bundle.path, redis_server.url, update_log=log)
    updater.update(items={45: {"price": 3.0}})
    number = updater.update(rows={"item_id": {22: [0.1] * 16}})
    options = ["--redis-timeout-ms", 2000, "--unavailable-rows", "zeros", "--events", tmp_path / "events.db"]
    options += [
        "--api-keys",
        "scorer",
        "--admin-key",
        "admin",
        "--workers",
        1,
        "--max-candidates",
        2,
        "--cache-rows",
        0,
    ]
    server, user = serve(tmp_path / "thin", *redis, *options), shop_request()["user"]
    admin, scorer = (Client(server.url, api_key=key, deadline=30, trust_env=False) for key in ("admin", "scorer"))
    with admin, scorer:
        server.client.post("/events", json={"events": clicks([37])}, headers={"X-API-Key": "admin"}).raise_for_status()
        shown, withheld = (
            each.explain({"item_id": [45, 1, 22]}, user=user, user_key="ann").values for each in (admin, scorer)
        )
        assert shown.candidates[0]["price"] == {"value": 3.0, "from": "update", "update": number - 1}
        assert shown.candidates[2]["item_id"]["embedding"] == {"from": "update", "update": number}
        assert shown.history["hist_item_id"] == [{"value": 37, "from": "events"} | OWN_ROW]
        assert withheld.history == {"hist_item_id": None, "hist_cate_id": None}
        assert withheld.candidates == shown.candidates and scorer.predict({"item_id": [1]}, user=user).values is None

        schema = server.client.get("/openapi.json", headers={"X-API-Key": "admin"}).json()["paths"]["/explain"]
        assert "stand_in" in str(schema) and "$defs" not in str(schema["post"]["responses"])

        redis_server.kill()
        wait_for(lambda: "stale:updates" in scorer.predict({"item_id": [1]}, user=user).degraded)
        (lost,) = scorer.explain({"item_id": [3333]}, user=user).values.candidates
        assert lost["price"] == {"value": 0.25} | UNAVAILABLE and lost["item_id"]["embedding"] == UNAVAILABLE
