"""The /predict contract, row by row as docs/api.md has it."""

import copy
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dinexport.export.writing import write_bundle
from dinserve.errors import InvalidRequest
from dinserve.kernels.json_scans import may_repeat_a_key
from dinserve.request.json_text import check_text
from dinserve.scoring.sampling import RequestSampler
from tests.models import BRANDS, SHOP, as_rows, assert_close, shop_model, shop_request
from tests.servers import DINSERVE, running, wait_for


@pytest.fixture(scope="module")
def client(shop):
    with running([*DINSERVE, "serve", shop.bundle.path]) as server:
        yield server.client


@pytest.fixture
def predict(client):
    def post(request):
        reply = client.post("/predict", content=json.dumps(request))
        assert reply.status_code == 200, reply.text
        return reply.json()

    return post


@pytest.fixture
def refusal(client):
    def post(request, status=422, **options):
        reply = client.post(
            "/predict", content=json.dumps(request) if isinstance(request, dict) else request, **options
        )
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        assert set(reply.json()) == {"error"}
        assert set(error) == {"code", "message", "field"}
        return error

    return post


def with_zeroed(shop, table, row):
    model = copy.deepcopy(shop.torch_model)
    with torch.no_grad():
        model.tables[table][row] = 0
    return shop._replace(torch_model=model)


def test_one_score_per_candidate_in_the_order_sent(shop, predict):
    request = shop_request()
    reply = predict(request)
    assert_close(reply["scores"], shop.torch_scores(request))
    assert len(set(reply["scores"])) == 3
    assert reply == {"scores": reply["scores"], "model_version": shop.bundle.manifest.model_version}
    request["candidates"] = {name: values[::-1] for name, values in request["candidates"].items()}
    assert predict(request)["scores"] == reply["scores"][::-1]


def test_a_feature_may_come_on_either_side(predict):
    request = shop_request(user_id=..., place=..., price=..., tags=...)
    request["candidates"] |= {"user_id": [7] * 3, "place": [[0.5, -1.0]] * 3}
    request["user"] |= {"price": 0.3, "tags": [1, 2]}
    assert predict(request) == predict(shop_request(price=[0.3] * 3, tags=[[1, 2]] * 3))


@pytest.mark.parametrize("form", [dict, as_rows])
def test_a_feature_on_both_sides_is_refused(refusal, form):
    request = shop_request()
    request["user"]["price"] = 0.3
    assert refusal(form(request))["field"] == "user.price"


def test_a_feature_in_the_wrong_section_is_refused_and_not_ignored(refusal):
    request = shop_request()
    request["user"] |= request.pop("history")
    assert "under history" in refusal(request)["message"]
    request = shop_request()
    request["history"]["tags"] = [1, 2, 3]
    assert refusal(request)["field"] == "history.tags"


def test_rows_score_as_columns_do(predict, refusal):
    request = as_rows(shop_request(price=[0.1, None, 0.3], item_id=[1, 2, -3]))
    assert predict(request) == predict(shop_request(price=[0.1, None, 0.3], item_id=[1, 2, -3]))
    del request["candidates"][2]["price"]
    assert refusal(request)["field"] == "candidates[2].price"
    request["candidates"][2]["price"] = "cheap"
    assert refusal(request)["field"] == "candidates[2].price"


def test_a_long_history_keeps_its_newest_entries(shop, predict):
    items, categories = list(range(1, 2101)), [1] * 100 + [2, 3] * 1000
    newest = shop_request(hist_item_id=items[100:], hist_cate_id=categories[100:])
    reply = predict(shop_request(hist_item_id=[-1, *items[1:]], hist_cate_id=categories))
    assert reply == predict(newest)
    assert_close(reply["scores"], shop.torch_scores(newest))


@pytest.mark.parametrize("history", [..., {}, {"hist_item_id": []}, {"hist_item_id": [], "hist_cate_id": []}])
def test_a_new_user(shop, predict, history):
    request = shop_request() | {"history": history}
    reply = predict({name: section for name, section in request.items() if section is not ...})
    assert_close(reply["scores"], shop.torch_scores(shop_request(hist_item_id=[], hist_cate_id=[])))
    assert "degraded" not in reply


@pytest.mark.parametrize("history", [{"hist_itemid": [1], "hist_cateid": [1]}, {"hist_itm": [1], "hist_cate_id": [1]}])
def test_a_misspelt_history_is_not_a_new_user(refusal, history):
    assert refusal(shop_request() | {"history": history})["field"] == "history.hist_item_id"


def test_spellings_of_one_id_score_alike(predict):
    plain = shop_request(item_id=[12, 12, 0], brand=[123] * 3, site=42)
    assert predict(shop_request(item_id=["12", 12.0, "0"], brand=["123", 123.0, 123], site="42")) == predict(plain)


def test_ids_that_look_alike_stay_apart(predict):
    brands = [123, "0123", 2**53, 2**53 + 1, 2**70, "None", str(2**53 + 1)]
    request = shop_request(brand=...)
    request["user"] |= {name: values[0] for name, values in request["candidates"].items()}
    reply = predict(request | {"candidates": {"brand": brands}})
    assert len(set(reply["scores"])) == 6
    assert reply["scores"][3] == reply["scores"][6]
    assert "unknown" not in reply


@pytest.mark.parametrize("bad", [True, 1.5, float(2**53), 1e300, float("nan"), [1], {}, "9" * 2000])
@pytest.mark.parametrize("feature", ["item_id", "brand", "hist_item_id"])
def test_what_is_no_id_is_refused(refusal, feature, bad):
    error = refusal(shop_request(**{feature: [1, bad, 1]}))
    assert error["field"].endswith(f".{feature}[1]")
    assert "expected an integer" in error["message"]


@pytest.mark.parametrize("text", ["shoe", "0123", "", " 1", "+1", "1.0", "1\n", "-0", "1_0", "١"])  # noqa: RUF001
def test_text_is_refused_where_the_model_knows_only_row_numbers(refusal, text):
    assert "row numbers" in refusal(shop_request(user_id=text))["message"]


@pytest.mark.parametrize("unknown", [-1, 5000, 2**32 + 45, 2**63, -(2**63) - 1, 2**64 + 45])
def test_an_unknown_id_scores_as_zeros_and_is_listed(shop, predict, unknown):
    reply = predict(shop_request(item_id=[45, unknown, unknown], hist_item_id=[37, unknown, 4]))
    zeroed = with_zeroed(shop, "item", 777)
    assert_close(reply["scores"], zeroed.torch_scores(shop_request(item_id=[45, 777, 777], hist_item_id=[37, 777, 4])))
    assert reply["unknown"] == {"item_id": [unknown], "hist_item_id": [unknown]}
    assert "degraded" not in reply


def test_an_unknown_id_takes_the_unknown_row_if_there_is_one(shop, predict):
    model = copy.deepcopy(shop.torch_model)
    with torch.no_grad():
        model.tables["brand"][1] = model.tables["brand"][9]
    reply = predict(shop_request(brand=["<new>", 124, "124"]))
    assert_close(reply["scores"], shop._replace(torch_model=model).torch_scores(shop_request(brand=["acme"] * 3)))
    assert [str(each) for each in reply["unknown"]["brand"]] == ["<new>", "124"]


@pytest.mark.parametrize(
    ("nulls", "stand_ins", "degraded"),
    [
        ({"price": [0.1, None, 0.3]}, {"price": [0.1, 0.25, 0.3]}, {"null:price": [1]}),
        ({"price": None}, {"price": [0.25] * 3}, {"null:price": [0, 1, 2]}),
        ({"place": None}, {"place": [0, 0]}, {"null:place": [0, 1, 2]}),
        ({"place": [None, 1]}, {"place": [0, 1]}, {"null:place": [0, 1, 2]}),
        ({"item_id": [None, 2, None]}, {"item_id": [-1, 2, -1]}, {"null:item_id": [0, 2]}),
        ({"brand": [1, None, 1]}, {"brand": [1, "new", 1]}, {"null:brand": [1]}),
        ({"user_id": None}, {"user_id": -1}, {"null:user_id": [0, 1, 2]}),
        ({"tags": [[1], [2], [None, 3]]}, {"tags": [[1], [2], [-1, 3]]}, {"null:tags": [2]}),
        ({"tags": [[1], None, [3]]}, {"tags": [[1], [], [3]]}, {"null:tags": [1], "empty:tags": [1]}),
        ({"hist_cate_id": [1, None, 2]}, {"hist_cate_id": [1, -1, 2]}, {"null:hist_cate_id": [0, 1, 2]}),
        ({"hist_cate_id": None}, {"hist_cate_id": [-1] * 3}, {"null:hist_cate_id": [0, 1, 2]}),
    ],
)
def test_null_takes_a_stand_in_and_is_listed(shop, predict, nulls, stand_ins, degraded):
    reply = predict(shop_request(**nulls))
    assert_close(reply["scores"], shop.torch_scores(shop_request(**stand_ins)))
    assert reply["degraded"] == degraded
    assert None not in sum(reply.get("unknown", {}).values(), [])  # noqa: RUF017


def test_a_null_history_is_a_new_user_and_is_listed(predict):
    new_user = predict(shop_request() | {"history": {}})
    assert predict(shop_request() | {"history": None}) == new_user | {"degraded": {"null:history": [0, 1, 2]}}


def test_an_empty_max_pooled_list_pools_to_zeros_and_is_listed(shop, predict):
    reply = predict(shop_request(tags=[[], [3], [0]]))
    assert_close(reply["scores"], with_zeroed(shop, "tag", 9).torch_scores(shop_request(tags=[[9], [3], [9]])))
    assert reply["degraded"] == {"empty:tags": [0, 2]}


@pytest.mark.parametrize("form", [dict, as_rows])
def test_unused_features_are_ignored_and_listed(predict, form):
    request = shop_request()
    request["user"]["age"] = {"any": ["thing"]}
    request["history"]["hist_shop"] = [1]
    request["candidates"]["colour"] = ["red", None, 1.5]
    reply = predict(form(request))
    assert sorted(reply.pop("ignored")) == ["age", "colour", "hist_shop"]
    assert reply == predict(shop_request())


@pytest.mark.parametrize(
    ("changes", "field", "expected"),
    [
        ({"price": ...}, "price", "under user or candidates"),
        ({"hist_cate_id": ...}, "history.hist_cate_id", "missing"),
        ({"hist_cate_id": [1, 2]}, "history.hist_cate_id", "expected 3 values"),
        ({"hist_cate_id": []}, "history.hist_cate_id", "expected 3 values"),
        ({"price": [0.1]}, "candidates.price", "expected 3 values"),
        ({"price": 0.1}, "candidates.price", "array"),
        ({"price": [0, float("nan"), 0]}, "candidates.price[1]", "finite"),
        ({"price": [0, float("-inf"), 0]}, "candidates.price[1]", "finite"),
        ({"price": [0, 3.5e38, 0]}, "candidates.price[1]", "finite"),
        ({"price": [0, 10**400, 0]}, "candidates.price[1]", "finite"),
        ({"price": [0, "1", 0]}, "candidates.price[1]", "number"),
        ({"price": [0, True, 0]}, "candidates.price[1]", "number"),
        ({"place": [1]}, "user.place", "expected 2 values"),
        ({"place": [1, 2, 3]}, "user.place", "at most 2 values"),
        ({"tags": [[1], [1, 2, 3, 4], [1]]}, "candidates.tags[1]", "at most 3 values"),
    ],
)
def test_a_bad_field_is_named_with_what_was_expected(refusal, changes, field, expected):
    error = refusal(shop_request(**changes))
    assert (error["code"], error["field"]) == ("invalid_request", field)
    assert error["message"].startswith(field)
    assert expected in error["message"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (shop_request() | {"histories": {}}, "histories"),
        ({"user": {}}, "candidates"),
        ({"candidates": 3}, "candidates"),
        ({"candidates": [None]}, "candidates[0]"),
        ({"user": [], "candidates": []}, "user"),
        (b"", "body"),
        (b"[]", "body"),
        (b'{"user": ', "body"),
        (b'{"\xff": 1}', "body"),
        (b'{"user": {"site": "\\ud800"}}', "body"),
        pytest.param(b'{"user": {"x": ' + b"[" * 100_000, "body", id="deep"),
    ],
)
def test_a_malformed_body_is_refused(refusal, body, field):
    assert refusal(body)["field"] == field


@pytest.mark.parametrize(
    ("after", "again", "key"),
    [
        ("{", '"history": {}', "history"),
        ("{", '"hi\\u0073tory" : {}', "history"),
        ('"history": {', '"hist_item_id": [1, 2, 3]', "hist_item_id"),
        ('"user": {', '"site": "a\\":{\\\\"', "site"),
        ('"candidates": [{', '"price": 1', "price"),
    ],
)
def test_a_key_that_comes_twice_is_refused(refusal, after, again, key):
    body = json.dumps(as_rows(shop_request())).replace(after, f"{after}{again}, ", 1)
    assert refusal(body)["message"].startswith(f"{key}: sent twice")


_TEXTS = st.text('ab":{}\\é', max_size=2)
_OBJECTS = st.recursive(
    _TEXTS | st.integers(), lambda inner: st.lists(inner) | st.lists(st.tuples(_TEXTS, inner)).map(tuple), max_leaves=12
)


@given(_OBJECTS)
def test_exactly_the_texts_with_a_repeated_key_are_refused(value):
    repeats = []

    def spelt(value):
        """A tuple holds an object's pairs."""
        if isinstance(value, tuple):
            repeats.append(len(dict(value)) < len(value))
            return "{" + ",".join(f"{spelt(key)}: {spelt(each)}" for key, each in value) + "}"
        return f"[{','.join(map(spelt, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)

    text = spelt(value).encode()
    with pytest.raises(InvalidRequest, match="sent twice") if any(repeats) else nullcontext():
        check_text(text)


def test_ordinary_bodies_are_not_parsed_twice():
    request = RequestSampler(SHOP).request(2000, 50)
    request["user"]["site"] = "https://example.com/{商品}"
    assert not any(may_repeat_a_key(json.dumps(form(request)).encode()) for form in (dict, as_rows))


@pytest.mark.parametrize("items", [[7, 11] + [0] * 48, [0] * 48 + [7, 11], [7, 11, -1, -1], [7] * 1999 + [0]])
def test_a_padded_history_is_flagged_where_its_filler_may_be_an_id(predict, items):
    reply = predict(shop_request(hist_item_id=items, hist_cate_id=[1] * len(items)))
    assert reply["degraded"] == {"padded:hist_item_id": [0, 1, 2]}


@pytest.mark.parametrize("items", [[0], [7, 0], [0, 7, 0], [7, 0, 0, 11]])
def test_an_id_of_0_here_and_there_is_no_padding(predict, items):
    assert "degraded" not in predict(shop_request(hist_item_id=items, hist_cate_id=[0] * len(items)))


def test_a_score_that_overflowed_is_never_sent(tmp_path, serve):
    model = shop_model()
    with torch.no_grad():
        model.head.layers[0].linear.weight[:, SHOP.columns["price"]] *= 20
    client = serve(write_bundle(model, tmp_path, "steep in price", (), {"brands": BRANDS}).path).client
    for price in (3e38, -3e38):
        reply = client.post("/predict", json=shop_request(price=[0.1, price, 0.1]))
        assert (reply.status_code, reply.json()["error"]["field"]) == (422, "candidates[1]")


@pytest.mark.parametrize("candidates", [[], {}, {"item_id": []}, {name: [] for name in shop_request()["candidates"]}])
def test_no_candidates(predict, candidates):
    assert predict(shop_request() | {"candidates": candidates})["scores"] == []


def test_candidates_up_to_the_limit(predict, refusal):
    assert len(predict(RequestSampler(SHOP).request(10_000, 2))["scores"]) == 10_000
    over = RequestSampler(SHOP).request(10_001, 2)
    for error in (refusal(over), refusal(as_rows(over)), refusal({"candidates": {"item_id": [1] * 10_001}})):
        assert "limit of 10000 candidates" in error["message"] and error["code"] == "too_many_candidates"


def test_history_up_to_the_limit(predict, refusal):
    assert len(predict(shop_request(hist_item_id=[1] * 10_000, hist_cate_id=[1] * 10_000))["scores"]) == 3
    over = shop_request(hist_item_id=[1] * 10_001, hist_cate_id=[1] * 10_001)
    assert "limit of 10000 history entries" in refusal(over)["message"]


def test_a_body_up_to_the_limit(client, refusal):
    body = json.dumps(shop_request()).encode().ljust(8 * 2**20)
    assert client.post("/predict", content=body).status_code == 200
    assert "limit of 8388608 bytes" in refusal(body + b" ", 413)["message"]
    assert refusal(iter([body, b" "]), 413)["code"] == "body_too_large"


def test_a_passed_deadline_is_a_504_and_stops_the_work(client, refusal):
    huge = RequestSampler(SHOP).request(10_000, 2000)
    assert refusal(huge, 504, headers={"X-Deadline-Ms": "100"})["code"] == "deadline_passed"
    assert refusal(shop_request(), 504, headers={"X-Deadline-Ms": "0"})["code"] == "deadline_passed"
    assert refusal(shop_request(), headers={"X-Deadline-Ms": "nan"})["field"] == "X-Deadline-Ms"
    assert client.post("/predict", json=shop_request(), headers={"X-Deadline-Ms": "20000"}).status_code == 200


def test_overload_is_a_503_with_retry_after(shop, serve):
    client = serve(shop.bundle.path, "--max-queue-ms", "2").client
    request = RequestSampler(SHOP).request(500, 2000)
    body, expected = json.dumps(request), client.post("/predict", json=request).json()
    with ThreadPoolExecutor(40) as pool:
        replies = list(pool.map(lambda _: client.post("/predict", content=body), range(40)))
    assert {reply.status_code for reply in replies} == {200, 503}
    for reply in replies:
        if reply.status_code == 503:
            assert (reply.headers["Retry-After"], reply.json()["error"]["code"]) == ("1", "overloaded")
        else:
            assert reply.json() == expected
    assert client.post("/predict", content=body).status_code == 200


def test_small_requests_are_answered_while_a_huge_one_runs(client, predict):
    huge = json.dumps(RequestSampler(SHOP).request(10_000, 2000))
    expected = predict(shop_request())

    def answered_during_one():
        with ThreadPoolExecutor(1) as pool:
            running_request = pool.submit(client.post, "/predict", content=huge, headers={"X-Deadline-Ms": "100000"})
            answered = 0
            time.sleep(0.1)
            while not running_request.done():
                assert client.get("/healthz").status_code == 200
                assert predict(shop_request()) == expected
                answered += 1
        assert len(running_request.result().json()["scores"]) == 10_000
        return answered

    # A server that made them wait could never show this. On a busy machine, this process may miss a chance to see it.
    wait_for(lambda: answered_during_one() >= 5)


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/predict", 405), ("POST", "/nowhere", 404)])
def test_other_errors_have_the_same_shape(client, method, path, status):
    reply = client.request(method, path)
    assert (reply.status_code, set(reply.json()["error"])) == (status, {"code", "message", "field"})


def test_openapi_describes_this_models_features(client, predict):
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    body = operation["requestBody"]["content"]["application/json"]
    columns = body["schema"]["properties"]["candidates"]["anyOf"][0]["properties"]
    assert set(columns) == {feature.name for feature in SHOP.inputs}
    assert set(predict(body["example"])) == {"scores", "model_version"}
    assert set(operation["responses"]) == {"200", "401", "404", "413", "422", "503", "504"}
