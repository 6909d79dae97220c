"""What a trained model makes of requests that are unlike its log, and of those that are like it."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest

from dinexport.training.data.designing import prepare
from dinexport.training.data.raw_rows import raw_request
from dinserve.bundle.features import DenseFeature, Features, Scaling, Seen
from dinserve.bundle.reader import Bundle
from dinserve.cli import main
from dinserve.errors import InvalidRequest
from dinserve.options import Limits
from dinserve.request.parsing import RequestParser
from dinserve.scoring.model import Model, without_waiting
from dinserve.scoring.oddities import range_checks
from dinserve.scoring.reply_notes import Notes
from tests.model_export.training.logs import DAY, FIRST_DAY, as_toml, clicks, config_of, impressions, write
from tests.models import assert_close, explanation

NOW = FIRST_DAY + 6 * DAY
RELEASED = Path(__file__).parents[2] / "released" / "0.1.0"
SETTINGS = {
    "model": "gla",
    "items": {"file": "items.csv"},
    "events": [{"file": "earlier.csv"}],
    "features": {
        "category": "id",
        "price": "number",
        "age": "buckets",
        "tags": {"kind": "ids", "separator": "^", "max_length": 2, "pooling": "max"},
        "seconds": {"kind": "buckets", "history_only": True},
    },
    "hits": {"liked": {"key": "category"}, "bought": {"key": "item", "gives": "value"}},
    "history": {"max_length": 5, "cross_max_length": 7, "time_aware": True},
    "network": {"convolutions": [2]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Times are whole half days, so that most entries tie. Earlier events have no `seconds`, and category 0 is real."""
    folder, (log, draw) = tmp_path_factory.mktemp("odd"), impressions(900, 25, 12)
    log |= {"time": log["time"] // (DAY // 2) * (DAY // 2), "item": log["item"] + 1, "age": 20 + log["user"]}
    log |= {"click": clicks(draw, log["item"] % 4 - 1.5), "seconds": draw.integers(90, size=900)}
    items = {"item": range(1, 3001), "category": np.arange(3000) % 40, "price": draw.uniform(5, 60, 3000).round(2)}
    earlier = {"user": np.arange(2500) % 25, "item": range(1, 2501), "time": [FIRST_DAY - DAY] * 2500}
    write(folder, log=log, items=items | {"tags": ["a^b^c", "b", None] * 1000}, earlier=earlier)
    (folder / "config.toml").write_text(as_toml(SETTINGS))
    main(["train", str(folder / "config.toml"), "--out", str(folder / "run")])
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Model(Bundle.open(folder / "run" / "bundle"))


def request(**changes):
    """Every history is longer than the model keeps, and has ties where it is cut."""
    times, items = [NOW - DAY * each for each in (5, 4, 4, 4, 4, 3, 2, 2, 1)], [3, 9, 10, 11, 10, 5, 12, 4, 8]
    entries = {"item": items, "seconds": [None, 5, 80, 7, None, 9, 3, 40, 2], "time": times}
    history = {f"{name}_{key}": each for name in ("hist", "skipped") for key, each in entries.items()}
    history |= {"cross_category": [each - 1 for each in items], "cross_action": ["clicked"] * 9}
    history |= {"cross_seconds": entries["seconds"], "cross_time": times}
    body = {
        "user": {"age": 30, "liked": {"1": 2, "39": 1}, "bought": {"2": 1}},
        "history": history,
        "candidates": {"item": [2, 3, 4], "price": [6, 30, 70], "tags": [["a"], ["b"], ["a", "b"]]},
        "now": NOW,
    }
    for name, value in changes.items():
        next((each for each in body.values() if isinstance(each, dict) and name in each), body)[name] = value
    return body


def notes(reply):
    return {key: reply[key] for key in reply.keys() - {"scores", "model_version"}}


def reordered(body, order):
    return body | {"history": {name: [each[at] for at in order] for name, each in body["history"].items()}}


def test_ordinary_requests_and_the_logs_own_rows_get_no_notes(folder, model):
    assert notes(model.predict(request())) == {}
    dataset = prepare(config := config_of(**SETTINGS), folder)
    own = [raw_request(config, dataset, row) for row in np.concatenate(dataset.splits)[::3]]
    assert sum(None in each["history"]["hist_seconds"] for each in own) > 30
    for body in own:
        assert "degraded" not in (reply := model.predict(json.dumps(body).encode()))
        assert not reply.get("unknown", {}).keys() & {"liked", "bought"}


def test_a_null_that_training_never_had_is_still_listed(model):
    reply = model.predict(request(age=None, skipped_seconds=[None] * 9))
    assert notes(reply) == {"degraded": {"null:age": [0, 1, 2], "null:skipped_seconds": [0, 1, 2]}}


def test_a_count_of_0_is_a_miss_and_a_negative_one_is_refused(model):
    missed = model.predict(request(liked={}, bought={}))
    zeros = model.predict(request(liked={"1": 0}, bought={"2": 0}))
    assert zeros["scores"].tolist() == missed["scores"].tolist() and not notes(zeros)
    assert model.predict(request(liked={"1": 1}, bought={}))["scores"][0] != missed["scores"][0]
    with pytest.raises(InvalidRequest, match=r"user\.liked\.1: expected a count of 0 or more"):
        model.predict(request(liked={"1": -1}))


def test_a_history_scores_the_same_in_any_order_and_is_explained_in_the_order_sent(model):
    def weights(body):
        assembled, _ = without_waiting(model.prepare(parsed := model.parse(body)))
        assembled.jobs = list(map(model.engine.encode, assembled.jobs))
        return np.stack([unit["weights"] for unit in explanation(model, parsed, assembled).values()])

    expected, in_order = model.predict(request()), weights(request())
    assert not in_order[..., 0].any() and in_order[..., -1].all()
    for order in [range(8, -1, -1), *(random.Random(seed).sample(range(9), 9) for seed in range(20))]:
        reply = model.predict(reordered(request(), order))
        assert reply["scores"].tolist() == expected["scores"].tolist() and not notes(reply)
        assert np.array_equal(weights(reordered(request(), order)), in_order[..., order])


def test_the_trainer_settles_ties_as_the_server_does(folder, model):
    for record in map(json.loads, (folder / "run" / "test_sample.jsonl").read_text().splitlines()):
        body = record["request"]
        body["history"] = {name: each[::-1] for name, each in body["history"].items()}
        assert_close(model.predict(body)["scores"], record["scores"])


EVERYONE = [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "degraded"),
    [
        ({"price": [600, 30, 7000]}, {"out_of_range:price": [0, 2]}),
        ({"price": [6, -1, None]}, {"out_of_range:price": [1]}),
        ({"age": 1997}, {"out_of_range:age": EVERYONE}),
        ({"hist_seconds": [None, 5000] * 4 + [1]}, {"out_of_range:hist_seconds": EVERYONE}),
        ({"liked": {"1": 10_000}}, {"out_of_range:liked": EVERYONE}),
        ({"bought": {"2": 0.25}}, {"out_of_range:bought": EVERYONE}),
        ({"hist_time": [0] * 9}, {"out_of_range:hist_time": EVERYONE}),
        ({"hist_time": [NOW] * 8 + [0]}, {"out_of_range:hist_time": EVERYONE}),
        ({"hist_time": [20260105] * 9}, {"out_of_range:hist_time": EVERYONE}),
        ({"hist_time": [NOW - 3000 * DAY] * 9}, {"out_of_range:hist_time": EVERYONE}),
        ({"hist_time": [NOW] * 8 + [None]}, {"null:hist_time": EVERYONE}),
        ({"hist_time": [NOW + DAY] + [NOW] * 8}, {"future:hist_time": EVERYONE}),
    ],
)
def test_what_is_unlike_the_log_is_listed(model, changes, degraded):
    assert notes(model.predict(request(**changes))) == {"degraded": degraded}


def test_hit_keys_that_the_model_cant_know_are_listed(model):
    assert model.features.seen.maps["liked"].keys and not model.features.seen.maps["bought"].keys
    reply = model.predict(request(liked={"39.0": 1, "1": 1, "77": 2}, bought={"2": 1, "item 2": 1}))
    assert notes(reply) == {"unknown": {"liked": ["39.0", "77"], "bought": ["item 2"]}}


@pytest.mark.parametrize("filler", [0, "0", ""])
def test_a_history_padded_with_what_is_no_id_is_refused(model, filler):
    with pytest.raises(InvalidRequest, match=r"history\.hist_item: padded on the right with 7 of"):
        model.predict(request(hist_item=[7, 11] + [filler] * 7))


def test_a_run_of_a_real_0_is_flagged_once_it_is_longer_than_any_in_the_log(model):
    longest = model.features.seen.filler_runs["cross"]
    for zeros, expected in [(longest, {}), (longest + 1, {"degraded": {"padded:cross_category": EVERYONE}})]:
        others = {"cross_seconds": [1], "cross_action": ["clicked"]}
        body = request(**{name: each * (zeros + 1) for name, each in others.items()}, cross_category=[4] + [0] * zeros)
        body["history"]["cross_time"] = list(range(NOW - zeros - 1, NOW))
        assert notes(model.predict(body)) == expected


def test_lists_are_split_and_cut_as_in_training(model):
    assert model.features.separators == {"tags": "^"}
    long, cut = (model.predict(request(tags=[each] * 3)) for each in (["b", "b", "a"], ["b", "b"]))
    assert long["scores"].tolist() == cut["scores"].tolist()


def test_a_bundle_with_no_record_of_its_log_notes_what_it_can():
    model = Model(Bundle.open(RELEASED / "fb-palm"))
    body = json.loads((RELEASED / "fb-palm.jsonl").read_text().splitlines()[0])["request"]
    times = body["history"]["hist_time"]
    body["history"] = {name: each * 2 for name, each in body["history"].items()}
    body["history"] |= {"hist_time": sorted(times[:1] * 13 + times + times[-1:] * 13)}
    backwards = body | {"history": {name: each[::-1] for name, each in body["history"].items() if "hist" in name}}
    backwards["history"] = body["history"] | backwards["history"]
    assert model.predict(backwards)["scores"] == model.predict(body)["scores"]

    odd = copy.deepcopy(body)
    odd["user"] |= {"liked": {"2.0": 1}, "price": 1e6}
    odd["history"]["hist_time"] = [0] * 52
    assert notes(model.predict(odd)) == {
        "unknown": {"liked": ["2.0"]},
        "degraded": {"out_of_range:price": [0], "out_of_range:hist_time": [0]},
    }


@pytest.mark.parametrize(
    ("clip", "seen", "listed"),
    [(None, (), []), ((0, 1), (), [2]), (None, ((0, 10), (0, 100)), [2]), ((0, 1), ((0, 10), (0, 100)), [1, 2])],
)
def test_each_column_has_its_range_from_a_record_or_from_a_clip(clip, seen, listed):
    size = DenseFeature(name="size", width=2, scaling=Scaling(divide=(10, 100), clip=clip))
    features = Features(tables={}, inputs=[size], seen=Seen(ranges={"size": seen} if seen else {}))
    parsed = RequestParser(features, Limits())({"candidates": {"size": [[10, 100], [1, 120], [90, None], None]}})
    made = Notes(features, parsed)
    for check in range_checks(features):
        check.note(parsed, made)
    assert made.degraded.get("out_of_range:size", []) == listed
