"""Large requests are read, looked up and answered in steps. That must change nothing but when the work is done."""

import asyncio
import itertools
import json
import sys
import time

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from dinserve.api.protocols.native import Native
from dinserve.bundle.reader import Bundle
from dinserve.errors import Abandoned, DeadlinePassed, InvalidRequest, Overloaded
from dinserve.json_lines import reply_to_json
from dinserve.options import Limits
from dinserve.request import json_text, pacing
from dinserve.request.json_text import check_text, parse_whole, parsed_in_pieces
from dinserve.request.pacing import Pacer, pause, without_waiting
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.runtime.service import Service
from dinserve.runtime.waiting_client import Caller
from dinserve.scoring import parts
from dinserve.scoring.model import Model, run_here
from dinserve.scoring.sampling import RequestSampler
from dinserve.settings import Settings
from loadtest.drills.holding import hold_of
from loadtest.drills.large_bodies import cases, export_every_kind
from tests.models import SHOP, as_rows, assert_close, by_ids, shop_request
from tests.servers import DINSERVE, running

_TEXTS = st.text('ab",:[]{}\\é', max_size=3)
_VALUES = st.recursive(
    _TEXTS | st.integers(-9, 300) | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(_TEXTS, inner, max_size=4),
    max_leaves=15,
)


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory):
    return export_every_kind(tmp_path_factory.mktemp("every") / "bundle")


@pytest.fixture(scope="module")
def server(every_kind):
    with running([*DINSERVE, "serve", every_kind.path, "--deadline-ms", 120_000]) as started:
        yield started


@pytest.fixture
def tiny_steps(monkeypatch):
    monkeypatch.setattr(json_text, "_PIECE_BYTES", 5)
    monkeypatch.setattr(parts, "STEP_VALUES", 1)
    monkeypatch.setattr(parts, "_LEFT_WHOLE", 1)
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", 0)


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except InvalidRequest as error:
        return error.code, str(error)


async def in_steps(model, body):
    async def run(engine, assembled):
        return run_here(engine, assembled)

    Pacer(2**23).begin(time.monotonic() + 600, bool)
    async with parsed_in_pieces(body, from_json, model.limits) as parsed:
        request = await model.parse.read_large(parsed)
    return await model.answer(request, run)


def assert_same_reply(reply, expected):
    reply, expected = (json.loads(reply_to_json(each)) for each in (reply, expected))
    assert_close(reply.pop("scores"), expected.pop("scores"), 1e-6)
    for ids in (*reply.get("unknown", {}).values(), *expected.get("unknown", {}).values()):
        ids.sort(key=str)
    assert reply == expected


@settings(max_examples=300)
@given(_VALUES, st.integers(1, 12), st.sampled_from([orjson.loads, from_json]), st.data())
def test_text_in_pieces_parses_or_fails_as_it_does_whole(value, size, loads, data):
    text = json.dumps(value, indent=data.draw(st.sampled_from([None, 1]))).encode()
    at, slip = (
        data.draw(st.integers(0, len(text))),
        data.draw(st.sampled_from([b",", b"]", b"}", b'"', b'"a":1,', b""])),
    )

    async def in_pieces(text):
        async with parsed_in_pieces(text, loads, Limits()) as parsed:
            return json.dumps(parsed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_PIECE_BYTES", size)
        for each in filter(None, (text, text[:at] + slip + text[at:], text[:at] + slip + text[at + 1 :])):
            whole = outcome(lambda each=each: json.dumps(parse_whole(each, loads)))
            pieced = outcome(lambda each=each: without_waiting(in_pieces(each)))
            assert pieced == whole or isinstance(pieced, tuple) == isinstance(whole, tuple) is True


@pytest.mark.parametrize("text", [b"[      ,1]", b'{      ,"a":1}', b"[1,2,3,4,5,]", b'{"a":[1,2,3,4],"b":1,"a":2}'])
def test_a_fault_that_spans_two_pieces_is_found(tiny_steps, text):
    with pytest.raises(InvalidRequest):
        without_waiting(parsed_in_pieces(text, orjson.loads, Limits()).__aenter__())


def test_an_integer_of_over_100_digits_is_refused_wherever_it_stands():
    for margin in range(0, 210, 7):
        check_text(b" " * margin + b'[-%b, "%b", 0.%b]' % (b"7" * 100, b"7" * 300, b"7" * 300))
        with pytest.raises(InvalidRequest, match="has 101 digits; expected at most 100, and a longer id as text"):
            check_text(b" " * margin + b"7" * 101)


def test_odd_and_bad_requests_get_the_same_reply_in_steps(stocked_shop, tiny_steps):
    model, many = Model(stocked_shop.bundle), RequestSampler(SHOP).request(9, 3)
    gaps = as_rows(shop_request(item_id=[45, 4500, 4600], price=[0.1, None, 0.3]))
    del gaps["candidates"][2]["price"], gaps["candidates"][0]["tags"]
    changes = [
        {"item_id": [-1, 4500, "-1"], "brand": ["new", None, "new"], "hist_item_id": [4500, -7, 3]},
        {"tags": [[], None, [None, 99]], "place": None, "price": None},
        {"hist_item_id": [7, 0, 0]},
        {"price": [0.1, 0.2, "cheap"]},
        {"price": [0.1, 0.2]},
        {"price": 0.1},
        {"tags": [[1], [2], [1, 2, 3, 4]]},
        {"tags": [[1], [2], [1, 2, True]]},
        {"user_id": ...},
        {"hist_cate_id": [1, 2, {}]},
    ]
    requests = [many, as_rows(many), gaps, by_ids([5, 4500, 6, 7, None]), *(shop_request(**each) for each in changes)]
    requests += [as_rows(shop_request(price=[1, 2, "3"])), many | {"bids": list(range(9)), "top_k": 0, "other": 1}]
    requests += [
        many | {"candidates": each} for each in (3, [], {}, [{}, {}, {}, 4], {"a": [1, 2, 3], "item_id": None})
    ]
    for body in map(orjson.dumps, requests):
        whole, stepped = outcome(model.predict, body), outcome(lambda body=body: asyncio.run(in_steps(model, body))[0])
        if isinstance(whole, tuple):
            assert stepped == whole
        else:
            assert_same_reply(stepped, whole)


@pytest.mark.parametrize("case", ["deepctr-torch/relu_first_length", "deepctr/softmax_weighted_bn"])
def test_parts_make_the_jobs_and_the_counts_of_the_whole(case_bundle, tiny_steps, case):
    model = Model(Bundle.open(case_bundle(case)))
    body = orjson.dumps(RequestSampler(model.features).request(200, 2))
    reply, notes, assembled = asyncio.run(in_steps(model, body))
    whole, whole_notes = without_waiting(model.prepare(model.parse(body)))
    assert_same_reply(reply, model.predict(body))
    assert assembled.order is not None and len(assembled.jobs) <= len(whole.jobs)
    assert notes.id_counts == whole_notes.id_counts


def test_a_request_in_parts_sees_the_updates_of_one_moment(stocked_shop, tiny_steps):
    class Updated(Source):
        overlay = Overlay(stocked_shop.bundle.manifest.features)

    def update(number):
        items = {str(item): {"price": number / 10} for item in range(1, 5 * number)}
        Updated.overlay.apply({"items": items, "rows": {"item_id": dict.fromkeys(items, [number] * 16)}}, number)

    async def while_updates_come():
        request, numbers = model.parse(body), itertools.count(2)
        Pacer(2**23).begin(time.monotonic() + 600, bool)
        asyncio.get_running_loop().call_soon(lambda: [update(next(numbers)) for _ in range(3)])
        assembled, notes = await model.prepare(request)
        return model.reply(request, assembled, notes, run_here(model.engine, assembled)), notes.last_update

    model, body = Model(stocked_shop.bundle, source=Updated(stocked_shop.bundle)), orjson.dumps(by_ids(range(1, 20)))
    update(1)
    before = model.predict(body)
    reply, last_update = asyncio.run(while_updates_come())
    assert_same_reply(reply, before)
    assert (last_update, Updated.overlay.last_update) == (1, 4)
    assert abs(model.predict(body)["scores"] - before["scores"]).min() > 0


def test_long_work_takes_turns_and_stops_when_nobody_waits(tiny_steps):
    async def work(name, pacer, seconds=600, has_left=bool):
        pacer.begin(time.monotonic() + seconds, has_left)
        for _ in range(3):
            await pause()
            steps.append(name)

    async def count_turns():
        while True:
            steps.append("|")
            await asyncio.sleep(0)

    async def main():
        pacer, turns = Pacer(1), asyncio.create_task(count_turns())
        doomed = work("late", pacer, seconds=-1), work("gone", pacer, has_left=lambda: True)
        results = await asyncio.gather(work("a", pacer), work("b", pacer), *doomed, return_exceptions=True)
        turns.cancel()
        return list(map(type, results[2:]))

    steps = []
    assert asyncio.run(main()) == [DeadlinePassed, Abandoned]
    assert [each for each in "".join(steps).split("|") if each] == list("ababab")


def test_a_requests_deadline_ends_with_it(stocked_shop, tiny_steps, tmp_path):
    async def main():
        service = Service(Settings(bundle=stocked_shop.bundle.path), tmp_path)
        await service.start()
        try:
            caller, body = Caller(time.monotonic() + 600, lambda: bool(left)), orjson.dumps(by_ids(range(1, 9)))
            answer = await Native(service).answer(body, {"path": "/predict"}, caller, [])
            left.append(True)
            return len(json.loads(answer.content)["scores"]), await pause()
        finally:
            await service.stop()

    left = []
    assert asyncio.run(main()) == (8, False)


def test_large_bodies_are_read_one_at_a_time_and_too_many_are_refused():
    async def read(pacer):
        pacer.begin(time.monotonic() + 600, bool)
        async with pacer.reading(100):
            events.append("in")
            await asyncio.sleep(0)
            events.append("out")

    async def main():
        pacer = Pacer(100)
        return await asyncio.gather(*(read(pacer) for _ in range(40)), return_exceptions=True)

    events = []
    assert list(map(type, asyncio.run(main()))) == [type(None)] * 33 + [Overloaded] * 7
    assert events == ["in", "out"] * 33


def test_what_has_no_honest_use_is_refused_by_name(server):
    def error(**user):
        body = {"user": {"clicks": {}} | user, "candidates": {"item_id": [1]}}
        return server.client.post("/predict", content=json.dumps(body)).json().get("error", {}).get("message")

    def keys(count):
        return dict.fromkeys(map(hex, range(count)), 1)

    assert error(brand=10**100 - 1, site="7" * 1024, cate_id="7" * 100, clicks=keys(100_000), **keys(10_000)) is None
    assert "has 101 digits" in error(brand=10**100)
    assert error(cate_id="7" * 101).startswith("user.cate_id: expected an integer")
    assert error(**keys(10_001)) == "user: has more than 10000 features that the model doesn't use"
    assert error(other=keys(110_000)) == "body: an object has more than 100000 keys"
    assert len(error(clicks={"k" * 300_000: 1})) < 2000


def test_a_reply_lists_at_most_100_000_unknown_ids_of_a_feature(server):
    tags = [list(range(10**6 + start, 10**6 + start + 400)) for start in range(0, 104_000, 400)]
    body = {"user": {"clicks": {}}, "candidates": {"item_id": [1] * len(tags), "tags": tags}}
    assert server.client.post("/predict", json=body).json()["unknown"] == {"tags": list(range(10**6, 10**6 + 100_000))}


@pytest.mark.skipif(sys.platform != "linux", reason="as the other drills")
def test_the_drills_bodies_get_the_replies_that_they_would_whole(server, every_kind):
    """The drill's short form. The four forms of the same padded rows must agree with /predict."""
    model, padded = Model(every_kind), {}
    for case in cases(share=0.05):
        status, content, *_ = hold_of(server, case)
        assert status == case.status, (case.name, content[:300])
        reply = json.loads(content)
        if status != 200:
            assert "error" in reply
        elif case.path in ("/predict", "/explain"):
            reply.pop("attention", None)
            reply.pop("values", None)
            assert_same_reply(reply, model.predict(case.body))
        else:
            if (kind := case.name.partition(",")[0]) not in padded:
                padded[kind] = [model.predict(_alone(row))["scores"][0] for row in _rows_of(case.body)]
            scores = reply["outputs"][0]["data"] if "model_name" in reply else sum(*reply.values(), [])
            assert_close(scores[::7], padded[kind], 1e-6)


def _rows_of(body):
    inputs = json.loads(body)["inputs"]
    return [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)][::7]


def _alone(row):
    own = {name: [each] for name, each in row.items() if not name.startswith("hist") and not name.endswith("length")}
    return {
        "history": {"hist_item_id": row["hist_item_id"]},
        "candidates": own | {"clicks": [json.loads(row["clicks"])]},
    }
