"""The frameworks' scores, over HTTP."""

import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.cases import CASES, case_lines, comparable_lines
from tests.models import as_rows, assert_close


@pytest.mark.parametrize("attention", ["fused", "onnx"])
@pytest.mark.parametrize("case", CASES)
def test_scores_match_alone_and_in_mixed_traffic(case_bundle, serve, case, attention):
    server = serve(case_bundle(case), "--attention", attention)
    assert "doesn't cover" not in server.log

    # These cases send unknown tokens, a history's weights or a user, which their frameworks don't read.
    notes = {"unknown", "ignored"} if "hashed" in case or "recbole" in case else set()

    def check(line, client=server.client):
        reply = client.post("/predict", json=line["request"])
        if "scores" not in line:
            assert reply.status_code == 422
        else:
            assert set(reply.json()) - notes == {"scores", "model_version"}
            assert_close(reply.json()["scores"], line["scores"])

    def repeated(line):
        candidates = {name: values * 150 for name, values in line["request"]["candidates"].items()}
        return {"request": line["request"] | {"candidates": candidates}, "scores": line["scores"] * 150}

    def on_the_other_side(line):
        request = line["request"]
        moved = {name: [value] * len(line["scores"]) for name, value in request["user"].items()}
        return line | {"request": {"history": request["history"], "candidates": request["candidates"] | moved}}

    lines = comparable_lines(case)
    for line in lines:
        check(line)

    mixed = [*lines, *map(repeated, lines[:12]), *map(on_the_other_side, lines)]
    mixed += [line | {"request": as_rows(line["request"])} for line in lines]
    mixed += [{"request": line["request"] | {"candidates": 1}} for line in lines]
    random.Random(0).shuffle(mixed)

    def check_share(first):
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False, verify=False) as client:
            for line in mixed[first::16]:
                check(line, client)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check_share, range(16)))


def test_an_empty_max_pooled_list_is_flagged_and_does_not_saturate(case_bundle, serve):
    line = case_lines("deepctr-torch/prelu_groups_max")[-1]
    reply = serve(case_bundle("deepctr-torch/prelu_groups_max")).client.post("/predict", json=line["request"]).json()
    assert line["scores"] == [1.0, 1.0, 1.0]
    assert reply["degraded"] == {"empty:tags": [0, 1, 2]}
    assert all(0.001 < score < 0.999 for score in reply["scores"])
