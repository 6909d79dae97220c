"""A model's own graph on the server's side, against numpy on padded rows."""

import asyncio
import json
import math
import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from pydantic import ValidationError

from dinexport.tables.table_requests import table_requests
from dinserve.bundle.features import Features
from dinserve.bundle.layout import Layout
from dinserve.cli.describe import describe
from dinserve.engines.cost import Step
from dinserve.errors import InvalidRequest
from dinserve.options import Limits
from dinserve.request.pacing import Pacer
from dinserve.request.parsing import RequestParser
from dinserve.rows.overlay import Overlay
from dinserve.rows.row_source import Source
from dinserve.runtime.batching.queue import Task
from dinserve.scoring.model import Model, Preparer, without_waiting
from dinserve.scoring.parts import Divider
from dinserve.scoring.sampling import RequestSampler
from tests.models import SHOP, as_rows, assert_close, explanation, jobs_of, on_cpu, unpadded
from tests.own_graphs import FEED, KEY, feed_request


@pytest.fixture(scope="module")
def served(feed):
    return Model(feed.bundle)


def by_candidate(request, **columns):
    """With the user's features sent for each candidate."""
    count = len(request["candidates"]["item_id"])
    repeated = {name: [value] * count for name, value in request["user"].items()}
    return request | {"user": {}, "candidates": request["candidates"] | repeated | columns}


@pytest.mark.parametrize("attention", ["fused", "onnx"])
def test_requests_of_any_size_are_scored_alone_and_together(feed, attention):
    model, sampler = on_cpu(feed.bundle, attention), RequestSampler(FEED)
    requests = [sampler.request(*size) for size in [(1, 0), (3, 6), (130, 2), (20, 4), (1, 1)]]
    requests += [feed_request(dwell=[0, 0, 0, 0]), feed_request(seen=[*range(1, 10)], dwell=[*range(9)])]
    expected = [feed.scored(each)[0] for each in requests]
    for request, scores in zip(requests, expected, strict=True):
        assert_close(model.predict(request)["scores"], scores)
    jobs = [model.engine.encode(job) for each in requests for job in jobs_of(model, each)]
    assert_close(model.engine.run(jobs), np.concatenate(expected))


def test_a_user_that_every_candidate_repeats_is_one_row(feed, served):
    for request in (by_candidate(feed_request()), as_rows(by_candidate(feed_request()))):
        (job,) = jobs_of(served, request)
        assert len(job.user) == 1
        assert_close(served.predict(request)["scores"], feed.scored(feed_request())[0])


def test_each_distinct_user_has_a_job(feed, served):
    request = by_candidate(feed_request(), user_id=[7, 9, 7], likes=[[1], [1, 2], [1]])
    assert [len(job.inputs) for job in jobs_of(served, request)] == [2, 1]
    assert_close(served.predict(request)["scores"], feed.scored(request)[0])


def test_a_candidates_feature_may_be_sent_as_the_users(feed, served):
    request = feed_request()
    request["user"]["tags"] = request["candidates"].pop("tags")[0]
    assert_close(served.predict(request)["scores"], feed.scored(request)[0])


@pytest.mark.parametrize("slot", [0.5, 2**24 + 1, 1e30, True])
def test_a_whole_number_must_be_exact(served, slot):
    assert len(served.predict(feed_request(slot=[2.0, 0, None]))["scores"]) == 3
    with pytest.raises(InvalidRequest, match=r"slot\[1\].*a whole number from -16777216 to 16777216"):
        served.predict(feed_request(slot=[0, slot, 1]))


@pytest.mark.parametrize(
    ("changes", "degraded"),
    [
        ({"dwell": [1, None, 1, 1]}, {"null:dwell": [0, 1, 2]}),
        ({"tags": [[1], None, [2]]}, {"null:tags": [1]}),
        ({"tags": [[0, 0, 1], [1, 0, 0], [2]]}, {"padded:tags": [1]}),
        ({"likes": [1, 0]}, {"padded:likes": [0, 1, 2]}),
        ({"seen": [0, 0, 4, 8]}, None),
        ({"seen": [4, 8, 0, 0]}, {"padded:seen": [0, 1, 2]}),
    ],
)
def test_a_reply_notes_gaps_and_padding_that_changes_a_score(served, changes, degraded):
    assert served.predict(feed_request(**changes)).get("degraded") == degraded


def test_an_unknown_id_is_zeros_with_row_number_minus_one(served):
    request = feed_request(user_id=50, tags=[[1], [2, 30], []])
    assert served.predict(request)["unknown"] == {"user_id": [50], "tags": [30]}
    (job,) = jobs_of(served, request)
    assert job.user[0, :4].tolist() == [0, 0, 0, -1] and job.inputs[1, 24:29].tolist() == [0, 0, 0, 2, -1]


def test_a_live_update_keeps_a_rows_number(feed):
    class Updated(Source):
        overlay = Overlay(FEED)

    Updated.overlay.apply({"rows": {"seen": {"37": [1] * KEY, "900": [2] * KEY, "4": None}}}, 1)
    (job,) = jobs_of(Preparer(feed.bundle, Updated(feed.bundle)), feed_request(seen=[37, 900, 4, 8]))
    seen = job.user[0, Layout.of(FEED).user["seen"]]
    assert seen[-4:].tolist() == [37, 900, -1, 8] and seen[2 * KEY : 5 * KEY : KEY].tolist() == [1, 2, 0]

    added = [901, 2**40, 2**40 + 1]
    Updated.overlay.apply({"rows": {"seen": {str(each): [2] * KEY for each in added}}}, 2)
    (job,) = jobs_of(Preparer(feed.bundle, Updated(feed.bundle)), feed_request(seen=[*added, 2**40]))
    numbers = job.user[0, Layout.of(FEED).user["seen"]][-4:]
    assert len(set(numbers)) == 3 and numbers[1] == numbers[3] and numbers.min() >= 500


def test_a_server_limits_the_memory_of_a_requests_user_rows(feed):
    wide = FEED.model_copy(update={"histories": (FEED.histories[0].model_copy(update={"max_length": 2000}),)})
    request = RequestSampler(FEED).request(5000, 3)

    async def steps(body):
        Pacer(1).begin(math.inf, bool)
        return Divider(wide).steps(RequestParser(wide, Limits())(body))

    assert len(asyncio.run(steps(by_candidate(request)))) < 5
    with pytest.raises(InvalidRequest, match=r"user_id.*limit of 3049 candidates"):
        asyncio.run(steps(by_candidate(request, user_id=[*range(5000)])))


def test_with_no_unit_differing_users_are_rows_of_one_job_even_in_parts(feed):
    manifest = feed.bundle.manifest.model_copy(update={"features": Features(**FEED.model_dump() | {"graph": {}})})
    preparer = Preparer(replace(feed.bundle, manifest=manifest), Source(feed.bundle))
    request = by_candidate(RequestSampler(FEED).request(4000, 3), user_id=[each % 50 for each in range(4000)])

    async def in_parts():
        Pacer(1).begin(math.inf, bool)
        return (await preparer.prepare(preparer.parse(request)))[0]

    (whole,), assembled = jobs_of(preparer, request), asyncio.run(in_parts())
    assert whole.user[:, 3].tolist() == request["candidates"]["user_id"] and assembled.order.tolist() == [*range(4000)]
    (job,) = assembled.jobs
    assert np.array_equal(job.user, whole.user) and np.array_equal(job.inputs, whole.inputs)


def test_a_fused_unit_is_explained(feed, served):
    parsed = served.parse(request := by_candidate(feed_request(), user_id=[7, 9, 7]))
    assembled, _ = without_waiting(served.prepare(parsed))
    assembled.jobs = list(map(served.engine.encode, assembled.jobs))
    assert_close(explanation(served, parsed, assembled)["interest"]["weights"], feed.scored(request)[1])


def test_padded_rows_need_only_the_lengths_that_the_graph_reads(feed, served):
    rows = {
        "user_id": [7, 7], "likes": [[3, 0]] * 2, "likes_count": [1, 1], "item_id": [45, 22], "slot": [0, 1],
        "tags": [[0, 1, 2], [0, 0, 0]], "seen": [[0, 0, 0, 99, 4, 8]] * 2, "dwell": [[0, 0, 1, 0.25, 0, 3.5]] * 2,
    }  # fmt: skip
    assert served.padded_rows.inputs.keys() == rows.keys()
    ((_, body),) = unpadded(served.padded_rows, {name: np.array(each) for name, each in rows.items()})
    assert_close(served.predict(body)["scores"], feed.scored(feed_request(seen=[0, 99, 4, 8]))[0][:2])


def test_a_table_of_rows_makes_requests_with_a_historys_numbers(feed, served):
    shared = {"user_id": 7, "likes": "3", "seen": "37|99|4|8", "dwell": "1|0.25|0|3.5"}
    table = pl.DataFrame(shared | {"item_id": [45, 22, 499], "tags": [[1, 2], [], [4, 5, 6]], "slot": [0, 1, 2]})
    ((_, request),) = table_requests(table, FEED)
    assert_close(served.predict(request)["scores"], feed.scored(feed_request())[0])


def test_inspect_shows_the_users_features_and_what_is_fused(feed):
    text = re.sub(" +", " ", describe(feed.bundle))
    assert "once for a request, or under candidates\n user_id id" in text and "dwell a number" in text
    assert "interest over clicks; softmax; fused kernel" in text and "once for a request one product" in text
    assert json.loads(text.splitlines()[-1])["user"].keys() == {"user_id", "likes"}


def test_a_costly_user_side_is_cut_into_few_slices_that_keep_it(served):
    (job,) = jobs_of(served, RequestSampler(FEED).request(640, 3))
    job = job._replace(user=np.arange(640, dtype="f")[:, None])
    for least, count in [(0, 10), (0.02, 2)]:
        task = Task(Step(list, len, least_slice_seconds=least), [job], [0.04], None, 1)
        parts = [part for each in task.slices[::-1] for part in each.jobs]
        assert len(parts) == count and np.array_equal(np.concatenate([each.user for each in parts]), job.user)


@pytest.mark.parametrize(
    ("features", "changes", "message"),
    [
        (FEED, {"user": ["seen"]}, "'seen' is not an input"),
        (FEED, {"graph": None}, "only a model's own graph can read user_id"),
        (FEED, {"histories": []}, "'clicks' is not a history of 6 entries"),
        (SHOP, {"user": ["item_id"]}, "'item_id' is not a candidate's input"),
        (SHOP, {"graph": {}}, "has its attention and encoders inside it"),
    ],
)
def test_a_description_that_contradicts_itself_is_refused(features, changes, message):
    with pytest.raises(ValidationError, match=message):
        Features.model_validate(features.model_dump() | changes)
